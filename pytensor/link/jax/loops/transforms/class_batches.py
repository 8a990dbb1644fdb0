"""Batches for size classes whose members are known only at run time.

It requires independent iterations, and lengths that are known before the body runs::

    for a, b in groups:             for limit in 16, 64, 256:
        filter(x[a:b])      ->          for batch in batches(groups with b - a in that class):
                                            vmap(filter)(batch)  # capacity `limit`

The number of batches is a run-time value, so `jax.grad` cannot differentiate the result.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from pytensor.bounds import Size
from pytensor.link.jax.arrays import Array, PyTree
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.subtraces import resize_tree
from pytensor.link.jax.core.trace_info import Rejection, SizeClasses
from pytensor.link.jax.cost_model.batching import limit_class_batch
from pytensor.link.jax.loops.analysis.summary import LoopSummary
from pytensor.link.jax.loops.codegen import emission, sequential
from pytensor.link.jax.loops.codegen.sequential import LoopResult, LoopState
from pytensor.link.jax.loops.codegen.traced_body import TracedBody
from pytensor.link.jax.loops.plans import PartitionedByClass
from pytensor.link.jax.loops.transforms import vectorization


def emit_partitioned_loop(
    scope: Scope, full_body: TracedBody, loop: LoopSummary, plan: PartitionedByClass
) -> emission.EmittedLoop | Rejection:
    arguments = full_body.body, full_body.carries, full_body.counter
    proxies = vectorization.make_proxies(full_body, loop)
    bodies, sizes = [], []
    # The class with the full capacity is the most likely to rule out `plan`.
    for limits in reversed(plan.classes.limits):
        classes = SizeClasses(0, [limits])
        variant = vectorization.BatchedVariant(*arguments, proxies, classes=classes)
        traced = variant.trace_body(scope)
        rejection = emission.verify_trace(scope, plan, traced)
        size = rejection or vectorization.choose_batch_size(traced, plan)
        if isinstance(size, Rejection):
            return size
        bodies.append(traced)
        sizes.append(limit_class_batch(size, loop.max_trip_count, scope.target.costs))
    runner = partial(_run_classes, full_body, plan.classes, bodies[::-1], sizes[::-1])
    return emission.EmittedLoop(plan, bodies, [runner])


def _evaluate_cases(scope: Scope, full_body: TracedBody, case: Size) -> Array:
    """Return the value of `case` in each iteration of `full_body`."""

    def evaluate_case(counter: Array) -> Array:
        child = scope.make_child(is_loop_body=True)
        child.bind_symbol(full_body.counter, counter)
        return jnp.asarray(child.value(case), "int32")

    return jax.vmap(evaluate_case)(jnp.arange(len(full_body.iterations)))


def _run_classes(
    full_body: TracedBody,
    classes: SizeClasses,
    bodies: Sequence[TracedBody],
    sizes: Sequence[int],
    scope: Scope,
    trip_count: Size,
    state: LoopState,
) -> LoopResult:
    """Run each of `bodies` on the iterations in its class, in batches of its item of `sizes`."""
    total, shapes = len(full_body.iterations), full_body.recorded_shapes
    is_due = jnp.arange(total) < scope.value(trip_count)
    if (earlier_code := scope.status_builder.get_failure_code()) is not None:
        is_due &= earlier_code == 0
    cases = jnp.where(is_due, _evaluate_cases(scope, full_body, classes.case), -1)
    is_member = cases == jnp.arange(len(bodies))[:, None]
    ranks = jnp.cumsum(is_member, axis=1, dtype="int32")
    counts = ranks[:, -1]
    starts = counts.cumsum() - counts
    # A counting sort, in which the iterations of a class keep their order.
    positions = jnp.where(is_member, starts[:, None] + ranks, 0).sum(0) - 1
    order = (
        jnp.zeros(total + max(sizes), int)
        .at[positions]
        .set(jnp.arange(total), mode="drop", wrap_negative_indices=False)
    )
    rows = full_body.make_rows(state.carry)

    def run_class(case: int, state: LoopState, stacks: PyTree) -> LoopResult:
        traced, size, stop = bodies[case], sizes[case], starts[case] + counts[case]

        def has_next_batch(carry: PyTree) -> Array:
            start, state, _ = carry
            code = state.status.code
            is_reached = code is None or (code <= 0) | (order[start] < state.counter)
            return (start < stop) & is_reached

        def run_next_batch(carry: PyTree) -> PyTree:
            start, state, stacks = carry
            active = start + jnp.arange(size) < stop
            members = lax.dynamic_slice_in_dim(order, start, size)
            members = jnp.where(active, members, members[0])
            batch = jax.tree.map(lambda x: x.at[members].get(mode="clip"), rows)
            next_carry, recorded, statuses = vectorization.run_batch(
                traced, members, batch, state.carry, active, is_partial=True
            )
            recorded = (
                jax.vmap(lambda x: resize_tree(x, shapes))(recorded) if shapes else []
            )
            indices = jnp.where(active, members, total)
            store_rows = lambda x, new: x.at[indices].set(new, mode="drop")
            state = vectorization.merge_unordered(state, statuses, members)
            stacks = jax.tree.map(store_rows, stacks, recorded)
            return start + size, state._replace(carry=next_carry), stacks

        carry = starts[case], state, stacks
        return lax.while_loop(has_next_batch, run_next_batch, carry)[1:]

    stacks = sequential.allocate_stacks(shapes, total)
    for case in range(len(bodies)):
        state, stacks = run_class(case, state, stacks)
    return state, stacks
