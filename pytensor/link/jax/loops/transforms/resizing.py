"""Resizing: a state whose length depends on the data costs what its current length costs.

It requires a target that is not differentiated. There is one loop for each of several
capacities, which runs while its capacity is the smallest that holds the states::

    for t in range(n):                       while t < n:
        x = f(x)  # capacity 9000    ->          while t < n and len(x) > 3000: x = f(x)
                                                 while t < n and 1000 < len(x) <= 3000: ...

Where `predication` applies, each of those loops runs the predicated body.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
from jax import lax

from pytensor.bounds import Interval, Size, Symbol, compute_range, get_symbols
from pytensor.bounds.substitution import compute_range_given
from pytensor.link.jax.arrays import Array, PyTree
from pytensor.link.jax.core.padded import Padded, Value, replace_item, resize_array
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.subtraces import FlatPadded, resize_tree
from pytensor.link.jax.core.target import Target
from pytensor.link.jax.core.trace_info import Rejection
from pytensor.link.jax.cost_model import loops as thresholds
from pytensor.link.jax.loops.analysis.summary import LoopSummary
from pytensor.link.jax.loops.codegen import emission, sequential
from pytensor.link.jax.loops.codegen.carry import STATE_LENGTH_NAME, CarrySpec
from pytensor.link.jax.loops.codegen.sequential import LoopResult, LoopState
from pytensor.link.jax.loops.codegen.traced_body import BodyVariant, TracedBody
from pytensor.link.jax.loops.plans import Planned, Predicated, Resized
from pytensor.link.jax.loops.transforms.predication import predicate_body
from pytensor.link.jax.lowering.indexing.masks import find_flat_nonzero
from pytensor.link.jax.lowering.split_reduction import count_true


def _find_obstacle(loop: LoopSummary, target: Target) -> str | None:
    if target.may_differentiate:
        return "the program may be differentiated by JAX"
    return loop.find_retracing_obstacle()


def plan_resizing(loop: LoopSummary, target: Target) -> Planned[Resized]:
    """Return capacities up to the largest that a state can require."""
    costs, reject = target.costs, partial(Rejection, Resized.name)
    if not (varying := [state for state in loop.states if state.varying_capacity]):
        return None
    if reason := _find_obstacle(loop, target):
        return reject(reason)
    if loop.work < costs.min_segmented_work:
        return reject(f"the work {loop.work} is below {costs.min_segmented_work}")
    top, size = max(s.varying_capacity for s in varying), sum(s.size for s in varying)
    # Below the fixed cost of an iteration, a smaller capacity gains nothing.
    ratio = min(size / costs.kernel_launch_work, top, thresholds.MAX_RESIZING_RATIO)
    if ratio < thresholds.MIN_RESIZING_RATIO:
        return reject(f"the varying states have only {size} elements")
    count = costs.choose_segment_count(loop.node_count + thresholds.RESIZING_NODE_COUNT)
    exponents = np.linspace(1, 0, count) ** thresholds.RESIZING_SPACING_EXPONENT
    return Resized(np.unique(np.ceil(top / ratio**exponents).astype(int)).tolist())


def plan_predication(loop: LoopSummary, target: Target) -> Planned[Predicated]:
    """Return predicated loops at the capacities of `plan_resizing`, or else at the largest."""
    if (resized := plan_resizing(loop, target)) is None:
        return None
    if reason := _find_obstacle(loop, target):
        return Rejection(Predicated.name, reason)
    if not loop.is_predicable:
        labels = " and ".join(s.label for s in loop.states if s.varying_capacity)
        reason = f"the body does more than filter {labels} by one mask"
        return Rejection(Predicated.name, reason)
    top = max(state.varying_capacity for state in loop.states)
    return Predicated(resized.capacities if isinstance(resized, Resized) else [top])


def emit_resized_loops(
    scope: Scope, full_body: TracedBody, loop: LoopSummary, plan: Resized
) -> emission.EmittedLoop | Rejection:
    if loop.is_inner and any(
        map(partial(_extends_outer_state, scope), full_body.carries)
    ):
        # Each capacity of the outer loop would compile each of this one.
        return Rejection(plan.name, "the loop extends a state of an outer loop")
    if not isinstance(plan, Predicated):
        if (length := _estimate_min_length(scope, full_body)) > plan.capacities[-2]:
            return Rejection(plan.name, f"a state keeps at least {length} elements")
    trace_loop = (
        _trace_predicated_body if isinstance(plan, Predicated) else _trace_resized_body
    )
    loops = []
    for capacity in plan.capacities:
        loops.append(trace_loop(scope, full_body, capacity))
        if rejection := emission.verify_trace(scope, plan, loops[-1].traced):
            return rejection
    runner = partial(_run_resized_loops, loops)
    return emission.EmittedLoop(plan, [x.traced for x in loops], [runner])


def _estimate_min_length(scope: Scope, full_body: TracedBody) -> int:
    """Return the final length of the longest state, if each iteration loses what the first may."""
    estimate = 0
    for spec, state in zip(full_body.carries, full_body.subtrace.values or ()):
        for axis in spec.varying_axes:
            first = compute_range(spec.initial.lengths[axis]).low
            symbols = get_symbols(state.lengths[axis]) & scope.planner.state_lengths
            ranges = dict.fromkeys(symbols, Interval(first, first))
            loss = first - compute_range_given(state.lengths[axis], ranges).low
            estimate = max(estimate, first - max(loss, 0) * len(full_body.iterations))
    return estimate


def _extends_outer_state(scope: Scope, spec: CarrySpec) -> bool:
    """Return whether the state `spec` grows from a length that an outer loop varies."""
    lengths = [spec.initial.lengths[axis] for axis in spec.extrapolated_axes]
    return not get_symbols(*lengths).isdisjoint(scope.planner.state_lengths)


def _limit_capacities(spec: CarrySpec, limits: Sequence[int]) -> CarrySpec:
    """Return `spec`, with a capacity of at most ``limits[axis]`` along each varying axis."""
    capacities = [
        min(n, limits[axis]) if axis in spec.varying_axes else n
        for axis, n in enumerate(spec.capacities)
    ]
    return replace(spec, capacities=tuple(capacities))


def _reserve_growth(scope: Scope, spec: CarrySpec, full: CarrySpec) -> CarrySpec:
    """Return `spec` with spare capacity for one iteration's growth, which is then in place."""
    capacities, bounds = list(spec.capacities), []
    for bound in spec.growth_bounds:
        axis = bound.axis
        high = min(capacities[axis], full.capacities[axis] - bound.gain)
        capacities[axis] = high + bound.gain
        length = Symbol(STATE_LENGTH_NAME, Interval(0, high), scope.depth + 1)
        bounds.append(bound._replace(length=length))
    return replace(spec, capacities=tuple(capacities), growth_bounds=tuple(bounds))


def _compute_max_length(traced: TracedBody, carry: Sequence[PyTree]) -> Array:
    pairs = zip(traced.carries, carry, strict=True)
    lengths = (n for spec, flat in pairs if spec.varying_axes for n in flat.lengths)
    return reduce(jnp.maximum, lengths)


@dataclass(frozen=True)
class _ResizedLoop:
    """The loop for the iterations that start with no varying length above `capacity`."""

    full_body: TracedBody
    traced: TracedBody
    capacity: int

    def enter_loop(self, carry: Sequence[PyTree]) -> list[PyTree]:
        """Convert the `carry` of `full_body` to that of `traced`."""
        return [
            x._replace(data=resize_array(x.data, spec.capacities))
            if spec.varying_axes
            else x
            for spec, x in zip(self.traced.carries, carry, strict=True)
        ]

    def exit_loop(self, carry: Sequence[PyTree]) -> list[PyTree]:
        """Convert the `carry` of `traced` to that of `full_body`."""
        return resize_tree(carry, self.full_body.carry_shapes)

    def compute_length(self, carry: Sequence[PyTree]) -> Array:
        """Return the largest varying length in the `carry` of `traced`."""
        return _compute_max_length(self.traced, carry)

    def run_iteration(self, state: LoopState, rows: PyTree) -> LoopResult:
        carry = resize_tree(state.carry, self.traced.carry_shapes)
        return sequential.run_iteration(self.traced, state._replace(carry=carry), rows)


@dataclass(frozen=True, eq=False)
class _ResizedVariant(BodyVariant):
    """The body at a reduced capacity, which reports overflows of the `full_carries`."""

    full_carries: Sequence[CarrySpec]

    def evaluate_body(self, scope: Scope, *inputs: list[Value]) -> list[Value]:
        results = super().evaluate_body(scope, *inputs)
        for spec, state in zip(self.full_carries, results):
            spec.report_required_capacities(scope, state)
        return results


def _trace_resized_body(
    scope: Scope, full_body: TracedBody, capacity: int
) -> _ResizedLoop:
    body = full_body.body
    specs = [spec.assume_growth_bounds() for spec in full_body.carries]
    carries = [_limit_capacities(s, [capacity] * len(s.capacities)) for s in specs]
    carries = [_reserve_growth(scope, *pair) for pair in zip(carries, specs)]
    carries = [replace(spec, speculated_axes=()) for spec in carries]
    traced = _ResizedVariant(body, carries, full_body.counter, specs).trace_body(scope)
    # An iteration may leave a longer state than it received.
    outputs = list(carries)
    for k, (spec, state) in enumerate(zip(specs, traced.subtrace.values or ())):
        if spec.varying_axes:
            limits = [max(n, capacity) for n in state.capacities]
            outputs[k] = _limit_capacities(spec, limits)
    return _ResizedLoop(full_body, replace(traced, carries=outputs), capacity)


@dataclass(frozen=True)
class _PredicatedLoop(_ResizedLoop):
    """A loop on states of fixed shape, the last of which is the mask of remaining elements."""

    #: The varying axis of each filtered state.
    axes: dict[int, int]

    def enter_loop(self, carry: Sequence[PyTree]) -> list[PyTree]:
        mask = jnp.arange(self.capacity) < _compute_max_length(self.full_body, carry)
        states = list(carry)
        for k in self.axes:
            data = resize_array(carry[k].data, self.traced.carries[k].capacities)
            states[k] = FlatPadded(data, ())
        return [*states, FlatPadded(mask, ())]

    def exit_loop(self, carry: Sequence[PyTree]) -> list[PyTree]:
        *states, mask = carry
        indices = find_flat_nonzero(mask.data, self.capacity)
        for k, axis in self.axes.items():
            data = jnp.take(states[k].data, indices, axis, mode="clip")
            states[k] = FlatPadded(data, (self.compute_length(carry),))
        return super().exit_loop(states)

    def compute_length(self, carry: Sequence[PyTree]) -> Array:
        return count_true(self.traced.subtrace.scope, carry[-1].data)


def _trace_predicated_body(
    scope: Scope, full_body: TracedBody, capacity: int
) -> _ResizedLoop:
    carries = list(full_body.carries)
    axes = {k: s.varying_axes[0] for k, s in enumerate(carries) if s.varying_axes}
    for k, axis in axes.items():
        x = carries[k].initial
        dense = Padded(x.data, replace_item(x.lengths, axis, capacity))
        carries[k] = CarrySpec.from_value(scope, dense)
    mask = Padded.from_array(np.ones(capacity, bool))
    carries.append(CarrySpec.from_value(scope, mask))
    fgraph = predicate_body(scope, full_body)
    variant = replace(full_body.variant, carries=carries, fgraph=fgraph)
    return _PredicatedLoop(full_body, variant.trace_body(scope), capacity, axes)


def _run_resized_loops(
    loops: Sequence[_ResizedLoop], scope: Scope, trip_count: Size, state: LoopState
) -> LoopResult:
    """Run each iteration in the first of `loops` whose capacity holds its states."""
    full_body = loops[0].full_body
    limit = jnp.minimum(scope.value(trip_count), full_body.iterations.stop)
    has_no_error = sequential.make_error_predicate(scope, full_body)
    rows = full_body.make_rows(state.carry)

    def is_active(state: LoopState) -> Array:
        return state.is_active(limit) & has_no_error(state, state.counter)

    def select_loop(length: Array) -> Array:
        return sum((length > loop.capacity for loop in loops[:-1]), jnp.zeros((), int))

    def run_loop(k: int, result: LoopResult) -> LoopResult:
        loop, (state, stacks) = loops[k], result
        select_next = lambda s: select_loop(loop.compute_length(s.carry))
        continues = lambda s, _: is_active(s) & (select_next(s) == k)
        state = state._replace(carry=loop.enter_loop(state.carry))
        state, stacks = sequential.run_while_loop(
            continues, loop.run_iteration, state, rows, stacks, state.counter
        )
        return state._replace(carry=loop.exit_loop(state.carry)), stacks

    def run_next_loop(result: LoopResult) -> LoopResult:
        index = select_loop(_compute_max_length(full_body, result[0].carry))
        branches = [partial(run_loop, k) for k in range(len(loops))]
        return lax.switch(index, branches, result)

    shapes = sequential.get_stacked_shapes(full_body, state)
    stacks = sequential.allocate_stacks(shapes, full_body.iterations.stop)
    return lax.while_loop(lambda r: is_active(r[0]), run_next_loop, (state, stacks))
