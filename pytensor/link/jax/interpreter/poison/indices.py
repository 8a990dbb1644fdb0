"""Clamping the integer indices of a node, and poisoning those that are out of bounds."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp

from pytensor.bounds import Size, all_of, clip, less, less_equal, select
from pytensor.graph.basic import Apply
from pytensor.link.jax.core.abstract_values import get_expr, materialize_exprs
from pytensor.link.jax.core.padded import Array, Padded, Value, apply_mask
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.lowering.indexing.axes import is_in_bounds, make_index_error


def find_integer_indices(node: Apply, inputs: Sequence[Value]) -> dict[int, int]:
    """Return a mapping from the index in `inputs` of each integer index to its axis."""
    offset, axis, axes = len(inputs) - node.op.n_index_vars, 0, {}
    for item in node.op.idx_list:
        index = None if isinstance(item, slice) else inputs[offset + item]
        if index is not None and index.dtype == bool:
            axis += index.ndim
            continue
        if index is not None:
            axes[offset + item] = axis
        axis += 1
    return axes


def clamp_index(
    scope: Scope, index: Padded, axis: int, length: Size
) -> tuple[Padded, Array | None]:
    """Return `index`, clamped to an `axis` of this `length`, and its poison.

    An index that is known to be in bounds is returned unchanged, with no poison.
    """
    if index.data.size == 0 or (index.ndim and is_in_bounds(scope, index, length)):
        return index, None
    if index.ndim == 0:
        expr = get_expr(index)
        is_valid = all_of(less_equal(-length, expr), less(expr, length))
        is_proven = index.symbolic_range and is_in_bounds(scope, index, length)
        if is_proven or scope.guard_or_false(is_valid):
            return index, None
        error = make_index_error(axis, length, expr)
        is_invalid = scope.value(is_valid) == 0
        expr = select(less(expr, 0), expr + length, expr)
        clamped = materialize_exprs(scope, clip(expr, 0, length - 1))
    else:
        n = scope.value(length)
        if index.is_known and isinstance(n, int):
            if -n <= int(index.data.min()) and int(index.data.max()) < n:
                return index, None
        data, error = (
            jnp.asarray(index.data).astype(int),
            make_index_error(axis, length),
        )
        is_invalid = apply_mask((data < -n) | (data >= n), scope.mask(index), False)
        data = jnp.where(data < 0, data + n, data)
        clamped = Padded(jnp.maximum(jnp.minimum(data, n - 1), 0), index.lengths)
    poison = jnp.where(is_invalid, scope.register_error(error), 0).astype("int32")
    return replace(clamped, symbolic_range=(0, length - 1)), poison


def align_index_poison(
    node: Apply, inputs: Sequence[Value], poison: Array, ndim: int
) -> Array:
    """Reshape the `poison` of one index to broadcast with the subtensor, of rank `ndim`."""
    if poison.ndim == 0:
        return poison.reshape((1,) * ndim)
    offset, items = len(inputs) - node.op.n_index_vars, node.op.idx_list
    axes = [k for k, item in enumerate(items) if not isinstance(item, slice)]
    indices = [inputs[offset + items[k]] for k in axes]
    rank = max(1 if index.dtype == bool else index.ndim for index in indices)
    # NumPy's rule: the axes of array indices stay if adjacent, and otherwise go first.
    stop = rank + (axes[0] if axes[-1] - axes[0] < len(axes) else 0)
    leading, trailing = (1,) * (stop - poison.ndim), (1,) * (ndim - stop)
    return poison.reshape(leading + poison.shape + trailing)
