"""A speculated limit on the trip count of a loop that runs in a batch.

A batch also runs the instances after one that fails, which the source loop never reaches. Their
loops might not end. So a loop that reaches the limit reports an overflow, and the call runs again
with a higher limit only if no earlier instance has failed.
"""

from typing import NamedTuple

import jax.numpy as jnp

from pytensor.bounds import Size
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.speculation import Site, SpeculatedCapacity
from pytensor.link.jax.core.status import OVERFLOW, Status
from pytensor.link.jax.cost_model.batching import BATCHED_TRIP_COUNT_UNIT
from pytensor.link.jax.cost_model.loops import OVERFLOW_GROWTH_FACTOR
from pytensor.link.jax.cost_model.tracing import MIN_CAPACITY
from pytensor.link.jax.loops.analysis.summary import LoopSummary
from pytensor.link.jax.loops.codegen.sequential import LoopState


class TripLimit(NamedTuple):
    """A limit of `unit_count` times `BATCHED_TRIP_COUNT_UNIT` iterations."""

    site: Site
    unit_count: int

    @property
    def capacity(self) -> int:
        return self.unit_count * BATCHED_TRIP_COUNT_UNIT

    def report_overflow(
        self, scope: Scope, final_state: LoopState, trip_count: Size
    ) -> None:
        """Report an overflow if the limit ended the loop before its `trip_count`."""
        is_active = final_state.is_active(scope.value(trip_count))
        overflowed = is_active & (final_state.counter == self.capacity)
        # A limit causes no padding, so the runtime should not tighten it.
        required = self.unit_count * jnp.where(overflowed, OVERFLOW_GROWTH_FACTOR**2, 1)
        code = jnp.where(overflowed, OVERFLOW, 0)
        scope.status_builder.add_status(Status(code, {self.site: required}))


def speculate_trip_limit(scope: Scope, loop: LoopSummary) -> TripLimit | None:
    """Return a limit for the sequential `loop`, if an instance of a batch could prolong it."""
    is_counted = isinstance(loop.trip_count, int) and not loop.exits_early
    if is_counted or not (scope.is_batched and scope.target.can_rerun):
        return None
    if (
        loop.has_host_callback
        or loop.max_trip_count <= MIN_CAPACITY * BATCHED_TRIP_COUNT_UNIT
    ):
        return None
    site = scope.make_site(SpeculatedCapacity)
    return TripLimit(site, scope.planner.speculate_capacity(site, MIN_CAPACITY))
