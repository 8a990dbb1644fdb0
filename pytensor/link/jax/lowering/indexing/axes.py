"""The normalized, bounds-checked index of each axis."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pytensor import bounds
from pytensor.bounds import Size, all_of, any_of, equal, less, less_equal, multiply
from pytensor.link.jax.core import abstract_values
from pytensor.link.jax.core.errors import make_bounds_error
from pytensor.link.jax.core.padded import Padded
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.cost_model.rules import MIN_WIDENED_FRACTION
from pytensor.link.jax.lowering.indexing.masks import find_nonzero, require_mask_length


class SliceIndex(NamedTuple):
    """The indices ``start + step * k`` for ``k < length``, padded to `capacity`."""

    start: Size
    step: Size
    length: Size
    capacity: int

    def to_static_slice(self, axis_capacity: int) -> slice | None:
        """Return the static slice that reads all `capacity` indices, if there is one."""
        if not (isinstance(self.start, int) and isinstance(self.step, int)):
            return None
        stop = self.start + self.step * self.capacity
        if self.capacity == 0:
            return slice(0, 0)
        if not all(0 <= k < axis_capacity for k in (self.start, stop - self.step)):
            return None
        return slice(self.start, stop if stop >= 0 else None, self.step)

    def widen_capacity(self, axis_capacity: int) -> "SliceIndex":
        """Return this slice with `axis_capacity` as its capacity, if that is little more.

        Slicing a capacity of 90 from an axis of 100 copies those 90 elements. Ten more
        elements of padding cost less.
        """
        is_padded = self.step == 1 and not isinstance(self.length, int)
        if is_padded and self.capacity >= MIN_WIDENED_FRACTION * axis_capacity:
            return self._replace(capacity=axis_capacity)
        return self

    def is_full_axis(self, length: Size) -> bool:
        return (self.start, self.step, self.length) == (0, 1, length)


class ScalarIndex(NamedTuple):
    """One non-negative index. The axis is dropped from the result."""

    value: Size


class ArrayIndex(NamedTuple):
    """An array of non-negative indices."""

    array: Padded


type AxisIndex = SliceIndex | ScalarIndex | ArrayIndex
#: An index as the graph gives it: an integer tensor, a mask, or a slice of scalars.
type RawIndex = Padded | slice


def make_axis_index(x: Padded, axis: int, index: AxisIndex) -> list[AxisIndex]:
    """Return the index of `x` that applies `index` to `axis` and ``:`` to other axes."""
    return [index if k == axis else _make_full_slice(x, k) for k in range(x.ndim)]


def _make_full_slice(x: Padded, axis: int) -> SliceIndex:
    return SliceIndex(0, 1, x.lengths[axis], x.capacities[axis])


def resolve_slice(
    scope: Scope, size: Size, slice_args: Sequence[Padded | None]
) -> tuple[Size, Size, Size]:
    """Return the start, step and length of ``slice(*slice_args)`` on an axis of `size`."""
    exprs = (None if x is None else abstract_values.get_expr(x) for x in slice_args)
    start, stop, step = exprs
    if step is not None:
        scope.require(1 - equal(step, 0), ValueError("slice step cannot be zero"))
    if step in (None, 1) and start is not None and stop is not None:
        # The usual minibatch has a constant width and is not clipped by the axis.
        width = bounds.unwrap(stop - start, 8)
        if isinstance(width, int) and width > 0:
            in_bounds = less_equal(0, start), less_equal(stop, size)
            if scope.guard_or_false(all_of(*in_bounds, equal(stop, start + width))):
                return start, 1, width
    return bounds.normalize_slice(size, start, stop, step)


def resolve_indices(
    scope: Scope, x: Padded, indices: Sequence[RawIndex]
) -> list[AxisIndex]:
    """Return the `AxisIndex` of each axis of `x`, and check the bounds of `indices`.

    For an axis of length 10::

        x[-3:]     ->  SliceIndex(start=7, step=1, length=3, capacity=3)
        x[-1]      ->  ScalarIndex(9)
        x[[0, -2]] ->  ArrayIndex([0, 8])
    """
    indices = _expand_masks(scope, x, indices)
    tensors = [index for index in indices if isinstance(index, Padded)]
    # NumPy does not check index arrays that broadcast to an empty shape.
    is_empty = any_of(*(equal(bounds.product(t.lengths), 0) for t in tensors if t.ndim))

    axes: list[AxisIndex] = []
    for axis, index in enumerate(indices):
        size, capacity = x.lengths[axis], x.capacities[axis]
        if isinstance(index, slice):
            slice_args = index.start, index.stop, index.step
            start, step, length = resolve_slice(scope, size, slice_args)
            if length == size:
                axes.append(SliceIndex(start, step, size, capacity))
            else:
                span = SliceIndex(start, step, *scope.room(length, capacity)[:2])
                axes.append(span.widen_capacity(capacity) if scope.loop_depth else span)
        elif index.ndim == 0:
            axes.append(ScalarIndex(_resolve_scalar(scope, index, size, axis)))
        elif len(tensors) == 1 and (run := _match_slice(scope, index, size, capacity)):
            axes.append(run)
        else:
            axes.append(ArrayIndex(_resolve_array(scope, index, size, axis, is_empty)))
    return axes + [_make_full_slice(x, axis) for axis in range(len(axes), x.ndim)]


def _match_slice(
    scope: Scope, index: Padded, size: Size, axis_capacity: int
) -> SliceIndex | None:
    """Return the array `index` as a slice, if it is provably consecutive and in bounds."""
    if index.index_function is None or index.ndim != 1 or len(index.data) < 2:
        return None
    (length,), (capacity,) = index.lengths, index.capacities
    k = bounds.Symbol("<index>", bounds.Interval(0, capacity - 1)).as_expr()
    first, element = map(index.index_function.get_element, (0, k))
    for step in 1, -1:
        if element == first + multiply(step, k):
            low, high = (first, first + multiply(step, length - 1))[::step]
            if scope.guard_or_false(all_of(less_equal(0, low), less(high, size))):
                return SliceIndex(first, step, length, min(capacity, axis_capacity))
    return None


def _expand_masks(
    scope: Scope, x: Padded, indices: Sequence[RawIndex]
) -> list[RawIndex]:
    """Replace each mask in `indices` by its nonzero indices, one array for each axis."""
    expanded: list[RawIndex] = []
    for index in indices:
        if not (isinstance(index, Padded) and index.dtype == bool):
            expanded.append(index)
            continue
        for axis, length in enumerate(index.lengths, len(expanded)):
            require_mask_length(scope, axis, length, x.lengths[axis])
        expanded += find_nonzero(scope, index)
    return expanded


def is_in_bounds(scope: Scope, index: Padded, size: Size) -> bool:
    """Return whether all of `index` is in ``range(size)``, by proof or by a new guard."""
    low, high = abstract_values.get_symbolic_range(index)
    fits = less_equal(high, abstract_values.get_dtype_range(index.dtype).high)
    return scope.guard_or_false(all_of(less_equal(0, low), less(high, size), fits))


def make_index_error(axis: int, size: Size, index: Size | None = None) -> IndexError:
    subject = "an index" if index is None else f"index {index}"
    message = f"{subject} is out of bounds for axis {axis} with size {size}"
    return make_bounds_error(message)


def _make_bounds_condition(index: Size, size: Size) -> Size:
    return all_of(less_equal(-size, index), less(index, size))


def wrap_negative_index(index: Size, size: Size) -> Size:
    return bounds.select(less(index, 0), index + size, index)


def normalize_index(scope: Scope, index: Size, size: Size, error: Exception) -> Size:
    """Raise `error` unless ``-size <= index < size``, and return `index` wrapped."""
    scope.require(_make_bounds_condition(index, size), error)
    return wrap_negative_index(index, size)


def require_in_range(scope: Scope, index: Padded, size: Size, message: str) -> None:
    """Raise ``ValueError(message)`` unless all of `index` is in ``range(size)``."""
    in_range = (index.data >= 0) & (index.data < scope.value(size))
    scope.require(jnp.all(in_range, where=scope.mask(index)), ValueError(message))


def _resolve_scalar(scope: Scope, index: Padded, size: Size, axis: int) -> Size:
    value = abstract_values.get_expr(index)
    if index.symbolic_range is not None and is_in_bounds(scope, index, size):
        return value
    return normalize_index(scope, value, size, make_index_error(axis, size, value))


def _resolve_array(
    scope: Scope, index: Padded, size: Size, axis: int, is_empty: Size
) -> Padded:
    """Wrap the array `index`, and check its bounds unless the selection `is_empty`."""
    if index.data.size == 0 or is_in_bounds(scope, index, size):
        return index
    error = make_index_error(axis, size)
    if index.index_function is not None and index.padded_axes:
        last = index.index_function.get_element(index.lengths[0] - 1)
        is_valid = any_of(is_empty, _make_bounds_condition(last, size))
        scope.record_requirement(is_valid, error)
    xp = np if index.is_known and isinstance(size, int) else jnp
    data, n = xp.asarray(scope.fill(index, 0)).astype(int), scope.value(size)
    in_bounds = ((-n <= data) & (data < n)).all()
    scope.require(in_bounds | (scope.value(is_empty) != 0), error)
    low, _ = abstract_values.get_symbolic_range(index)
    if bounds.compute_range(low).low >= 0 and index.dtype.kind == "u":
        return index
    return Padded(xp.where(data < 0, data + n, data), index.lengths)
