"""Orthogonal decompositions of a matrix that is padded with zeros, and their derivatives.

Each function takes the valid `shape` as traced integers, and returns zeros in the padding.
JAX's derivatives divide by the pivots or by the gaps between singular values, which are 0 in
the padding, so each decomposition has a JVP rule that masks them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pytensor.link.jax.arrays import Array, PyTree
from pytensor.link.jax.core.padded import resize_array
from pytensor.link.jax.primitives.multiply_no_nan import scale_tangent


#: Above this order, LAPACK's ``gesdd`` changes from QR iteration to divide and conquer.
LAPACK_QR_ITERATION_ORDER = 25

multiply_matrices = partial(jnp.matmul, precision=lax.Precision.HIGHEST)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shape:
    """The traced shape of the valid block of a matrix."""

    m: Array
    n: Array
    #: Static shapes, in rising order. The first that holds the block replaces the capacities.
    size_classes: tuple[tuple[int, ...], ...] = field(
        default=(), metadata={"static": True}
    )


def _call_at_size_class(
    function: Callable[[Array], PyTree], a: Array, shape: Shape
) -> PyTree:
    """Return ``function(a)``, computed at the size class of `shape` and padded with zeros."""
    if not shape.size_classes:
        return function(a)
    specs = jax.eval_shape(function, a)

    def call_cropped(capacities: Sequence[int], a: Array) -> PyTree:
        results = function(resize_array(a, capacities))
        return jax.tree.map(lambda x, spec: resize_array(x, spec.shape), results, specs)

    rows, columns = np.transpose(shape.size_classes)
    index = jnp.append((shape.m <= rows) & (shape.n <= columns), True).argmax()
    branches = [partial(call_cropped, c) for c in (*shape.size_classes, a.shape)]
    return lax.switch(index, branches, a)


def _make_mask(x: Array, lengths: Sequence[Array | int]) -> Array:
    masks = [jnp.arange(size) < n for size, n in zip(x.shape, lengths, strict=True)]
    return masks[0] if x.ndim == 1 else masks[0][:, None] & masks[1][None]


def clear_padding(x: Array, *lengths: Array | int) -> Array:
    """Return the vector or matrix `x`, with zeros beyond `lengths`."""
    return jnp.where(_make_mask(x, lengths), x, 0)


def invert_where(mask: Array, x: Array) -> Array:
    """Return ``1 / x`` where `mask` is true and 0 elsewhere, with a finite derivative there."""
    return jnp.where(mask, 1 / jnp.where(mask, x, 1), 0)


def _divide_by_gaps(tangent: Array, gaps: Array, mask: Array) -> Array:
    # A repeated value makes the gradient NaN only if the cost depends on its vectors.
    factors = jnp.asarray(invert_where(mask, gaps), tangent.dtype)
    return scale_tangent(jnp.asarray(tangent), factors)


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def compute_qr(
    a: Array, shape: Shape, is_full: bool = False, pivoting: bool = False
) -> tuple[Array, ...]:
    """Return Q, R and, with `pivoting`, the column permutation.

    A Householder reflector is zero in rows that are zero, and is the identity for a zero column.
    So the valid block has the factors of the unpadded matrix, at any rank.
    """
    m, n = shape.m, shape.n
    decompose = partial(lax.linalg.qr, full_matrices=is_full, pivoting=pivoting)
    q, r, *pivots = _call_at_size_class(decompose, a, shape)
    k = m if is_full else jnp.minimum(m, n)
    return clear_padding(q, m, k), clear_padding(r, k, n), *pivots


@compute_qr.defjvp
def _compute_qr_jvp(
    is_full: bool, pivoting: bool, primals: PyTree, tangents: PyTree
) -> PyTree:
    (a, shape), da = primals, tangents[0]
    m, n = shape.m, shape.n
    outputs = compute_qr(a, shape, is_full, pivoting)
    k, capacity = jnp.minimum(m, n), min(a.shape)
    q, r = clear_padding(outputs[0][:, :capacity], m, k), outputs[1][:capacity]
    if pivoting:
        da = da[:, outputs[2]]

    eye = jnp.eye(capacity, dtype=a.dtype)
    square = jnp.where(_make_mask(eye, (k, k)), r[:, :capacity], eye)
    scaled = lax.linalg.triangular_solve(square, clear_padding(da[:, :capacity], m, k))
    projected = multiply_matrices(q.mT.conj(), scaled)
    lower = jnp.tril(projected, -1)
    rotation = lower - lower.mT.conj() + eye * (projected - projected.conj()) / 2
    dq = scaled + multiply_matrices(q, rotation - projected)
    dr: Array = jnp.triu(
        multiply_matrices(q.mT.conj(), da) - multiply_matrices(rotation, r)
    )
    if is_full:
        _, d_complement = jax.jvp(lambda q: _compute_complement(q, m, k), (q,), (dq,))
        dq = resize_array(dq, d_complement.shape) + d_complement
        dr = resize_array(dr, a.shape)
    d_pivots = [np.zeros(p.shape, jax.dtypes.float0) for p in outputs[2:]]
    return outputs, (dq, dr, *d_pivots)


def _compute_complement(q: Array, m: Array, k: Array) -> Array:
    """Return columns ``k:m`` of ``Q - I``, for the product Q of `k` reflectors, from ``Q[:, :k]``.

    ``Q - I`` has rank `k`, so its first `k` columns determine the others.
    """
    w = clear_padding(q - jnp.eye(len(q), q.shape[1], dtype=q.dtype), m, k)
    top = clear_padding(w, k, k)
    z = multiply_matrices(w - top, jnp.linalg.pinv(top[: q.shape[1]]))
    return multiply_matrices(w, z.mT.conj())


def complete_basis(u: Array, m: Array, k: Array) -> Array:
    """Return a unitary matrix of order `m` whose first `k` columns are those of `u`."""
    q, _ = compute_qr(u, Shape(m, k), True)
    return jnp.where(jnp.arange(len(q))[None] < k, resize_array(u, q.shape), q)


def _restrict_basis(u: Array, m: Array, k: Array) -> Array:
    """Return the first `k` singular vectors `u`, made orthonormal within the first `m` rows.

    A singular value within rounding error of 0 is indistinguishable from those of the padding,
    so its vector may extend into the padding. Any unit vector that is orthogonal to the
    preceding ones can replace it.
    """

    def orthonormalize(u: Array) -> Array:
        q, r = compute_qr(u, Shape(m, k))
        return q * jnp.where(jnp.diagonal(r).real < 0, -1, 1).astype(u.dtype)[None]

    valid = clear_padding(u, m, k)
    excess = jnp.abs(clear_padding(u, len(u), k) - valid).max()
    return lax.cond(excess > jnp.finfo(u.dtype).eps, orthonormalize, lambda u: u, valid)


@jax.custom_jvp
def compute_svd(a: Array, shape: Shape) -> tuple[Array, Array, Array]:
    """Return U, the singular values and V (not its adjoint) of the reduced SVD."""
    m, n = shape.m, shape.n
    k = jnp.minimum(m, n)

    def decompose(a: Array) -> PyTree:
        default = partial(lax.linalg.svd, full_matrices=False)
        if min(a.shape) <= LAPACK_QR_ITERATION_ORDER:
            return default(a)
        # Divide and conquer rounds the padding's zeros up to `eps` times the norm, above
        # small singular values that NumPy resolves. So the valid order selects the algorithm.
        iterate = partial(default, algorithm=lax.linalg.SvdAlgorithm.QR)
        on_cpu = partial(lax.cond, k <= LAPACK_QR_ITERATION_ORDER, iterate, default)
        return lax.platform_dependent(a, cpu=on_cpu, default=default)

    u, s, vh = _call_at_size_class(decompose, a, shape)
    u, v = _restrict_basis(u, m, k), _restrict_basis(vh.mT.conj(), n, k)
    return u, clear_padding(s, k), v


def _project_tangent(
    da: Array, u: Array, v: Array, shape: Shape
) -> tuple[Array, Array, Array]:
    """Return ``U' dA V``, and the parts of ``dA V`` and ``dA' U`` orthogonal to U and V."""
    m, n = shape.m, shape.n
    da_v, da_u = multiply_matrices(da, v), multiply_matrices(da.mT.conj(), u)
    core = multiply_matrices(u.mT.conj(), da_v)
    # For a square factor, the difference is only rounding error.
    left = jnp.where(m > n, da_v - multiply_matrices(u, core), 0)
    right = jnp.where(n > m, da_u - multiply_matrices(v, core.mT.conj()), 0)
    return core, left, right


@compute_svd.defjvp
def _compute_svd_jvp(primals: PyTree, tangents: PyTree) -> PyTree:
    (a, shape), da = primals, tangents[0]
    m, n = shape.m, shape.n
    u, s, v = compute_svd(a, shape)
    k = jnp.minimum(m, n)
    core, left, right = _project_tangent(da, u, v, shape)

    # Sums and differences have separate terms, since their product could overflow.
    is_pair = _make_mask(core, (k, k)) & ~jnp.eye(len(s), dtype=bool)
    gaps, sums = s[None] - s[:, None], s[None] + s[:, None]
    common = _divide_by_gaps((core + core.mT.conj()) / 2, gaps, is_pair)
    opposite = _divide_by_gaps((core - core.mT.conj()) / 2, sums, is_pair | (sums > 0))
    inverse = invert_where(s > 0, s).astype(a.dtype)[None]
    du = multiply_matrices(u, common + opposite) + left * inverse
    dv = multiply_matrices(v, common - opposite) + right * inverse
    return (u, s, v), (du, jnp.diagonal(core).real, dv)


@jax.custom_jvp
def compute_singular_values(a: Array, shape: Shape) -> Array:
    s = _call_at_size_class(partial(lax.linalg.svd, compute_uv=False), a, shape)
    return clear_padding(s, jnp.minimum(shape.m, shape.n))


@compute_singular_values.defjvp
def _compute_singular_values_jvp(primals: PyTree, tangents: PyTree) -> PyTree:
    u, s, v = compute_svd(*primals)
    return s, (u.conj() * multiply_matrices(tangents[0], v)).sum(axis=0).real


def _multiply_adjoint(u: Array, b: Array | None) -> Array:
    return u.mT.conj() if b is None else multiply_matrices(u.mT.conj(), b)


def _apply_pinv(svd: Sequence[Array], b: Array | None, cutoff: Array) -> PyTree:
    u, s, v = svd
    # A negated comparison propagates NaN.
    is_kept = ~(s <= cutoff * s[0])
    inverse = invert_where(is_kept, s).astype(u.dtype)
    x = multiply_matrices(v, inverse[:, None] * _multiply_adjoint(u, b))
    return x, is_kept, inverse


@jax.custom_jvp
def solve_least_squares(
    a: Array, b: Array | None, shape: Shape, cutoff: Array
) -> tuple[Array, Array, Array]:
    """Return ``pinv(a) @ b``, the rank and the singular values. A `b` of None is the identity.

    Singular values of at most `cutoff` times the largest count as 0.
    """
    svd = compute_svd(a, shape)
    x, is_kept, _ = _apply_pinv(svd, b, cutoff)
    return x, is_kept.sum(), svd[1]


@solve_least_squares.defjvp
def _solve_least_squares_jvp(primals: PyTree, tangents: PyTree) -> PyTree:
    """Use divided differences of ``1 / s``, which are finite at repeated singular values."""
    (a, b, shape, cutoff), (da, db, *_) = primals, tangents
    u, s, v = compute_svd(a, shape)
    x, is_kept, inverse = _apply_pinv((u, s, v), b, cutoff)
    core, left, right = _project_tangent(da, u, v, shape)

    row, column = inverse[None], inverse[:, None]
    is_mixed = is_kept[None] != is_kept[:, None]
    gaps = invert_where(is_mixed, s[None] - s[:, None]).astype(a.dtype)
    sums = invert_where(is_mixed, s[None] + s[:, None]).astype(a.dtype)
    d_inverse = (core + core.mT.conj()) / 2 * gaps * (row - column)
    d_inverse -= (core - core.mT.conj()) / 2 * sums * (row + column)
    d_inverse -= column * core * row

    coordinates = _multiply_adjoint(u, b)
    d_coordinates = _multiply_adjoint(left * row, b)
    if b is not None:
        d_coordinates += _multiply_adjoint(u, db)
    in_span = multiply_matrices(d_inverse, coordinates) + column * d_coordinates
    dx = multiply_matrices(v, in_span)
    dx += multiply_matrices(right * row, column * coordinates)
    d_rank = np.zeros((), jax.dtypes.float0)
    return (x, is_kept.sum(), s), (dx, d_rank, jnp.diagonal(core).real)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def compute_eigh(a: Array, shape: Shape, lower: bool) -> tuple[Array, Array]:
    """Return the eigenvalues and eigenvectors of the Hermitian matrix `a`."""
    n = shape.n
    # The padding gets eigenvalues above all valid ones, so they sort last. They have the
    # scale of `a`, since the rounding error is relative to the largest eigenvalue.
    bound = jnp.minimum(2 * jnp.abs(a).sum(axis=0).max(), jnp.finfo(a.dtype).max)
    shift = jnp.where(jnp.arange(len(a)) < n, 0, jnp.where(bound == 0, 1, bound))
    shifted = a + jnp.diag(shift.astype(a.dtype))
    decompose = partial(lax.linalg.eigh, lower=lower, symmetrize_input=False)
    v, w = _call_at_size_class(decompose, shifted, shape)
    return clear_padding(w, n), clear_padding(v, n, n)


@compute_eigh.defjvp
def _compute_eigh_jvp(lower: bool, primals: PyTree, tangents: PyTree) -> PyTree:
    (a, shape), da = primals, tangents[0]
    w, v = compute_eigh(a, shape, lower)
    core = multiply_matrices(v.mT.conj(), multiply_matrices(da, v))
    is_pair = _make_mask(core, (shape.n, shape.n)) & ~jnp.eye(len(w), dtype=bool)
    rotation = _divide_by_gaps(core, w[None] - w[:, None], is_pair)
    return (w, v), (jnp.diagonal(core).real, multiply_matrices(v, rotation))
