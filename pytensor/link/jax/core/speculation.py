"""Assumptions that a program makes about values that only the device computes.

A run reports one integer for each assumption, in `Status.required_capacities`. If an
assumption is wrong, the runtime discards the results, and runs again with the assumption
that `apply_feedback` returns for that integer.
"""

from dataclasses import dataclass
from typing import NamedTuple

from pytensor.graph.basic import Apply
from pytensor.link.jax.cost_model.tracing import MIN_CAPACITY


#: A node, after the nodes whose inner graphs enclose it.
type Path = tuple[Apply, ...]


def round_capacity(length: int) -> int:
    """Round `length` up to a power of two, so that few programs serve all lengths."""
    return max(MIN_CAPACITY, 1 << max(length - 1, 0).bit_length())


@dataclass(frozen=True)
class SpeculatedCapacity:
    """Assumes that a length is at most `size`. If `is_full`, it is equal and needs no mask."""

    size: int = MIN_CAPACITY
    is_full: bool = False

    def apply_feedback(self, length: int) -> "SpeculatedCapacity":
        if length == self.size if self.is_full else length <= self.size:
            return self
        return SpeculatedCapacity(round_capacity(max(length, self.size)))


@dataclass(frozen=True)
class SpecializedValue:
    """Assumes that an integer equals `value`, which is None until a run has reported it."""

    value: int | None = None

    def apply_feedback(self, value: int) -> "SpecializedValue":
        return SpecializedValue(value)


@dataclass(frozen=True)
class Speculation:
    """Assumes, if `is_valid`, that a speculative lowering is correct. A run reports 1 if not."""

    is_valid: bool = True

    def apply_feedback(self, has_failed: int) -> "Speculation":
        return Speculation(not has_failed)


type Assumption = SpeculatedCapacity | SpecializedValue | Speculation


class Site(NamedTuple):
    """Identifies assumption `number` of the node at `path`. It is the same in every trace."""

    kind: type[Assumption]
    path: Path
    number: int
