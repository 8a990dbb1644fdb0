"""Slices whose bounds are run-time values.

These Ops have the semantics of `Subtensor` and `IncSubtensor`. They are separate types so
that rewrites keep each bound as it was written and each length as one node, which lets
the JAX back end bound the length of a slice.
"""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from pytensor.configdefaults import config
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op, OutputStorageType
from pytensor.tensor import TensorLike
from pytensor.tensor.basic import as_tensor_variable, zeros
from pytensor.tensor.subtensor import (
    BaseSubtensor,
    IncSubtensor,
    Subtensor,
    _sum_grad_over_bcasted_dims,
    unflatten_index_variables,
)
from pytensor.tensor.type import discrete_dtypes, integer_dtypes, lscalar
from pytensor.tensor.type_other import NoneConst, NoneTypeT
from pytensor.tensor.variable import TensorVariable


type SymbolicShape = Sequence[Variable]
#: A scalar index or a slice of scalars.
type BasicIndex = slice | Variable


def as_integer_scalar(value: TensorLike) -> TensorVariable:
    """Convert `value` to a 0-d integer tensor, or raise `TypeError`."""
    variable = as_tensor_variable(value)
    if variable.type.ndim != 0 or variable.type.dtype not in integer_dtypes:
        raise TypeError(f"Expected an integer scalar, got {variable.type}")
    return variable


def is_omitted(bound: object) -> bool:
    """Return whether `bound`, the start, stop or step of a slice, is None or `NoneConst`."""
    return bound is None or isinstance(getattr(bound, "type", None), NoneTypeT)


class SliceLength(Op):
    """The number of elements that ``start:stop:step`` selects from an axis of ``size``.

    Each of ``start``, ``stop`` and ``step`` is an integer scalar or `NoneConst`.
    """

    __props__ = ()

    def make_node(self, size: TensorLike, start: Any, stop: Any, step: Any) -> Apply:  # type: ignore[override]
        bounds = [
            NoneConst if is_omitted(bound) else as_integer_scalar(bound)
            for bound in (start, stop, step)
        ]
        return Apply(self, [as_integer_scalar(size), *bounds], [lscalar()])

    def perform(
        self, node: Apply, inputs: Sequence[Any], output_storage: OutputStorageType
    ) -> None:
        size, *bounds = inputs
        length = len(range(*slice(*bounds).indices(size)))
        output_storage[0][0] = np.array(length, dtype="int64")

    def infer_shape(
        self, node: Apply, input_shapes: Sequence[SymbolicShape]
    ) -> list[SymbolicShape]:
        return [()]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False] for _ in node.inputs]

    def pullback(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        return [disconnected_type() for _ in inputs]

    def pushforward(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Variable],
        tangents: Sequence[Variable],
    ) -> list[Variable]:
        return [disconnected_type()]


def infer_sliced_shape(
    shape: SymbolicShape, indices: Sequence[BasicIndex]
) -> SymbolicShape:
    """Return the shape that `indices` select from `shape`, with one node per length."""
    lengths: list[Any] = [
        size
        if index == slice(None)
        else SliceLength()(size, index.start, index.stop, index.step)
        for size, index in zip(shape, indices, strict=False)
        if isinstance(index, slice)
    ]
    return [*lengths, *shape[len(indices) :]]


class BaseDynamicSubtensor(BaseSubtensor, Op):
    """Index handling shared by `DynamicSubtensor` and `DynamicIncSubtensor`."""

    def _convert_indices(self, indices: Sequence[TensorLike]) -> list[TensorVariable]:
        if len(indices) != self.n_index_vars:
            raise ValueError(
                f"{self} takes {self.n_index_vars} indices, got {len(indices)}"
            )
        return [as_integer_scalar(index) for index in indices]

    def _make_numpy_index(
        self, values: Sequence[np.ndarray]
    ) -> tuple[int | slice, ...]:
        # NumPy would treat a 0-d array as an advanced index.
        return unflatten_index_variables([int(v) for v in values], self.idx_list)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        array_count = len(node.inputs) - self.n_index_vars
        return [[k < array_count] for k in range(len(node.inputs))]


class DynamicSubtensor(BaseDynamicSubtensor):
    """Read ``x[indices]``, with NumPy's semantics. The inputs are ``(x, *indices)``.

    Parameters
    ----------
    idx_list
        One element for each indexed axis, as in `Subtensor`: an integer that refers to
        one of ``indices``, or a slice of such integers.
    """

    __props__ = ("idx_list",)
    view_map = {0: [0]}

    def __str__(self) -> str:
        return f"Dynamic{Subtensor(self.idx_list)}"

    def make_node(self, x: TensorLike, *indices: TensorLike) -> Apply:  # type: ignore[override]
        inputs = [as_tensor_variable(x), *self._convert_indices(indices)]
        [template] = Subtensor(self.idx_list).make_node(*inputs).outputs
        return Apply(self, inputs, [template.type()])

    def perform(
        self, node: Apply, inputs: Sequence[Any], output_storage: OutputStorageType
    ) -> None:
        x, *indices = inputs
        output_storage[0][0] = np.asarray(x[self._make_numpy_index(indices)])

    def infer_shape(
        self, node: Apply, input_shapes: Sequence[SymbolicShape]
    ) -> list[SymbolicShape]:
        indices = unflatten_index_variables(node.inputs[1:], self.idx_list)
        return [infer_sliced_shape(input_shapes[0], indices)]

    def pullback(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        x, *indices = inputs
        if x.type.dtype in discrete_dtypes:
            x_bar = x.zeros_like(dtype=config.floatX)
        else:
            increment = DynamicIncSubtensor(self.idx_list)
            x_bar = increment(x.zeros_like(), cotangents[0], *indices)
        return [x_bar, *(disconnected_type() for _ in indices)]

    def pushforward(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Variable],
        tangents: Sequence[Variable],
    ) -> list[Variable]:
        if isinstance(tangents[0].type, DisconnectedType):
            return [disconnected_type()]
        return [cast(Variable, self(tangents[0], *inputs[1:]))]


class DynamicIncSubtensor(BaseDynamicSubtensor):
    """Return ``x`` with ``x[indices] += y``. The inputs are ``(x, y, *indices)``.

    Parameters
    ----------
    idx_list
        As in `DynamicSubtensor`.
    set_instead_of_inc
        Compute ``x[indices] = y`` instead.
    """

    __props__ = ("idx_list", "set_instead_of_inc")

    def __init__(
        self, idx_list: Sequence[int | slice], set_instead_of_inc: bool = False
    ):
        super().__init__(idx_list)
        self.set_instead_of_inc = bool(set_instead_of_inc)

    def __str__(self) -> str:
        static_op = IncSubtensor(
            self.idx_list, set_instead_of_inc=self.set_instead_of_inc
        )
        return f"Dynamic{static_op}"

    def make_node(self, x: TensorLike, y: TensorLike, *indices: TensorLike) -> Apply:  # type: ignore[override]
        inputs = [*map(as_tensor_variable, (x, y)), *self._convert_indices(indices)]
        [template] = IncSubtensor(self.idx_list).make_node(*inputs).outputs
        return Apply(self, inputs, [template.type()])

    def perform(
        self, node: Apply, inputs: Sequence[Any], output_storage: OutputStorageType
    ) -> None:
        x, y, *indices = inputs
        out = x.copy()
        if self.set_instead_of_inc:
            out[self._make_numpy_index(indices)] = y
        else:
            out[self._make_numpy_index(indices)] += y
        output_storage[0][0] = out

    def infer_shape(
        self, node: Apply, input_shapes: Sequence[SymbolicShape]
    ) -> list[SymbolicShape]:
        return [input_shapes[0]]

    def pullback(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        x, y, *indices = inputs
        [out_bar] = cotangents
        if x.type.dtype in discrete_dtypes:
            x_bar, y_bar = (v.zeros_like(dtype=config.floatX) for v in (x, y))
        else:
            x_bar = out_bar
            if self.set_instead_of_inc:
                x_bar = self(out_bar, zeros((), out_bar.type.dtype), *indices)
            slice_bar = DynamicSubtensor(self.idx_list)(out_bar, *indices)
            y_bar = _sum_grad_over_bcasted_dims(y, slice_bar)
        return [x_bar, y_bar, *(disconnected_type() for _ in indices)]

    def pushforward(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Variable],
        tangents: Sequence[Variable],
    ) -> list[Variable]:
        connected = [not isinstance(t.type, DisconnectedType) for t in tangents[:2]]
        if not any(connected):
            return [disconnected_type()]
        x_dot, y_dot = (
            tangent if is_connected else value.zeros_like()
            for value, tangent, is_connected in zip(inputs, tangents, connected)
        )
        return [cast(Variable, self(x_dot, y_dot, *inputs[2:]))]
