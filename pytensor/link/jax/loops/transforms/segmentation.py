"""Segmentation (index-set splitting): a loop whose lengths rise or fall becomes several loops.

It requires lengths that depend on the counter alone, and states of fixed shape::

    for t in range(900):                     for a, b in (0, 300), (300, 600), (600, 900):
        f(x[:t])  # capacity 900     ->          part = x[:b]
                                                 for t in range(a, b): f(part[:t])

XLA copies a slice before multiplying it, so each segment first extracts the region that it
accesses of each array, and carries only that.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pytensor.bounds import Size
from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.core.padded import Array, Padded, Value
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.subtraces import FlatPadded
from pytensor.link.jax.core.target import Target
from pytensor.link.jax.core.trace_info import Rejection
from pytensor.link.jax.cost_model import loops as thresholds
from pytensor.link.jax.loops.analysis.footprints import Footprint
from pytensor.link.jax.loops.analysis.summary import LoopSummary
from pytensor.link.jax.loops.codegen import sequential, traced_body
from pytensor.link.jax.loops.codegen.body import make_row_placeholder
from pytensor.link.jax.loops.codegen.carry import CarrySpec
from pytensor.link.jax.loops.codegen.emission import EmittedLoop, collect_bodies
from pytensor.link.jax.loops.codegen.traced_body import BodyVariant, TracedBody
from pytensor.link.jax.loops.plans import Blocked, Planned, Region, Segment, Segmented
from pytensor.link.jax.loops.transforms.blocking import PartitionProxy, find_partition
from pytensor.link.jax.loops.transforms.hoisting import apply_hoisting
from pytensor.link.jax.lowering.indexing.offset_views import make_block_mask
from pytensor.link.jax.lowering.indexing.proxies import RegionProxy


def split_iterations(loop: LoopSummary, target: Target) -> list[range] | Rejection:
    """Split the iterations evenly, if that leaves some length with much less padding."""
    costs, total = target.costs, loop.max_trip_count
    reject = partial(Rejection, Segmented.name)
    if reason := loop.find_retracing_obstacle():
        return reject(reason)
    for state in loop.states:
        if state.varying_capacity:
            return reject(f"{state.label} changes shape between iterations")
    if loop.work < costs.min_segmented_work:
        return reject(f"the work {loop.work} is below {costs.min_segmented_work}")

    factor = thresholds.GRADIENT_NODE_FACTOR if target.may_differentiate else 1
    count = costs.choose_segment_count(loop.node_count * factor)
    unit = thresholds.SEGMENT_ALIGNMENT
    unit = unit if total >= unit * count else 1
    starts = np.linspace(0, total, count + 1)[:-1] / unit
    edges = np.union1d(starts.round().astype(int) * unit, total).tolist()
    for length, capacity in loop.lengths.items():
        values = traced_body.tabulate_size(length, loop.counter)
        if values is not None and len(edges) > 2:
            limit = thresholds.MAX_SEGMENT_CAPACITY_SHARE * capacity
            limit = min(limit, thresholds.MAX_SEGMENT_PADDING_RATIO * values.mean())
            if np.maximum.reduceat(values, edges[:-1]).mean() <= limit:
                return [range(*edge) for edge in pairwise(edges)]
    return reject(f"no length is known to have much less padding in {count} segments")


def plan_segmentation(loop: LoopSummary, target: Target) -> Planned[Segmented]:
    if not loop.lengths:
        return None
    if isinstance(ranges := split_iterations(loop, target), Rejection):
        return ranges
    return Segmented([_plan_segment(loop, r, is_blocked=False) for r in ranges])


def plan_blocking(loop: LoopSummary, target: Target) -> Planned[Blocked]:
    """Return segments with partitioned states, if the middle segment has one."""
    labels = [state.label for state in loop.states if state.footprint]
    # `plan_segmentation` reports why there are no segments.
    if not labels or isinstance(ranges := split_iterations(loop, target), Rejection):
        return None
    if target.may_differentiate:
        return Rejection(Blocked.name, "the program may be differentiated by JAX")
    if not _plan_segment(loop, ranges[len(ranges) // 2], is_blocked=True).partitions:
        reason = f"no large read-only region splits off {' or '.join(labels)}"
        return Rejection(Blocked.name, reason)
    return Blocked([_plan_segment(loop, r, is_blocked=True) for r in ranges])


def _plan_segment(loop: LoopSummary, iterations: range, is_blocked: bool) -> Segment:
    """Return the region that `iterations` access of each array, where extracting it is profitable."""

    def select_dense_footprints(
        footprints: Sequence[Footprint | None],
    ) -> dict[int, Footprint]:
        return {k: f for k, f in enumerate(footprints) if f and f.is_dense(iterations)}

    def compute_regions(footprints: dict[int, Footprint]) -> dict[int, Region]:
        regions = {k: f.compute_region(iterations) for k, f in footprints.items()}
        return {k: r for k, r in regions.items() if r.shape != footprints[k].shape}

    states = select_dense_footprints([state.footprint for state in loop.states])
    blocked = [k for k in states if is_blocked and not loop.states[k].has_history]
    partitions = {k: p for k in blocked if (p := find_partition(states[k], iterations))}
    sequences = compute_regions(select_dense_footprints(loop.sequences))
    state_regions = compute_regions(states)
    non_sequences = compute_regions(select_dense_footprints(loop.non_sequences))
    return Segment(iterations, sequences, state_regions, non_sequences, partitions)


def emit_segmented_loop(
    scope: Scope, full_body: TracedBody, loop: LoopSummary, plan: Segmented
) -> EmittedLoop | Rejection:
    """Trace each segment. The middle one is first, since it shows whether blocking is profitable."""
    middle = plan.segments[len(plan.segments) // 2]
    probe = _trace_segment(scope, full_body, middle)
    # A partitioned state costs each iteration more kernels, which only a hoisted product repays.
    if isinstance(plan, Blocked) and probe.hoisted is None:
        return Rejection(plan.name, "no product with a read-only region can be hoisted")
    bodies = (
        probe if segment is middle else _trace_segment(scope, full_body, segment)
        for segment in plan.segments
    )
    make_runner = lambda traced: partial(_run_segment, traced)
    return collect_bodies(scope, full_body, plan, bodies, make_runner)


@dataclass(frozen=True, eq=False)
class _SegmentVariant(BodyVariant):
    """The body for one `segment`, on proxies for the arrays of which it has only regions."""

    segment: Segment
    #: The regions that are carried of each state, for those that are not carried whole.
    regions: Mapping[int, Sequence[Region]]

    def get_input_shapes(self) -> tuple[jax.ShapeDtypeStruct, list[PyTree]]:
        counter, rows = super().get_input_shapes()
        for k, region in self.segment.sequences.items():
            rows[k] = jax.eval_shape(region.slice_array, rows[k])
        return counter, rows

    def slice_sequences(self, iterations: range) -> list[Array | None]:
        sequences: list[PyTree] = super().slice_sequences(iterations)
        for k, region in self.segment.sequences.items():
            sequences[k] = jax.vmap(region.slice_array)(sequences[k])
        return sequences

    def load_state(self, scope: Scope, k: int, carried: PyTree) -> Value:
        if k not in self.regions:
            return super().load_state(scope, k, carried)
        base, partition = self.body.states[k], self.segment.partitions.get(k)
        parts = tuple(
            RegionProxy(base, Padded.from_array(data), region.start)
            for data, region in zip(carried, self.regions[k], strict=True)
        )
        return PartitionProxy(base, partition, parts) if partition else parts[0]

    def evaluate_body(
        self, scope: Scope, rows: list[Value], states: list[Value]
    ) -> list[Value]:
        rows = list(rows)
        for k, region in self.segment.sequences.items():
            base = make_row_placeholder(self.body.sequences[k])
            rows[k] = RegionProxy(base, Padded.from_array(rows[k]), region.start)
        return super().evaluate_body(scope, rows, states)


def _trace_segment(scope: Scope, full_body: TracedBody, segment: Segment) -> TracedBody:
    """Extract the regions of `segment`, trace the body on them, and apply hoisting."""
    body, carries = full_body.body, list(full_body.carries)
    regions: dict[int, Sequence[Region]] = {k: [r] for k, r in segment.states.items()}
    regions |= {k: partition.regions for k, partition in segment.partitions.items()}
    for k, parts in regions.items():
        carries[k] = CarrySpec([r.slice_array(carries[k].initial.data) for r in parts])
    non_sequences = list(body.non_sequences)
    for k, region in segment.non_sequences.items():
        part = Padded.from_array(region.slice_array(non_sequences[k].data))
        non_sequences[k] = RegionProxy(non_sequences[k], part, region.start)
    body = replace(body, non_sequences=non_sequences)
    counter = traced_body.make_counter(scope, segment.iterations)
    traced = _SegmentVariant(body, carries, counter, segment, regions).trace_body(scope)
    read_only = [
        len(jax.tree.leaves(traced.carry_shapes[:k])) + 1 - partition.written
        for k, partition in segment.partitions.items()
    ]
    return apply_hoisting(scope, traced, read_only)


def _run_segment(
    traced: TracedBody, scope: Scope, trip_count: Size, state: sequential.LoopState
) -> sequential.LoopResult:
    """Extract each state's regions, run `traced` on them, and write them back."""
    variant, outer, carry = traced.variant, state.carry, list(state.carry)
    assert isinstance(variant, _SegmentVariant)
    for k, regions in variant.regions.items():
        carry[k] = [region.slice_array(outer[k].data) for region in regions]
    state = state._replace(carry=carry)
    state, stacks = sequential.run_sequentially(traced, scope, trip_count, state)
    carry, partitions = list(state.carry), variant.segment.partitions
    for k, regions in variant.regions.items():
        written = partitions[k].written if k in partitions else 0
        part, start = carry[k][written], regions[written].start
        data = lax.dynamic_update_slice(outer[k].data, part, start)
        carry[k] = outer[k]._replace(data=data)
    for k, output in enumerate(traced.body.recorded):
        if output.state is not None and output.state in variant.regions:
            [region], [rows] = variant.regions[output.state], stacks[k]
            stacks[k] = _embed_rows(scope, outer[output.state].data, region, rows)
    return state._replace(carry=carry), stacks


def _embed_rows(scope: Scope, base: Array, region: Region, rows: Array) -> FlatPadded:
    """Return a copy of `base` for each of `rows`, with that in `region`, as a fusible select."""
    bounds = zip(*region, base.shape, strict=True)
    margins = [(start, size - stop) for start, stop, size in bounds]
    is_inside = make_block_mask(scope, region.start, region.shape, base.shape)
    assert is_inside is not None
    data = jnp.where(is_inside, jnp.pad(rows, [(0, 0), *margins]), base)
    return FlatPadded(data, tuple(jnp.full(len(rows), n, int) for n in base.shape))
