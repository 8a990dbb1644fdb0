"""Operating on a slice at its offsets in its block, without shifting it to the front.

`blocks` defines a block and an offset. A value that was read as a block has two
representations: its `OffsetView`, and its `data`, which is shifted to the front. XLA
eliminates the shift if nothing reads `data`.
"""

from collections.abc import Iterable, Sequence
from functools import reduce

import jax.numpy as jnp
from jax.typing import ArrayLike

from pytensor.bounds import Size
from pytensor.link.jax.arrays import Array
from pytensor.link.jax.core.padded import (
    LazyElemwise,
    OffsetView,
    Padded,
    apply_mask,
    resize_array,
)
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.lowering.indexing.axes import AxisIndex, ScalarIndex, SliceIndex
from pytensor.link.jax.lowering.indexing.blocks import make_range_mask, shift_axis


def get_offset_view(x: Padded) -> OffsetView:
    """Return the `OffsetView` of `x`, which by default is its data at offsets of 0."""
    if isinstance(x.view, OffsetView) and x.view.block.shape == x.capacities:
        return x.view
    return OffsetView(x.data, (0,) * x.ndim)


def has_offset(x: Padded) -> bool:
    return any(offset != 0 for offset in get_offset_view(x).offsets)


def wrap_block(
    scope: Scope, block: Array, offsets: Sequence[Size], lengths: Sequence[Size]
) -> Padded:
    """Return the value of `lengths` that starts at `offsets` in `block`."""
    x = Padded(shift_axes(scope, block, offsets, to_front=True), tuple(lengths))
    return x.with_view(OffsetView(block, tuple(offsets))) if x.padded_axes else x


def make_block_mask(
    scope: Scope,
    offsets: Sequence[Size],
    lengths: Sequence[Size],
    shape: Sequence[int],
    axes: Iterable[int] | None = None,
) -> Array | None:
    """Return the mask along `axes` of a slice of `lengths` at `offsets` in `shape`.

    Return None if no element needs masking.
    """
    masks = [
        scope.make_mask(lengths, shape, [k])
        if offsets[k] == 0
        else make_range_mask(shape, k, scope.value(offsets[k]), scope.value(lengths[k]))
        for k in (range(len(shape)) if axes is None else axes)
    ]
    arrays = [mask for mask in masks if mask is not None]
    return reduce(jnp.logical_and, arrays) if arrays else None


def fill_block(
    scope: Scope, x: Padded, value: ArrayLike, axes: Iterable[int] | None = None
) -> Array:
    """Return the block of `x`, with `value` outside the slice along `axes`."""
    block, offsets, *_ = get_offset_view(x)
    mask = make_block_mask(scope, offsets, x.lengths, x.capacities, axes)
    return apply_mask(block, mask, value)


def rebase_to_block(
    x: Padded, axes: Sequence[AxisIndex]
) -> tuple[Padded, list[AxisIndex]]:
    """Return the block of `x`, and the scalar and slice indices `axes` relative to it."""
    block, offsets, *_ = get_offset_view(x)
    lengths = [
        n if offsets[k] == 0 else block.shape[k] for k, n in enumerate(x.lengths)
    ]
    return x.wrap_rearranged(block, lengths), list(map(translate_index, axes, offsets))


def translate_index(index: AxisIndex, offset: Size) -> AxisIndex:
    """Add `offset` to a scalar or slice `index`. An array index is returned unchanged."""
    if isinstance(index, ScalarIndex):
        return ScalarIndex(index.value + offset)
    if isinstance(index, SliceIndex):
        return index._replace(start=index.start + offset)
    return index


def shift_axes(
    scope: Scope, data: Array, offsets: Sequence[Size], *, to_front: bool = False
) -> Array:
    """Shift `data` from index 0 to `offsets`, or back if `to_front`.

    Axes of length 1 are not shifted, since they broadcast.
    """
    for axis, offset in enumerate(offsets):
        data = shift_axis(scope, data, axis, offset, to_front=to_front)
    return data


def _replace_broadcast[T](x: Padded, items: Sequence[T], item: T) -> tuple[T, ...]:
    """Return `items`, with `item` for each axis along which `x` broadcasts."""
    return tuple(item if n == 1 else s for n, s in zip(x.lengths, items, strict=True))


def align_to_block(
    scope: Scope, y: Padded, offsets: Sequence[Size], shape: Sequence[int]
) -> Array:
    """Return the data of `y` in an array of `shape`, in which it starts at `offsets`.

    Shifting a matrix costs more than most operations on it. So a matrix that is computed
    from vectors is recomputed from shifted vectors::

        shift(column * row)  ->  shift(column) * shift(row)
    """
    offsets, shape = _replace_broadcast(y, offsets, 0), _replace_broadcast(y, shape, 1)
    view = get_offset_view(y)
    if (view.offsets, y.capacities) == (offsets, shape):
        return view.block
    if not isinstance(y.view, LazyElemwise) or y.ndim - y.lengths.count(1) < 2:
        return shift_axes(scope, resize_array(y.data, shape), offsets)
    _, function, operands, _ = y.view
    arrays = (align_to_block(scope, x, offsets, shape) for x in operands)
    key = "aligned", y, offsets, shape
    return scope.trace_cached(key, lambda: function(*arrays).astype(y.dtype))


def align_operands(
    scope: Scope, operands: Sequence[Padded], capacities: Sequence[int]
) -> tuple[tuple[Size, ...], list[Array]] | None:
    """Return the offsets of a block, and the `operands` of an elementwise Op aligned to it.

    For ``X[a:b] * w``, the matrix stays as it was read, and only the vector `w` is shifted.
    Return None if no operand of the full `capacities` has an offset, or if two of them
    have different offsets.
    """
    full_operands = [x for x in operands if x.capacities == tuple(capacities)]
    if not (full_operands and has_offset(full_operands[0])):
        return None
    offsets = get_offset_view(full_operands[0]).offsets
    if any(get_offset_view(x).offsets != offsets for x in full_operands):
        return None
    if any(x.capacities != _replace_broadcast(x, capacities, 1) for x in operands):
        return None
    return offsets, [align_to_block(scope, x, offsets, capacities) for x in operands]
