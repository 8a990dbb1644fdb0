"""Running the iterations of a traced body one after another."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pytensor.bounds import Size, is_enumerable
from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.core.errors import format_location
from pytensor.link.jax.core.padded import Array
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.status import OVERFLOW, Status
from pytensor.link.jax.core.subtraces import resize_tree
from pytensor.link.jax.cost_model import loops as thresholds
from pytensor.link.jax.cost_model.gradients import should_recompute_iteration
from pytensor.link.jax.jaxpr_passes import dataflow
from pytensor.link.jax.jaxpr_passes.materialization import materialize_slices
from pytensor.link.jax.kernels.primitive import call_loop
from pytensor.link.jax.loops.codegen.early_exit import ScanFunction, scan_while
from pytensor.link.jax.loops.codegen.traced_body import TracedBody, is_mostly_active


class LoopState(NamedTuple):
    """Everything that passes from one iteration, or segment, to the next."""

    #: The number of iterations that have run.
    counter: Array
    carry: list[PyTree]
    #: For each recorded output, its ring buffer, or None if all its rows are stacked.
    rings: list[PyTree]
    #: Whether the exit condition has held, or None if the loop has none.
    has_exited: Array | None
    status: Status

    def is_active(self, trip_count: Array | int) -> Array:
        """Return whether another iteration runs, in a loop of at most `trip_count`."""
        is_below = self.counter < trip_count
        return is_below if self.has_exited is None else is_below & ~self.has_exited


#: The state after some iterations, and for each recorded output their rows, or None for a ring.
type LoopResult = tuple[LoopState, list[PyTree]]
#: Whether a loop continues, given its state and the index of the next row.
type ContinuePredicate = Callable[[LoopState, Array], Array]


def allocate_stacks(shapes: PyTree, row_count: int) -> PyTree:
    return jax.tree.map(lambda s: jnp.zeros((row_count, *s.shape), s.dtype), shapes)


_read_row = partial(
    lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False
)


def _store_rows(stacks: PyTree, rows: PyTree, counter: Array) -> PyTree:
    """Return `stacks`, with `rows` at the index `counter` modulo their length."""

    def store_row(stack: Array, row: Array) -> Array:
        row = resize_tree(row, jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype))
        if len(stack) == 1:
            return row[None]
        # `counter` is not negative, so the remainder needs no correction of its sign.
        index = lax.rem(counter, len(stack))
        return lax.dynamic_update_index_in_dim(
            stack, row, index, 0, allow_negative_indices=False
        )

    return jax.tree.map(store_row, stacks, rows)


def run_iteration(
    traced: TracedBody, state: LoopState, rows: PyTree, counter: Array | None = None
) -> LoopResult:
    """Run the iteration `counter`, by default the next, on `state` and its input `rows`."""
    counter = state.counter if counter is None else counter
    results, status = traced.subtrace(counter, rows, state.carry)
    carry = [spec.pack_state(flat) for spec, flat in zip(traced.carries, results)]
    has_exited = results[-1].data != 0 if traced.body.exits_early else None
    pairs = list(zip(state.rings, traced.select_recorded(results), strict=True))
    rings = [ring and _store_rows(ring, row, counter) for ring, row in pairs]
    status = state.status.merge_later(status)
    state = LoopState(counter + 1, carry, rings, has_exited, status)
    return state, [row if ring is None else None for ring, row in pairs]


def get_stacked_shapes(traced: TracedBody, state: LoopState) -> list[PyTree]:
    """Return the shapes of the rows that `run_iteration` returns."""
    pairs = zip(traced.recorded_shapes, state.rings, strict=True)
    return [shape if ring is None else None for shape, ring in pairs]


def run_sequentially(
    traced: TracedBody, scope: Scope, trip_count: Size, state: LoopState
) -> LoopResult:
    """Run the iterations of `traced` that are below `trip_count`, starting from `state`."""
    first, stop, target = traced.iterations.start, traced.iterations.stop, scope.target
    if target.costs.is_cpu and not target.may_differentiate:
        jaxpr = materialize_slices(
            traced.subtrace.jaxpr,
            len(jax.tree.leaves(traced.carry_shapes)),
            thresholds.MIN_MATERIALIZED_PAD_SIZE,
            thresholds.MIN_MATERIALIZED_SLICE_SIZE,
            thresholds.MIN_MATERIALIZED_SLICE_REUSE,
        )
        traced = traced.replace_jaxpr(jaxpr)
    step: Callable[..., LoopResult] = partial(run_iteration, traced)
    has_masks = traced.variant.classes or traced.info.requests
    if target.may_differentiate and has_masks and not traced.info.host_paths:
        # `jax.grad` would save each iteration's masks, and every class's intermediates.
        policy = _has_float_operand if _should_save_residuals(scope, traced) else None
        step = jax.checkpoint(step, prevent_cse=False, policy=policy)
    elif target.limits_residuals and not traced.info.host_paths:
        jaxpr, carry = traced.subtrace.jaxpr, traced.carry_shapes
        if should_recompute_iteration(jaxpr, carry, stop - first):
            step = jax.checkpoint(step, prevent_cse=False)

    rows, exits_early = traced.make_rows(state.carry), traced.body.exits_early
    run = partial(
        call_loop, max_trip_count=stop - first, location=format_location(scope.path)
    )
    is_counted = isinstance(trip_count, int) and not exits_early
    if is_counted and not needs_error_exit(scope, traced, state):
        return run(partial(lax.scan, step, state, rows, length=stop - first))

    limit = jnp.minimum(scope.value(trip_count), stop)
    shapes = get_stacked_shapes(traced, state)
    if not target.may_differentiate:
        has_no_error = make_error_predicate(scope, traced)
        continues = lambda state, k: state.is_active(limit) & has_no_error(state, k)
        stacks = allocate_stacks(shapes, stop - first)
        return run(partial(run_while_loop, continues, step, state, rows, stacks))

    def is_active(state: LoopState) -> Array:
        code = state.status.code
        return state.is_active(limit) & (code is None or code == 0)

    # A batch of loops runs for as long as its longest.
    is_sparse = is_enumerable(trip_count) and not scope.is_batched
    is_sparse = is_sparse and not is_mostly_active(trip_count, stop)
    # Without reruns, the capacity of a length from the data is only a bound.
    is_sparse |= scope.is_batched and not (
        target.can_rerun or is_enumerable(trip_count)
    )
    # The gradient recomputes a group of iterations, with any host callback in it.
    may_be_short = (exits_early or is_sparse) and not traced.info.host_paths
    # Under `jax.vmap`, `state.counter` may be batched, while these counters are not.
    inputs = rows, jnp.arange(first, stop)
    run_at_counter = lambda state, item: step(state, *item)
    arguments = is_active, run_at_counter, state, inputs, shapes, may_be_short
    return run(partial(scan_while, *arguments))


def _has_float_operand(primitive: object, *operands: Array, **params: object) -> bool:
    return any(jnp.issubdtype(x.dtype, jnp.inexact) for x in operands)


def _should_save_residuals(scope: Scope, traced: TracedBody) -> bool:
    """Return whether `jax.grad` should save an iteration's arrays instead of recomputing them."""
    equations = dataflow.find_live_equations(traced.subtrace.jaxpr)
    largest = dataflow.find_largest_result_size(equations)
    carry_size = sum(leaf.size for leaf in jax.tree.leaves(traced.carry_shapes))
    limit = carry_size // thresholds.MIN_CARRY_TO_RESIDUAL_RATIO
    limit = max(limit, scope.target.costs.max_saved_residual)
    return not traced.variant.classes and largest <= limit


def _has_while_loop(traced: TracedBody) -> bool:
    equations = dataflow.walk_equations(traced.subtrace.jaxpr.eqns)
    return any(equation.primitive.name == "while" for equation in equations)


def needs_error_exit(scope: Scope, traced: TracedBody, state: LoopState) -> bool:
    """Return whether a loop with a static trip count must exit once a check has failed."""
    if traced.info.host_paths:
        # A host Op must not be called with the invalid values that a failure leaves.
        return True
    # Neither `jax.grad` nor a batch can exit a loop early.
    if scope.target.may_differentiate or scope.is_batched:
        return False
    costs = scope.target.costs
    iteration_work = max(traced.estimate_work(costs), costs.kernel_launch_work)
    work = len(traced.iterations) * iteration_work
    if work <= costs.max_unchecked_work and not _has_while_loop(traced):
        return False
    has_checks = bool(jax.tree.leaves(state.status))
    return has_checks or scope.status_builder.get_failure_code() is not None


def can_look_ahead(traced: TracedBody) -> bool:
    """Return whether iterations may run on the invalid values that an overflow leaves."""
    may_hang = traced.body.exits_early or _has_while_loop(traced)
    return not (may_hang or traced.info.host_paths)


def make_error_predicate(scope: Scope, traced: TracedBody) -> ContinuePredicate:
    """Return ``has_no_error(state, k)``, which is false once a check has failed.

    After a capacity overflow it stays true while `k` is below `MAX_LOOK_AHEAD`, to measure the
    required capacity. It does not if `traced` has a host callback, or if it has an exit
    condition or a while loop, which might never end on invalid values.
    """
    earlier_code = scope.status_builder.get_failure_code()
    look_ahead = thresholds.MAX_LOOK_AHEAD if can_look_ahead(traced) else 0

    def has_no_error(state: LoopState, k: Array) -> Array:
        is_valid: PyTree = earlier_code is None or earlier_code == 0
        status = state.status.apply_speculation_failures(scope.planner.speculated_sites)
        if (code := status.code) is not None:
            is_valid &= (code == 0) | ((code == OVERFLOW) & (k < look_ahead))
        return is_valid

    return has_no_error


def run_while_loop(
    continues: ContinuePredicate,
    step: ScanFunction,
    state: LoopState,
    rows: PyTree,
    stacks: PyTree,
    first_row: Array | int = 0,
) -> LoopResult:
    """Like `lax.scan` of `step` into `stacks`, from `first_row` and while `continues` holds."""

    def run_row(carry: PyTree) -> PyTree:
        state, stacks, k = carry
        state, results = step(state, jax.tree.map(lambda x: _read_row(x, k), rows))
        return state, _store_rows(stacks, results, k), k + 1

    carry = state, stacks, jnp.asarray(first_row, int)
    return lax.while_loop(lambda c: continues(c[0], c[2]), run_row, carry)[:2]
