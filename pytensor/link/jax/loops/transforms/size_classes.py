"""Size classes: iterations whose lengths vary widely, in no useful order, get a few capacities.

It requires lengths that are known before the body runs::

    for a, b in groups:                     for a, b in groups:
        f(x[a:b])  # capacity 900    ->         if b - a <= 16: f(x[a:b])  # capacity 16
                                                elif b - a <= 64: ...

Independent iterations need no branch: each class runs in batches. If only the run tells their
lengths, `class_batches` sorts them into classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import isqrt, sqrt

import jax.numpy as jnp
import numpy as np

from pytensor.bounds import Size, less, maximum
from pytensor.link.jax.core.abstract_values import get_element_expr
from pytensor.link.jax.core.padded import Array, Padded
from pytensor.link.jax.core.planner import MAX_BOUND
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.target import Target
from pytensor.link.jax.core.trace_info import Rejection, SizeClasses
from pytensor.link.jax.cost_model import loops as thresholds
from pytensor.link.jax.loops.analysis.dependences import StateDependence
from pytensor.link.jax.loops.analysis.summary import LoopSummary
from pytensor.link.jax.loops.codegen import emission, traced_body
from pytensor.link.jax.loops.codegen.traced_body import TracedBody, tabulate_size
from pytensor.link.jax.loops.plans import (
    PartitionedByClass,
    Planned,
    Switched,
    VectorizedByClass,
)
from pytensor.link.jax.loops.transforms import (
    class_batches,
    segmentation,
    vectorization,
)


def plan_class_batches(
    loop: LoopSummary, target: Target
) -> Planned[VectorizedByClass | PartitionedByClass]:
    reject, costs = partial(Rejection, VectorizedByClass.name), target.costs
    min_work = min(costs.min_switched_work, costs.min_segmented_work)
    if loop.has_ragged_loop and not costs.is_cpu:
        # Each further batch would repeat the steps of the inner loop.
        if loop.batched_work * loop.max_trip_count <= costs.max_batch_work:
            return None
        min_work = 0
    elif loop.work >= costs.min_switched_work:
        # A switch is preferred, unless `jax.grad` or inner loops make it far more expensive.
        if not (target.may_differentiate or loop.has_ragged_loop):
            return None
    classes = _choose_classes(loop, target, VectorizedByClass.name, min_work)
    if not isinstance(classes, SizeClasses):
        return classes
    cases = tabulate_size(classes.case, loop.counter)
    if cases is None and (target.may_differentiate or loop.has_host_callback):
        return reject("the size class of an iteration is known only at run time")
    if reason := vectorization.find_vectorization_obstacle(loop, target):
        return reject(reason)
    for state in loop.states:
        if state.dependence is StateDependence.TILES:
            return reject(f"the writes to {state.label} must stay in order")
    if cases is None:
        return PartitionedByClass(classes)
    members = [np.flatnonzero(cases == case).tolist() for case in np.unique(cases)]
    return VectorizedByClass(members)


def plan_class_switch(loop: LoopSummary, target: Target) -> Planned[Switched]:
    min_work = target.costs.min_switched_work
    classes = _choose_classes(loop, target, Switched.name, min_work)
    if not isinstance(classes, SizeClasses):
        return classes
    return Switched(classes)


def _choose_classes(
    loop: LoopSummary, target: Target, name: str, min_work: float
) -> Planned[SizeClasses]:
    """Return the classes that a rule proposed, or else classes by an iteration's longest length.

    Reject the transformation `name` if `loop` has less than `min_work`, or little padding.
    Return None if no length varies, or if segments remove the padding.
    """
    if not (loop.lengths or loop.classes):
        return None
    if not isinstance(segmentation.split_iterations(loop, target), Rejection):
        return None
    if reason := loop.find_retracing_obstacle():
        return Rejection(name, reason)
    if loop.work < min_work:
        return Rejection(name, f"the work {loop.work} is below {min_work}")
    if loop.classes:
        return loop.classes

    smallest, ratio = target.costs.min_class_capacity, thresholds.CLASS_RATIO
    obstacle = vectorization.find_vectorization_obstacle(loop, target)
    is_batched = target.may_differentiate and not obstacle

    def is_worth_classes(length: Size, capacity: int) -> bool:
        # Without the cost of a switch, two classes repay compiling them.
        if is_batched and tabulate_size(length, loop.counter) is not None:
            return capacity >= thresholds.MIN_TOP_CLASS_RATIO * smallest
        return capacity > thresholds.MIN_SWITCHED_CAPACITY_RATIO * smallest

    lengths = [n for n, size in loop.lengths.items() if is_worth_classes(n, size)]
    if not lengths:
        return Rejection(name, f"the capacity is only {max(loop.lengths.values())}")
    longest, top = reduce(maximum, lengths), max(loop.lengths[n] for n in lengths)
    values = tabulate_size(longest, loop.counter)
    sizes = _list_class_capacities(smallest, top, ratio, thresholds.MIN_TOP_CLASS_RATIO)
    min_padding: float = ratio
    # The ratios are of work, which may grow as the square of the length.
    root_ratios = isqrt(ratio), sqrt(thresholds.MIN_TOP_CLASS_RATIO)
    fine_sizes = _list_class_capacities(smallest, top, *root_ratios)
    is_quadratic = is_batched and values is not None and loop.batched_work >= top**2
    if is_quadratic and len(fine_sizes) < thresholds.MAX_FINE_CLASS_COUNT:
        sizes, min_padding = fine_sizes, root_ratios[1]
    if values is not None and min_padding * values.mean() > top:
        reason = f"the mean length {values.mean():.0f} is near the capacity {top}"
        return Rejection(name, reason)
    limits: list[dict[Size, int]] = [dict.fromkeys(lengths, size) for size in sizes]
    return SizeClasses(sum(less(size, longest) for size in sizes), [*limits, {}])


def _list_class_capacities(
    smallest: int, top: int, ratio: int, min_top_ratio: float
) -> list[int]:
    """Return the capacities of the classes below the one whose capacity is `top`."""
    sizes = [smallest]
    while min_top_ratio * ratio * sizes[-1] <= top:
        sizes.append(ratio * sizes[-1])
    return sizes


@dataclass(frozen=True, eq=False)
class _ClassVariant(vectorization.BatchedVariant):
    """The body for one size class. The counter indexes `members`, the iterations in the class."""

    members: Padded

    @property
    def iteration(self) -> Size:
        return get_element_expr(self.members, super().iteration)

    def slice_sequences(self, iterations: range) -> list[Array | None]:
        return self.body.slice_sequences(np.asarray(self.members.data))

    def is_active(self, counters: Array, trip_count: Array | int) -> Array:
        return counters < (self.members.data < trip_count).sum()

    def get_source_iterations(self, counters: Array) -> Array:
        return jnp.asarray(self.members.data)[counters]

    def get_max_iteration_size(self, target: Target, has_product: bool) -> float:
        # The large classes have few iterations, which need not share a batch.
        return MAX_BOUND


def emit_class_batches(
    scope: Scope,
    full_body: TracedBody,
    loop: LoopSummary,
    plan: VectorizedByClass | PartitionedByClass,
) -> emission.EmittedLoop | Rejection:
    if isinstance(plan, PartitionedByClass):
        return class_batches.emit_partitioned_loop(scope, full_body, loop, plan)
    body, carries = full_body.body, full_body.carries
    proxies = vectorization.make_proxies(full_body, loop)

    def trace_class(members: Sequence[int]) -> TracedBody:
        counter = traced_body.make_counter(scope, range(len(members)))
        table = Padded.from_array(np.array(members))
        return _ClassVariant(body, carries, counter, proxies, table).trace_body(scope)

    bodies = map(trace_class, plan.classes)
    return vectorization.emit_batches(scope, full_body, plan, bodies)


def emit_class_switch(
    scope: Scope, full_body: TracedBody, loop: LoopSummary, plan: Switched
) -> emission.EmittedLoop | Rejection:
    bodies = [replace(full_body.variant, classes=plan.classes).trace_body(scope)]
    make_runner = emission.make_sequential_runner
    return emission.collect_bodies(scope, full_body, plan, bodies, make_runner)
