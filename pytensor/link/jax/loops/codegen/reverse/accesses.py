"""Reads and writes of k elements of an array, whose transposes cost O(k).

JAX transposes a read into an array of zeros that it adds to the cotangent. Here a read also
returns the array, so that each cotangent has one producer and is updated in place::

    x, v = read(x, i)       transposes to       dx[i] += dv
    x = write(x, i, v)      transposes to       dv = dx[i]; dx[i] = 0

XLA copies an array if it cannot order a read before the next write. An optimization barrier
on the array and the result of the read gives that order.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from pytensor.link.jax.arrays import Array
from pytensor.link.jax.jaxpr_passes.dataflow import get_atom_shape
from pytensor.link.jax.primitives.linear_map import LinearFunction, apply_linear_map


type Arrays = Sequence[Any]
#: The indices of a write, and the elements that it overwrites.
type LogEntry = tuple[Arrays, Array]


def read_in_place(
    equation: JaxprEqn, x: Array, indices: Arrays, is_mutable: bool
) -> Arrays:
    """Return `x`, and the result of the read `equation`. A mutable `x` may be written later."""
    primitive, params = equation.primitive, equation.params
    tangent_params = params | {"fill_value": 0} if "fill_value" in params else params

    def read_primal(indices: Arrays, arrays: Arrays) -> Arrays:
        results = [arrays[0], primitive.bind(arrays[0], *indices, **params)]
        return lax.optimization_barrier(results) if is_mutable else results

    def read_tangent(indices: Arrays, arrays: Arrays) -> Arrays:
        return [arrays[0], primitive.bind(arrays[0], *indices, **tangent_params)]

    def transpose(indices: Arrays, cotangents: Arrays) -> Arrays:
        return [_add_to_selection(equation, indices, *cotangents)]

    return _call_linear(read_primal, read_tangent, transpose, indices, [x])


def write_in_place(equation: JaxprEqn, x: Array, operands: Arrays) -> Array:
    """Return the result of the write `equation` on `x` and its other `operands`."""
    name, params = equation.primitive.name, equation.params
    update, indices = _split_operands(equation, operands)

    def write(indices: Arrays, arrays: Arrays) -> Arrays:
        x, update = arrays
        operands = (update, *indices) if _is_block(equation) else (*indices, update)
        return [equation.primitive.bind(x, *operands, **params)]

    def transpose(indices: Arrays, cotangents: Arrays) -> Arrays:
        dx, d_update = _read_selection(equation, *cotangents, indices)
        if name == "scatter-add":
            return [dx, d_update]
        if name == "scatter" and not params["unique_indices"]:
            # Of the updates of one element, only the one that remains has a cotangent.
            # The elements are about to be cleared, so they serve as scratch space.
            for ids in _make_update_ids(d_update):
                dx, winners = _read_selection(
                    equation, *write(indices, [dx, ids]), indices
                )
                d_update = jnp.where(winners == ids, d_update, 0)
        return [*write(indices, [dx, jnp.zeros_like(d_update)]), d_update]

    return _call_linear(write, write, transpose, indices, [x, update])[0]


def log_write(equation: JaxprEqn, x: Array, operands: Arrays) -> tuple[Array, LogEntry]:
    """Return `x`, and what undoes the write `equation` on it and its other `operands`."""
    _, indices = _split_operands(equation, operands)
    x, old = _read_selection(equation, x, indices)
    return x, (indices, old)


def undo_writes(x: Array, writes: Sequence[JaxprEqn], log: Sequence[LogEntry]) -> Array:
    """Return `x` as it was before `writes`, given the `log_write` of each."""
    for write, (indices, old) in zip(writes[::-1], log[::-1], strict=True):
        if _is_block(write):
            x = lax.dynamic_update_slice(x, old, indices, allow_negative_indices=False)
        else:
            numbers, mode = write.params["dimension_numbers"], write.params["mode"]
            x = lax.scatter(x, indices[0], old, numbers, mode=mode)
    return x


@jax.custom_jvp
def attach_tangent(value: Array, alias: Array) -> Array:
    """Return `value` with the tangent of `alias`, which is equal to it.

    Control flow can then pass on the tangent of a read-only array, and not its value.
    """
    return value


attach_tangent.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def _call_linear(
    primal: LinearFunction,
    tangent: LinearFunction,
    transpose: LinearFunction,
    indices: Arrays,
    arrays: Arrays,
) -> Arrays:
    """Return ``primal(indices, arrays)``, whose derivative is `tangent`, with `transpose`."""
    if not jnp.issubdtype(jax.typeof(arrays[0]).dtype, jnp.inexact):
        return primal(indices, arrays)

    def compute_jvp(primals: Arrays, tangents: Arrays) -> Arrays:
        results = apply_linear_map(tangent, transpose, primals[0], tangents[1])
        return primal(*primals), results

    function: Any = jax.custom_jvp(primal)
    function.defjvp(compute_jvp)
    return list(function(list(indices), list(arrays)))


def _add_to_selection(
    read: JaxprEqn, indices: Arrays, x: Array, values: Array
) -> Array:
    """Add `values` to the elements of `x` that the equation `read` selects at `indices`."""
    params = read.params
    if read.primitive.name == "gather":
        numbers = lax.ScatterDimensionNumbers(*params["dimension_numbers"])
        return lax.scatter_add(x, indices[0], values, numbers, mode=params["mode"])
    if read.primitive.name == "slice":
        indices, strides = params["start_indices"], params["strides"]
        if strides and max(strides) > 1:
            slices = map(slice, indices, params["limit_indices"], strides)
            return jnp.asarray(x).at[tuple(slices)].add(values)
    old = lax.dynamic_slice(x, indices, values.shape, allow_negative_indices=False)
    return lax.dynamic_update_slice(
        x, old + values, indices, allow_negative_indices=False
    )


def _is_block(write: JaxprEqn) -> bool:
    return write.primitive.name == "dynamic_update_slice"


def _split_operands(write: JaxprEqn, operands: Arrays) -> tuple[Any, list[Any]]:
    """Return the update and the indices among the `operands` of `write` after its array."""
    update, *indices = operands if _is_block(write) else operands[::-1]
    return update, indices


def _read_selection(write: JaxprEqn, x: Array, indices: Arrays) -> Arrays:
    """Return `x`, and the elements that `write` updates, with 0 for an update that it drops."""
    shape = get_atom_shape(_split_operands(write, write.invars[1:])[0])
    if _is_block(write):
        old = lax.dynamic_slice(x, indices, shape, allow_negative_indices=False)
    else:
        numbers, mode = write.params["dimension_numbers"], write.params["mode"]
        window = (shape[axis] for axis in numbers.update_window_dims)
        collapsed = *numbers.inserted_window_dims, *numbers.operand_batching_dims
        sizes = [1 if axis in collapsed else next(window) for axis in range(x.ndim)]
        numbers = lax.GatherDimensionNumbers(*numbers)
        old = lax.gather(x, indices[0], numbers, sizes, mode=mode, fill_value=0)
    return lax.optimization_barrier([x, old])


def _make_update_ids(updates: Array) -> list[Array]:
    """Return the digits of each update's flat index, in a base that is exact in its dtype."""
    bits, index = jnp.finfo(updates.dtype).nmant, jnp.arange(updates.size)
    shifts = range(0, max(updates.size - 1, 0).bit_length(), bits)
    digits = ((index >> shift) & ((1 << bits) - 1) for shift in shifts)
    return [digit.astype(updates.dtype).reshape(updates.shape) for digit in digits]
