"""Constant folding with NumPy, while tracing, of shapes and values derived from them."""

from collections.abc import Sequence
from functools import reduce
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from pytensor.compile.side_effects import may_have_side_effects
from pytensor.graph.basic import Apply
from pytensor.link.jax.core.padded import Padded, Value
from pytensor.link.jax.cost_model.lowering import MAX_FOLDED_FLOATS, MAX_FOLDED_INTEGERS
from pytensor.scalar.basic import ScalarOp, ScalarType
from pytensor.tensor.basic import Join, MakeVector, Nonzero, Split
from pytensor.tensor.dynamic_subtensor import DynamicIncSubtensor, DynamicSubtensor
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp, SearchsortedOp, Unique
from pytensor.tensor.math import Argmax
from pytensor.tensor.shape import Reshape
from pytensor.tensor.sort import ArgSortOp, SortOp
from pytensor.tensor.subtensor import BaseSubtensor


# The operand limit of `Elemwise.perform`, outputs included.
MAX_OPERANDS = 32

FOLDABLE_OPS = (
    *(Elemwise, ScalarOp, DimShuffle, CAReduce, Argmax, CumOp),
    *(BaseSubtensor, DynamicSubtensor, DynamicIncSubtensor),
    *(MakeVector, Join, Split, Reshape),
    *(Nonzero, Unique, SortOp, ArgSortOp, SearchsortedOp),
)


def is_foldable_size(size: int, dtype: DTypeLike) -> bool:
    """Return whether an array of `size` elements may become a constant of the program."""
    is_integer = np.dtype(dtype).kind in "biu"
    return size <= (MAX_FOLDED_INTEGERS if is_integer else MAX_FOLDED_FLOATS)


def fold_node(node: Apply, inputs: Sequence[Value]) -> list[Value] | None:
    """Return the outputs of `node`, or None if it cannot be folded for `inputs`."""
    if node.op.destroy_map or not isinstance(node.op, FOLDABLE_OPS):
        return None
    if not all(isinstance(x, Padded) and x.is_known for x in inputs):
        return None
    if may_have_side_effects(node.op):
        return None
    if isinstance(node.op, Elemwise):
        size = prod(map(max, zip(*(x.capacities for x in inputs), strict=True)))
        if not is_foldable_size(size, node.outputs[0].type.dtype):
            return None
    return perform_node(node, [x.data for x in inputs])


def perform_node(node: Apply, inputs: Sequence[Value]) -> list[Value]:
    """Return the outputs of `node` for the NumPy `inputs`, as the Python linker does."""
    if isinstance(node.op, Elemwise) and len(inputs) >= MAX_OPERANDS:
        # Only variadic Ops such as `add` take that many, and they reduce pairwise.
        name, dtype = node.op.scalar_op.nfunc_spec[0], node.outputs[0].type.dtype
        operands = (np.asarray(x).astype(dtype) for x in inputs)
        with np.errstate(all="ignore"):
            return [np.asarray(reduce(getattr(np, name), operands))]
    if isinstance(node.op, Elemwise) and not hasattr(node.tag, "fake_node"):
        # `perform` does this only for an Op's first node. It selects the ufunc's float loop,
        # without which the reciprocal of an integer is 0.
        node.op.prepare_node(node, None, None, "py")
    arguments = [
        np.asarray(x)[()] if isinstance(variable.type, ScalarType) else x
        for variable, x in zip(node.inputs, inputs, strict=True)
    ]
    storage: list[list[Value]] = [[None] for _ in node.outputs]
    with np.errstate(all="ignore"):
        node.op.perform(node, arguments, storage)
    return [cell[0] for cell in storage]
