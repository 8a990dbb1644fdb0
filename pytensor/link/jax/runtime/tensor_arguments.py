"""The handler of a tensor input: transfers, padding, and the symbols that guards read."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import jax
import numpy as np

from pytensor.bounds import Interval, Symbol
from pytensor.bounds.interval import INT64
from pytensor.graph.basic import Variable
from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.core import abstract_values
from pytensor.link.jax.core.abstract_values import ensure_symbolic_value, is_discrete
from pytensor.link.jax.core.padded import Padded, cast_array, resize_array
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.cost_model.runtime import MAX_COPIED_BYTES
from pytensor.link.jax.runtime.arguments import CallState, InputHandler, KeyedArgument
from pytensor.link.jax.runtime.guards import CallPlanner, ExactAxesRequired, InputAxis
from pytensor.link.jax.runtime.placement import (
    Placement,
    convert_to_auto_mesh,
    get_local_device,
    get_partitioning,
    has_placement,
    move_array,
    upload_array,
)
from pytensor.link.jax.runtime.values import (
    DeviceTensor,
    InputValue,
    get_input_shape,
    pad_on_host,
    read_on_host,
)
from pytensor.link.residency import CachedHostValue


_MAX_INT64 = INT64.high
_PYTHON_TYPES: Mapping[str, Callable[..., object]] = {"int64": int, "float64": float}


class TensorHandler(InputHandler):
    """Handles a tensor. A shared one stays on the device, unless the user may mutate it."""

    def __init__(self, variable: Variable, index: int, *, is_updated: bool):
        super().__init__(variable, index, is_updated=is_updated)
        self.dtype = np.dtype(variable.type.dtype)
        self._is_discrete = self.dtype.kind in "biu"
        self._may_be_donated = is_updated and self.is_shared
        self._scalar_type = None if self._may_be_donated else self.dtype.type
        #: The type as which a scalar is passed. JAX converts Python's faster than NumPy's.
        self._number_type = _PYTHON_TYPES.get(self.dtype.name, self.dtype.type)

    def make_argument(self, call: CallState) -> KeyedArgument:
        """Convert a NumPy value, the device copy of a shared value, or a JAX array."""
        value = call.values[self.index]
        value_type = type(value)
        if value_type is self._scalar_type:
            return self._number_type(value), self._number_type
        if value_type is np.ndarray:
            return self.convert_host_value(call, value)
        if value_type is DeviceTensor:
            if call.placement is not None:
                value = call.values[self.index] = value.move_to(call.placement)
        elif value_type is CachedHostValue and self.is_shared:
            copy = value.copies.get(call.placement) or self._cache_copy(call, value)
            value = call.values[self.index] = copy
        elif isinstance(value, jax.Array):
            return self._convert_jax_array(call, value)
        else:
            return self.convert_host_value(call, read_on_host(value))
        return convert_tensor(value) if value.padded_axes else (value.data, value.shape)

    def pad_value(
        self, value: InputValue, capacities: Mapping[int, int], placement: Placement
    ) -> DeviceTensor:
        """Return `value` padded to `capacities`, which has an item for each dynamic axis."""
        data = value.data if type(value) is DeviceTensor else value
        if getattr(value, "padded_axes", ()):
            return value
        if get_partitioning(data):
            raise self.make_padding_error(capacities, "it is sharded")
        shape, axes = get_input_shape(value), tuple(capacities)
        padded_shape = tuple(capacities.get(axis, n) for axis, n in enumerate(shape))
        key = placement, padded_shape, axes
        if type(value) is CachedHostValue and (copy := value.copies.get(key)):
            return copy
        committed = getattr(value, "committed", False)
        if isinstance(data, jax.Array):
            if get_local_device(data.sharding).platform != "cpu":
                # This compiles a small program for each shape, but avoids a transfer.
                data = resize_array(data.astype(self.dtype), padded_shape)
                return DeviceTensor(data, shape, axes, committed)
        host = np.asarray(read_on_host(value), self.dtype)
        data = pad_on_host(host, padded_shape)
        is_cached = type(value) is CachedHostValue and not self.is_updated
        if is_cached or placement is not None:
            data = move_array(data, placement)
        tensor = DeviceTensor(data, shape, axes, committed)
        if is_cached:
            value.copies[key] = tensor
        else:
            tensor.host = host
        return tensor

    def make_padding_error(self, axes: Iterable[int], reason: str) -> ExactAxesRequired:
        return ExactAxesRequired({InputAxis(self.index, axis): reason for axis in axes})

    def _cache_copy(self, call: CallState, value: CachedHostValue) -> DeviceTensor:
        """Upload the shared `value` for this and later calls, and evict its padded copies."""
        array = np.asarray(value.host, self.dtype)
        value.copies = {k: x for k, x in [*value.copies.items()] if not x.padded_axes}
        tensor = DeviceTensor(upload_array(array, call.placement), array.shape)
        value.copies[call.placement] = tensor
        return tensor

    def _convert_jax_array(self, call: CallState, array: jax.Array) -> KeyedArgument:
        """Convert the user's `array`, which is copied only to cast, move or donate it."""
        array = convert_to_auto_mesh(array)
        if array.dtype != self.dtype or array.weak_type or self._may_be_donated:
            array = jax.numpy.array(array, self.dtype)
        if not has_placement(array, call.placement):
            array = move_array(array, call.placement)
        call.values[self.index] = array
        call.pending_arrays += (array,)
        is_hidden_from_guards = self._is_discrete and array.ndim
        key = ("on device", array.shape) if is_hidden_from_guards else array.shape
        return array, key

    def convert_host_value(self, call: CallState, value: InputValue) -> KeyedArgument:
        """Convert a host `value`, which the user may mutate once the call has returned.

        A program reads a NumPy array in place and asynchronously. So a small one is copied,
        and for a large one the call waits for the program.
        """
        array = call.values[self.index] = np.asarray(value, self.dtype)
        if self._may_be_donated:
            return upload_array(array, call.placement), array.shape
        if not array.ndim:
            return self._number_type(array[()]), self._number_type
        if array.nbytes <= MAX_COPIED_BYTES:
            return array.copy(), array.shape
        call.must_wait = True
        # JAX caches its conversion by identity, and may have narrowed this array before.
        return array.view(), array.shape

    def trace_value(self, scope: Scope, value: InputValue, argument: PyTree) -> Padded:
        """Wrap an array, or a pair of a padded array and its shape, which becomes symbolic."""
        if not isinstance(argument, tuple):
            data = cast_array(argument, self.dtype) if argument.weak_type else argument
            return self._attach_symbols(scope, value, Padded.from_array(data))
        data, shape = argument
        lengths = list(data.shape)
        assert isinstance(scope.planner, CallPlanner)
        for axis in value.padded_axes:
            name, read = f"{self.name}.shape[{axis}]", partial(self._read_length, axis)
            make = partial(scope.symbol, name, shape[axis], 0, data.shape[axis], read)
            lengths[axis] = scope.planner.bind_axis(InputAxis(self.index, axis), make)
        return self._attach_symbols(scope, value, Padded(data, tuple(lengths)))

    def _attach_symbols(self, scope: Scope, value: InputValue, x: Padded) -> Padded:
        """Return `x` with symbols, through which guards can read integers on the host."""
        # Reading a value that each call updates would synchronize every call.
        if not is_discrete(x) or self.is_updated or _is_device_only(value):
            return ensure_symbolic_value(scope, x, self.name)
        if x.ndim == 0:
            x = ensure_symbolic_value(scope, x, self.name, self._read_scalar)
            if x.dtype == "uint64":
                return x
            assert isinstance(scope.planner, CallPlanner)
            size = scope.planner.bind_scalar(abstract_values.get_expr(x))
            if isinstance(size, int):
                return abstract_values.materialize_exprs(scope, size, x.dtype)
            return x
        limits = Interval.from_dtype(x.dtype)
        low, high = (
            Symbol(f"{name}({self.name})", limits, read=partial(self._read_extremum, k))
            for k, name in enumerate(("min", "max"))
        )
        x = x.with_abstract_value(symbolic_range=(low.as_expr(), high.as_expr()))
        read = self._read_array if x.dtype != "uint64" else None
        return ensure_symbolic_value(scope, x, self.name, read)

    def _read_array(self, values: Sequence[InputValue]) -> np.ndarray:
        return read_on_host(self.get_value(values))

    def _read_length(self, axis: int, values: Sequence[InputValue]) -> int:
        return self.get_value(values).shape[axis]

    def _read_scalar(self, values: Sequence[InputValue]) -> int:
        value = self.get_value(values)
        number = int(value.get_host_array() if type(value) is DeviceTensor else value)
        return number if number < _MAX_INT64 else _MAX_INT64

    def _read_extremum(self, side: int, values: Sequence[InputValue]) -> int:
        """Return the minimum element if `side` is 0, and the maximum if it is 1."""
        value = self.get_value(values)
        if type(value) is not DeviceTensor:
            return int(value.max() if side else value.min()) if value.size else 0
        if value.value_range is None:
            x = value.get_host_array()
            value.value_range = (int(x.min()), int(x.max())) if x.size else (0, 0)
        return value.value_range[side]


def convert_tensor(tensor: DeviceTensor) -> KeyedArgument:
    """Return the argument and key for `tensor`. A padded one is passed with its shape."""
    data, axes = tensor.data, tensor.padded_axes
    if not axes:
        return data, tensor.shape
    return (data, np.array(tensor.shape)), (data.shape, axes)


def _is_device_only(value: InputValue) -> bool:
    """Return whether guards must not transfer the elements of `value` to the host."""
    if isinstance(value, DeviceTensor):
        return get_partitioning(value.data) is not None
    return isinstance(value, jax.Array) and value.ndim > 0
