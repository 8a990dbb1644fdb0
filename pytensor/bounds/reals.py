"""Floating-point intervals, which bound a length that is cast from a float."""

import math
from collections.abc import Callable, Iterable
from itertools import product
from typing import NamedTuple, SupportsFloat

import numpy as np

from pytensor.bounds.interval import Interval


#: The maximum difference between a compiled result and NumPy's, in ULPs.
MAX_ULP_ERROR = 32


class FloatInterval(NamedTuple):
    """The numbers from `low` to `high`, including infinite endpoints, and NaN."""

    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def from_values(cls, values: Iterable[SupportsFloat]) -> "FloatInterval":
        """Return the smallest interval that contains `values`. It is unbounded if all are NaN."""
        numbers = [x for x in map(float, values) if not math.isnan(x)]
        return cls(min(numbers), max(numbers)) if numbers else cls()

    def round_to(self, dtype: np.dtype) -> "FloatInterval":
        """Return the range after a cast to the floating-point `dtype`."""
        with np.errstate(over="ignore"):
            return FloatInterval.from_values(map(dtype.type, self))

    def add_rounding_error(self, dtype: np.dtype) -> "FloatInterval":
        """Return the range widened by the error of one inexact operation in `dtype`."""
        info = np.finfo(dtype)
        error, tiny = MAX_ULP_ERROR * float(info.eps), float(info.tiny)
        endpoints = [
            endpoint * (1 + sign * error) for endpoint in self for sign in (-1, 1)
        ]
        # Devices flush subnormal numbers to zero.
        endpoints += [0 for endpoint in self if abs(endpoint) < tiny]
        return FloatInterval.from_values(endpoints).round_to(dtype)

    def bound_sum(self, term_count: int, dtype: np.dtype) -> "FloatInterval":
        """Return the range of a sum in `dtype` of at most `term_count` terms in this range."""
        factor = term_count * (1 + term_count * float(np.finfo(dtype).eps))
        return compute_image(
            np.multiply, self, FloatInterval(0, factor)
        ).add_rounding_error(dtype)

    def truncate_to(self, limits: Interval) -> Interval:
        """Return the range after a cast that saturates at `limits` and maps NaN to 0."""
        endpoints = (
            int(min(max(endpoint, limits.low), limits.high)) for endpoint in self
        )
        return Interval.from_values(*endpoints, 0)


def compute_image(
    function: Callable[..., SupportsFloat], *operands: FloatInterval
) -> FloatInterval:
    """Return the range of `function` on `operands`.

    Its extrema, poles and domain boundaries must lie at -1, 0 or 1.

    >>> compute_image(np.sqrt, FloatInterval(-4, 9))
    FloatInterval(low=-0.0, high=3.0)
    """
    points = [
        [np.float64(p) for p in (*x, -1, -0.0, 0.0, 1) if x.low <= p <= x.high]
        for x in operands
    ]
    with np.errstate(all="ignore"):
        return FloatInterval.from_values(function(*point) for point in product(*points))
