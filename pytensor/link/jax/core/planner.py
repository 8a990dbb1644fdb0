"""Decisions that apply to a whole trace: capacities, guards and speculations."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

from pytensor.bounds import Expr, Size, Symbol
from pytensor.link.jax.core import errors
from pytensor.link.jax.core.speculation import Assumption, Path, Site
from pytensor.link.jax.core.target import Target


#: A larger bound comes from the range of a dtype, and not from the graph.
MAX_BOUND = 1 << 30
#: XLA aborts the process if the size of an array overflows.
MAX_BYTES = 1 << 60
#: The `CapacityChoice.reason` of a capacity that a run may overflow.
SPECULATED = "speculated, and grown on overflow"


class UnboundedLengthError(NotImplementedError):
    """A length needs a capacity, and has no upper bound."""


class CapacityChoice(NamedTuple):
    """The `capacity` for a `length`, which is an `int` if the planner specialized it."""

    length: Size
    capacity: int
    reason: str = "known when traced"

    @property
    def is_speculated(self) -> bool:
        return self.reason == SPECULATED


class Check(NamedTuple):
    """An `error` that compiled code can report for the node at `path`."""

    error: Exception
    path: Path

    def make_exception(self) -> Exception:
        """Return a copy of `error` to raise, with the source location of `path`."""
        return errors.add_source_location(errors.copy_exception(self.error), self.path)


class PlannerScope(Protocol):
    """The part of `Scope` that a planner uses."""

    path: Path
    loop_depth: int
    requirements: list[list[tuple[Size, Check]]]

    def require(self, condition: Size, error: Exception) -> None: ...
    def make_site(self, kind: type[Assumption]) -> Site: ...
    def report_capacity(
        self, site: Site, required_capacity: Size, is_sufficient: Size
    ) -> None: ...


class Planner:
    """Plans from the graph alone, as the standalone lowering must.

    The runtime's subclass also reads the arguments of a call, and guards on them.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        #: Error code `k` refers to ``checks[k - 1]``.
        self.checks: list[Check] = []
        #: The sites for which `should_speculate` returned True.
        self.speculated_sites: set[Site] = set()
        #: The speculated capacities that a later program could grow or tighten.
        self.padded_sites: dict[Site, int] = {}
        #: The symbols for the lengths of loop states, whose ranges end at their capacities.
        self.state_lengths: set[Symbol] = set()
        #: A key for each loop that was probed, and is not unrolled.
        self.rolled_loops: set[Hashable] = set()

    def guard_condition(self, condition: Expr) -> bool | None:
        """Return the value of `condition` and add a guard on it, or None if it is unknown."""
        return None

    def peek_value(self, size: Size) -> int | None:
        """Return the value of `size` in this call, or None. It adds no guard, so is only a hint."""
        return size if isinstance(size, int) else None

    def get_guarded_value(self, size: Size) -> int | None:
        """Return the value of `size`, if an existing guard admits only one."""
        return None

    def choose_capacity(
        self, scope: PlannerScope, length: Expr, bound: int
    ) -> CapacityChoice:
        """Return a capacity for `length`, whose upper bound is `bound`."""
        if bound > MAX_BOUND:
            error = errors.make_unsupported_error(
                scope.path,
                f"Nothing bounds the length {length}.",
                "Bound it with `pytensor.tensor.specify_range(n, low, high)`, or "
                'compile with `pytensor.function(..., mode="JAX")`.',
            )
            raise UnboundedLengthError(*error.args)
        return CapacityChoice(length, bound, "bounded by the graph")

    def speculate_capacity(self, site: Site, estimate: int) -> int:
        """Return a capacity for `site`, which the caller must check by `report_capacity`."""
        return estimate

    def should_speculate(self, site: Site) -> bool:
        """Return whether the lowering at `site` may speculate, as on finite operands.

        The caller must pass the run-time check to `StatusBuilder.report_speculation`.
        """
        return False

    def prefer_constants(self, *sizes: Size) -> None:
        """Record that a loop would get a better plan if the inputs in `sizes` were constants."""

    def specialize_value(self, scope: PlannerScope, value: Expr) -> int | None:
        """Specialize the program on `value` and return it, or return None if it cannot be."""
        return None

    def check_size(self, nbytes: int, *, is_stored: bool = False) -> None:
        """Raise `MemoryError` if an array of `nbytes` cannot be allocated.

        `is_stored` says that the array is certain to be materialized, and not fused.
        """
        if nbytes > MAX_BYTES:
            raise errors.make_memory_error(nbytes)
