"""Reductions, cumulative reductions and products."""

from math import prod
from typing import Any

import numpy as np
from llvmlite import ir

from pytensor.link.jax.cost_model import kernels as thresholds
from pytensor.link.jax.kernels import scalars
from pytensor.link.jax.kernels.builder import (
    I32,
    I64,
    INT64,
    ZERO,
    Builder,
    DType,
    Index,
    Tensor,
    Value,
    get_register_type,
    make_constant,
)
from pytensor.link.jax.kernels.frame import register_pure_rule
from pytensor.link.jax.kernels.program import Node, Shape, UnsupportedError
from pytensor.link.jax.kernels.rules.layout import reshape_tensor, transpose_tensor


#: The scalar function of each kind of reduction.
_OPERATORS = dict(sum="add", prod="mul") | {x: x for x in "max min and or xor".split()}


def _make_identity(kind: str, dtype: DType) -> Value:
    limits: Any = (False, True) if dtype.kind == "b" else (-np.inf, np.inf)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype).min, np.iinfo(dtype).max
    identities = {"prod": 1, "and": -1, "max": limits[0], "min": limits[1]}
    return make_constant(identities.get(kind, 0), dtype)


def _move_axes_last(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return transpose_tensor(
        x, [*(k for k in range(len(x.shape)) if k not in axes), *axes]
    )


def _combine_terms(b: Builder, kind: str, dtype: DType, x: Value, y: Value) -> Value:
    b.count_operations(1)
    if kind == "sum" and dtype.kind == "f":
        # XLA does not fix the order of a sum either.
        return b.fadd(x, y, flags=["reassoc"])
    return scalars.SCALAR_FUNCTIONS[_OPERATORS[kind]](b, dtype, x, y)


@register_pure_rule(*(f"reduce_{kind}" for kind in _OPERATORS))
def emit_reduction(b: Builder, node: Node, x: Tensor) -> Tensor:
    kind, shape = node.name.removeprefix("reduce_"), node.outputs[0].shape
    x = _move_axes_last(x, node.params["axes"])
    is_long = prod(x.shape[len(shape) :]) >= thresholds.MIN_VECTORIZED_LENGTH
    if kind in ("max", "min") and x.dtype.kind == "f" and is_long:
        return _reduce_float_keys(b, kind, x, shape)
    return _reduce_last_axes(b, kind, x, shape)


def _reduce_float_keys(b: Builder, kind: str, x: Tensor, shape: Shape) -> Tensor:
    """Reduce the floats `x` as integers of the same order, for which LLVM vectorizes the loop."""
    key_dtype = np.dtype(f"int{8 * x.dtype.itemsize}")
    limits, integer = np.iinfo(key_dtype), get_register_type(key_dtype)

    def read_key(index: Index) -> Value:
        value = x.read(index)
        # Each extreme key decodes to a NaN.
        nan_key = integer(limits.max if kind == "max" else limits.min)
        key = scalars.compute_sort_key(b, x.dtype, value)
        return b.select(scalars.is_nan(b, value), nan_key, key)

    keys = _reduce_last_axes(b, kind, Tensor(x.shape, key_dtype, read_key), shape)
    number = get_register_type(x.dtype)
    read_result = lambda index: b.bitcast(
        scalars.reorder_bits(b, keys.read(index)), number
    )
    return b.copy_tensor(Tensor(shape, x.dtype, read_result))


def _reduce_last_axes(b: Builder, kind: str, x: Tensor, shape: Shape) -> Tensor:
    result = b.allocate_buffer(shape, x.dtype)
    with b.loop_over(shape) as index:
        total = b.make_variable(_make_identity(kind, x.dtype), x.dtype)
        with b.loop_over(x.shape[len(shape) :]) as inner:
            term = x.read([*index, *inner])
            total.write_element(
                (), _combine_terms(b, kind, x.dtype, total.read(()), term)
            )
        result.write_element(index, total.read(()))
    return result


@register_pure_rule("argmax", "argmin")
def emit_arg_reduction(b: Builder, node: Node, x: Tensor) -> Tensor:
    """Return the index of the first NaN, or else of the first extremum."""
    [output], kind = node.outputs, node.name.removeprefix("arg")
    x = _move_axes_last(x, node.params["axes"])
    result = b.allocate_buffer(output.shape, output.dtype)
    with b.loop_over(output.shape) as index:
        best = b.make_variable(_make_identity(kind, x.dtype), x.dtype)
        best_index = b.make_variable(ZERO, INT64)
        with b.loop_over(x.shape[-1:]) as [k]:
            b.mark_scalar_loop()
            new, old = x.read([*index, k]), best.read(())
            wins = scalars.compare_scalars(
                ">" if kind == "max" else "<", b, x.dtype, new, old
            )
            if x.dtype.kind == "f":
                is_old_valid = b.not_(scalars.is_nan(b, old))
                wins = b.or_(wins, b.and_(scalars.is_nan(b, new), is_old_valid))
            best.write_element((), b.select(wins, new, old))
            best_index.write_element((), b.select(wins, k, best_index.read(())))
        result.write_element(
            index, scalars.convert_scalar(b, INT64, best_index.read(()), output.dtype)
        )
    return result


@register_pure_rule("cumsum", "cumprod", "cummax", "cummin")
def emit_cumulative_reduction(b: Builder, node: Node, x: Tensor) -> Tensor:
    kind, axis = node.name.removeprefix("cum"), node.params["axis"]
    result, length = b.allocate_buffer(x.shape, x.dtype), x.shape[axis]
    with b.loop_over([*x.shape[:axis], 1, *x.shape[axis + 1 :]]) as index:
        total = b.make_variable(_make_identity(kind, x.dtype), x.dtype)
        with b.loop_over([length]) as [k]:
            b.mark_scalar_loop()
            index[axis] = b.sub(I64(length - 1), k) if node.params["reverse"] else k
            value = _combine_terms(b, kind, x.dtype, total.read(()), x.read(index))
            total.write_element((), value)
            result.write_element(index, value)
    return result


@register_pure_rule("dot_general")
def emit_product(b: Builder, node: Node, lhs: Tensor, rhs: Tensor) -> Tensor:
    [output], (contracted, batched) = node.outputs, node.params["dimension_numbers"]
    precision = node.params["precision"]
    if not (
        lhs.dtype == rhs.dtype == output.dtype and isinstance(precision, tuple | None)
    ):
        types = f"{lhs.dtype} and {rhs.dtype} to {output.dtype}"
        raise UnsupportedError(
            f"kernels do not multiply {types} at precision {precision}"
        )

    def find_free_axes(x: Tensor, side: int) -> list[int]:
        bound_axes = *contracted[side], *batched[side]
        return [k for k in range(len(x.shape)) if k not in bound_axes]

    rows, columns = find_free_axes(lhs, 0), find_free_axes(rhs, 1)
    depth_shape = [lhs.shape[k] for k in contracted[0]]
    batch_rank, outer_rank = len(batched[0]), len(batched[0]) + len(rows)
    lhs = transpose_tensor(b.evaluate_once(lhs), [*batched[0], *rows, *contracted[0]])
    rhs = transpose_tensor(rhs, [*batched[1], *contracted[1], *columns])
    result, dtype = b.allocate_buffer(output.shape, output.dtype), output.dtype

    width = prod(output.shape[outer_rank:])
    is_vectorized = b.platform == "cpu" and dtype.kind == "f"
    if is_vectorized and 1 < width <= thresholds.MAX_VECTOR_WIDTH:
        # Each row of the result accumulates in vector registers.
        shape = (*rhs.shape[: batch_rank + len(depth_shape)], width)
        matrix = b.materialize_tensor(reshape_tensor(b, rhs, shape))
        vector = ir.VectorType(get_register_type(dtype), width)
        broadcast_mask = ir.VectorType(I32, width)(None)
        total = b.allocate_buffer((width,), dtype).pointer
        with b.loop_over(output.shape[:outer_rank]) as outer:
            b.store(vector(None), total, dtype.itemsize)
            with b.loop_over(depth_shape) as inner:
                factor = b.insert_element(
                    vector(None), lhs.read([*outer, *inner]), I32(0)
                )
                factor = b.shuffle_vector(factor, factor, broadcast_mask)
                address = matrix.get_address([*outer[:batch_rank], *inner])
                row, old = (
                    b.load(p, align=dtype.itemsize, typ=vector)
                    for p in (address, total)
                )
                b.store(
                    b.call_intrinsic("fmuladd", factor, row, old), total, dtype.itemsize
                )
                b.count_operations(width * thresholds.VECTOR_ELEMENT_COST)
            row = b.load(total, align=dtype.itemsize, typ=vector)
            b.store(row, result.get_address(outer), dtype.itemsize)
        return result

    rhs = b.evaluate_once(rhs)
    with b.loop_over(output.shape) as index:
        variable = b.make_variable(make_constant(0, dtype), dtype)
        with b.loop_over(depth_shape) as inner:
            x = lhs.read([*index[:outer_rank], *inner])
            y = rhs.read([*index[:batch_rank], *inner, *index[outer_rank:]])
            term = scalars.multiply_scalars(b, dtype, x, y)
            variable.write_element(
                (), _combine_terms(b, "sum", dtype, variable.read(()), term)
            )
        result.write_element(index, variable.read(()))
    return result
