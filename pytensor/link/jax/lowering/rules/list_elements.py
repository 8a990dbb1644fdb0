"""The elements of a list as one vector, which here is its packed array with the padding."""

from functools import reduce

import jax.numpy as jnp

from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array
from pytensor.link.jax.core.abstract_values import get_expr
from pytensor.link.jax.core.packed_list import PackedList, gather_padded_shapes
from pytensor.link.jax.core.padded import Padded, resize_array
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.speculation import Speculation
from pytensor.link.jax.lowering.indexing.axes import is_in_bounds, wrap_negative_index
from pytensor.typed_list import entries


@rule(entries.SplitItems, always=True)
def lower_split_items(
    scope: Scope, node: Apply, like: PackedList, vector: Padded
) -> PackedList:
    return like.replace_flat(vector.data)


@rule(entries.AddToItem, always=True)
def lower_add_to_item(
    scope: Scope, node: Apply, like: PackedList, *inputs: Padded
) -> Array:
    index, x, *vector = inputs
    flat = vector[0].data if vector else jnp.zeros(len(like.flat), x.dtype)
    k = get_expr(index)
    if not is_in_bounds(scope, index, like.length):
        k = wrap_negative_index(k, like.length)
    return like.replace_flat(flat).add_to_item(scope, k, x)


@rule(entries.JoinItems, always=True)
def lower_join_items(
    scope: Scope, node: Apply, like: PackedList, source: PackedList | Padded
) -> Array:
    if isinstance(source, Padded):
        flat: Array = jnp.broadcast_to(source.data, like.flat.shape)
    elif source.offsets is like.offsets:
        flat = source.flat
    else:
        flat = _repack_list(scope, like, source)
    if len(flat) and isinstance(source, Padded) and source.dtype == bool:
        return flat & _make_element_mask(scope, like)
    if len(flat) and scope.target.may_differentiate:
        return scope.shield(flat, _make_element_mask(scope, like))
    return flat


def _make_element_mask(scope: Scope, items: PackedList) -> Array:
    """Return where the packed array of `items` holds an element, and not padding."""
    if not len(items.offsets.data):
        return jnp.zeros(len(items.flat), bool)
    item_indices, coordinates = _unravel_packed_indices(scope, items)
    pairs = zip(coordinates, items.sizes, strict=True)
    masks = [index < jnp.take(sizes.data, item_indices) for index, sizes in pairs]
    return reduce(jnp.logical_and, masks, item_indices >= 0)


def _compare_columns(scope: Scope, a: list[Padded], b: list[Padded]) -> Array:
    """Return whether the columns `a` and `b` of two equally long lists are equal."""
    masks = []
    for x, y in zip(a, b, strict=True):
        is_equal = x.data == resize_array(y.data, x.capacities)
        masks.append(scope.fill(Padded(is_equal, x.lengths), True))
    return jnp.array(masks, bool).all()


def _repack_list(scope: Scope, like: PackedList, source: PackedList) -> Array:
    """Return the elements of `source` as a packed array with the layout of `like`."""
    error = ValueError(entries.SHAPE_MISMATCH_MESSAGE)
    scope.require_equal(like.length, source.length, error)
    scope.require(_compare_columns(scope, like.sizes, source.sizes), error)
    if not (len(like.flat) and len(source.flat)):
        return jnp.zeros(len(like.flat), source.flat.dtype)
    # Lists of the same shapes are packed identically, unless one has been edited.
    site = scope.make_site(Speculation)
    if like.layout == source.layout and scope.planner.should_speculate(site):
        is_valid = _compare_columns(scope, like.columns, source.columns)
        scope.status_builder.report_speculation(site, is_valid)
        return resize_array(source.flat, like.flat.shape)

    item_indices, coordinates = _unravel_packed_indices(scope, like)
    shapes = gather_padded_shapes(source)[item_indices]
    indices: Array | int = 0
    for axis, coordinate in enumerate(coordinates):
        indices = indices * shapes[:, axis] + coordinate
    indices += jnp.asarray(source.offsets.data)[item_indices]
    return jnp.take(source.flat, indices, mode="clip")


def _unravel_packed_indices(
    scope: Scope, items: PackedList
) -> tuple[Array, list[Array]]:
    """Return for each index of the packed array its item, or -1, and its coordinates."""
    shapes, indices = gather_padded_shapes(items), jnp.arange(len(items.flat))
    sizes = scope.fill(Padded(shapes.prod(1), (items.length,)), 0)
    starts = jnp.where(sizes > 0, items.offsets.data, len(indices))
    order = jnp.argsort(starts)
    item = order[jnp.searchsorted(starts[order], indices, side="right") - 1]
    offsets, coordinates = indices - starts[item], list[Array]()
    is_used = (offsets >= 0) & (offsets < sizes[item])
    for capacities in shapes.T[::-1]:
        offsets, coordinate = jnp.divmod(offsets, jnp.maximum(capacities[item], 1))
        coordinates.insert(0, coordinate)
    return jnp.where(is_used, item, -1), coordinates
