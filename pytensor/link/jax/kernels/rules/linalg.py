"""Factorizations and triangular solves of small matrices, with LAPACK's conventions."""

import math

from pytensor.link.jax.cost_model.kernels import DIVISION_COST
from pytensor.link.jax.kernels import scalars
from pytensor.link.jax.kernels.builder import (
    BIT,
    BOOL,
    I64,
    INT64,
    ONE,
    ZERO,
    Buffer,
    Builder,
    Index,
    Tensor,
    Value,
)
from pytensor.link.jax.kernels.frame import register_pure_rule
from pytensor.link.jax.kernels.program import Node


def _subtract_product(
    b: Builder, target: Buffer, index: Index, x: Value, y: Value
) -> None:
    b.count_operations(2)
    target.write_element(index, b.fsub(target.read(index), b.fmul(x, y)))


def _divide_element(b: Builder, target: Buffer, index: Index, divisor: Value) -> None:
    b.count_operations(DIVISION_COST)
    target.write_element(index, b.fdiv(target.read(index), divisor))


def _swap_elements(buffer: Buffer, first: Index, second: Index) -> None:
    x, y = buffer.read(first), buffer.read(second)
    buffer.write_element(first, y)
    buffer.write_element(second, x)


@register_pure_rule("cholesky")
def emit_cholesky(b: Builder, node: Node, x: Tensor) -> Tensor:
    """Factor the lower triangle of `x`. The result is NaN unless that is positive definite."""
    result, n = b.copy_tensor(x), x.shape[-1]
    with b.loop_over(x.shape[:-2]) as batch:
        factor, is_valid = result.get_subarray(batch), b.make_variable(BIT(1), BOOL)
        with b.loop_over([n]) as [j]:
            with b.loop_range(j, I64(n), n / 2) as i, b.loop_range(ZERO, j, n / 3) as k:
                _subtract_product(
                    b, factor, [i, j], factor.read([i, k]), factor.read([j, k])
                )
            pivot = factor.read([j, j])
            is_positive = b.fcmp_ordered(">", pivot, pivot.type(0))
            is_valid.write_element((), b.and_(is_valid.read(()), is_positive))
            factor.write_element([j, j], root := b.call_intrinsic("sqrt", pivot))
            with b.loop_range(b.add(j, ONE), I64(n), n / 2) as i:
                _divide_element(b, factor, [i, j], root)
                factor.write_element([j, i], root.type(0))
        with b.if_then(b.not_(is_valid.read(()))), b.loop_over([n, n]) as index:
            factor.write_element(index, pivot.type(math.nan))
    return result


@register_pure_rule("triangular_solve")
def emit_triangular_solve(b: Builder, node: Node, a: Tensor, rhs: Tensor) -> Tensor:
    a, result, n = b.evaluate_once(a), b.copy_tensor(rhs), a.shape[-1]
    # ``X A = B`` is solved as ``A' X' = B'``.
    is_left = node.params["left_side"]
    is_transposed = node.params["transpose_a"] == is_left
    is_lower = node.params["lower"] != is_transposed
    is_vector = len(rhs.shape) < len(a.shape)
    column_count = 1 if is_vector else rhs.shape[-1 if is_left else -2]
    get_row = lambda step: step if is_lower else b.sub(I64(n - 1), step)
    with b.loop_over([*a.shape[:-2], n]) as [*batch, step]:
        i = get_row(step)

        def get_index(row: Value, column: Value) -> Index:
            pair = [row] if is_vector else [row, column] if is_left else [column, row]
            return [*batch, *pair]

        with b.loop_range(ZERO, step, n / 2) as earlier_step:
            k = get_row(earlier_step)
            coefficient = a.read([*batch, k, i] if is_transposed else [*batch, i, k])
            with b.loop_over([column_count]) as [j]:
                known = result.read(get_index(k, j))
                _subtract_product(b, result, get_index(i, j), coefficient, known)
        if not node.params["unit_diagonal"]:
            with b.loop_over([column_count]) as [j]:
                _divide_element(b, result, get_index(i, j), a.read([*batch, i, i]))
    return result


@register_pure_rule("lu")
def emit_lu(b: Builder, node: Node, x: Tensor) -> list[Tensor]:
    """Factor `x` with partial pivoting. Return the factors, the pivots and the permutation."""
    result, (m, n) = b.copy_tensor(x), x.shape[-2:]
    pivots, permutation = (
        b.allocate_buffer(v.shape, v.dtype) for v in node.outputs[1:]
    )
    narrow = lambda index: scalars.convert_scalar(b, INT64, index, pivots.dtype)
    with b.loop_over(permutation.shape) as index:
        permutation.write_element(index, narrow(index[-1]))
    with b.loop_over(pivots.shape) as [*batch, j]:
        factors, best = result.get_subarray(batch), b.make_variable(j, INT64)
        read_magnitude = lambda i: b.call_intrinsic("fabs", factors.read([i, j]))
        with b.loop_range(b.add(j, ONE), I64(m), m / 2) as i:
            wins = b.fcmp_ordered(">", read_magnitude(i), read_magnitude(best.read(())))
            best.write_element((), b.select(wins, i, best.read(())))
        row = best.read(())
        pivots.write_element([*batch, j], narrow(row))
        _swap_elements(permutation, [*batch, j], [*batch, row])
        with b.loop_over([n]) as [k]:
            _swap_elements(factors, [j, k], [row, k])
        pivot = factors.read([j, j])
        divisor = b.select(
            b.fcmp_ordered("==", pivot, pivot.type(0)), pivot.type(1), pivot
        )
        with b.loop_range(b.add(j, ONE), I64(m), m / 2) as i:
            _divide_element(b, factors, [i, j], divisor)
            with b.loop_range(b.add(j, ONE), I64(n), n * 2 / 3) as k:
                _subtract_product(
                    b, factors, [i, k], factors.read([i, j]), factors.read([j, k])
                )
    return [result, pivots, permutation]
