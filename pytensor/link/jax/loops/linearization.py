"""The rules that differentiate a region of a graph by `jax.vjp` of its planned program."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from pytensor.bounds import is_enumerable
from pytensor.graph.basic import Apply, Variable
from pytensor.link.jax.arrays import Array, PyTree, get_jax_dtype
from pytensor.link.jax.core.broadcasting import format_shape
from pytensor.link.jax.core.padded import Padded, Value, resize_array
from pytensor.link.jax.core.planner import Planner
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.subtraces import FlatPadded, Subtrace
from pytensor.link.jax.core.trace_info import TraceInfo
from pytensor.link.jax.cost_model.gradients import (
    MAX_COPIED_STATE_SIZE,
    MIN_UNDO_LOG_READ_SHARE,
)
from pytensor.link.jax.dispatch.basic import jax_funcify
from pytensor.link.jax.loops.plans import Segmented, Sequential, Switched
from pytensor.link.jax.lowering.op_pullback import attach_pullback
from pytensor.scan.gradient.linearization import ApplyPullback, ExpansionCost, Linearize
from pytensor.scan.gradient.op_pullbacks import AttachPullback, StopGradient


SEQUENTIAL_PLANS = Sequential, Segmented, Switched


@dataclass(frozen=True, eq=False)
class Residuals:
    """The value that a `Linearize` passes to its `ApplyPullback` nodes."""

    #: Takes a scope and the cotangents of `outputs`, and returns the gradients.
    pullback: Callable[[Scope, Sequence[Padded]], list[Padded]]
    outputs: Sequence[Padded]


@contextmanager
def _plan_for_differentiation(planner: Planner) -> Iterator[None]:
    """Set `may_differentiate` for the scopes that are created inside the block."""
    target = planner.target
    planner.target = replace(target, may_differentiate=True, limits_residuals=True)
    try:
        yield
    finally:
        planner.target = target


def _unflatten_output(scope: Scope, value: Padded, flat: FlatPadded) -> Padded:
    """Return `flat`, a copy of `value` that has left a child of `scope`."""
    lengths = [
        n if scope.is_in_scope(n) else scope.symbol("<length>", traced, 0, capacity)
        for n, traced, capacity in zip(value.lengths, flat.lengths, flat.data.shape)
    ]
    if value.is_known:
        return value
    bounds = value.symbolic_range
    bounds = bounds if bounds and scope.is_in_scope(*bounds) else None
    return Padded(flat.data, tuple(lengths), symbolic_range=bounds)


@rule(Linearize, always=True)
def lower_linearize(scope: Scope, node: Apply, *inputs: Padded) -> list[Value]:
    """Return the outputs of the region, followed by its `Residuals`."""
    op = node.op
    primals, others = inputs[: op.gradient_count], inputs[op.gradient_count :]

    def trace_region(scope: Scope, *arrays: Array) -> list[Value]:
        values = [Padded(data, x.lengths) for data, x in zip(arrays, primals)]
        return scope.interpreter.run_graph(scope, op.fgraph, [*values, *others])[:-1]

    # A custom VJP has no forward mode, which the caller may apply.
    if op.expansion_cost.is_preferred and (
        scope.target.may_differentiate or _are_arrays_small(op.expansion_cost, inputs)
    ):
        return _lower_expansion(scope, node, inputs)
    arrays = [jnp.asarray(x.data, get_jax_dtype(x.dtype)) for x in primals]
    with _plan_for_differentiation(scope.planner):
        subtrace = Subtrace.from_function(scope, trace_region, *arrays)
    if _should_expand(subtrace.scope.trace_info, op.expansion_cost, inputs):
        return _lower_expansion(scope, node, inputs)
    if subtrace.values is None:
        # The status tells whether a failed speculation caused the error.
        scope.merge_children(subtrace(*arrays)[1], subtrace.scope)
        assert subtrace.scope.error is not None
        raise subtrace.scope.error

    def run_region(*arrays: Array) -> tuple[list[Array], PyTree]:
        flat, status = subtrace(*arrays)
        return [x.data for x in flat[: op.cotangent_count]], (flat, status)

    results, pullback, (flat, status) = jax.vjp(run_region, *arrays, has_aux=True)
    scope.merge_children(status, subtrace.scope)
    outputs = [_unflatten_output(scope, *pair) for pair in zip(subtrace.values, flat)]

    def apply_pullback(scope: Scope, cotangents: Sequence[Padded]) -> list[Padded]:
        arrays = [
            resize_array(jnp.asarray(scope.fill(x, 0), result.dtype), result.shape)
            for x, result in zip(cotangents, results, strict=True)
        ]
        return [Padded(data, x.lengths) for data, x in zip(pullback(arrays), primals)]

    return [*outputs, Residuals(apply_pullback, outputs[: op.cotangent_count])]


def _should_expand(
    info: TraceInfo, cost: ExpansionCost, inputs: Sequence[Padded]
) -> bool:
    """Return whether gradient Scans are cheaper than `jax.vjp` of the program that `info` describes."""
    paths = {x.path for x in info.loops if isinstance(x.plan, SEQUENTIAL_PLANS)}
    states = [inputs[k].data for k in cost.state_indices]
    if cost.has_undo_log and paths:
        # `jax.vjp` would save the block that each iteration reads.
        block_length = max((x.choice.capacity for x in info.requests), default=0)
        state_length = max((n for x in states for n in x.shape), default=0)
        if block_length >= MIN_UNDO_LOG_READ_SHARE * state_length:
            return True
    if info.recomputations:
        # The traces are too large to store.
        return False
    # `jax.vjp` needs a static trip count, and so a conditional in each iteration.
    has_conditionals = any(request.path in paths for request in info.requests)
    # Lengths that only the device knows need size classes, whose branches are conditionals too.
    has_conditionals |= not all(is_enumerable(x.length) for x in info.requests)
    return has_conditionals and (_are_arrays_small(cost, inputs) or cost.has_undo_log)


def _are_arrays_small(cost: ExpansionCost, inputs: Sequence[Padded]) -> bool:
    return all(inputs[k].data.size <= MAX_COPIED_STATE_SIZE for k in cost.state_indices)


def _lower_expansion(scope: Scope, node: Apply, inputs: Sequence[Value]) -> list[Value]:
    """Like `lower_linearize`, but with the gradient Scans of `Linearize.build_expansion`."""
    interpreter, output_count = scope.interpreter, len(node.outputs) - 1
    fgraph = interpreter.get_or_compute((node, "expansion"), node.op.build_expansion)
    placeholders = fgraph.inputs[len(inputs) :]
    values: dict[Variable, Value] = dict(zip(fgraph.inputs, inputs))
    forward_nodes, dependents = [], set(placeholders)
    for inner in interpreter.get_toposort(fgraph):
        if dependents.isdisjoint(inner.inputs):
            forward_nodes.append(inner)
        else:
            dependents.update(inner.outputs)
    list(interpreter.walk_nodes(scope, forward_nodes, values))
    outputs = [interpreter.get_value(x, values) for x in fgraph.outputs[:output_count]]

    def apply_pullback(scope: Scope, cotangents: Sequence[Padded]) -> list[Padded]:
        known = values | dict(zip(placeholders, cotangents, strict=True))
        list(interpreter.walk_nodes(scope, interpreter.get_toposort(fgraph), known))
        return [interpreter.get_value(x, known) for x in fgraph.outputs[output_count:]]

    return [*outputs, Residuals(apply_pullback, outputs[: len(placeholders)])]


@rule(ApplyPullback, always=True)
def lower_apply_pullback(
    scope: Scope, node: Apply, residuals: Residuals, *cotangents: Padded
) -> list[Padded]:
    for cotangent, output in zip(cotangents, residuals.outputs, strict=True):
        error = ValueError(
            f"A Scan's output has shape {format_shape(output.lengths)}, but its "
            f"cotangent has shape {format_shape(cotangent.lengths)}"
        )
        for a, b in zip(cotangent.lengths, output.lengths, strict=True):
            scope.require_equal(a, b, error)
    return residuals.pullback(scope, cotangents)


@rule(StopGradient, always=True)
def lower_stop_gradient(scope: Scope, node: Apply, x: Padded) -> Padded:
    return x if x.is_known else x.with_data(jax.lax.stop_gradient(x.data))


@rule(AttachPullback, always=True)
def lower_attach_pullback(scope: Scope, node: Apply, *values: Padded) -> list[Value]:
    count = node.op.input_count
    variables = [x.type() for x in node.inputs]
    source = Apply(node.op.op, variables[:count], variables[count:])
    return attach_pullback(scope, source, values[:count], values[count:])


@jax_funcify.register(Linearize)
def jax_funcify_Linearize(op: Linearize, **kwargs: Any) -> Callable[..., PyTree]:
    """Only symbolic shapes bypass the rule."""

    def expand_region(*inputs: Array) -> list[PyTree]:
        op.mode.optimizer.rewrite(source := op.source.clone())
        outputs, expansion = jax_funcify(source)(*inputs), op.build_expansion()
        pullback = lambda x: jax_funcify(expansion)(*inputs, *x)[len(outputs) :]
        return [*outputs, pullback]

    def linearize_region(*inputs: Array) -> list[PyTree]:
        function = jax_funcify(op.fgraph)

        def run_region(*primals: Array) -> tuple[list[Array], list[Array]]:
            outputs = list(function(*primals, *inputs[op.gradient_count :])[:-1])
            return outputs[: op.cotangent_count], outputs

        primals = inputs[: op.gradient_count]
        _, pullback, outputs = jax.vjp(run_region, *primals, has_aux=True)
        return [*outputs, pullback]

    return expand_region if op.expansion_cost.is_preferred else linearize_region


@jax_funcify.register(ApplyPullback)
def jax_funcify_ApplyPullback(
    op: ApplyPullback, **kwargs: Any
) -> Callable[..., PyTree]:
    """Only symbolic shapes bypass the rule."""

    def apply_pullback(pullback: Callable[..., PyTree], *cotangents: Array) -> PyTree:
        gradients = pullback(list(cotangents))
        return gradients if len(gradients) > 1 else gradients[0]

    return apply_pullback
