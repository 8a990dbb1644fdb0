"""Vectorization: independent iterations run in batches, under `jax.vmap`.

It requires that no state is `StateDependence.CARRIED`::

    for t in range(n):                        for ts in batches(range(n)):
        y[t] = f(x[:t])               ->          y[ts] = vmap(lambda t: f(x[:t]))(ts)
        total += g(x[t:])                         total += vmap(lambda t: g(x[t:]))(ts).sum(0)

The emitter rejects it if the trace shows an iteration so large that a loop is no slower.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var, jaxprs_in_params

from pytensor.bounds import Size
from pytensor.graph.fg import AbstractFunctionGraph
from pytensor.graph.op import HasInnerGraph
from pytensor.link.jax.arrays import Array, PyTree
from pytensor.link.jax.core.errors import format_location
from pytensor.link.jax.core.masked_execution import MaskedEvaluator
from pytensor.link.jax.core.padded import Padded, Value, align_to_axis, resize_array
from pytensor.link.jax.core.planner import MAX_BOUND
from pytensor.link.jax.core.registry import has_foreign_lowering
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.status import Status
from pytensor.link.jax.core.target import Target
from pytensor.link.jax.core.trace_info import Rejection
from pytensor.link.jax.cost_model import loops as thresholds
from pytensor.link.jax.cost_model.batching import (
    can_run_all_branches,
    is_batched_while_faster,
)
from pytensor.link.jax.jaxpr_passes import control_flow, dataflow
from pytensor.link.jax.loops.analysis.dependences import StateDependence
from pytensor.link.jax.loops.analysis.summary import LoopSummary
from pytensor.link.jax.loops.codegen import emission, sequential, traced_body
from pytensor.link.jax.loops.codegen.sequential import LoopResult, LoopState
from pytensor.link.jax.loops.codegen.traced_body import BodyVariant, TracedBody
from pytensor.link.jax.loops.plans import LoopPlan, Vectorized
from pytensor.link.jax.loops.transforms.segmentation import split_iterations
from pytensor.link.jax.loops.transforms.sliding_windows import extract_windows
from pytensor.link.jax.lowering.indexing.deferred_increments import DeferredIncrements
from pytensor.link.jax.lowering.indexing.proxies import TileUpdate


def find_vectorization_obstacle(loop: LoopSummary, target: Target) -> str | None:
    """Return why the iterations of `loop` cannot run as a batch, or None if they can."""
    count, capacity = loop.trip_count, loop.max_trip_count
    if loop.condition is not None:
        return f"the loop has an until condition: {format_location(loop.condition)}"
    for state in loop.states:
        if state.dependence is StateDependence.CARRIED:
            return f"{state.label} carries a dependence between iterations"
    if loop.has_ring_buffer:
        return "an output keeps only its last rows, in a ring buffer"
    if loop.has_jax_effects:
        return "the body has JAX effects"
    if capacity > MAX_BOUND:
        return f"the trip count {count} may exceed {MAX_BOUND}"
    if isinstance(count, int):
        return None
    # A batch also runs the inactive iterations.
    if loop.has_host_callback:
        return f"a host callback would run past the run-time trip count {count}"
    # The standalone lowering takes a capacity from a bound, which may be loose.
    may_be_sparse = loop.is_inner or target.may_differentiate
    if may_be_sparse and loop.work > target.costs.kernel_launch_work:
        if not traced_body.is_mostly_active(count, capacity):
            return f"the trip count {count} may be far below its capacity {capacity}"
    return None


def plan_vectorization(loop: LoopSummary, target: Target) -> Vectorized | Rejection:
    if reason := find_vectorization_obstacle(loop, target):
        return Rejection(Vectorized.name, reason)
    if isinstance(segments := split_iterations(loop, target), Rejection):
        return Vectorized([range(loop.max_trip_count)])
    return Vectorized(segments)


def emit_vectorized_loop(
    scope: Scope, full_body: TracedBody, loop: LoopSummary, plan: Vectorized
) -> emission.EmittedLoop | Rejection:
    body, carries = full_body.body, full_body.carries
    proxies = make_proxies(full_body, loop)
    counters = (traced_body.make_counter(scope, segment) for segment in plan.segments)
    variants = (BatchedVariant(body, carries, counter, proxies) for counter in counters)
    bodies = (variant.trace_body(scope) for variant in variants)
    return emit_batches(scope, full_body, plan, bodies)


def make_proxies(full_body: TracedBody, loop: LoopSummary) -> dict[int, Value]:
    """Return a proxy for each state whose indexed updates are deferred to the end of a batch."""
    types = {
        StateDependence.TILES: TileUpdate,
        StateDependence.INCREMENTS: DeferredIncrements,
    }
    return {
        k: types[state.dependence](full_body.carries[k].initial)
        for k, state in enumerate(loop.states)
        if state.dependence in types
    }


@dataclass(frozen=True, eq=False)
class BatchedVariant(BodyVariant):
    """The body for `jax.vmap`, which returns each iteration's contribution to the states."""

    #: See `make_proxies`. The other states are sums, and start from zeros in each iteration.
    proxies: Mapping[int, Value]

    def trace_body(self, scope: Scope) -> TracedBody:
        # A GPU would round the operands of a batch of products, but not those of a single one.
        with jax.default_matmul_precision("highest"):
            return super().trace_body(scope)

    def trace_iteration(self, scope: Scope, *inputs: PyTree) -> list[Value]:
        scope.is_batched = True
        return super().trace_iteration(scope, *inputs)

    def load_state(self, scope: Scope, k: int, carried: PyTree) -> Value:
        if k in self.proxies:
            return self.proxies[k]
        return Padded(jnp.zeros_like(carried.data), self.carries[k].initial.lengths)

    def is_active(self, counters: Array, trip_count: Array | int) -> Array:
        return counters < trip_count

    def get_source_iterations(self, counters: Array) -> Array | None:
        """Return the iterations that `counters` stand for, if they do not run in source order."""
        return None

    def get_max_iteration_size(self, target: Target, has_product: bool) -> float:
        """Return the largest array size in an iteration for which a loop is no faster."""
        # `jax.grad` saves all that a batch computes, while a loop can recompute it.
        limit = target.costs.max_batched_iteration
        is_saved = target.may_differentiate and not has_product
        return min(limit, target.costs.max_saved_residual) if is_saved else limit


def emit_batches(
    scope: Scope, full_body: TracedBody, plan: LoopPlan, bodies: Iterable[TracedBody]
) -> emission.EmittedLoop | Rejection:
    """Choose the batch size of each of `bodies`, which trace a `BatchedVariant`, or reject `plan`."""

    def make_runner(traced: TracedBody) -> emission.LoopRunner | Rejection:
        size = choose_batch_size(traced, plan)
        if isinstance(size, Rejection):
            return size
        return partial(_run_batches, traced, size)

    return emission.collect_bodies(scope, full_body, plan, bodies, make_runner)


def _has_foreign_node(fgraph: AbstractFunctionGraph) -> bool:
    return any(
        has_foreign_lowering(op := getattr(node.op, "core_op", node.op))
        or (isinstance(op, HasInnerGraph) and _has_foreign_node(op.fgraph))
        for node in fgraph.apply_nodes
    )


def _supports_vmap(traced: TracedBody) -> bool:
    """Return whether every primitive and callback in `traced` has a batching rule."""
    inputs = sequential.allocate_stacks(traced.variant.get_input_shapes(), 2)
    try:
        jax.eval_shape(
            jax.vmap(traced.subtrace, (0, 0, None)), *inputs, traced.carry_shapes
        )
    except NotImplementedError:
        return False
    return True


def _find_divergence_obstacle(traced: TracedBody, inputs: Sequence[Var]) -> str | None:
    """Return why the loops and branches in `traced` that depend on `inputs` forbid a batch."""
    jaxpr, costs = traced.subtrace.jaxpr, traced.subtrace.scope.target.costs
    varying = dataflow.find_dependents(jaxpr.eqns, inputs)
    has_callback = bool(traced.info.host_paths) or dataflow.has_callback(jaxpr)
    if has_callback and control_flow.has_control_flow(jaxpr.eqns):
        return "a host callback would run in an inactive iteration or branch"
    for equation in jaxpr.eqns:
        params, operands = equation.params, equation.invars
        if equation.primitive.name == "loop_kernel":
            # A marked while loop is the last equation of its jaxpr.
            equation = params["call_jaxpr"].eqns[-1]
            params = equation.params
        if control_flow.is_conditional(equation):
            is_divergent = bool(dataflow.filter_variables(operands[:1]) & varying)
            if is_divergent and not can_run_all_branches(params["branches"], costs):
                return "an expensive branch in the body depends on the iteration"
        elif equation.primitive.name == "while":
            is_divergent = bool(dataflow.filter_variables(operands) & varying)
            if is_divergent and not is_batched_while_faster(
                params["body_jaxpr"], costs
            ):
                return "a while loop in the body is no faster as a batch on a CPU"
    return None


def _estimate_batched_size(equations: dataflow.Equations, inputs: Sequence[Var]) -> int:
    """Return the size of the largest array that a batch holds for each iteration."""
    varying = dataflow.find_dependents(equations, inputs)
    sizes = [1]
    for equation in (e for e in equations if not varying.isdisjoint(e.outvars)):
        sizes += map(dataflow.count_atom_elements, equation.outvars)
        is_loop = equation.primitive.name in ("scan", "while")
        for inner in jaxprs_in_params(equation.params):
            # A call's or a branch's arguments are the last operands. A loop mixes its own.
            pairs = zip(inner.invars[::-1], equation.invars[::-1])
            inner_inputs = [
                v
                for v, x in pairs
                if is_loop or varying & dataflow.filter_variables([x])
            ]
            sizes.append(_estimate_batched_size(inner.eqns, inner_inputs))
    return max(sizes)


def choose_batch_size(traced: TracedBody, plan: LoopPlan) -> int | Rejection:
    """Return the most iterations to run at once, or reject `plan` if a loop is faster."""
    variant, target = cast(BatchedVariant, traced.variant), traced.subtrace.scope.target
    costs, reject = target.costs, partial(Rejection, plan.name)
    jaxpr, min_size = traced.subtrace.jaxpr, costs.min_shared_operand
    equations = dataflow.find_live_equations(jaxpr)
    inputs = jaxpr.invars[: len(jax.tree.leaves(variant.get_input_shapes()))]
    if reason := _find_divergence_obstacle(traced, inputs):
        return reject(reason)
    if _has_foreign_node(traced.body.fgraph) and not _supports_vmap(traced):
        return reject("jax.vmap rejects another library's lowering")
    size = _estimate_batched_size(equations, inputs)
    values = traced.subtrace.values or ()
    increments = [x for x in values if isinstance(x, DeferredIncrements)]
    products = dataflow.find_shared_products(equations, inputs, min_size)
    has_product = bool(products) or any(x.has_outer_product for x in increments)
    if increments and not costs.scatters_in_parallel:
        scattered = sum(x.scatter_size for x in increments)
        scatter_work = thresholds.MIN_WORK_PER_SCATTERED_ELEMENT * scattered
        if not has_product or scatter_work > size:
            return reject(f"no product outweighs the scatter of {scattered} elements")
    for k, spec in enumerate(variant.carries):
        is_large = prod(spec.capacities) > costs.kernel_launch_work
        if k not in variant.proxies and is_large and not has_product:
            # A loop accumulates the terms without storing them.
            return reject(f"a batch would store {spec.capacities} terms of state {k}")

    proxies = variant.proxies.values()
    tiled = [x.base.data.size for x in proxies if isinstance(x, TileUpdate)]
    # Each batch passes over the whole state, which only its inner loops outweigh.
    if tiled and not (
        max(tiled) <= costs.max_batch_work and control_flow.has_loop(equations)
    ):
        limit = thresholds.MAX_BATCH_TO_OPERAND_RATIO * max(tiled)
        limit = max(limit, costs.max_batch_work)
        if (work := size * len(traced.iterations)) > limit:
            return reject(f"the work {work} of one batch of tiles is above {limit}")
        return len(traced.iterations)
    if size > (max_size := variant.get_max_iteration_size(target, has_product)):
        return reject(f"an iteration computes {size} elements, more than {max_size}")
    factor = costs.gradient_batch_factor if target.may_differentiate else 1
    return max(int(costs.max_batch_work * factor // size), 1)


def run_batch(
    traced: TracedBody,
    counters: Array,
    rows: PyTree,
    carry: list[PyTree],
    active: Array | None,
    is_partial: bool,
) -> tuple[list[PyTree], list[PyTree], Status]:
    """Run the iterations `counters` that are `active`, or all if that is None.

    Return the next `carry`, and the recorded rows and the status of each iteration. Unless
    `is_partial`, the inactive iterations must repeat an active one.
    """
    variant, subtrace = cast(BatchedVariant, traced.variant), traced.subtrace
    mask = jnp.ones(len(counters), bool) if active is None else active

    def run_instance(is_active: Array, *inputs: PyTree) -> tuple[PyTree, Status]:
        evaluator = MaskedEvaluator(subtrace.scope.target, is_active, is_partial)
        return subtrace.replay_masked(evaluator, inputs, carry)

    def update_state(k: int, data: Array, batch: PyTree) -> Array:
        assert subtrace.values is not None
        if k in variant.proxies:
            return subtrace.values[k].apply_batch(data, batch, mask)
        terms = resize_array(batch.data, (len(mask), *data.shape))
        where = None if active is None else align_to_axis(active, 0, terms.ndim)
        return data + jnp.sum(terms, 0, dtype=data.dtype, where=where)

    results, statuses = jax.vmap(run_instance)(mask, counters, rows)
    carry = [
        old._replace(data=update_state(k, old.data, results[k]))
        for k, old in enumerate(carry)
    ]
    return carry, traced.select_recorded(results), statuses.clear_unless(active)


def merge_unordered(state: LoopState, statuses: Status, iterations: Array) -> LoopState:
    """Return `state` with the `statuses` of the ascending `iterations`, which ran out of order.

    After a failure, ``state.counter`` is the first failed iteration, where the source loop stops.
    """
    batch = statuses.reduce_batch()
    status = state.status.merge_later(batch)
    if batch.code is None or status.code is None:
        return state._replace(status=status)
    failed = iterations[jnp.argmax(statuses.code != 0)]
    is_first = (batch.code != 0) & ((state.status.code == 0) | (failed < state.counter))
    status = replace(status, code=jnp.where(is_first, batch.code, status.code))
    counter = jnp.where(is_first, failed, state.counter)
    return state._replace(counter=counter, status=status)


def _run_batches(
    traced: TracedBody, max_size: int, scope: Scope, trip_count: Size, state: LoopState
) -> LoopResult:
    """Run the iterations of `traced` in equal batches, and apply each batch to the states."""
    variant, total = cast(BatchedVariant, traced.variant), len(traced.iterations)
    first, stop = traced.iterations.start, traced.iterations.stop
    batch_count = -(-total // max_size)
    size = -(-total // batch_count)
    # The last batch is padded with inactive repeats of the last iteration.
    padding = batch_count * size - total

    def split_rows(x: Array) -> Array:
        if padding:
            x = jnp.concatenate([x, jnp.repeat(x[-1:], padding, axis=0)])
        return x.reshape(batch_count, size, *x.shape[1:])

    rows = jax.tree.map(split_rows, traced.make_rows(state.carry))
    limit = scope.value(trip_count)
    windows = extract_windows(traced) if size > 1 else None
    is_static = isinstance(trip_count, int)
    is_complete = is_static and bool(variant.is_active(np.array(stop - 1), limit))

    def run_next_batch(state: LoopState, batch: PyTree) -> LoopResult:
        index, rows = batch
        counters, active = first + index * size + jnp.arange(size), None
        if padding or not is_complete:
            active = variant.is_active(counters, limit) & (counters < stop)
            counters = jnp.minimum(counters, stop - 1)
        if windows:
            rows = windows.read_batch(counters[0], rows, state.carry, size)
        carry, recorded, statuses = run_batch(
            windows.traced if windows else traced,
            counters,
            rows,
            state.carry,
            active,
            not is_complete,
        )
        state = state._replace(carry=carry)
        if (iterations := variant.get_source_iterations(counters)) is not None:
            return merge_unordered(state, statuses, iterations), recorded
        status = state.status.merge_later(statuses.reduce_batch())
        return state._replace(counter=counters[-1] + 1, status=status), recorded

    batches = jnp.arange(batch_count), rows
    # A single batch is skipped only after an earlier failure, on which its loops might hang.
    may_have_failed = (
        first > 0 or variant.get_source_iterations(np.array(0)) is not None
    )
    may_have_failed |= scope.status_builder.get_failure_code() is not None
    has_loop = control_flow.has_loop(traced.subtrace.jaxpr.eqns)
    may_be_long = batch_count > 1 or (has_loop and may_have_failed)
    if may_be_long and sequential.needs_error_exit(scope, traced, state):
        stacks = sequential.allocate_stacks(traced.recorded_shapes, size)
        stacks = sequential.allocate_stacks(stacks, batch_count)
        has_no_error = sequential.make_error_predicate(scope, traced)

        def continues(state: LoopState, k: Array) -> Array:
            if (iteration := variant.get_source_iterations(k * size)) is not None:
                # An iteration before the one that has failed may fail too.
                status = state.status.clear_unless(state.counter < iteration)
                state = state._replace(status=status)
            return (k < batch_count) & has_no_error(state, k)

        state, stacks = sequential.run_while_loop(
            continues, run_next_batch, state, batches, stacks
        )
    elif batch_count == 1:
        return run_next_batch(state, jax.tree.map(lambda x: x[0], batches))
    else:
        state, stacks = lax.scan(run_next_batch, state, batches)
    merge_batches = lambda x: x.reshape(total + padding, *x.shape[2:])[:total]
    return state, jax.tree.map(merge_batches, stacks)
