"""Sorting and searching, which fill the padding so that it sorts after every element."""

import jax.numpy as jnp
import numpy as np

from pytensor.bounds import product
from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array, get_jax_dtype
from pytensor.link.jax.core.broadcasting import unify_axes
from pytensor.link.jax.core.padded import Padded, replace_item, resize_array
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.lowering.indexing import find_nonzero
from pytensor.link.jax.lowering.indexing.axes import require_in_range
from pytensor.link.jax.lowering.rules.reductions import get_extreme_value
from pytensor.link.jax.lowering.rules.reshape import reshape_padded
from pytensor.tensor.extra_ops import SearchsortedOp, Unique
from pytensor.tensor.sort import ArgSortOp, SortOp


def _fill_with_last(scope: Scope, x: Padded, axis: int) -> Array:
    """Fill the padding of `x` along `axis` with the value that sorts last.

    A stable sort keeps the valid elements that equal it before the padding.
    """
    nan = {"f": np.nan, "c": complex(np.nan, np.nan)}.get(x.dtype.kind)
    last = get_extreme_value(x.dtype, greatest=True) if nan is None else nan
    return scope.fill(x, last, [axis])


@rule(SortOp)
def lower_sort(scope: Scope, node: Apply, x: Padded) -> Padded:
    axis = node.op.axis % x.ndim
    data = jnp.sort(_fill_with_last(scope, x, axis), axis, stable=True)
    return x.wrap_rearranged(data, x.lengths)


# Always, because upstream's lowering is not stable for ``kind="mergesort"``.
@rule(ArgSortOp, always=True)
def lower_argsort(scope: Scope, node: Apply, x: Padded) -> Padded:
    axis = node.op.axis % x.ndim
    order = jnp.argsort(_fill_with_last(scope, x, axis), axis, stable=True).astype(int)
    value_range = 0, x.lengths[axis] - 1
    return Padded(order, x.lengths, symbolic_range=value_range, is_distinct=x.ndim == 1)


@rule(SearchsortedOp, always=True)
def lower_searchsorted(
    scope: Scope, node: Apply, x: Padded, values: Padded, sorter: Padded | None = None
) -> Padded:
    if sorter is not None:
        x = _apply_sorter(scope, x, sorter)
    dtype = get_jax_dtype(np.result_type(*(v.type.dtype for v in node.inputs[:2])))
    table = _fill_with_last(scope, Padded(x.data.astype(dtype), x.lengths), 0)
    indices = jnp.searchsorted(table, values.data.astype(dtype), side=node.op.side)
    indices = jnp.minimum(indices.astype(int), scope.value(x.lengths[0]))
    return Padded(indices, values.lengths, symbolic_range=(0, x.lengths[0]))


def _apply_sorter(scope: Scope, x: Padded, sorter: Padded) -> Padded:
    """Check the indices `sorter`, and return ``x[sorter]``."""
    message = f"sorter.size must equal a.size: {sorter.lengths[0]} vs {x.lengths[0]}"
    length, capacity = unify_axes(scope, [(x, 0), (sorter, 0)], ValueError(message))
    order = Padded(resize_array(sorter.data, [capacity]).astype(int), (length,))
    require_in_range(scope, order, length, "Sorter index out of range.")
    return Padded(jnp.take(x.data, order.data, mode="clip"), (length,))


@rule(Unique, always=True)
def lower_unique(scope: Scope, node: Apply, x: Padded) -> list[Padded]:
    """Sort with the padding last, and keep the first item of each run of equal ones."""
    op, axis = node.op, node.op.axis
    if axis is None:
        x, axis = reshape_padded(scope, x, [product(x.lengths)]), 0
    length, capacity = x.lengths[axis], x.capacities[axis]
    is_padding = jnp.arange(capacity) >= scope.value(length)
    order, is_first = _sort_into_runs(scope.fill(x, 0), axis, is_padding)

    (starts,) = find_nonzero(scope, Padded(is_first, (length,)))
    (count,) = shape = starts.lengths
    index = jnp.take(order, starts.data, mode="clip")
    run_ids = jnp.cumsum(is_first) - 1

    values = jnp.take(x.data, index, axis, mode="clip")
    outputs = [x.wrap_rearranged(values, replace_item(x.lengths, axis, count))]
    if op.return_index:
        value_range = 0, length - 1
        outputs += [Padded(index, shape, symbolic_range=value_range, is_distinct=True)]
    if op.return_inverse:
        inverse = jnp.zeros(capacity, int).at[order].set(run_ids, unique_indices=True)
        outputs += [Padded(inverse, (length,), symbolic_range=(0, count - 1))]
    if op.return_counts:
        counts = jnp.zeros(len(index), int).at[run_ids].add(~is_padding, mode="drop")
        outputs += [Padded(counts, shape, symbolic_range=(1, length))]
    return outputs


def _sort_into_runs(data: Array, axis: int, is_padding: Array) -> tuple[Array, Array]:
    """Return the order that sorts `data` along `axis`, and a mask of each run's start."""
    capacity = len(is_padding)
    if capacity == 0:
        return jnp.zeros(0, int), is_padding
    items = jnp.moveaxis(data, axis, 0).reshape(capacity, data.size // capacity)
    order = jnp.lexsort([*items.T[::-1], is_padding]).astype(int)
    items = items[order]
    differs = items[1:] != items[:-1]
    if data.ndim == 1:
        # NumPy merges NaNs, but not rows that hold one.
        differs &= ~(jnp.isnan(items[1:]) & jnp.isnan(items[:-1]))
    return order, jnp.pad(differs.any(axis=1), (1, 0), constant_values=True)
