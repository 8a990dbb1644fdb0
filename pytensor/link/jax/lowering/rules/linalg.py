"""Factorizations, solves and determinants, of matrices padded with the identity.

Where LAPACK reports a failure, `perform` returns only NaN, and so do these rules.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from pytensor.bounds import equal, minimum
from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array, get_jax_dtype
from pytensor.link.jax.core.broadcasting import unify_axes
from pytensor.link.jax.core.padded import Padded, resize_array
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.lowering.static.decompositions import (
    fill_unread_triangle,
    mirror_triangle,
)
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.decomposition.lu import LUFactor, PivotToPermutations
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.linalg.summary import Det, SLogDet


def _pad_with_identity(scope: Scope, node: Apply, a: Padded) -> Padded:
    """Return the matrix `a` with the identity in its padding, in the result's dtype."""
    dtypes = [np.dtype(v.type.dtype) for v in node.outputs]
    dtype = get_jax_dtype(np.result_type(*(d for d in dtypes if d.kind in "fc"), "f"))
    data, mask = jnp.asarray(a.data, dtype), scope.mask(a)
    if mask is not None:
        data = jnp.where(mask, data, jnp.eye(len(data), data.shape[1], dtype=dtype))
    return Padded(data, a.lengths)


def _prepare_square(
    scope: Scope, node: Apply, a: Padded, error_type: type[Exception] = ValueError
) -> Padded:
    """Like `_pad_with_identity`, but raise `error_type` unless `a` is square."""
    message = f"expected square matrix, but the shape is {a.lengths}"
    length, capacity = unify_axes(scope, [(a, 0), (a, 1)], error_type(message))
    square = Padded(resize_array(a.data, (capacity, capacity)), (length, length))
    return _pad_with_identity(scope, node, square)


def _prepare_system(
    scope: Scope, node: Apply, a: Padded, b: Padded
) -> tuple[Array, Padded]:
    """Return the square `a` padded with the identity, and `b` padded with zeros."""
    shapes = f"{a.lengths} and {b.lengths}"
    message = f"expected square matrix with the rows of b, but the shapes are {shapes}"
    n, capacity = unify_axes(scope, [(a, 0), (a, 1), (b, 0)], ValueError(message))
    a = Padded(resize_array(a.data, (capacity, capacity)), (n, n))
    b = Padded(resize_array(b.data, (capacity, *b.capacities[1:])), (n, *b.lengths[1:]))
    matrix = _pad_with_identity(scope, node, a).data
    return matrix, b.with_data(jnp.asarray(scope.fill(b, 0), matrix.dtype))


def _has_zero_pivot(triangle: Array) -> Array:
    return (jnp.diagonal(triangle) == 0).any()


def _is_singular(a: Array) -> Array:
    # XLA shares this factorization with that of the solve.
    return _has_zero_pivot(lax.linalg.lu(lax.stop_gradient(a))[0])


def _fill_nan_if(has_failed: Array, data: Array) -> Array:
    # A product, and not a select, so that gradients are NaN too.
    return data * jnp.where(has_failed, jnp.nan, 1).astype(data.real.dtype)


@rule(Cholesky, always=True)
def lower_cholesky(scope: Scope, node: Apply, a: Padded) -> Padded:
    a = _prepare_square(scope, node, a)
    data = a.data
    if scope.target.may_differentiate:
        # JAX reads one triangle, but differentiates as though it read both.
        data = mirror_triangle(data, lower=node.op.lower)
    factor = scope.stock(node, data)
    # On failure JAX fills the triangle with NaN, and leaves zeros in the rest.
    return Padded(_fill_nan_if(jnp.isnan(factor[:1, :1]).any(), factor), a.lengths)


@rule(Solve, always=True)
def lower_solve(scope: Scope, node: Apply, a: Padded, b: Padded) -> Padded:
    matrix, b = _prepare_system(scope, node, a, b)
    if b.data.size == 0:
        return b
    x = scope.stock(node, matrix, b.data)
    if node.op.assume_a not in ("pos", "tridiagonal"):
        x = _fill_nan_if(_is_singular(fill_unread_triangle(node.op, matrix)), x)
    return Padded(x, b.lengths)


@rule(SolveTriangular, CholeskySolve, always=True)
def lower_solve_triangular(scope: Scope, node: Apply, a: Padded, b: Padded) -> Padded:
    matrix, b = _prepare_system(scope, node, a, b)
    x = scope.stock(node, matrix, b.data)
    if isinstance(node.op, SolveTriangular) and not node.op.unit_diagonal:
        x = _fill_nan_if(_has_zero_pivot(matrix), x)
    return Padded(x, b.lengths)


@rule(MatrixInverse, always=True)
def lower_matrix_inverse(scope: Scope, node: Apply, a: Padded) -> Padded:
    a = _prepare_square(scope, node, a, np.linalg.LinAlgError)
    scope.require(~_is_singular(a.data), np.linalg.LinAlgError("Singular matrix"))
    return Padded(scope.stock(node, a.data), a.lengths)


@rule(Det, SLogDet, always=True)
def lower_determinant(scope: Scope, node: Apply, a: Padded) -> Array | Sequence[Array]:
    return scope.stock(node, _prepare_square(scope, node, a).data)


@rule(LUFactor, always=True)
def lower_lu_factor(scope: Scope, node: Apply, a: Padded) -> list[Padded]:
    factors, swaps = scope.stock(node, _pad_with_identity(scope, node, a).data)
    pivots = Padded(swaps, (minimum(*a.lengths),))
    diagonal = Padded(jnp.diagonal(factors), pivots.lengths)
    has_failed = (scope.fill(diagonal, 1) == 0).any()
    if 1 in a.padded_axes and not scope.guard_or_false(equal(*a.lengths)):
        # The padded columns of a tall matrix swap its valid rows: undo that.
        actual, expected = (
            lax.linalg.lu_pivots_to_permutation(p, len(factors))
            for p in (swaps, _clear_padding_swaps(scope, pivots))
        )
        factors = factors[jnp.argsort(actual)[expected]]
    return [Padded(_fill_nan_if(has_failed, factors), a.lengths), pivots]


def _clear_padding_swaps(scope: Scope, pivots: Padded) -> Array:
    """Return `pivots`, in whose padding each row is swapped with itself."""
    return scope.fill(pivots, jnp.arange(len(pivots.data))).astype("int32")


@rule(PivotToPermutations, always=True)
def lower_pivot_to_permutations(scope: Scope, node: Apply, pivots: Padded) -> Padded:
    order = scope.stock(node, _clear_padding_swaps(scope, pivots)).astype(int)
    (length,) = pivots.lengths
    return Padded(order, (length,), symbolic_range=(0, length - 1), is_distinct=True)
