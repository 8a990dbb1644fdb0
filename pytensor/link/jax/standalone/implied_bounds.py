"""Upper bounds on a length that the checks on its uses imply.

Nothing bounds `k` in ``concatenate([ones(k), zeros(9 - k)])``, but the graph fails unless it
is in 0..9. A trial trace, which computes nothing, collects such requirements. The final trace
then has capacity for each length that could meet them, and raises for any other.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import jax

from pytensor.bounds import Expr, Size, less, less_equal
from pytensor.bounds.prover import IntegerProver
from pytensor.link.jax.core import planner
from pytensor.link.jax.core.planner import MAX_BOUND, CapacityChoice, Check, Planner
from pytensor.link.jax.core.speculation import Site, SpeculatedCapacity
from pytensor.link.jax.core.target import Target


#: Any capacity works that rules do not mistake for a broadcast axis.
TRIAL_CAPACITY = 2

type Requirement = tuple[Size, Check]


class ImpliedBound(NamedTuple):
    """The maximum length that may be valid, and the `check` that a larger one fails."""

    bound: int
    check: Check


def trace_with_implied_bounds[T](target: Target, trace: Callable[[Planner], T]) -> T:
    """Return ``trace(planner)``, after a trial trace if the graph leaves a length unbounded."""
    try:
        return trace(Planner(target))
    except planner.UnboundedLengthError:
        trial = _TrialPlanner(target)
    jax.eval_shape(lambda: trace(trial) and None)
    return trace(_BoundedPlanner(target, trial.infer_bounds()))


class _TrialPlanner(Planner):
    """Gives each unbounded length `TRIAL_CAPACITY`, and records its scope's requirements."""

    def __init__(self, target: Target):
        super().__init__(target)
        self._unbounded: list[tuple[Site, Expr, Sequence[list[Requirement]]]] = []

    def choose_capacity(
        self, scope: planner.PlannerScope, length: Expr, bound: int
    ) -> CapacityChoice:
        if bound <= MAX_BOUND:
            return super().choose_capacity(scope, length, bound)
        site = scope.make_site(SpeculatedCapacity)
        self._unbounded.append((site, length, scope.requirements))
        return CapacityChoice(length, TRIAL_CAPACITY)

    def infer_bounds(self) -> dict[Site, ImpliedBound]:
        """Return the bound of each site that has one. The trace must have ended."""
        bounds: dict[Site, ImpliedBound] = {}
        for site, length, requirements in self._unbounded:
            implied = _infer_bound(length, list(chain(*requirements)))
            # A site recurs, because a loop body is traced once for each segment.
            if implied and (site not in bounds or implied.bound > bounds[site].bound):
                bounds[site] = implied
        return bounds


def _infer_bound(length: Expr, requirements: list[Requirement]) -> ImpliedBound | None:
    """Return the smallest upper bound on `length` that `requirements` provably imply."""
    conditions = [condition for condition, _ in requirements]

    def is_implied(bound: int, last: int = len(conditions)) -> bool:
        """Return whether the conditions up to index `last` imply ``length <= bound``."""
        counterexample = [less(bound, length), *conditions[: last + 1]]
        return IntegerProver.is_contradictory(counterexample)

    if not is_implied(MAX_BOUND):
        return None
    bound = bisect_left(range(MAX_BOUND), True, key=is_implied)
    last = bisect_left(range(len(conditions)), True, key=lambda k: is_implied(bound, k))
    return ImpliedBound(bound, requirements[last][1])


class _BoundedPlanner(Planner):
    """Uses the `bounds` of a trial trace as capacities, and checks each length against its own."""

    def __init__(self, target: Target, bounds: dict[Site, ImpliedBound]):
        super().__init__(target)
        self._bounds = bounds

    def choose_capacity(
        self, scope: planner.PlannerScope, length: Expr, bound: int
    ) -> CapacityChoice:
        site = scope.make_site(SpeculatedCapacity) if bound > MAX_BOUND else None
        if site not in self._bounds:
            return super().choose_capacity(scope, length, bound)
        bound, check = self._bounds[site]
        scope.require(less_equal(length, bound), check.make_exception())
        return CapacityChoice(length, bound, "bounded by its use")
