"""Collecting the traced bodies of a plan, and running them in order."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pytensor.bounds import Size, less
from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.status import Status
from pytensor.link.jax.core.trace_info import Rejection
from pytensor.link.jax.loops.codegen import sequential
from pytensor.link.jax.loops.codegen.growth import scale_required_capacities
from pytensor.link.jax.loops.codegen.reverse import run_reversibly
from pytensor.link.jax.loops.codegen.sequential import LoopResult, LoopState
from pytensor.link.jax.loops.codegen.traced_body import TracedBody
from pytensor.link.jax.loops.plans import LoopPlan, VectorizedByClass


#: Emits the control flow for some iterations, given the trip count and the state before them.
type LoopRunner = Callable[[Scope, Size, LoopState], LoopResult]


class EmittedLoop(NamedTuple):
    """The traced `bodies` of a `plan`, and the `runners` that execute them, in order."""

    plan: LoopPlan
    bodies: list[TracedBody]
    runners: list[LoopRunner]


def make_sequential_runner(traced: TracedBody) -> LoopRunner:
    return partial(sequential.run_sequentially, traced)


def verify_trace(scope: Scope, plan: LoopPlan, traced: TracedBody) -> Rejection | None:
    """Reject `plan` unless `traced` was traced to its end, with states that fit its carries."""
    if traced.subtrace.values is None:
        reason = f"tracing the body raised {traced.subtrace.scope.error!r}"
        return Rejection(plan.name, reason)
    if traced.widen_carries(scope) is not None:
        return Rejection(plan.name, "a state changes shape in the transformed body")
    return None


def collect_bodies(
    scope: Scope,
    full_body: TracedBody,
    plan: LoopPlan,
    bodies: Iterable[TracedBody],
    make_runner: Callable[[TracedBody], LoopRunner | Rejection],
) -> EmittedLoop | Rejection:
    """Verify each of `bodies` and make its runner, or return the first rejection.

    `bodies` should trace lazily, since an early one may rule out `plan`.
    """
    accepted: list[TracedBody] = []
    runners: list[LoopRunner] = []
    is_consecutive = not isinstance(plan, VectorizedByClass)
    for traced in bodies:
        if traced.subtrace.values is None and accepted and is_consecutive:
            # All its iterations fail, as those past a table's end do, but they may never run.
            iterations = range(traced.iterations.start, full_body.iterations.stop)
            accepted.append(replace(full_body, iterations=iterations))
            runners.append(make_sequential_runner(accepted[-1]))
            break
        runner = verify_trace(scope, plan, traced) or make_runner(traced)
        if isinstance(runner, Rejection):
            return runner
        accepted.append(traced)
        runners.append(runner)
    return EmittedLoop(plan, accepted, runners)


def run_loop(
    scope: Scope, full_body: TracedBody, emitted: EmittedLoop, trip_count: Size
) -> tuple[LoopState, list[list[PyTree]]]:
    """Call the runners of `emitted`. Return the final state, and each runner's stacks."""
    outputs = list(zip(full_body.recorded_shapes, full_body.ring_sizes, strict=True))
    for shape, ring_size in outputs:
        row_count = ring_size or full_body.iterations.stop
        row_bytes = shape.data.size * shape.data.dtype.itemsize
        scope.planner.check_size(row_count * row_bytes, is_stored=True)
    state = LoopState(
        counter=jnp.zeros((), int),
        carry=full_body.variant.make_initial_carry(scope),
        rings=[n and sequential.allocate_stacks(shape, n) for shape, n in outputs],
        has_exited=jnp.zeros((), bool) if full_body.body.exits_early else None,
        status=Status.make_empty(*(x.subtrace.status for x in emitted.bodies)),
    )
    call_runners = partial(_call_runners, emitted.runners, trip_count, state)
    if scope.target.may_differentiate:
        state, stacks = run_reversibly(scope, call_runners)
    else:
        state, stacks = call_runners(scope)
    status = scale_required_capacities(full_body, state.status)
    scope.merge_children(status, *(traced.subtrace.scope for traced in emitted.bodies))
    return state, stacks


def _call_runners(
    runners: Iterable[LoopRunner], trip_count: Size, state: LoopState, scope: Scope
) -> tuple[LoopState, list[list[PyTree]]]:
    stacks = []
    for runner in runners:
        state, runner_stacks = runner(scope, trip_count, state)
        stacks.append(runner_stacks)
    return state, stacks


def fail_in_first_iteration(scope: Scope, traced: TracedBody, trip_count: Size) -> None:
    """Raise the error that tracing the body raised, only if `trip_count` is positive."""
    rows = jax.tree.map(lambda x: x[0], traced.body.slice_sequences(slice(1)))
    subtrace, counter = traced.subtrace, jnp.zeros((), int)
    _, status = subtrace(counter, rows, traced.variant.make_initial_carry(scope))
    status = status.clear_unless(scope.value(trip_count) > 0)
    scope.merge_children(status, subtrace.scope)
    if scope.guard_or_false(less(0, trip_count)):
        assert subtrace.scope.error is not None
        raise subtrace.scope.error
