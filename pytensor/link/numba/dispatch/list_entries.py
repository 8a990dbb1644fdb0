"""Numba lowerings of the Ops that replace an item of a list, or make a tensor of its items."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload
from numba.np.unsafe import ndarray as intrinsics
from numpy.typing import NDArray

from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import (
    numba_njit,
    register_funcify_default_op_cache_key,
)
from pytensor.link.numba.dispatch.compile_ops import numba_deepcopy
from pytensor.tensor.type_other import MakeSlice, NoneTypeT
from pytensor.typed_list.entries import (
    SHAPE_MISMATCH_MESSAGE,
    AddToItem,
    JoinItems,
    SplitItems,
    is_tensor_list,
)
from pytensor.typed_list.stacking import ItemShapes, StackItems, UnstackItems
from pytensor.typed_list.updates import SetItem


type Array = NDArray[Any]

# Its annotation includes the typing context, which Numba supplies.
to_fixed_tuple: Any = intrinsics.to_fixed_tuple


def copy_item(item: Any) -> Any:
    """Return a deep copy, in C order: the arrays in a Numba list must have one layout."""
    return copy.deepcopy(item)


@overload(copy_item)
def _implement_copy_item(item: Any) -> Callable[..., object]:
    def copy_array(item: Any) -> Any:
        return item.copy()

    def copy_other(item: Any) -> Any:
        return numba_deepcopy(item)

    return copy_array if isinstance(item, types.Array) else copy_other


@numba_njit
def _count_elements(items: list[Array]) -> int:
    total = 0
    for item in items:
        total += item.size
    return total


@register_funcify_default_op_cache_key(JoinItems)
def numba_funcify_join_items(
    op: Op, node: Apply, **kwargs: Any
) -> Callable[..., object]:
    dtype = np.dtype(node.outputs[0].type.dtype)

    @numba_njit
    def broadcast_scalar(like: list[Array], source: Array) -> Array:
        return np.full(_count_elements(like), source.item(), dtype)

    @numba_njit
    def join_items(like: list[Array], source: list[Array]) -> Array:
        if [x.shape for x in like] != [x.shape for x in source]:
            raise ValueError(SHAPE_MISMATCH_MESSAGE)
        vector, start = np.empty(_count_elements(like), dtype), 0
        for item in source:
            vector[start : start + item.size] = item.ravel()
            start += item.size
        return vector

    return join_items if is_tensor_list(node.inputs[1]) else broadcast_scalar


@register_funcify_default_op_cache_key(SplitItems)
def numba_funcify_split_items(
    op: Op, node: Apply, **kwargs: Any
) -> Callable[..., object]:
    @numba_njit
    def split_items(like: list[Array], vector: Array) -> list[Array]:
        items, start = [], 0
        for item in like:
            items.append(vector[start : start + item.size].copy().reshape(item.shape))
            start += item.size
        return items

    return split_items


@register_funcify_default_op_cache_key(AddToItem)
def numba_funcify_add_to_item(
    op: Op, node: Apply, **kwargs: Any
) -> Callable[..., object]:
    @numba_njit
    def add_to_vector(
        like: list[Array], index: Array, x: Array, vector: Array
    ) -> Array:
        start, result = _count_elements(like[: index.item()]), vector.copy()
        result[start : start + x.size] += x.ravel()
        return result

    @numba_njit
    def add_to_zeros(like: list[Array], index: Array, x: Array) -> Array:
        return add_to_vector(like, index, x, np.zeros(_count_elements(like), x.dtype))

    return add_to_vector if len(node.inputs) > 3 else add_to_zeros


@register_funcify_default_op_cache_key(SetItem)
def numba_funcify_set_item(op: Op, node: Apply, **kwargs: Any) -> Callable[..., object]:
    @numba_njit
    def set_item(items: list[Array], index: Array, item: Array) -> list[Array]:
        if not -len(items) <= index.item() < len(items):
            raise IndexError("list assignment index out of range")
        result = items.copy()
        result[index.item()] = copy_item(item)
        return result

    return set_item


@register_funcify_default_op_cache_key(ItemShapes)
def numba_funcify_item_shapes(
    op: Op, node: Apply, **kwargs: Any
) -> Callable[..., object]:
    ndim = node.inputs[0].type.ttype.ndim

    @numba_njit
    def get_item_shapes(items: list[Array]) -> Array:
        shapes = np.empty((len(items), ndim), np.int64)
        for index, item in enumerate(items):
            shapes[index] = np.array((0, *item.shape))[1:]
        return shapes

    return get_item_shapes


@register_funcify_default_op_cache_key(StackItems)
def numba_funcify_stack_items(
    op: Op, node: Apply, **kwargs: Any
) -> Callable[..., object]:
    dtype, ndim = np.dtype(node.outputs[0].type.dtype), node.outputs[0].type.ndim

    @numba_njit
    def stack_items(items: list[Array], *lengths: Array) -> Array:
        shape = np.array([length.item() for length in lengths])
        stack = np.zeros(to_fixed_tuple(shape, ndim), dtype)
        for index, item in enumerate(items):
            for coordinates in np.ndindex(item.shape):
                stack[(index, *coordinates)] = item[coordinates]
        return stack

    return stack_items


@register_funcify_default_op_cache_key(UnstackItems)
def numba_funcify_unstack_items(
    op: Op, node: Apply, **kwargs: Any
) -> Callable[..., object]:
    ndim = node.outputs[0].type.ttype.ndim

    @numba_njit
    def unstack_items(stack: Array, shapes: Array) -> list[Array]:
        items: list[Array] = []
        for index in range(len(shapes)):
            item = np.empty(to_fixed_tuple(shapes[index], ndim), stack.dtype)
            for coordinates in np.ndindex(item.shape):
                item[coordinates] = stack[(index, *coordinates)]
            items.append(item)
        return items

    return unstack_items


@register_funcify_default_op_cache_key(MakeSlice)
def numba_funcify_make_slice(
    op: Op, node: Apply, **kwargs: Any
) -> Callable[..., object]:
    has_start, has_stop, has_step = (
        not isinstance(x.type, NoneTypeT) for x in node.inputs
    )

    # Numba removes the branches on these constants before it infers types.
    @numba_njit
    def make_slice(start: Array, stop: Array, step: Array) -> slice:
        return slice(
            start.item() if has_start else None,
            stop.item() if has_stop else None,
            step.item() if has_step else 1,
        )

    return make_slice
