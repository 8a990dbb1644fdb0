"""Closed integer intervals."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import DTypeLike


@dataclass(frozen=True, slots=True)
class Interval:
    """The integers from `low` to `high`, inclusive. Operators bound their results."""

    low: int
    high: int

    @classmethod
    @cache
    def from_dtype(cls, dtype: DTypeLike) -> "Interval":
        if np.dtype(dtype).kind == "b":
            return cls(0, 1)
        info = np.iinfo(np.dtype(dtype).name)
        return cls(int(info.min), int(info.max))

    @classmethod
    def from_values(cls, *values: int) -> "Interval":
        """Return the smallest interval that contains `values`."""
        return cls(min(values), max(values))

    @property
    def size(self) -> int:
        return self.high - self.low + 1

    def __contains__(self, value: int) -> bool:
        return self.low <= value <= self.high

    def is_within(self, other: "Interval") -> bool:
        return other.low <= self.low and self.high <= other.high

    def __or__(self, other: "Interval") -> "Interval":
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def __and__(self, other: "Interval") -> "Interval":
        """Return the intersection, whose `size` is below 1 if it is empty."""
        return Interval(max(self.low, other.low), min(self.high, other.high))

    def __mul__(self, other: "Interval") -> "Interval":
        return Interval.from_values(
            *(a * b for a in (self.low, self.high) for b in (other.low, other.high))
        )

    def __floordiv__(self, other: "Interval") -> "Interval":
        """Bound the quotient. Division by zero gives zero, as in NumPy."""
        divisors = [d for d in (other.low, other.high, -1, 1) if d and d in other]
        quotients = [a // d for a in (self.low, self.high) for d in divisors]
        return Interval.from_values(*quotients, *([0] if 0 in other else []))

    def __mod__(self, other: "Interval") -> "Interval":
        high = max(other.high - 1, 0)
        if self.low >= 0:
            high = min(high, self.high)
        return Interval(min(other.low + 1, 0), high)

    def minimum(self, other: "Interval") -> "Interval":
        return Interval(min(self.low, other.low), min(self.high, other.high))

    def maximum(self, other: "Interval") -> "Interval":
        return Interval(max(self.low, other.low), max(self.high, other.high))


INT64 = Interval.from_dtype("int64")
