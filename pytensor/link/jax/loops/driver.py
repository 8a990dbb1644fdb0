"""The lowering of `Scan`: the passes in order, and the transformations by preference."""

import logging
from collections.abc import Callable

from pytensor.bounds import Size, less_equal, minimum
from pytensor.bounds.interval import INT64
from pytensor.graph.basic import Apply
from pytensor.link.jax.core.errors import format_location
from pytensor.link.jax.core.padded import Value
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.target import Target
from pytensor.link.jax.core.trace_info import LoopDecision, Rejection
from pytensor.link.jax.loops.analysis.induction import bound_induction_variables
from pytensor.link.jax.loops.analysis.summary import LoopSummary, summarize_loop
from pytensor.link.jax.loops.codegen import emission, growth, outputs
from pytensor.link.jax.loops.codegen.body import LoopBody
from pytensor.link.jax.loops.codegen.traced_body import BodyVariant, TracedBody
from pytensor.link.jax.loops.plans import (
    LoopPlan,
    Planned,
    Resized,
    Sequential,
    Switched,
)
from pytensor.link.jax.loops.polyhedral import lower_reordered_nest
from pytensor.link.jax.loops.transforms import (
    computed_classes,
    forwarding,
    geometric_unrolling,
    hoisting,
    predication,
    resizing,
    segmentation,
    size_classes,
    trip_limits,
    unrolling,
    vectorization,
)
from pytensor.scan.op import Scan


_logger = logging.getLogger("pytensor.link.jax")

type LoopPlanner = Callable[[LoopSummary, Target], Planned[LoopPlan]]
type LoopEmitter = Callable[..., emission.EmittedLoop | Rejection]

_UNROLLING = unrolling.plan_unrolling, unrolling.emit_unrolled_loop

#: The planner and the emitter of each single-loop transformation, in order of preference.
#: ``planner(loop, target)`` tests legality and cost. It returns a plan, a `Rejection`, or None
#: if the loop has nothing to act on. ``emitter(scope, full_body, loop, plan)`` traces the body
#: for the plan. It returns an `EmittedLoop`, or a `Rejection` based on those traces.
TRANSFORMATIONS: tuple[tuple[LoopPlanner, LoopEmitter], ...] = (
    (size_classes.plan_class_batches, size_classes.emit_class_batches),
    (size_classes.plan_class_switch, size_classes.emit_class_switch),
    (resizing.plan_predication, resizing.emit_resized_loops),
    (resizing.plan_resizing, resizing.emit_resized_loops),
    (vectorization.plan_vectorization, vectorization.emit_vectorized_loop),
    (segmentation.plan_blocking, segmentation.emit_segmented_loop),
    (segmentation.plan_segmentation, segmentation.emit_segmented_loop),
    (forwarding.plan_forwarding, forwarding.emit_forwarded_loop),
    _UNROLLING,
)


@rule(Scan, always=True)
def lower_scan(scope: Scope, node: Apply, *inputs: Value) -> list[Value]:
    """Run the loop passes on the Scan `node`, and return its outputs."""
    # 1. Reorder the whole nest. The result is None for a Scan that this pass has emitted.
    reordered = lower_reordered_nest(scope, node, inputs)
    if isinstance(reordered, list):
        return reordered
    rejections: list[Rejection] = [] if reordered is None else [reordered]

    # 2. Trace the body at full capacity.
    body = LoopBody.from_inputs(scope, node, inputs)
    trip_count, capacity = _bound_trip_count(scope, body)
    if capacity == 0:
        row_shapes = outputs.infer_row_shapes(scope, body)
        return outputs.make_empty_outputs(body, inputs, row_shapes)
    trace = lambda: _trace_full_body(scope, body, capacity)
    full_body = geometric_unrolling.trace_or_unroll(scope, body, trip_count, trace)
    if isinstance(full_body, list):
        return full_body
    if full_body.subtrace.values is None:
        emission.fail_in_first_iteration(scope, full_body, trip_count)
        return outputs.make_empty_outputs(body, inputs, {})
    if limit := growth.speculate_trip_count(scope, full_body):
        full_body = _trace_full_body(scope, body, limit.capacity)

    # 3. Analyze the trace.
    is_predicable = predication.predicate_body(scope, full_body) is not None
    loop = summarize_loop(scope, full_body, trip_count, is_predicable)
    is_small = loop.is_small(scope.target.costs)
    if loop.lengths and not (loop.is_inner or loop.exits_early or is_small):
        scope.planner.prefer_constants(trip_count, *loop.lengths)

    # 4. Apply the first of `TRANSFORMATIONS` that is legal and profitable.
    emitted = _apply_best_transformation(scope, full_body, loop, rejections)
    decision = LoopDecision(scope.path, emitted.plan, tuple(rejections))
    scope.trace_info.loops.append(decision)
    if _logger.isEnabledFor(logging.DEBUG):
        lines = "\n  ".join(decision.format_lines())
        _logger.debug("%s\n  %s\n  %s", format_location(scope.path), loop, lines)

    # 5. Emit the control flow, and assemble the outputs.
    trip_limit = None
    if isinstance(emitted.plan, Sequential | Switched | Resized) and not limit:
        trip_limit = trip_limits.speculate_trip_limit(scope, loop)
    count = minimum(trip_count, trip_limit.capacity) if trip_limit else trip_count
    state, stacks = emission.run_loop(scope, full_body, emitted, count)
    if trip_limit:
        trip_limit.report_overflow(scope, state, trip_count)
    if limit:
        limit.report_required_capacity(scope, state, trip_count)
    return outputs.assemble_outputs(
        scope, full_body, emitted, state, stacks, trip_count
    )


def _bound_trip_count(scope: Scope, body: LoopBody) -> tuple[Size, int]:
    """Check the trip count of `body` against its sequences, and return it with its capacity."""
    count = body.trip_count
    message = f"Scan was asked to run for negative number of step {count}"
    scope.require(less_equal(0, count), IndexError(message))
    errors: dict[int, ValueError] = {}
    requirement = f"the Scan's required number of steps is {count}"
    for k, x in enumerate(body.sequences):
        error = ValueError(f"Sequence {k} has shape {x.lengths} but {requirement}")
        scope.require(less_equal(count, x.lengths[0]), error)
        errors.setdefault(x.capacities[0], error)

    keeps_all_rows = any(not isinstance(x.kept_rows, int) for x in body.recorded)
    is_bounded = isinstance(count, int) or body.sequences
    if not (is_bounded or keeps_all_rows or scope.target.may_differentiate):
        # No array has a row for each iteration.
        return count, INT64.high
    shortest = min(errors, default=None)
    count, capacity = scope.room(count, shortest)[:2]
    if shortest is not None and capacity > shortest:
        raise errors[shortest]
    return count, capacity


def _trace_full_body(scope: Scope, body: LoopBody, capacity: int) -> TracedBody:
    variant = BodyVariant.from_body(scope, body, capacity)
    return bound_induction_variables(scope, variant).trace_to_fixpoint(scope)


def _apply_best_transformation(
    scope: Scope, full_body: TracedBody, loop: LoopSummary, rejections: list[Rejection]
) -> emission.EmittedLoop:
    """Return the loop as the first accepted transformation emits it, or else as written.

    Append to `rejections` why each earlier transformation was rejected.
    """
    transformations, hoists = TRANSFORMATIONS, loop.may_hoist
    if reason := _find_common_obstacle(loop, scope.target):
        rejections.append(Rejection("single-loop transformations", reason))
        # An outer loop repeats a small loop, and so repays unrolling it.
        transformations, hoists = (_UNROLLING,), False
    for plan_loop, emit_loop in transformations:
        result = plan_loop(loop, scope.target)
        if isinstance(result, LoopPlan):
            emitted = emit_loop(scope, full_body, loop, result)
            if isinstance(emitted, emission.EmittedLoop):
                return emitted
            result = emitted
        if result is not None:
            rejections.append(result)
    if not reason:
        switched = computed_classes.emit_computed_classes(scope, full_body, loop)
        if isinstance(switched, emission.EmittedLoop):
            return switched
        rejections += [switched] if switched else []
    return hoisting.emit_sequential_loop(scope, full_body, hoists)


def _find_common_obstacle(loop: LoopSummary, target: Target) -> str | None:
    """Return the reason that rules out every transformation but unrolling of `loop`, if there is one."""
    if loop.effectful_ops:
        return f"the host Op {loop.effectful_ops[0]} may have side effects"
    if loop.max_trip_count <= 1:
        return "the loop has at most one iteration"
    if loop.is_small(costs := target.costs):
        return (
            f"the trip count {loop.max_trip_count} is below {costs.min_trip_count}, "
            f"and the work {loop.work} is below {costs.min_loop_work}"
        )
    return None
