"""Conversion between a list and one vector of all the elements of its items.

Arithmetic on a list is arithmetic on that vector, and a loop accumulates a list's gradient
in one, so neither graph grows with the number of items::

    W - G  ->  split_items(W, join_items(W, W) - join_items(W, G))

The first input of each Op is a list of which only the shapes are used. The back end chooses
the layout of the vector, which may include padding with arbitrary values. So only
elementwise Ops may come between a join and a split, and one that is not total must have its
operands masked by `make_element_mask`.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import copy_stack_trace, node_rewriter
from pytensor.tensor.math import variadic_add
from pytensor.tensor.rewriting.basic import register_canonicalize
from pytensor.tensor.type import DenseTensorType
from pytensor.tensor.variable import TensorVariable
from pytensor.typed_list.type import TypedListType


#: A variable of a `TypedListType`. Upstream's classes for those share no typed base.
type ListVariable = Any

SHAPE_MISMATCH_MESSAGE = "The lists differ in length, or in the shape of an item"


def is_tensor_list(x: object) -> bool:
    """Return whether `x` is a list of dense tensors."""
    return isinstance(getattr(getattr(x, "type", None), "ttype", None), DenseTensorType)


def _compute_offsets(items: Sequence[NDArray[np.generic]]) -> list[int]:
    """Return the offset of each of `items` in the vector, followed by the total size."""
    return list(accumulate((item.size for item in items), initial=0))


class _VectorOp(Op):
    """An Op whose output is a vector in the back end's layout."""

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        # The constant would have the layout of `perform`.
        return False


class JoinItems(_VectorOp):
    """Return the elements of `source`, a list with the shapes of `like`, as one vector.

    A scalar `source` is broadcast to those shapes. If it is boolean, the padding is false.
    """

    __props__ = ()

    def make_node(self, like: Variable, source: Variable) -> Apply:  # type: ignore[override]
        return Apply(self, [like, source], [pt.vector(dtype=source.type.dtype)])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: Any) -> None:
        like, source = inputs
        dtype = node.outputs[0].type.dtype
        if not isinstance(source, list):
            outputs[0][0] = np.full(_compute_offsets(like)[-1], source, dtype)
            return
        expected, actual = ([*map(np.shape, items)] for items in inputs)
        if expected != actual:
            raise ValueError(f"{SHAPE_MISMATCH_MESSAGE}: {expected} and {actual}")
        outputs[0][0] = np.concatenate([np.zeros(0, dtype), *source], axis=None)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False], [True]]

    def pullback(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        like, source = inputs
        items = split_items(like, *cotangents)
        return [disconnected_type(), items if is_tensor_list(source) else items.sum()]


class SplitItems(Op):
    """Return the list with the shapes of `like` and the elements of `vector`."""

    __props__ = ()

    def make_node(self, like: Variable, vector: Variable) -> Apply:  # type: ignore[override]
        item_type = like.type.ttype.clone(dtype=vector.type.dtype)
        return Apply(self, [like, vector], [TypedListType(item_type)()])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: Any) -> None:
        like, vector = inputs
        outputs[0][0] = [
            vector[start : start + item.size].reshape(item.shape).copy()
            for item, start in zip(like, _compute_offsets(like), strict=False)
        ]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False], [True]]

    def pullback(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        return [disconnected_type(), join_items(inputs[0], *cotangents)]


class AddToItem(_VectorOp):
    """Add `x` to the elements of item `index` in `vector`, which defaults to zeros."""

    __props__ = ()

    def make_node(  # type: ignore[override]
        self, like: Variable, index: Variable, x: Variable, *vector: Variable
    ) -> Apply:
        return Apply(self, [like, index, x, *vector], [pt.vector(dtype=x.type.dtype)])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: Any) -> None:
        like, index, x, *vector = inputs
        *starts, total = _compute_offsets(like)
        result = vector[0].copy() if vector else np.zeros(total, x.dtype)
        result[starts[index] :][: x.size] += x.ravel()
        outputs[0][0] = result

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[k >= 2] for k in range(len(node.inputs))]

    def pullback(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        like, index, _, *vector = inputs
        item = split_items(like, *cotangents)[index]
        vector_gradient = cotangents if vector else []
        return [disconnected_type(), disconnected_type(), item, *vector_gradient]


def _get_shape_source(items: Variable) -> Variable:
    """Return the list from which `items` took its shapes, or else `items`."""
    return items.owner.inputs[0] if isinstance(items.owner_op, SplitItems) else items


def join_items(like: Variable, source: Variable) -> TensorVariable:
    """Apply `JoinItems`, or cancel it against the `SplitItems` that computed `source`."""
    like = _get_shape_source(like)
    if source is not like and _get_shape_source(source) is like:
        return source.owner.inputs[1]
    return pt.as_tensor_variable(JoinItems()(like, source))


def make_element_mask(like: Variable) -> TensorVariable:
    """Return the vector that is true at the elements of `like`, and false in the padding."""
    return join_items(like, pt.constant(np.True_))


def split_items(like: Variable, vector: Variable) -> ListVariable:
    return SplitItems()(_get_shape_source(like), vector)


def make_one_hot_list(like: Variable, index: Variable, x: Variable) -> ListVariable:
    """Return a list with the shapes of `like`, with `x` at `index` and zeros elsewhere."""
    vector = AddToItem().make_node(_get_shape_source(like), index, x).out
    return split_items(like, vector)


@register_canonicalize
@node_rewriter([pt.add])
def local_add_to_item(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """``total + AddToItem(W, k, x) -> AddToItem(W, k, x, total)``

    The result updates one item, instead of making two passes over all of them.
    """
    [out] = node.outputs
    if any(term.type != out.type for term in node.inputs):
        return None
    for k, term in enumerate(node.inputs):
        if isinstance(term.owner_op, AddToItem) and len(fgraph.clients[term]) == 1:
            like, index, x, *vector = term.owner.inputs
            others = [*node.inputs[:k], *node.inputs[k + 1 :], *vector]
            total = variadic_add(*others)
            return [copy_stack_trace(out, AddToItem()(like, index, x, total))]
    return None
