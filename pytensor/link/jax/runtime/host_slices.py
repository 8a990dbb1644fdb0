"""Slicing of a borrowed shared array on the host, before the transfer.

The user may mutate such an array at any time, so it cannot stay on the device, and
transferring all of it for one slice would cost far more than the call.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pytensor.compile.side_effects import may_have_side_effects
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import toposort
from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.core.padded import Padded, Value
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.speculation import round_capacity
from pytensor.link.jax.cost_model.runtime import MAX_COPIED_BYTES
from pytensor.link.jax.lowering.constant_folding import FOLDABLE_OPS, perform_node
from pytensor.link.jax.runtime.arguments import CallState, InputHandler, KeyedArgument
from pytensor.link.jax.runtime.placement import Placement
from pytensor.link.jax.runtime.tensor_arguments import TensorHandler, convert_tensor
from pytensor.link.jax.runtime.values import (
    DeviceTensor,
    InputValue,
    pad_on_host,
    read_on_host,
)
from pytensor.link.residency import make_placeholder
from pytensor.tensor.basic import ARange, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.dynamic_subtensor import DynamicSubtensor, SliceLength
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor


_SLICE_OPS = Subtensor, DynamicSubtensor, AdvancedSubtensor
_INDEX_OPS = (*FOLDABLE_OPS, SliceLength, ARange, ScalarFromTensor, TensorFromScalar)


class _SlicedArray(NamedTuple):
    """The input value for an array `base` of which only `slices` are transferred."""

    base: np.ndarray
    slices: list[DeviceTensor]


class _HostSliceHandler(TensorHandler):
    """Handles `variable`, which is slice `slice_index` of the `_SlicedArray` at `index`."""

    _first_shape: tuple[int, ...] | None = None

    def __init__(self, variable: Variable, index: int, slice_index: int):
        super().__init__(variable, index, is_updated=False)
        self.get_value = lambda values: values[index].slices[slice_index]

    def pad_slice(self, x: np.ndarray) -> DeviceTensor:
        """Return `x`, padded along the axes in which it differs from the first slice."""
        first_shape = self._first_shape = self._first_shape or x.shape
        axes = tuple(axis for axis, n in enumerate(x.shape) if n != first_shape[axis])
        shape = [round_capacity(n) if k in axes else n for k, n in enumerate(x.shape)]
        return DeviceTensor(pad_on_host(x, shape), x.shape, axes)


class SlicedTensorHandler(TensorHandler):
    """Handles a shared array of which the graph uses only the shape and `slices`."""

    def __init__(
        self, variable: Variable, slices: list[Variable], indices: dict[Variable, int]
    ):
        super().__init__(variable, indices[variable], is_updated=False)
        self._parts = [
            _HostSliceHandler(x, self.index, k) for k, x in enumerate(slices)
        ]
        self._input_indices = indices

    @cached_property
    def _nodes(self) -> list[Apply]:
        return list(toposort([part.variable for part in self._parts]))

    def pad_value(
        self, value: InputValue, capacities: Mapping[int, int], placement: Placement
    ) -> DeviceTensor:
        if type(value) is np.ndarray and value.nbytes > MAX_COPIED_BYTES:
            reason = "it is borrowed, and sliced on the host"
            raise self.make_padding_error(capacities, reason)
        return super().pad_value(value, capacities, placement)

    def convert_host_value(self, call: CallState, value: InputValue) -> KeyedArgument:
        """Pass all of a small array, and of a large one the slices, computed with NumPy."""
        base = np.asarray(value, self.dtype)
        if base.nbytes <= MAX_COPIED_BYTES:
            return super().convert_host_value(call, base)
        computed: dict[Variable, np.ndarray] = {}

        def get_operand(variable: Variable) -> np.ndarray:
            if isinstance(variable, Constant):
                return variable.data
            if variable in computed:
                return computed[variable]
            value = call.values[self._input_indices[variable]]
            is_sliced = isinstance(value, _SlicedArray)
            return value.base if is_sliced else np.asarray(read_on_host(value))

        for node in self._nodes:
            results = perform_node(node, [*map(get_operand, node.inputs)])
            computed.update(zip(node.outputs, results, strict=True))
        slices = [part.pad_slice(computed[part.variable]) for part in self._parts]
        call.values[self.index] = _SlicedArray(base, slices)
        arguments, keys = zip(*map(convert_tensor, slices), strict=True)
        return list(arguments), ("sliced", base.shape, keys)

    def bind_variables(
        self, scope: Scope, call: CallState, argument: PyTree
    ) -> dict[Variable, Value]:
        value = self.get_value(call.values)
        if not isinstance(value, _SlicedArray):
            return super().bind_variables(scope, call, argument)
        bindings = {self.variable: Padded.from_array(make_placeholder(value.base))}
        for part, part_argument in zip(self._parts, argument, strict=True):
            bindings |= part.bind_variables(scope, call, part_argument)
        return bindings


def enable_host_slicing(
    fgraph: FunctionGraph, handlers: Sequence[InputHandler]
) -> list[InputHandler]:
    """Return `handlers`, with a `SlicedTensorHandler` for each input that allows one."""
    indices = {handler.variable: handler.index for handler in handlers}
    device_only: set[Variable] = set()
    for node in toposort(fgraph.outputs):
        if not (_is_index_arithmetic(node) and device_only.isdisjoint(node.inputs)):
            device_only.update(node.outputs)

    def choose_handler(handler: InputHandler) -> InputHandler:
        is_read_only = handler.is_shared and not handler.is_updated
        if not (isinstance(handler, TensorHandler) and is_read_only):
            return handler
        variable, slices = handler.variable, []
        for node, operand_index in fgraph.clients[variable]:
            if isinstance(node.op, Shape | Shape_i):
                continue
            is_slice = operand_index == 0 and isinstance(node.op, _SLICE_OPS)
            if not (is_slice and device_only.isdisjoint(node.inputs)):
                return handler
            slices.append(node.outputs[0])
        return SlicedTensorHandler(variable, slices, indices) if slices else handler

    return [*map(choose_handler, handlers)]


def _is_index_arithmetic(node: Apply) -> bool:
    if isinstance(node.op, Shape | Shape_i):
        return True
    if not isinstance(node.op, _INDEX_OPS) or may_have_side_effects(node.op):
        return False
    return all(
        np.dtype(output.type.dtype).kind in "biu" or not getattr(output.type, "ndim", 0)
        for output in node.outputs
    )
