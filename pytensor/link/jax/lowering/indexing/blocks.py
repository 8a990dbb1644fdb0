"""Scalar indices and contiguous slices, lowered to XLA's dynamic slices.

A slice is read at its capacity, and XLA clamps the start of a dynamic slice that would
overrun the array. The *block* is what is then read, and the *offset* is the index at which
the slice starts in it. For ``x[7:9]`` with a capacity of 4, in an array of length 10::

    x       0 1 2 3 4 5 6 7 8 9
    block               6 7 8 9
    slice                 7 8      offset = 1
"""

import operator
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
from jax import lax

from pytensor.bounds import Size, compute_range, minimum
from pytensor.link.jax.arrays import Array
from pytensor.link.jax.core.padded import Padded, align_to_axis
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.lowering.indexing.axes import (
    ArrayIndex,
    AxisIndex,
    ScalarIndex,
    SliceIndex,
)


def is_contiguous_access(scope: Scope, x: Padded, axes: Sequence[AxisIndex]) -> bool:
    """Return whether ``x[axes]`` should be read and written as a `SliceBlock`."""
    # XLA gathers all shards of an array to slice it at a run-time index.
    if x.data.size == 0 or scope.target.is_sharded:
        return False
    has_array = any(isinstance(index, ArrayIndex) for index in axes)
    return not has_array and all(s.step == 1 for s in axes if isinstance(s, SliceIndex))


def split_strides(
    x: Padded, axes: Sequence[AxisIndex]
) -> tuple[Padded, list[AxisIndex]]:
    """Turn ``x[i::k]`` into ``x.reshape(-1, k)[:, i]`` wherever that is equivalent."""
    if any(isinstance(index, ArrayIndex) for index in axes):
        return x, list(axes)
    new_axes: list[AxisIndex] = []
    sizes: list[tuple[Size, int]] = []
    for index, size, capacity in zip(axes, x.lengths, x.capacities, strict=True):
        match index:
            case SliceIndex(start, int(step), int(length), _) if (
                step > 1
                and not isinstance(start, int)
                and size == step * length
                and compute_range(start).high < step
            ):
                new_axes += [SliceIndex(0, 1, length, length), ScalarIndex(start)]
                sizes += [(length, length), (step, step)]
            case _:
                new_axes.append(index)
                sizes.append((size, capacity))
    if len(new_axes) == len(axes):
        return x, new_axes
    lengths, capacities = zip(*sizes, strict=True)
    return x.wrap_rearranged(x.data.reshape(capacities), lengths), new_axes


class SliceBlock:
    """The block that holds the contiguous selection `axes` of an array of `capacities`.

    `starts` and `sizes` have an item for each axis of the array. `slices`, `lengths`,
    `shape` and `offsets` omit the axes that have a scalar index.
    """

    def __init__(self, capacities: Sequence[int], axes: Sequence[AxisIndex]):
        self.slices = [index for index in axes if isinstance(index, SliceIndex)]
        self.lengths = tuple(index.length for index in self.slices)
        self.shape = tuple(index.capacity for index in self.slices)
        self.sizes = [s.capacity if isinstance(s, SliceIndex) else 1 for s in axes]
        self.starts: list[Size] = []
        self.offsets: list[Size] = []
        for index, axis_capacity in zip(axes, capacities, strict=True):
            assert not isinstance(index, ArrayIndex)
            start = index.value if isinstance(index, ScalarIndex) else index.start
            if isinstance(index, SliceIndex):
                if not isinstance(index.length, int):
                    start = minimum(start, axis_capacity - index.capacity)
                self.offsets.append(index.start - start)
            self.starts.append(start)

    def read_from(self, scope: Scope, data: Array) -> Array:
        return _slice_array(scope, data, self.starts, self.sizes).reshape(self.shape)

    def write_to(self, scope: Scope, data: Array, new: Array) -> Array:
        """Return `data` with this block replaced by `new`."""
        new = jnp.broadcast_to(new, self.shape).reshape(self.sizes)
        if new.shape == data.shape:
            return new
        starts = trace_indices(scope, self.starts)
        return lax.dynamic_update_slice(data, new, starts, allow_negative_indices=False)

    def select_into(self, data: Array, new: Array) -> Array:
        """Like `write_to` for static `starts`, by an elementwise pass over all of `data`."""
        new = jnp.broadcast_to(new, self.shape).reshape(self.sizes)
        starts = [start for start in self.starts if isinstance(start, int)]
        extents = zip(starts, self.sizes, data.shape, strict=True)
        padding = [(start, n - start - size, 0) for start, size, n in extents]
        mask = jnp.asarray(True)
        for axis, (start, size) in enumerate(zip(starts, self.sizes, strict=True)):
            if size < data.shape[axis]:
                mask &= make_range_mask(data.shape, axis, start, size)
        return jnp.where(mask, lax.pad(new, jnp.zeros((), new.dtype), padding), data)

    def add_to(self, scope: Scope, data: Array, increment: Array) -> Array:
        """Return `data` with `increment` added to this block, by one scatter."""
        increment = jnp.broadcast_to(increment, self.shape).reshape(self.sizes)
        if increment.shape == data.shape:
            return data + increment
        starts, axes = (
            jnp.stack(trace_indices(scope, self.starts)),
            (*range(data.ndim),),
        )
        numbers = lax.ScatterDimensionNumbers(axes, (), axes)
        return lax.scatter_add(data, starts, increment, numbers, mode="clip")


def make_range_mask(
    shape: Sequence[int], axis: int, start: Array | int, length: Array | int
) -> Array:
    """Return a mask for `shape` that is true at `length` indices of `axis` from `start`."""
    indices = jnp.arange(shape[axis]) - start
    return align_to_axis((indices >= 0) & (indices < length), axis, len(shape))


def shift_axis(
    scope: Scope, data: Array, axis: int, offset: Size, *, to_front: bool
) -> Array:
    """Shift `data` along `axis` by the non-negative `offset`, filling with zeros."""
    if offset == 0 or data.shape[axis] == 1:
        return data
    margin = min(max(compute_range(offset).high, 0), data.shape[axis])
    padding = [(0, 0, 0)] * data.ndim
    padding[axis] = (0, margin, 0) if to_front else (margin, 0, 0)
    starts: list[Size] = [0] * data.ndim
    starts[axis] = offset if to_front else margin - offset
    extended = lax.pad(data, jnp.zeros((), data.dtype), padding)
    return _slice_array(scope, extended, starts, data.shape)


def trace_indices(scope: Scope, indices: Iterable[Size]) -> list[Array]:
    """Return `indices` as JAX scalars of one integer dtype."""
    return [jnp.asarray(scope.value(index), int) for index in indices]


def _slice_array(
    scope: Scope, data: Array, starts: Sequence[Size], sizes: Sequence[int]
) -> Array:
    """Slice `sizes` elements of `data` from `starts`, statically if `starts` allow it."""
    if tuple(sizes) == data.shape:
        return data
    static = [start for start in starts if isinstance(start, int)]
    if len(static) == len(starts):
        stops = [start + size for start, size in zip(static, sizes, strict=True)]
        if min(static) >= 0 and all(map(operator.le, stops, data.shape)):
            return lax.slice(data, static, stops)
    indices = trace_indices(scope, starts)
    return lax.dynamic_slice(data, indices, sizes, allow_negative_indices=False)
