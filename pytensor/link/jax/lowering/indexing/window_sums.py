"""Summing a large slice without copying it, which is several times faster on a CPU.

XLA copies a slice, masked or not, before it passes it to a library for a sum, whereas
`lax.reduce_window` reads the array itself. For a run-time length, only the sums of full
tiles and the two partial tiles are masked::

    x[:n].sum()   ->   x.reshape(-1, 100).sum(1)[: n // 100].sum() + x[n // 100 * 100 : n].sum()
"""

from collections.abc import Sequence
from math import isqrt

import jax.numpy as jnp
from jax import lax

from pytensor.link.jax.arrays import Array
from pytensor.link.jax.core.padded import (
    Padded,
    StaticSliceView,
    apply_mask,
    replace_item,
)
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.cost_model.lowering import MAX_SINGLE_THREAD_SUM
from pytensor.link.jax.cost_model.rules import (
    MIN_TILED_SUM_LENGTH,
    MIN_WINDOW_SUM_FRACTION,
)
from pytensor.link.jax.lowering.indexing.blocks import make_range_mask
from pytensor.link.jax.lowering.indexing.offset_views import get_offset_view


def sum_without_copy(scope: Scope, x: Padded, axes: Sequence[int]) -> Array | None:
    """Return the block of `x` summed over `axes`, or None if a copy is as fast."""
    view, target, size = get_offset_view(x), scope.target, x.data.size
    source = x.view if isinstance(x.view, StaticSliceView) else view.static_slice
    if not target.costs.is_cpu or target.may_differentiate or scope.loop_depth:
        return None
    # XLA may add a window's elements sequentially, which is too inaccurate in float32.
    if source is None or x.dtype != "float64" or scope.is_batched or not axes:
        return None
    # The whole array must be materialized, even if it is computed.
    is_small_part = size < MIN_WINDOW_SUM_FRACTION * source.array.size
    if is_small_part or size <= MAX_SINGLE_THREAD_SUM:
        return None
    window = tuple(n if k in axes else 1 for k, n in enumerate(x.capacities))
    padded_axes = [axis for axis in axes if axis in x.padded_axes]
    if not padded_axes:
        return _sum_windows(source, x.capacities, window).squeeze(tuple(axes))
    axis, capacity = padded_axes[0], x.capacities[padded_axes[0]]
    if len(padded_axes) > 1 or capacity < MIN_TILED_SUM_LENGTH:
        return None

    width = isqrt(capacity)
    start = scope.value(view.offsets[axis])
    stop = start + scope.value(x.lengths[axis])
    start_tile, stop_tile = -(-start // width), stop // width

    def sum_range(data: Array, low: Array, high: Array) -> Array:
        mask = make_range_mask(data.shape, axis, low, high - low)
        return apply_mask(data, mask).sum(tuple(axes))

    def sum_partial_tile(low: Array, high: Array) -> Array:
        offset = jnp.minimum(low, capacity - width)
        tile = lax.dynamic_slice_in_dim(view.block, offset, width, axis)
        return sum_range(tile, low - offset, high - offset)

    tile_sums = _sum_windows(source, x.capacities, replace_item(window, axis, width))
    head = sum_partial_tile(start, jnp.minimum(start_tile * width, stop))
    tail = sum_partial_tile(jnp.maximum(start_tile, stop_tile) * width, stop)
    return head + sum_range(tile_sums, start_tile, stop_tile) + tail


def _sum_windows(
    source: StaticSliceView, shape: Sequence[int], window: Sequence[int]
) -> Array:
    """Return the sum of each `window` in the slice `source`, which has this `shape`.

    A final window that is only partly in the slice is omitted, or extends beyond it.
    """
    array, starts = source
    # Cropping slows the sum, and a remainder shorter than a window needs none.
    cropping = [
        (-start, -((size - start - n) // w * w))
        for start, n, size, w in zip(starts, shape, array.shape, window, strict=True)
    ]
    return lax.reduce_window(array, 0.0, lax.add, window, window, cropping)
