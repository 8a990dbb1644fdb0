"""Speculated capacities for what grows as a loop runs: a while loop's outputs, or a state.

A run that overflows cannot show the capacity that it would have required in the end, so it
requests `OVERFLOW_GROWTH_FACTOR` times what it had.
"""

from typing import NamedTuple

import jax.numpy as jnp

from pytensor.bounds import Size
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.speculation import Site, SpeculatedCapacity
from pytensor.link.jax.core.status import OVERFLOW, Status
from pytensor.link.jax.cost_model import loops as thresholds
from pytensor.link.jax.cost_model.capacities import MIN_FULL_SHARE
from pytensor.link.jax.cost_model.tracing import MIN_CAPACITY
from pytensor.link.jax.loops.codegen.sequential import LoopState, can_look_ahead
from pytensor.link.jax.loops.codegen.traced_body import TracedBody


class SpeculatedTripCount(NamedTuple):
    """The `capacity`, in iterations, of the outputs of a while loop with a much higher limit."""

    site: Site
    capacity: int

    def report_required_capacity(
        self, scope: Scope, final_state: LoopState, trip_count: Size
    ) -> None:
        """Report the iterations that ran, or an overflow if `capacity` ended the loop."""
        is_active = final_state.is_active(scope.value(trip_count))
        overflowed = is_active & (final_state.counter == self.capacity)
        units = -(-final_state.counter // thresholds.TRIP_COUNT_GRANULARITY)
        units = jnp.where(overflowed, thresholds.OVERFLOW_GROWTH_FACTOR * units, units)
        code = jnp.where(overflowed, OVERFLOW, 0)
        scope.status_builder.add_status(Status(code, {self.site: units}))


def speculate_trip_count(
    scope: Scope, full_body: TracedBody
) -> SpeculatedTripCount | None:
    """Return a speculated capacity for a while loop, if that saves much memory."""
    if not (full_body.body.exits_early and scope.target.can_rerun):
        return None
    limit, unit = full_body.iterations.stop, thresholds.TRIP_COUNT_GRANULARITY
    rows = zip(full_body.recorded_shapes, full_body.ring_sizes, strict=True)
    size = limit * sum(row.data.size for row, ring_size in rows if ring_size is None)
    is_short = limit <= thresholds.OVERFLOW_GROWTH_FACTOR * unit * MIN_CAPACITY
    if is_short or size < thresholds.MIN_SPECULATED_STACK_SIZE:
        return None
    site = scope.make_site(SpeculatedCapacity)
    capacity = unit * scope.planner.speculate_capacity(site, MIN_CAPACITY)
    return SpeculatedTripCount(site, min(capacity, limit))


def scale_required_capacities(full_body: TracedBody, status: Status) -> Status:
    """Return a loop's `status`, with a margin on each capacity that an overflow found full.

    That is unnecessary if the remaining iterations have run, and measured their lengths.
    """
    is_varying = any(spec.varying_axes for spec in full_body.carries)
    if not is_varying and can_look_ahead(full_body):
        return status
    capacities = full_body.subtrace.scope.planner.padded_sites
    required = dict(status.required_capacities)
    for site in filter(capacities.__contains__, status.required_capacities):
        length, capacity = required[site], capacities[site]
        # A site that is about to overflow too would cost another compilation.
        is_full = length > MIN_FULL_SHARE * capacity
        scaled = thresholds.OVERFLOW_GROWTH_FACTOR * jnp.minimum(length, capacity + 1)
        is_scaled = (status.code == OVERFLOW) & is_full
        required[site] = jnp.where(is_scaled, jnp.maximum(length, scaled), length)
    return Status(status.code, required)
