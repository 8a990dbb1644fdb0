"""The policy for compiling a program with tighter capacities.

This is the ski-rental rule. A padded program serves calls until its accumulated padding
overhead equals the time to compile a tighter one. Overhead is estimated from the jaxpr and
never timed, so the same sequence of calls compiles the same programs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from math import prod
from operator import truediv
from typing import NamedTuple, Self

from jax.extend.core import Jaxpr

from pytensor.link.jax.core.speculation import round_capacity
from pytensor.link.jax.cost_model import runtime as thresholds
from pytensor.link.jax.cost_model.costs import Costs
from pytensor.link.jax.cost_model.runtime import MAX_PADDED_REPEATS
from pytensor.link.jax.cost_model.work import estimate_work
from pytensor.link.jax.jaxpr_passes.dataflow import walk_equations


type Lengths = tuple[int, ...]


class ProgramCost(NamedTuple):
    """The estimated times of a program.

    Attributes
    ----------
    run_seconds
        For one run at its capacities.
    loop_seconds
        The part of `run_seconds` that is spent in loops.
    benefits_from_specialization
        Whether constant sizes would allow a better plan for its loops.
    """

    run_seconds: float
    loop_seconds: float
    compile_seconds: float
    benefits_from_specialization: bool = False

    @classmethod
    def from_jaxpr(cls, jaxpr: Jaxpr, trip_count: int, costs: Costs) -> Self:
        """Estimate the cost of `jaxpr`, assuming `trip_count` where that is not static."""
        flat_work, loop_work = estimate_work(jaxpr.eqns, trip_count, costs)
        equation_count = sum(1 for _ in walk_equations(jaxpr.eqns))
        return cls(
            (flat_work + loop_work) / costs.work_per_second,
            loop_work / costs.work_per_second,
            thresholds.COMPILE_SECONDS + equation_count * thresholds.EQUATION_SECONDS,
        )


class Tightening(Enum):
    """The capacities of a tighter program: a call's lengths rounded up, or exactly those."""

    ROUNDED = auto()
    EXACT = auto()


@dataclass(eq=False, slots=True)
class _Overhead:
    """The padding overhead of each call and so far, as fractions of the compile time."""

    per_call: float
    total: float = 0.0


class RecompilationPolicy:
    """Accumulates the overhead of a program with `capacities`, for each tighter program.

    Parameters
    ----------
    min_calls
        Nonzero if the lengths are known only after a run, so that a tighter program that
        overflows costs a second run. A recompilation then takes at least this many calls,
        and only consecutive equal lengths count toward an exact program.
    """

    def __init__(self, cost: ProgramCost, capacities: Lengths, min_calls: int = 0):
        self.cost, self.capacities, self._min_calls = cost, capacities, min_calls
        self._repeat_weight = 1 if min_calls else thresholds.REPEAT_WEIGHT
        self._counters: dict[Lengths, tuple[_Overhead, _Overhead | None]] = {}
        self._rounded_counters: dict[Lengths, _Overhead] = {}
        self._last_counter: _Overhead | None = None

    def record_call(self, lengths: Lengths, reset: bool = True) -> Tightening | None:
        """Add the overhead of a call with `lengths`, and return the program to compile, if any.

        Any `lengths` beyond `capacities` are integer inputs, on which an exact program would
        be specialized. Unless `reset`, a counter stays at its threshold for the next call.
        """
        exact, rounded = self._counters.get(lengths) or self._add_counters(lengths)
        if exact is self._last_counter:
            weighted = exact.per_call * self._repeat_weight
            exact.total += max(weighted, 1 / MAX_PADDED_REPEATS)
        elif not self._min_calls:
            exact.total += exact.per_call
        self._last_counter = exact
        if exact.total >= 1:
            if reset:
                self._reset_counter(exact)
            return Tightening.EXACT
        if rounded is not None:
            rounded.total += rounded.per_call
            if rounded.total >= 1:
                if reset:
                    self._reset_counter(rounded)
                return Tightening.ROUNDED
        return None

    def _reset_counter(self, counter: _Overhead) -> None:
        counter.total = 0
        if self._min_calls:
            # The program is now cached, so returning to it risks only the second run.
            counter.per_call = 1 / self._min_calls

    def _add_counters(self, lengths: Lengths) -> tuple[_Overhead, _Overhead | None]:
        """Return the counters of `lengths`: exact, and rounded if that is any tighter."""
        if len(self._counters) >= thresholds.MAX_OVERHEAD_COUNTERS:
            self._counters.clear()
        run_seconds, loop_seconds, _, has_better_plan = self.cost
        capacities = tuple(map(min, map(round_capacity, lengths), self.capacities))
        needed, used = map(self._compute_utilization, (capacities, lengths))
        masks = thresholds.MASK_FRACTION * used
        seconds = (run_seconds - loop_seconds) * (needed - used + masks)
        # A loop stops at its trip count, but a better plan may save nearly all of its time.
        seconds += loop_seconds * used * has_better_plan
        exact, rounded = self._make_counter(seconds + thresholds.PADDING_SECONDS), None
        if needed < 1:
            rounded = self._make_counter(run_seconds * (1 - needed))
            rounded = self._rounded_counters.setdefault(capacities, rounded)
        self._counters[lengths] = exact, rounded
        return exact, rounded

    def _compute_utilization(self, lengths: Sequence[int]) -> float:
        """Return the fraction of the padded size that `lengths` occupy."""
        return prod(map(truediv, lengths, self.capacities))

    def _make_counter(self, seconds: float) -> _Overhead:
        fraction, min_calls = seconds / self.cost.compile_seconds, self._min_calls
        return _Overhead(min(fraction, 1 / min_calls) if min_calls else fraction)
