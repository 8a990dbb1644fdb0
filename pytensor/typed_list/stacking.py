"""Conversion between a list and a *stack*: a tensor with a zero-padded row for each item."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.link.residency import make_prefix_index
from pytensor.tensor.type import TensorType
from pytensor.typed_list.type import TypedListType


class ItemShapes(Op):
    """Return a matrix with a row for the shape of each item."""

    __props__ = ()
    is_internal = True

    def make_node(self, items: Variable) -> Apply:  # type: ignore[override]
        return Apply(self, [items], [pt.lmatrix(shape=(None, items.type.ttype.ndim))])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: Any) -> None:
        shapes = np.array([item.shape for item in inputs[0]], "int64")
        outputs[0][0] = shapes.reshape(len(shapes), node.outputs[0].type.shape[1])

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False]]


class StackItems(Op):
    """Return the stack of `items`, whose `shape` must be large enough for them."""

    __props__ = ()
    is_internal = True

    def make_node(self, items: Variable, *shape: Variable) -> Apply:  # type: ignore[override]
        output = pt.tensor(dtype=items.type.dtype, shape=(None,) * len(shape))
        return Apply(self, [items, *shape], [output])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: Any) -> None:
        items, *shape = inputs
        outputs[0][0] = stack = np.zeros(shape, node.outputs[0].type.dtype)
        for index, item in enumerate(items):
            stack[index, ...][make_prefix_index(item.shape)] = item

    def infer_shape(
        self, node: Apply, input_shapes: object
    ) -> list[Sequence[Variable]]:
        return [node.inputs[1:]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[k == 0] for k in range(len(node.inputs))]

    def pullback(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        items, *shape = inputs
        gradient = unstack_like(items, *cotangents)
        return [gradient, *(disconnected_type() for _ in shape)]


class UnstackItems(Op):
    """Return the list of the items in `stack`, given the matrix of their `shapes`."""

    __props__ = ("static_shape",)
    is_internal = True

    def __init__(self, static_shape: tuple[int | None, ...]):
        self.static_shape = static_shape

    def make_node(self, stack: Variable, shapes: Variable) -> Apply:  # type: ignore[override]
        item_type = TensorType(stack.type.dtype, self.static_shape)
        return Apply(self, [stack, shapes], [TypedListType(item_type)()])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: Any) -> None:
        stack, shapes = inputs
        outputs[0][0] = [
            stack[index, *make_prefix_index(shape)].copy()
            for index, shape in enumerate(shapes)
        ]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [False]]

    def pullback(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        return [StackItems()(*cotangents, *inputs[0].shape), disconnected_type()]  # type: ignore[list-item]


def unstack_like(like: Variable, stack: Variable) -> Any:
    """Return the list with the shapes of `like` and the elements of `stack`."""
    return UnstackItems(like.type.ttype.shape)(stack, ItemShapes()(like))
