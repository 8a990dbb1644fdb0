"""Ops for a selection that stays in the layout of its mask, and so is never compacted.

Only rewrites for JAX create them. The mask indexes the axes of `x` from `axis` on.
"""

from typing import Any

import numpy as np

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.tensor.type import TensorType


class MaskedOp(Op):
    """The base class. Unless `is_boolean_index`, the index was ``nonzero(mask)``.

    A boolean index must match the shape of `x`. Those of `nonzero` need only be in bounds.
    """

    __props__ = ("axis", "is_boolean_index")
    is_internal = True

    def __init__(self, axis: int, is_boolean_index: bool):
        self.axis, self.is_boolean_index = axis, is_boolean_index

    def get_indices(self, mask: np.ndarray) -> tuple[Any, ...]:
        index = [mask] if self.is_boolean_index else mask.nonzero()
        return *[slice(None)] * self.axis, *index

    def replace_lengths[T](
        self, shape: tuple[T, ...], mask_shape: tuple[T, ...]
    ) -> tuple[T, ...]:
        """Return `shape`, with `mask_shape` on the axes that the mask indexes."""
        return *shape[: self.axis], *mask_shape, *shape[self.axis + len(mask_shape) :]


class MaskedRead(MaskedOp):
    """`x` with the lengths of `mask`. An element is unspecified where `mask` is false."""

    def make_node(self, *inputs: Variable) -> Apply:
        x, mask = inputs
        shape = self.replace_lengths(x.type.shape, mask.type.shape)
        return Apply(self, [x, mask], [TensorType(x.type.dtype, shape)()])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        x, mask = inputs
        result = np.zeros(self.replace_lengths(x.shape, mask.shape), x.dtype)
        result[self.get_indices(mask)] = x[self.get_indices(mask)]
        outputs[0][0] = result


class MaskedBroadcast(MaskedRead):
    """Like `MaskedRead`, for an `x` whose length is 1 on each axis that `mask` indexes."""

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        x, mask = inputs
        shape = self.replace_lengths(x.shape, mask.shape)
        outputs[0][0] = np.broadcast_to(x, shape).copy()


class MaskedWrite(MaskedOp):
    """`x` after ``x[mask] = y[mask]``. `y` has the lengths of `mask`."""

    def make_node(self, *inputs: Variable) -> Apply:
        x, y, mask = inputs
        return Apply(self, [x, y, mask], [x.type()])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        x, y, mask = inputs
        result, indices = x.copy(), self.get_indices(mask)
        y = np.broadcast_to(y, self.replace_lengths(y.shape, mask.shape))
        result[indices] = y[indices]
        outputs[0][0] = result
