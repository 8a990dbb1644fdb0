"""Slices, advanced indexing and their updates, with run-time bounds and masks."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from pytensor.bounds import any_of, equal
from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array
from pytensor.link.jax.core.abstract_values import get_expr, materialize_exprs
from pytensor.link.jax.core.padded import IndexProxy, Padded, Value
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.dispatch.basic import jax_funcify
from pytensor.link.jax.lowering.indexing import (
    AxisIndex,
    read_subtensor,
    resolve_indices,
    resolve_slice,
    write_subtensor,
)
from pytensor.link.jax.standalone.function import funcify_node
from pytensor.tensor.dynamic_subtensor import (
    DynamicIncSubtensor,
    DynamicSubtensor,
    SliceLength,
)
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    indices_from_subtensor,
)


# Upstream's module exports these names.
BOOLEAN_MASK_ERROR = "A standalone JAX function cannot return a boolean-indexed array."
DYNAMIC_SLICE_LENGTH_ERROR = "A standalone JAX function cannot return a run-time slice."


@jax_funcify.register(Subtensor | AdvancedSubtensor | DynamicSubtensor)
def jax_funcify_Subtensor(op: Any, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    def read_upstream_index(x: Value, *indices: Value) -> Value:
        index = indices_from_subtensor(indices, op.idx_list)
        # Under symbolic shapes, `x` may be a tuple, which takes no tuple as an index.
        return x[index[0] if len(index) == 1 else index]

    return funcify_node(node, read_upstream_index, **kwargs)


@jax_funcify.register(IncSubtensor | AdvancedIncSubtensor | DynamicIncSubtensor)
def jax_funcify_IncSubtensor(op: Any, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    def write_upstream_index(x: Array, y: Array, *indices: Value) -> Array:
        target = jnp.asarray(x).at[indices_from_subtensor(indices, op.idx_list)]
        if op.set_instead_of_inc:
            return target.set(y)
        ignores_duplicates = getattr(op, "ignore_duplicates", False)
        return target.set(target.get() + y) if ignores_duplicates else target.add(y)

    return funcify_node(node, write_upstream_index, **kwargs)


@jax_funcify.register(SliceLength)
def jax_funcify_SliceLength(op: Any, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    def compute_symbolic_length(size: Value, *bounds: Value) -> Value:
        return jnp.empty(size)[slice(*bounds)].shape[0]

    return funcify_node(node, compute_symbolic_length, **kwargs)


type Indexable = Padded | IndexProxy


@rule(Subtensor, AdvancedSubtensor, DynamicSubtensor, always=True)
def lower_subtensor(scope: Scope, node: Apply, x: Indexable, *indices: Value) -> Padded:
    axes = _resolve_node_indices(scope, node, x, indices)
    if isinstance(x, IndexProxy):
        return x.read_subtensor(scope, axes)
    return read_subtensor(scope, x, axes)


@rule(IncSubtensor, AdvancedIncSubtensor, DynamicIncSubtensor, always=True)
def lower_inc_subtensor(
    scope: Scope, node: Apply, x: Indexable, y: Padded, *indices: Padded
) -> Indexable:
    if isinstance(node.op, AdvancedIncSubtensor):
        _forbid_runtime_broadcast(scope, node, x, y, indices[0])
    axes = _resolve_node_indices(scope, node, x, indices)
    adds = not node.op.set_instead_of_inc
    accumulates = not getattr(node.op, "ignore_duplicates", False)
    if isinstance(x, IndexProxy):
        return x.write_subtensor(scope, axes, y, adds=adds, accumulates=accumulates)
    return write_subtensor(scope, x, axes, y, adds=adds, accumulates=accumulates)


def _resolve_node_indices(
    scope: Scope, node: Apply, x: Indexable, indices: Sequence[Value]
) -> list[AxisIndex]:
    """Resolve the index inputs of `node` against `x`, and record them for loop planning."""
    index: Sequence[Value] = indices_from_subtensor(indices, node.op.idx_list)
    axes = resolve_indices(scope, x.base if isinstance(x, IndexProxy) else x, index)
    scope.trace_info.indices[node] = axes
    return axes


def _forbid_runtime_broadcast(
    scope: Scope, node: Apply, x: Indexable, y: Padded, index: Padded
) -> None:
    """If `index` is a single integer vector, let `y` broadcast by its static type only."""
    if node.op.idx_list != (0,) or index.ndim != 1 or index.dtype == bool:
        return
    expected = (*index.lengths, *x.lengths[1:])
    for axis in range(-min(y.ndim, len(expected)), 0):
        if not node.inputs[1].type.broadcastable[axis]:
            length = y.lengths[axis]
            is_valid = any_of(equal(length, expected[axis]), 1 - equal(length, 1))
            scope.require(is_valid, ValueError(node.op._runtime_broadcast_error_msg))


@rule(SliceLength, always=True)
def lower_slice_length(
    scope: Scope, node: Apply, size: Padded, *bounds: Padded | None
) -> Padded:
    _, _, length = resolve_slice(scope, get_expr(size), bounds)
    return materialize_exprs(scope, length)
