"""Lowering of ``x[index]``."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from pytensor.bounds import multiply
from pytensor.link.jax.core.abstract_values import (
    derive_index_function,
    get_element_expr,
    is_discrete,
    materialize_exprs,
)
from pytensor.link.jax.core.padded import OffsetView, Padded, StaticSliceView
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.lowering.indexing import blocks, offset_views
from pytensor.link.jax.lowering.indexing.axes import (
    ArrayIndex,
    AxisIndex,
    ScalarIndex,
    SliceIndex,
    make_axis_index,
)
from pytensor.link.jax.lowering.indexing.gather import GatherIndices


def read_subtensor(scope: Scope, x: Padded, axes: Sequence[AxisIndex]) -> Padded:
    """Return ``x[axes]``, with the abstract value that follows from that of `x`."""
    pairs = zip(axes, x.lengths, strict=True)
    if all(isinstance(s, SliceIndex) and s.is_full_axis(n) for s, n in pairs):
        return x
    static_index = _get_static_index(x, axes)
    if static_index is not None and x.is_known:
        return Padded.from_array(x.data[static_index])
    if static_index is not None and x.symbolic_values is not None:
        return materialize_exprs(scope, x.symbolic_values[static_index], x.dtype)

    result = _read_data(scope, *blocks.split_strides(x, axes))
    has_exprs = x.is_known or x.index_function
    if is_discrete(x) and x.ndim == 1 and x.data.size and has_exprs:
        match axes[0]:
            case ScalarIndex(index):
                element = get_element_expr(x, index)
                if isinstance(element, int) and x.dtype != "uint64":
                    return materialize_exprs(scope, element, x.dtype)
                return replace(result, symbolic_values=np.array(element, object))
            case SliceIndex(start, step, _, _):
                get_element = lambda k: get_element_expr(x, start + multiply(step, k))
                function = derive_index_function(get_element, x)
                return result.with_abstract_value(
                    index_function=function, is_distinct=x.is_distinct
                )
    return result


def read_axis(scope: Scope, x: Padded, axis: int, index: AxisIndex) -> Padded:
    """Return `x` with `index` applied to `axis`, and ``:`` to the other axes."""
    return read_subtensor(scope, x, make_axis_index(x, axis, index))


def _get_static_index(
    x: Padded, axes: Sequence[AxisIndex]
) -> tuple[int | slice, ...] | None:
    """Return `axes` as a NumPy index, if none of them depends on a run-time value."""
    items: list[int | slice] = []
    for index, capacity in zip(axes, x.capacities, strict=True):
        match index:
            case ScalarIndex(int(value)):
                items.append(value)
            case SliceIndex(length=int()) if item := index.to_static_slice(capacity):
                items.append(item)
            case _:
                return None
    return tuple(items)


def _read_data(scope: Scope, x: Padded, axes: Sequence[AxisIndex]) -> Padded:
    """Read ``x[axes]`` by the cheapest of a dynamic slice, that and a flip, or a gather."""
    if blocks.is_contiguous_access(scope, x, axes):
        return _read_block(scope, x, axes)
    match axes:
        case [ArrayIndex(indices), *rest] if offset_views.has_offset(
            indices
        ) and not any(isinstance(index, ArrayIndex) for index in rest):
            return _gather_at_offsets(scope, x, indices, rest)
    forward_axes, flipped_axes = list(axes), []
    slices = [(k, s) for k, s in enumerate(axes) if isinstance(s, SliceIndex)]
    for result_axis, (k, s) in enumerate(slices):
        if s.step == -1 and s.capacity >= scope.target.costs.min_flipped_length:
            forward_axes[k] = s._replace(start=s.start - s.length + 1, step=1)
            flipped_axes.append(result_axis)
    if flipped_axes and blocks.is_contiguous_access(scope, x, forward_axes):
        return _flip_axes(scope, _read_block(scope, x, forward_axes), flipped_axes)
    gather = GatherIndices(scope, x, axes, is_write=False)
    return x.wrap_rearranged(gather.gather_from(x.data), gather.lengths)


def _gather_at_offsets(
    scope: Scope, x: Padded, indices: Padded, rest: Sequence[AxisIndex]
) -> Padded:
    """Read ``x[indices, *rest]`` for the whole block of `indices`, which is then not shifted."""
    block, offsets, *_ = offset_views.get_offset_view(indices)
    axes = [ArrayIndex(Padded.from_array(block)), *rest]
    gather = GatherIndices(scope, x, axes, is_write=False)
    rank = indices.ndim
    lengths = *indices.lengths, *gather.lengths[rank:]
    offsets = *offsets, *[0] * (len(lengths) - rank)
    data = gather.gather_from(x.data)
    return _copy_range(x, offset_views.wrap_block(scope, data, offsets, lengths))


def _read_block(scope: Scope, x: Padded, axes: Sequence[AxisIndex]) -> Padded:
    """Read the contiguous ``x[axes]``, and record in its view where it was read from."""
    is_read = is_static = True
    if offset_views.has_offset(x):
        _, _, is_read, is_static, *_ = offset_views.get_offset_view(x)
        x, axes = offset_views.rebase_to_block(x, axes)
    block = blocks.SliceBlock(x.capacities, axes)
    data = block.read_from(scope, x.data)
    result = offset_views.wrap_block(scope, data, block.offsets, block.lengths)
    result = _copy_range(x, result)
    starts = tuple(start for start in block.starts if isinstance(start, int))
    is_slice = len(starts) == result.ndim == x.ndim
    source = StaticSliceView(x.data, starts) if is_slice else None
    if not isinstance(view := result.view, OffsetView):
        return result.with_view(source)
    is_static &= len(starts) == x.ndim
    view = view._replace(is_read=is_read, has_static_start=is_static)
    return result.with_view(view._replace(static_slice=source))


def _flip_axes(scope: Scope, x: Padded, axes: Sequence[int]) -> Padded:
    """Reverse `x` along `axes`. Its whole block is flipped, which changes the offsets."""
    view = offset_views.get_offset_view(x)
    block, offsets = jnp.flip(view.block, axes), list(view.offsets)
    for axis in axes:
        offsets[axis] = x.capacities[axis] - offsets[axis] - x.lengths[axis]
    return _copy_range(x, offset_views.wrap_block(scope, block, offsets, x.lengths))


def _copy_range(source: Padded, x: Padded) -> Padded:
    """Return `x` with the value range of `source`, which holds all of its elements."""
    return source.wrap_rearranged(x.data, x.lengths).with_view(x.view)
