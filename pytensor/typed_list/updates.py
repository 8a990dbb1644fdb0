"""Replacing an item of a list, and the types of the lists that an update returns."""

from collections.abc import Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.type import Type
from pytensor.scalar.basic import upcast
from pytensor.tensor.type import DenseTensorType, integer_dtypes
from pytensor.tensor.type_other import SliceType, make_slice
from pytensor.typed_list.entries import ListVariable, is_tensor_list
from pytensor.typed_list.type import TypedListType


def empty_list(item_type: Type) -> ListVariable:
    """Return a list with no items, such as the initial state of a Scan that appends.

    Parameters
    ----------
    item_type
        The type of the items, such as ``pt.dmatrix``.
    """
    return TypedListType(item_type).make_constant([])


def unify_item_types(first: Type, *others: Type) -> Type:
    """Return the type that includes `first` and `others`: it has their common static lengths."""
    result = first
    for other in others:
        if result.is_super(other):
            continue
        if not (
            isinstance(result, DenseTensorType)
            and isinstance(other, DenseTensorType)
            and (result.dtype, result.ndim) == (other.dtype, other.ndim)
        ):
            raise TypeError(f"A list of {first} cannot hold an item of type {other}")
        pairs = zip(result.shape, other.shape, strict=True)
        result = result.clone(shape=[m if m == n else None for m, n in pairs])
    return result


def widen_list(items: ListVariable, item_type: Type) -> ListVariable:
    """Return `items`, as a list whose type can also hold items of `item_type`."""
    item_type = unify_item_types(items.ttype, item_type)
    return items if item_type == items.ttype else empty_list(item_type).extend(items)


def convert_index(index: object) -> Variable:
    """Return the integer `index` as an int64 scalar."""
    x = pt.as_tensor_variable(index)  # type: ignore[arg-type]
    if x.type.ndim or x.type.dtype not in integer_dtypes:
        raise TypeError(f"A list index must be an integer scalar, got {x.type}")
    if isinstance(x, Constant):
        return pt.constant(x.data, dtype="int64")
    return x.astype("int64")


def convert_subscript(index: object) -> Any:
    """Like `convert_index`, but `index` may also be a slice."""
    if isinstance(index, slice):
        bounds = index.start, index.stop, index.step
        is_symbolic = any(isinstance(bound, Variable) for bound in bounds)
        return make_slice(*bounds) if is_symbolic else Constant(SliceType(), index)
    if isinstance(index, Variable) and isinstance(index.type, SliceType):
        return index
    return convert_index(index)


def make_update_node(op: Op, items: Variable, *inputs: Any) -> Apply:
    """Return the node of `op`, which stores the last of `inputs` in `items`.

    An index may precede it. A tensor is cast to the dtype of `items` if that loses nothing.
    """
    *indices, item = inputs
    item_type = items.type.ttype
    if is_tensor_list(items) and not hasattr(item, "ttype"):
        item = pt.as_tensor_variable(item)
        if upcast(item_type.dtype, item.dtype) == item_type.dtype:
            item = item.astype(item_type.dtype)
    output = TypedListType(unify_item_types(item_type, item.type))()
    return Apply(op, [items, *map(convert_index, indices), item], [output])


class SetItem(Op):
    """Return a list in which `item`, of any shape, replaces ``items[index]``."""

    __props__ = ()
    view_map = {0: [0]}

    def make_node(self, items: Variable, index: object, item: object) -> Apply:  # type: ignore[override]
        return make_update_node(self, items, index, item)

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: Any) -> None:
        items, index, item = inputs
        outputs[0][0] = result = list(items)
        # `view_map` can name only one input.
        result[index] = item.copy()

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [False], [True]]

    def pullback(
        self,
        inputs: Sequence[ListVariable],
        outputs: Sequence[Variable],
        cotangents: Sequence[ListVariable],
    ) -> list[Variable]:
        (items, index, _), [cotangent] = inputs, cotangents
        zeros = items[index].zeros_like(cotangent.type.dtype)
        return [cotangent[index].set(zeros), disconnected_type(), cotangent[index]]


def update_item(item: Variable, value: Variable, *, adds: bool) -> ListVariable:
    """Return the list of which `item` is an item, with `item` set to or increased by `value`."""
    items, index = item.owner.inputs
    return SetItem()(items, index, pt.add(item, value) if adds else value)
