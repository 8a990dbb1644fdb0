"""Typed lists of tensors.

A list that the graph built keeps its items, and is edited as a Python list if the indices
are static. Otherwise its columns are edited, and the packed items do not move. A loop's
state is a `SlottedList`, in which items are replaced, appended and dropped in place.
"""

import jax.numpy as jnp
import numpy as np

from pytensor.bounds import Expr, Size, clip, less, normalize_slice
from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array
from pytensor.link.jax.core.abstract_values import (
    ensure_symbolic_value,
    get_expr,
    materialize_exprs,
)
from pytensor.link.jax.core.errors import make_bounds_error
from pytensor.link.jax.core.packed_list import (
    ListLayout,
    PackedList,
    gather_padded_shapes,
)
from pytensor.link.jax.core.padded import Padded, align_to_axis
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.slotted_list import FlatList, SlottedList
from pytensor.link.jax.lowering.indexing.axes import (
    is_in_bounds,
    normalize_index,
    wrap_negative_index,
)
from pytensor.tensor.type_other import MakeSlice
from pytensor.typed_list import basic as typed_list
from pytensor.typed_list import stacking
from pytensor.typed_list.updates import SetItem


@rule(typed_list.MakeList, always=True)
def lower_make_list(scope: Scope, node: Apply, *items: Padded) -> PackedList:
    return PackedList.from_values(scope, items, node.outputs[0].type.ttype)


@rule(typed_list.Length, always=True)
def lower_length(scope: Scope, node: Apply, items: PackedList) -> Padded:
    return materialize_exprs(scope, items.length)


@rule(MakeSlice, always=True)
def lower_make_slice(scope: Scope, node: Apply, *bounds: Padded | None) -> slice:
    return slice(*(None if bound is None else get_expr(bound) for bound in bounds))


@rule(typed_list.GetItem, always=True)
def lower_get_item(
    scope: Scope, node: Apply, items: PackedList, index: Padded | slice
) -> Padded | PackedList:
    if isinstance(index, slice):
        return _slice_list(scope, node, items, index)
    return items.get_item(scope, _check_index(scope, items, index))


@rule(SetItem, always=True)
def lower_set_item(
    scope: Scope, node: Apply, items: PackedList, index: Padded, x: Padded
) -> PackedList:
    k = _check_index(scope, items, index)
    if isinstance(items, SlottedList):
        return items.write_item(scope, k, x, items.length)
    return _splice_list(scope, node, items, k, lower_make_list(scope, node, x), 1)


@rule(typed_list.Reverse, always=True)
def lower_reverse(scope: Scope, node: Apply, items: PackedList) -> PackedList:
    return _slice_list(scope, node, items, slice(None, None, -1))


@rule(typed_list.Append, always=True)
def lower_append(scope: Scope, node: Apply, items: PackedList, x: Padded) -> PackedList:
    return lower_extend(scope, node, items, lower_make_list(scope, node, x))


@rule(typed_list.Extend, always=True)
def lower_extend(scope: Scope, node: Apply, a: PackedList, b: PackedList) -> PackedList:
    if isinstance(a, SlottedList) and b.source_items is not None:
        for x in b.source_items:
            a = a.write_item(scope, a.length, x, a.length + 1)
        return a
    if a.length == 0:
        return b
    return _splice_list(scope, node, a, a.length, b)


@rule(typed_list.Insert, always=True)
def lower_insert(
    scope: Scope, node: Apply, items: PackedList, index: Padded, x: Padded
) -> PackedList:
    k = clip(wrap_negative_index(get_expr(index), items.length), 0, items.length)
    return _splice_list(scope, node, items, k, lower_make_list(scope, node, x))


@rule(typed_list.Count, always=True)
def lower_count(scope: Scope, node: Apply, items: PackedList, x: Padded) -> Array:
    return _match_items(scope, items, x).sum()


@rule(typed_list.Index, always=True)
def lower_index(scope: Scope, node: Apply, items: PackedList, x: Padded) -> Array:
    matches = _match_items(scope, items, x)
    scope.require(jnp.any(matches), ValueError("The item is not in the list"))
    return (jnp.cumsum(matches) == 0).sum()


@rule(typed_list.Remove, always=True)
def lower_remove(scope: Scope, node: Apply, items: PackedList, x: Padded) -> PackedList:
    matches = _match_items(scope, items, x)
    removed_count = scope.symbol("<items removed>", matches.any().astype(int), 0, 1)
    indices = jnp.arange(len(matches)) + (jnp.cumsum(matches) > 0)
    length = clip(items.length - removed_count, 0, len(matches))
    return _take_items(scope, items, indices, length)


@rule(stacking.ItemShapes, always=True)
def lower_item_shapes(scope: Scope, node: Apply, items: PackedList) -> Padded:
    data = jnp.array([column.data for column in items.sizes], int)
    data = data.reshape(len(items.sizes), len(items.offsets.data)).T
    bounds = 0, max(items.layout.capacities, default=0)
    return Padded(data, (items.length, len(items.sizes)), symbolic_range=bounds)


@rule(stacking.StackItems, always=True)
def lower_stack_items(
    scope: Scope, node: Apply, items: PackedList, *shape: Padded
) -> Padded:
    lengths, capacities = scope.choose_capacities(map(get_expr, shape))
    slots, sizes, _ = SlottedList.from_list(scope, items).arrays.resize_slots(
        capacities
    )
    get_iota = lambda axis: align_to_axis(
        jnp.arange(capacities[axis]), axis, slots.ndim
    )
    mask = get_iota(0) < scope.value(items.length)
    for axis, column in enumerate(sizes, 1):
        mask &= get_iota(axis) < align_to_axis(column, 0, slots.ndim)
    return Padded(jnp.where(mask, slots, jnp.zeros((), slots.dtype)), lengths)


@rule(stacking.UnstackItems, always=True)
def lower_unstack_items(
    scope: Scope, node: Apply, stack: Padded, shapes: Padded
) -> PackedList:
    static_shape, count = node.op.static_shape, len(shapes.data)
    arrays = FlatList(stack.data, tuple(jnp.asarray(shapes.data).T), jnp.zeros((), int))
    pairs = zip(static_shape, stack.capacities[1:], strict=True)
    arrays = arrays.resize_slots([count, *(n or capacity for n, capacity in pairs)])
    return SlottedList.from_slots(scope, arrays, shapes.lengths[0], static_shape)


def _check_index(scope: Scope, items: PackedList, index: Padded) -> Size:
    """Return `index` as a non-negative size. The call raises unless it is in range."""
    k = get_expr(index)
    error = make_bounds_error(f"list index out of range: {k} for length {items.length}")
    if items.length == 0:
        raise error
    if is_in_bounds(scope, index, items.length):
        return k
    return normalize_index(scope, k, items.length, error)


def _slice_list(
    scope: Scope, node: Apply, items: PackedList, index: slice
) -> PackedList:
    bounds = [index.start, index.stop, index.step]
    bounds = [int(n) if isinstance(n, np.integer) else n for n in bounds]
    if index.step is not None:
        is_nonzero = less(bounds[2], 0) + less(0, bounds[2])
        scope.require(is_nonzero, ValueError("slice step cannot be zero"))
    start, step, length = normalize_slice(items.length, *bounds)
    if items.source_items is not None and not any(isinstance(n, Expr) for n in bounds):
        return lower_make_list(scope, node, *items.source_items[slice(*bounds)])
    if isinstance(items, SlottedList) and (start, step) == (0, 1):
        return items.truncate_list(scope, length)
    length, capacity, _ = scope.room(length, len(items.offsets.data))
    indices = scope.value(start) + scope.value(step) * jnp.arange(capacity)
    return _take_items(scope, items, indices, length)


def _splice_list(
    scope: Scope,
    node: Apply,
    items: PackedList,
    index: Size,
    inserted: PackedList,
    removed_count: int = 0,
) -> PackedList:
    """Return ``items[:index] + inserted + items[index + removed_count :]``."""
    old, new = items.source_items, inserted.source_items
    if old is not None and new is not None and isinstance(index, int):
        return lower_make_list(
            scope, node, *old[:index], *new, *old[index + removed_count :]
        )
    joined, offset = _concatenate_columns(items, inserted), len(items.offsets.data)
    k = jnp.arange(len(joined.offsets.data))
    start, count = scope.value(index), scope.value(inserted.length)
    conditions = [k < start, k < start + count]
    indices = jnp.select(conditions, [k, offset + k - start], k - count + removed_count)
    length = items.length + inserted.length - removed_count
    return _take_items(scope, joined, indices, length)


def _concatenate_columns(a: PackedList, b: PackedList) -> PackedList:
    """Return the list whose columns join those of `a` and `b`, padding included."""
    classes = tuple(dict.fromkeys(a.layout.classes + b.layout.classes))
    pairs = zip(a.layout.fixed_lengths, b.layout.fixed_lengths, strict=True)
    layout = ListLayout(classes, tuple(m if m == n else None for m, n in pairs))
    renumbering = np.array([classes.index(shape) for shape in b.layout.classes])
    b_columns = [
        b.offsets.data + len(a.flat),
        jnp.take(renumbering, b.class_indices.data, mode="clip"),
        *(column.data for column in b.sizes),
    ]
    offsets, class_indices, *sizes = (
        Padded.from_array(jnp.concatenate([column.data, data]))
        for column, data in zip(a.columns, b_columns, strict=True)
    )
    flat = jnp.concatenate([a.flat, b.flat])
    return PackedList(layout, flat, offsets, class_indices, sizes)


def _take_items(
    scope: Scope, items: PackedList, indices: Array, length: Size
) -> PackedList:
    """Return the list of the `items` at the first `length` of `indices`."""
    highs = len(items.flat), len(items.layout.classes) - 1, *items.layout.capacities
    columns = []
    for column, high in zip(items.columns, highs, strict=True):
        data = jnp.take(column.data, indices, mode="clip")
        taken = Padded(data, (length,), symbolic_range=(0, high))
        columns.append(ensure_symbolic_value(scope, taken, "<column of a list>"))
    return PackedList(items.layout, items.flat, columns[0], columns[1], columns[2:])


def _match_items(scope: Scope, items: PackedList, x: Padded) -> Array:
    """Return which `items` have the shape and the values of `x`, with NaN equal to NaN."""
    shapes, ndim = gather_padded_shapes(items), x.ndim + 1
    all_true = Padded(jnp.ones(len(items.offsets.data), bool), (items.length,))
    matches = scope.fill(all_true, False)
    indices: Array | int = 0
    for axis, sizes in enumerate(items.sizes):
        matches &= sizes.data == scope.value(x.lengths[axis])
        coordinates = align_to_axis(jnp.arange(x.capacities[axis]), axis + 1, ndim)
        indices = indices * align_to_axis(shapes[:, axis], 0, ndim) + coordinates
    if len(items.flat) == 0:
        return matches
    indices = align_to_axis(items.offsets.data, 0, ndim) + indices
    values = jnp.take(items.flat, indices, mode="clip")
    is_equal: Array = (values == x.data) | (jnp.isnan(values) & jnp.isnan(x.data))
    is_equal = scope.fill(Padded(is_equal, (len(is_equal), *x.lengths)), True)
    return matches & is_equal.all(tuple(range(1, ndim)))
