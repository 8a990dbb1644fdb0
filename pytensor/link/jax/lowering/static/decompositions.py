"""Linear algebra at exact shapes, where upstream's lowerings differ from NumPy.

JAX averages the two triangles of a symmetric matrix where LAPACK reads one, and
computes in single precision for integers of 32 bits or fewer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.jax.arrays import Array, PyTree, get_jax_dtype
from pytensor.link.jax.dispatch.basic import jax_funcify
from pytensor.link.jax.dispatch.linalg import decomposition, products, solvers
from pytensor.tensor.linalg.decomposition.eigen import Eig, Eigh, Eigvalsh
from pytensor.tensor.linalg.decomposition.lu import LU
from pytensor.tensor.linalg.decomposition.qr import QR
from pytensor.tensor.linalg.decomposition.schur import Schur
from pytensor.tensor.linalg.decomposition.svd import SVD
from pytensor.tensor.linalg.inverse import MatrixPinv
from pytensor.tensor.linalg.products import Expm, Sqrtm
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.linear_control import SolveSylvester


type Lowering = Callable[..., PyTree]

NUMPY_PINV_CUTOFF = 1e-15

_UPSTREAM: dict[type, Callable[..., Lowering]] = {
    Eig: decomposition.jax_funcify_Eig,
    Eigh: decomposition.jax_funcify_Eigh,
    Eigvalsh: decomposition.jax_funcify_Eigvalsh,
    LU: decomposition.jax_funcify_LU,
    SVD: decomposition.jax_funcify_SVD,
    Schur: decomposition.jax_funcify_Schur,
    SolveSylvester: solvers.jax_funcify_SolveSylvester,
    Sqrtm: products.jax_funcify_Sqrtm,
}


def mirror_triangle(a: Array, *, lower: bool, conjugate: bool = True) -> Array:
    """Return the symmetric or Hermitian matrix of which `a` holds one triangle."""
    lower_mask = jnp.tri(a.shape[0], dtype=bool)
    is_read = lower_mask if lower else lower_mask.T
    return jnp.where(is_read, a, a.T.conj() if conjugate else a.T)


def _promote_operands(node: Apply, lowering: Lowering) -> Lowering:
    """Wrap `lowering` to promote its operands to the precision of the output of `node`."""
    precision = np.finfo(np.result_type(node.outputs[0].type.dtype, "f")).dtype

    def promote_matrix(a: Array) -> Array:
        return jnp.asarray(a, get_jax_dtype(np.result_type(a.dtype, precision)))

    return lambda *matrices: lowering(*map(promote_matrix, matrices))


@jax_funcify.register(Eig | SVD | SolveSylvester | Sqrtm)
def jax_funcify_matrix_function(op: Op, node: Apply, **kwargs: Any) -> Lowering:
    funcify = next(f for op_type, f in _UPSTREAM.items() if isinstance(op, op_type))
    return _promote_operands(node, funcify(op, node=node, **kwargs))


@jax_funcify.register(LU)
def jax_funcify_LU(op: LU, node: Apply, **kwargs: Any) -> Lowering:
    if not op.p_indices:
        return jax_funcify_matrix_function(op, node, **kwargs)

    def compute_lu(a: Array) -> tuple[Array, ...]:
        a = jnp.asarray(a, dtype)
        permutation, lower, upper = jax.scipy.linalg.lu(a)
        rows = jnp.where(permutation != 0, jnp.arange(len(a)), 0).sum(axis=1)
        return rows.astype("int32"), lower, upper

    dtype = get_jax_dtype(node.outputs[1].type.dtype)
    return compute_lu


@jax_funcify.register(Eigh | Eigvalsh)
def jax_funcify_Eigh(op: Eigh | Eigvalsh, node: Apply, **kwargs: Any) -> Lowering:
    lowering = jax_funcify_matrix_function(op, node, **kwargs)
    return lambda a: lowering(mirror_triangle(a, lower=op.lower))


def fill_unread_triangle(op: Solve, a: Array) -> Array:
    """Return the matrix that `op` solves with, given the triangle of `a` that it reads."""
    if op.assume_a not in ("sym", "her"):
        return a
    return mirror_triangle(a, lower=op.lower, conjugate=op.assume_a == "her")


@jax_funcify.register(Solve)
def jax_funcify_Solve(op: Solve, node: Apply, **kwargs: Any) -> Lowering:
    solve = solvers.jax_funcify_Solve(op, node=node, **kwargs)
    return _promote_operands(node, lambda a, b: solve(fill_unread_triangle(op, a), b))


def get_expm_limits(node: Apply) -> tuple[int, float]:
    """Return the maximum squaring count for the `Expm` `node`, and the 1-norm that it covers.

    Each squaring can double the rounding error.
    """
    is_double = np.finfo(get_jax_dtype(node.outputs[0].type.dtype)).bits == 64
    return (31, 2e10) if is_double else (16, 5e5)


@jax_funcify.register(Expm)
def jax_funcify_Expm(op: Expm, node: Apply, **kwargs: Any) -> Lowering:
    limit, _ = get_expm_limits(node)
    return _promote_operands(node, partial(jax.scipy.linalg.expm, max_squarings=limit))


@jax_funcify.register(Schur)
def jax_funcify_Schur(op: Schur, node: Apply, **kwargs: Any) -> Lowering:
    if op.sort is not None:
        raise NotImplementedError("JAX cannot order the eigenvalues")
    return jax_funcify_matrix_function(op, node, **kwargs)


@jax_funcify.register(QR)
def jax_funcify_QR(op: QR, node: Apply, **kwargs: Any) -> Lowering:
    if op.mode == "raw":
        raise NotImplementedError("JAX does not return the reflectors")

    def compute_qr(a: Array) -> PyTree:
        outputs = jax.scipy.linalg.qr(a, mode=op.mode, pivoting=op.pivoting)
        return outputs if len(outputs) > 1 else outputs[0]

    return _promote_operands(node, compute_qr)


def get_pinv_cutoff(dtype: np.dtype, max_length: Array | int) -> Array | float:
    """Return the relative size up to which `pinv` treats a singular value as 0."""
    limits = jnp.finfo(dtype)
    if limits.bits == 64:
        return NUMPY_PINV_CUTOFF
    # In single precision, rounding errors alone would exceed NumPy's cutoff, so use JAX's.
    return 10 * limits.eps * jnp.asarray(max_length, limits.dtype)


@jax_funcify.register(MatrixPinv)
def jax_funcify_MatrixPinv(op: MatrixPinv, node: Apply, **kwargs: Any) -> Lowering:
    def compute_pinv(a: Array) -> Array:
        cutoff = get_pinv_cutoff(a.dtype, jax.core.max_dim(*a.shape))
        if op.hermitian:
            # NumPy reads the lower triangle, and JAX the mean of both.
            a = jnp.tril(a) + jnp.tril(a, -1).mT.conj()
        return jnp.linalg.pinv(a, cutoff, hermitian=op.hermitian)

    return _promote_operands(node, compute_pinv)
