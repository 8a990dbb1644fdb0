"""Conversion of each input's value to a program argument, and of that to a traced value.

A handler holds no state of any one call, so threads can call a function concurrently.
Tensors are handled in `tensor_arguments`.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import itemgetter

import jax
import numpy as np

from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.core.abstract_values import ensure_symbolic_value
from pytensor.link.jax.core.packed_list import PackedList
from pytensor.link.jax.core.padded import Padded, Value
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.sparse_matrix import SparseMatrix, get_storage_format
from pytensor.link.jax.dispatch.basic import jax_typify
from pytensor.link.jax.lowering.host_callback import handles
from pytensor.link.jax.lowering.host_callback.evaluations import EvaluationLog
from pytensor.link.jax.lowering.host_callback.handles import HostHandle, HostObject
from pytensor.link.jax.runtime.guards import InputAxis
from pytensor.link.jax.runtime.settings import Settings
from pytensor.link.jax.runtime.values import (
    DeviceGenerator,
    DeviceList,
    DeviceSparse,
    InputValue,
    read_on_host,
)
from pytensor.link.residency import CachedHostValue


#: A program's argument, and its part of the signature under which programs are cached.
type KeyedArgument = tuple[PyTree, Hashable]

_NO_GROUPS: Mapping[InputAxis, int] = {}


class CallState:
    """The state of one attempt at a call.

    Attributes
    ----------
    values
        The value of each input, which guards read. A handler may replace its input's value
        with another representation.
    arguments
        The arguments of the program.
    evaluations
        The log of host callbacks, which all attempts at the call share.
    axis_groups
        See `CallPlanner`.
    must_wait
        Whether an argument aliases memory that the user may mutate after the call returns.
    pending_arrays
        The user's device arrays among the arguments, whose computation may still fail.
    """

    __slots__ = (
        *("arguments", "axis_groups", "evaluations", "must_wait"),
        *("pending_arrays", "placement", "settings", "values"),
    )

    arguments: list[PyTree]

    def __init__(
        self, values: list[InputValue], settings: Settings, log: EvaluationLog
    ):
        self.values, self.settings, self.evaluations = values, settings, log
        self.placement, self.axis_groups = settings.placement, _NO_GROUPS
        self.must_wait = False
        self.pending_arrays: tuple[jax.Array, ...] = ()


class InputHandler:
    """Handles input `index` with `jax_typify`. Subclasses handle particular types."""

    def __init__(self, variable: Variable, index: int, *, is_updated: bool):
        self.variable, self.index, self.is_updated = variable, index, is_updated
        self.is_shared = isinstance(variable, SharedVariable)
        self.name = variable.name or "<input>"
        #: Selects this input's value from `CallState.values`.
        self.get_value: Callable[[Sequence[InputValue]], InputValue] = itemgetter(index)

    def make_argument(self, call: CallState) -> KeyedArgument:
        """Return the program's argument for this input in `call`, with its cache key."""
        value = read_on_host(call.values[self.index])
        if handles.is_host_only(argument := jax_typify(value)):
            host_object = call.values[self.index] = HostObject(value)
            return host_object.object_id, "on host"
        return argument, tuple(np.shape(leaf) for leaf in jax.tree.leaves(argument))

    def bind_variables(
        self, scope: Scope, call: CallState, argument: PyTree
    ) -> dict[Variable, Value]:
        """Return the traced value of each variable that the traced `argument` provides."""
        value = self.get_value(call.values)
        return {self.variable: self.trace_value(scope, value, argument)}

    def trace_value(self, scope: Scope, value: InputValue, argument: PyTree) -> Value:
        """Return the interpreter's value for the traced `argument` made from `value`."""
        return HostHandle(argument) if isinstance(value, HostObject) else argument


class GeneratorHandler(InputHandler):
    """Handles a random generator, which is passed as a JAX key."""

    def make_argument(self, call: CallState) -> KeyedArgument:
        value = call.values[self.index]
        if not isinstance(value, DeviceGenerator):
            value = call.values[self.index] = DeviceGenerator.from_host(value)
        elif call.placement is not None:
            value = value.move_to(call.placement)
        return value.data, ()


class SliceHandler(InputHandler):
    """Handles a Python slice, which is part of the signature."""

    def make_argument(self, call: CallState) -> KeyedArgument:
        return None, call.values[self.index]

    def trace_value(self, scope: Scope, value: InputValue, argument: PyTree) -> slice:
        return value


class ListHandler(InputHandler):
    """Handles a list, which is packed into one array. A shared one stays on the device."""

    def make_argument(self, call: CallState) -> KeyedArgument:
        value, placement = call.values[self.index], call.placement
        item_type = self.variable.type.ttype
        if isinstance(value, DeviceList):
            value = value.make_canonical(item_type, placement)
            value = value if placement is None else value.move_to(placement)
        elif isinstance(value, CachedHostValue) and self.is_shared:
            if placement not in value.copies:
                copy = DeviceList.from_host(value.host, item_type, placement)
                value.copies[placement] = copy
            value = value.copies[placement]
        else:
            value = DeviceList.from_host(read_on_host(value), item_type, placement)
        call.values[self.index], data = value, value.data
        key = value.layout, data[0].shape, data[1].shape
        return (data, np.int64(value.length)), key

    def trace_value(self, scope: Scope, value: InputValue, argument: PyTree) -> Value:
        (flat, *columns), item_count = argument
        layout, name = value.layout, self.name
        length = scope.symbol(
            f"len({name})", item_count, 0, len(columns[0]), self._read_length
        )
        bounds = {"offsets": len(flat), "classes": len(layout.classes) - 1}
        bounds |= {f"shape[{k}]": n for k, n in enumerate(layout.capacities)}
        offsets, class_indices, *lengths = (
            ensure_symbolic_value(
                scope, Padded(x, (length,), symbolic_range=(0, high)), f"{name}.{field}"
            )
            for x, (field, high) in zip(columns, bounds.items(), strict=True)
        )
        return PackedList(layout, flat, offsets, class_indices, lengths)

    def _read_length(self, values: Sequence[InputValue]) -> int:
        return self.get_value(values).length


class SparseHandler(InputHandler):
    """Handles a sparse matrix. Those of one shape and a similar `nnz` share a program."""

    def make_argument(self, call: CallState) -> KeyedArgument:
        value, placement = call.values[self.index], call.placement
        convert, format = DeviceSparse.from_host, self.variable.type.format
        if isinstance(value, DeviceSparse):
            value = value if placement is None else value.move_to(placement)
        elif isinstance(value, CachedHostValue) and self.is_shared:
            if placement not in value.copies:
                copy = convert(value.host, format, placement, is_cached=True)
                value.copies[placement] = copy
            value = value.copies[placement]
        else:
            value = convert(read_on_host(value), format, placement, is_cached=False)
        call.values[self.index], data = value, value.data
        key = value.shape, *((array.shape, array.dtype) for array in data)
        return (data, np.int64(value.nnz)), key

    def trace_value(self, scope: Scope, value: InputValue, argument: PyTree) -> Value:
        """Return a `SparseMatrix` whose `nnz` and `indptr` guards can read on the host."""
        (data, indices, indptr, major), nnz = argument
        name, get_value, shape = self.name, self.get_value, value.shape
        nnz = scope.symbol(f"{name}.nnz", nnz, 0, len(data), lambda v: get_value(v).nnz)
        indptr = Padded(indptr, (shape[value.format == "csc"] + 1,))
        indptr = ensure_symbolic_value(
            scope, indptr, f"{name}.indptr", lambda v: get_value(v).get_host_indptr()
        )
        data, indices, major = (Padded(x, (nnz,)) for x in (data, indices, major))
        format = get_storage_format(value.format)
        return SparseMatrix(format, shape, shape, data, indices, indptr, major)
