"""A host callback that packs small arrays into one buffer in each direction.

JAX spends as long on each argument as on the call itself. It also narrows 64-bit arrays on
XLA's threads unless 64-bit types are on for the whole process, and a byte buffer avoids that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from pytensor.link.jax.arrays import Array, PyTree
from pytensor.link.jax.cost_model.lowering import MAX_PACKED_BYTES
from pytensor.link.jax.lowering.host_callback.primitive import call_direct, call_pure


type Arrays = list[np.ndarray]


class ArrayPacker:
    """Packs and unpacks lists of arrays with the shapes and dtypes of `arrays`.

    An array is packed into the buffer or passed separately. A NumPy array is not passed at
    all, since the host already has it.
    """

    def __init__(self, arrays: Sequence[Array | jax.ShapeDtypeStruct]):
        self._constants = [x if isinstance(x, np.ndarray) else None for x in arrays]
        self._types = [(tuple(x.shape), np.dtype(x.dtype)) for x in arrays]
        #: The index in `arrays` and the byte offset in the buffer of each packed array.
        self._packed: list[tuple[int, int]] = []
        self._separate: list[int] = []
        size, has_x64 = 0, jax.enable_x64.get_global()
        for k, (shape, dtype) in enumerate(self._types):
            nbytes = prod(shape) * dtype.itemsize
            if self._constants[k] is not None:
                continue
            if nbytes <= MAX_PACKED_BYTES or (dtype.itemsize >= 8 and not has_x64):
                self._packed.append((k, size))
                size += nbytes
            else:
                self._separate.append(k)
        #: The types that `pack_arrays` returns: the separate arrays, then any buffer.
        self.types = [jax.ShapeDtypeStruct(*self._types[k]) for k in self._separate]
        if self._packed:
            self.types.append(jax.ShapeDtypeStruct((size,), np.uint8))

    def pack_arrays(self, xp: ModuleType, arrays: Sequence[Array]) -> list[PyTree]:
        """Return the packed form of `arrays`, whose array module is `xp`."""
        packed = [arrays[k] for k in self._separate]
        if chunks := [arrays[k].ravel().view(np.uint8) for k, _ in self._packed]:
            packed.append(xp.concatenate(chunks) if chunks[1:] else chunks[0])
        return packed

    def unpack_arrays(self, packed: Sequence[Array]) -> list[PyTree]:
        """Invert `pack_arrays`."""
        arrays: list[Array | None] = [*self._constants]
        for k, array in zip(self._separate, packed, strict=False):
            arrays[k] = array
        for k, offset in self._packed:
            shape, dtype = self._types[k]
            chunk = packed[-1][offset : offset + prod(shape) * dtype.itemsize]
            arrays[k] = chunk.view(dtype).reshape(shape)
        return arrays


@dataclass(frozen=True, eq=False)
class PackedFunction:
    """`function` on packed arrays, which have leading batch axes under `jax.vmap`."""

    function: Callable[[Arrays], Arrays]
    inputs: ArrayPacker
    outputs: ArrayPacker

    def __call__(self, *operands: Array) -> Arrays:
        packed = [np.asarray(x) for x in operands]
        batch_ndim = packed[0].ndim - self.inputs.types[0].ndim if packed else 0
        if not batch_ndim:
            return self._call_single_item(packed)
        batch_shape = np.broadcast_shapes(*(x.shape[:batch_ndim] for x in packed))
        packed = [
            np.broadcast_to(x, batch_shape + x.shape[batch_ndim:]) for x in packed
        ]
        results = [np.empty(batch_shape + x.shape, x.dtype) for x in self.outputs.types]
        for index in np.ndindex(batch_shape):
            arrays = [np.asarray(x[index], order="C") for x in packed]
            rows = self._call_single_item(arrays)
            for result, row in zip(results, rows, strict=True):
                result[index] = row
        return results

    def _call_single_item(self, packed: Arrays) -> Arrays:
        results = self.function(self.inputs.unpack_arrays(packed))
        return self.outputs.pack_arrays(np, results)


def is_foreign_callback(equation: JaxprEqn) -> bool:
    """Return whether `equation` calls Python code other than through `emit_callback`."""
    if (callback := equation.params.get("callback")) is None:
        return equation.primitive.name == "debug_print"
    return not isinstance(getattr(callback, "callback_func", None), PackedFunction)


def emit_callback(
    function: Callable[[Arrays], Arrays],
    output_types: Sequence[jax.ShapeDtypeStruct],
    arrays: Sequence[Array],
    is_standalone: bool,
) -> list[jax.Array]:
    """Return ``function(arrays)``, computed on the host, as arrays of `output_types`.

    Under `jax.vmap`, one callback serves the whole batch. If the program `is_standalone`, its
    caller may transform it in any way that `jax.pure_callback` supports.
    """
    inputs, outputs = ArrayPacker(arrays), ArrayPacker(output_types)
    call = call_pure if is_standalone else call_direct
    callback = PackedFunction(function, inputs, outputs)
    operands = inputs.pack_arrays(jnp, arrays)
    results = call(*operands, function=callback, types=outputs.types)
    return outputs.unpack_arrays(results)
