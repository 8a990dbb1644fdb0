"""Orthogonal decompositions and least squares, of matrices padded with zeros."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from pytensor.bounds import less_equal, minimum, multiply
from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array, get_jax_dtype
from pytensor.link.jax.core.broadcasting import unify_axes
from pytensor.link.jax.core.padded import Padded, Value, is_padded, resize_array
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.cost_model.linalg import (
    MAX_UNBLOCKED_QR_ORDER,
    list_size_classes,
)
from pytensor.link.jax.lowering import padded_linalg
from pytensor.link.jax.lowering.padded_linalg import Shape, multiply_matrices
from pytensor.link.jax.lowering.static.decompositions import (
    get_pinv_cutoff,
    mirror_triangle,
)
from pytensor.tensor.linalg.decomposition.eigen import Eigh, Eigvalsh
from pytensor.tensor.linalg.decomposition.qr import QR
from pytensor.tensor.linalg.decomposition.svd import SVD
from pytensor.tensor.linalg.inverse import MatrixPinv
from pytensor.tensor.linalg.solvers.lstsq import Lstsq


def _pad_with_zeros(
    scope: Scope, node: Apply, a: Padded, min_dtype: str = "float32"
) -> tuple[Array, Shape]:
    """Return the matrix `a` with zeros in its padding, and its traced shape.

    The result has no axis of capacity 0, and is promoted to `min_dtype` and the dtypes of `node`.
    """
    dtypes = [np.dtype(v.type.dtype) for v in (*node.inputs[:2], *node.outputs)]
    dtype = np.result_type(min_dtype, *(d for d in dtypes if d.kind in "fc"))
    data = jnp.asarray(scope.fill(a, 0), get_jax_dtype(dtype))
    m, n = (jnp.asarray(scope.value(length)) for length in a.lengths)
    data = resize_array(data, [max(size, 1) for size in data.shape])
    # A batch would run every branch, and an accelerator would wait for the host.
    if scope.is_batched or not scope.target.costs.is_cpu:
        return data, Shape(m, n)
    return data, Shape(m, n, list_size_classes(data.shape, a.padded_axes))


def _unify_square(
    scope: Scope, matrices: Sequence[Padded], error_type: type[Exception]
) -> list[Padded]:
    """Return `matrices` with one length and capacity on all axes, or raise `error_type`."""
    shapes = " and ".join(str(a.lengths) for a in matrices)
    error = error_type(f"expected square matrix of one order, but got {shapes}")
    n, capacity = unify_axes(scope, [(a, k) for a in matrices for k in (0, 1)], error)
    return [Padded(resize_array(a.data, (capacity,) * 2), (n, n)) for a in matrices]


def _make_hermitian(a: Array, *, lower: bool) -> Array:
    """Return the matrix that LAPACK reads from `a`: one triangle, and the real diagonal."""
    a = mirror_triangle(a, lower=lower)
    return jnp.where(jnp.eye(len(a), dtype=bool), a.real.astype(a.dtype), a)


@rule(SVD)
def lower_svd(scope: Scope, node: Apply, a: Padded) -> list[Padded]:
    data, shape = _pad_with_zeros(scope, node, a)
    (m, n), k = a.lengths, minimum(*a.lengths)
    if not node.op.compute_uv:
        s = padded_linalg.compute_singular_values(data, shape)
        return [Padded(s, (k,))]
    u, s, v = padded_linalg.compute_svd(data, shape)
    if not node.op.full_matrices:
        return [Padded(u, (m, k)), Padded(s, (k,)), Padded(v.mT.conj(), (k, n))]
    u = padded_linalg.complete_basis(u, shape.m, scope.value(k))
    v = padded_linalg.complete_basis(v, shape[1], scope.value(k))
    return [Padded(u, (m, m)), Padded(s, (k,)), Padded(v.mT.conj(), (n, n))]


@rule(QR)
def lower_qr(scope: Scope, node: Apply, a: Padded) -> list[Padded]:
    data, shape = _pad_with_zeros(scope, node, a)
    if min(data.shape) <= MAX_UNBLOCKED_QR_ORDER:
        shape = Shape(shape.m, shape.n)
    mode, (m, n) = node.op.mode, a.lengths
    q, r, *pivots = padded_linalg.compute_qr(
        data, shape, mode == "full", node.op.pivoting
    )
    permutation = [Padded(p, (n,)) for p in pivots]
    if mode == "r":
        return [Padded(resize_array(r, data.shape), (m, n)), *permutation]
    k = m if mode == "full" else minimum(m, n)
    return [Padded(q, (m, k)), Padded(r, (k, n)), *permutation]


@rule(Eigh, Eigvalsh, always=True)
def lower_eigh(scope: Scope, node: Apply, *matrices: Padded) -> Value:
    """Reduce a generalized problem to a standard one by a Cholesky factor, as LAPACK does."""
    lower, is_generalized = node.op.lower, len(matrices) == 2
    if is_generalized or isinstance(node.op, Eigvalsh):
        for matrix in matrices:
            error = ValueError("array must not contain infs or NaNs")
            scope.require(jnp.isfinite(scope.fill(matrix, 0)).all(), error)
    if not is_generalized and not is_padded(matrices[0]):
        return NotImplemented
    squares = _unify_square(scope, matrices, ValueError)
    n = squares[0].lengths[0]
    arrays, shapes = zip(
        *(_pad_with_zeros(scope, node, x) for x in squares), strict=True
    )
    a, *b = (_make_hermitian(x, lower=lower) for x in arrays)
    if is_generalized:
        identity = jnp.diag(jnp.arange(len(a)) >= scope.value(n)).astype(a.dtype)
        factor = lax.linalg.cholesky(b[0] + identity)
        message = f"{node.op}: the matrix b is not positive definite"
        scope.require(~jnp.isnan(factor).any(), np.linalg.LinAlgError(message))
        a = solve_triangular(factor, a, lower=True)
        a = solve_triangular(factor, a.mT.conj(), lower=True)
    w, v = padded_linalg.compute_eigh(a, shapes[0], lower)
    if is_generalized:
        v = solve_triangular(factor, v, trans="C", lower=True)
    return [Padded(w, (n,)), Padded(v, (n, n))][: len(node.outputs)]


@rule(MatrixPinv)
def lower_pinv(scope: Scope, node: Apply, a: Padded) -> Padded:
    if node.op.hermitian:
        (a,) = _unify_square(scope, [a], np.linalg.LinAlgError)
    data, shape = _pad_with_zeros(scope, node, a)
    if node.op.hermitian:
        data = _make_hermitian(data, lower=True)
    cutoff = get_pinv_cutoff(data.dtype, jnp.maximum(shape.m, shape.n))
    x, _, _ = padded_linalg.solve_least_squares(data, None, shape, cutoff)
    return Padded(x, a.lengths[::-1])


@rule(Lstsq, always=True)
def lower_lstsq(
    scope: Scope, node: Apply, a: Padded, b: Padded, rcond: Padded
) -> list[Value]:
    shapes = f"{a.lengths} and {b.lengths}"
    error = np.linalg.LinAlgError(f"Incompatible dimensions: {shapes}")
    scope.require(a.ndim == 2 and b.ndim in (1, 2), error)
    m, capacity = unify_axes(scope, [(a, 0), (b, 0)], error)
    is_vector = b.ndim == 1
    n, column_count = a.lengths[1], 1 if is_vector else b.lengths[1]
    # NumPy solves in double precision, which decides the rank of a float32 matrix.
    (matrix, shape), (columns, _) = (
        _pad_with_zeros(
            scope,
            node,
            Padded(resize_array(x, (capacity, x.shape[1])), (m, width)),
            "float64",
        )
        for x, width in [
            (a.data, n),
            (b.data[:, None] if is_vector else b.data, column_count),
        ]
    )
    # LAPACK replaces an `rcond` outside (0, 1) with the unit roundoff.
    limits = jnp.finfo(matrix.dtype)
    cutoff = jnp.asarray(rcond.data, limits.dtype)
    cutoff = jnp.where((cutoff > 0) & (cutoff < 1), cutoff, limits.eps / 2)
    x, rank, s = padded_linalg.solve_least_squares(matrix, columns, shape, cutoff)
    error = np.linalg.LinAlgError("SVD did not converge in Linear Least Squares")
    scope.require(~jnp.isnan(s).any(), error)

    errors = columns - multiply_matrices(matrix, x)
    residuals = (errors * errors.conj()).real.sum(axis=0)
    # NumPy returns the residuals only of an overdetermined system of full rank.
    is_full_rank = scope.symbol("<lstsq has full rank>", rank == shape.n, 0, 1)
    has_residuals = multiply(less_equal(n + 1, m), is_full_rank)
    return [
        Padded(x[:, 0], (n,)) if is_vector else Padded(x, (n, column_count)),
        Padded(residuals, (multiply(has_residuals, column_count),)),
        Padded(rank.astype("int32"), (), symbolic_range=(0, minimum(m, n))),
        Padded(s, (minimum(m, n),)),
    ]
