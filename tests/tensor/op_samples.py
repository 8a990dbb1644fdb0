"""Sample applications of every tensor, scalar and sparse Op that has a `perform`.

A sample is a function whose parameter names select its arguments from `VALUES`. The test
supplies them in each dtype.
"""

from functools import partial

import numpy as np

import pytensor
import pytensor.tensor as pt
from pytensor import sparse
from pytensor.sparse import basic as sparse_basic
from pytensor.sparse import linalg as sparse_linalg
from pytensor.sparse import math as sparse_math
from pytensor.tensor import blas, extra_ops, fft, fourier, linalg, signal, special
from pytensor.tensor.basic import permute_row_elements
from pytensor.tensor.linalg.solvers.linear_control import TRSYL
from pytensor.tensor.math import ProdWithoutZeros


SQUARE = np.array([[5, 1, 0], [1, 7, 2], [0, 2, 6]])
TALL = np.array([[2, 7], [5, 0], [0, 3]])
VALUES = {
    "scalar": np.array(3),
    "vector": np.array([3, 1, 2]),
    "pair": np.array([2, 5]),
    "square": SQUARE,
    "other": SQUARE[::-1] + 3 * np.eye(3, dtype=int),
    "singular": np.ones((3, 3), int),
    "tall": TALL,
    "wide": TALL.T,
    "empty": np.zeros((0, 0), int),
    "empty_vector": np.zeros(0, int),
    "no_rows": np.zeros((0, 3), int),
    "no_columns": np.zeros((3, 0), int),
    "batch": np.arange(24).reshape(2, 3, 4),
    "spectrum": np.arange(12).reshape(2, 3, 2),
}

csr, csc = sparse.csr_from_dense, sparse.csc_from_dense


def apply_to_matrices(function, names=("square", "singular", "empty")):
    return [(function, [name]) for name in names]


def apply_to_rectangles(function):
    names = "square", "tall", "wide", "empty", "no_rows", "no_columns"
    return apply_to_matrices(function, names)


def apply_to_systems(function):
    systems = (
        *(["square", "vector"], ["square", "tall"], ["singular", "vector"]),
        *(["empty", "empty_vector"], ["square", "no_columns"]),
    )
    return [(function, names) for names in systems]


def draw_sample(distribution, *parameters):
    rng = pytensor.shared(np.random.default_rng(0))
    return distribution(*parameters, rng=rng, return_next_rng=True)[1]


def solve_tridiagonal(a, b):
    return linalg.tridiagonal_lu_solve(
        linalg.tridiagonal_lu_factor(a), b, b_ndim=b.ndim
    )


def fill_sparse_from_list(square, wide):
    return sparse.construct_sparse_from_list(square, wide, np.array([0, 2]))


def differentiate_sparse(function):
    def compute_gradient(square, other):
        output = function(csr(square), other)
        dense = (
            sparse.dense_from_sparse(output) if hasattr(output, "format") else output
        )
        return pt.grad(dense.sum(), [square, other], disconnected_inputs="ignore")

    return compute_gradient


LINALG = {
    "cholesky": apply_to_matrices(linalg.cholesky),
    "det": apply_to_matrices(linalg.det),
    "slogdet": apply_to_matrices(lambda a: linalg.summary.SLogDet()(a)),
    "eig": apply_to_matrices(linalg.eig),
    "eigh": apply_to_matrices(linalg.eigh),
    "eigvalsh": apply_to_matrices(linalg.eigvalsh),
    "generalized_eigh": [
        (function, ["other", "square"]) for function in (linalg.eigh, linalg.eigvalsh)
    ],
    "expm": apply_to_matrices(linalg.expm),
    "sqrtm": apply_to_matrices(linalg.sqrtm, ["square", "other", "empty"]),
    "inv": apply_to_matrices(linalg.inv),
    "pinv": apply_to_rectangles(linalg.pinv),
    "tensorinv": apply_to_matrices(partial(linalg.tensorinv, ind=1)),
    "lu": [
        sample
        for options in ({}, {"permute_l": True}, {"p_indices": True})
        for sample in apply_to_rectangles(partial(linalg.lu, **options))
    ],
    "lu_factor": apply_to_rectangles(linalg.lu_factor),
    "qr": [
        sample
        for mode in ("full", "economic", "r", "raw")
        for pivoting in (False, True)
        for sample in apply_to_matrices(
            partial(linalg.qr, mode=mode, pivoting=pivoting), ["square", "tall", "wide"]
        )
    ],
    "svd": [
        sample
        for options in ({}, {"full_matrices": False}, {"compute_uv": False})
        for sample in apply_to_rectangles(partial(linalg.svd, **options))
    ],
    "schur": [
        sample
        for output in ("real", "complex")
        for sample in apply_to_matrices(partial(linalg.schur, output=output))
    ],
    "qz": [
        (
            partial(linalg.qz, output=output, return_eigenvalues=flag),
            ["square", "other"],
        )
        for output in ("real", "complex")
        for flag in (False, True)
    ],
    "solve": [
        sample
        for kind in ("gen", "sym", "her", "pos", "tridiagonal", "banded")
        for sample in apply_to_systems(partial(linalg.solve, assume_a=kind))
    ],
    "solve_triangular": apply_to_systems(linalg.solve_triangular),
    "cho_solve": apply_to_systems(lambda a, b: linalg.cho_solve((a, True), b)),
    "lu_solve": apply_to_systems(lambda a, b: linalg.lu_solve(linalg.lu_factor(a), b)),
    "tridiagonal": [(solve_tridiagonal, ["square", b]) for b in ("vector", "tall")],
    "tensorsolve": apply_to_systems(linalg.tensorsolve),
    "lstsq": [
        (lambda a, b: linalg.lstsq(a, b, -1.0), ["tall", name])
        for name in ("vector", "square")
    ],
    "control": [
        (linalg.solve_sylvester, ["square", "other", "square"]),
        (linalg.solve_continuous_lyapunov, ["square", "other"]),
        (linalg.solve_discrete_lyapunov, ["square", "other"]),
        (linalg.solve_discrete_are, ["square", "other", "square", "square"]),
        (TRSYL(), ["square", "other", "square"]),
        (TRSYL(), ["empty", "square", "no_rows"]),
    ],
    "block_diag": [lambda square, tall: linalg.block_diag(square, tall)],
    "kron": [lambda square, tall: linalg.kron(square, tall)],
}

TENSOR = {
    "creation": [
        lambda scalar: pt.alloc(scalar, 2, 3),
        lambda scalar: pt.arange(scalar),
        lambda scalar: pt.arange(1, scalar, 0.5),
        lambda scalar: [pt.eye(scalar), pt.tri(scalar), pt.empty((scalar,))],
        lambda scalar: [extra_ops.bartlett(scalar)],
        lambda vector: [pt.diag(vector, 1), pt.identity_like(pt.diag(vector))],
        lambda scalar, vector: pt.stack([scalar, vector[0]]),
        lambda scalar: pt.tensor_from_scalar(pt.scalar_from_tensor(scalar)),
    ],
    "shapes": [
        lambda tall: [tall.T, tall.reshape((2, -1)), tall.shape, pt.roll(tall, 1)],
        lambda scalar: pt.specify_range(scalar, 0, 9),
        lambda tall: pt.split_dims(pt.join_dims(tall), (2, 3)),
        lambda tall: [pt.specify_shape(tall, (3, 2)), extra_ops.cpu_contiguous(tall)],
        lambda tall, square: pt.concatenate([tall, square], axis=1),
        lambda tall: pt.split(tall, [1, 2], n_splits=2),
        lambda tall: [pt.diagonal(tall, offset) for offset in range(-4, 4)],
        lambda tall: [pt.repeat(tall, 2, 0), pt.repeat(tall, [0, 1, 3], 0)],
        lambda tall: [pt.tile(tall, (2, 1)), pt.tril(tall), pt.trace(tall)],
    ],
    "indexing": [
        lambda tall: [tall[1], tall[::-2], tall[1:9], tall[[0, 2]], tall[tall > 1]],
        lambda tall, pair: [tall[1].set(pair), tall[1].inc(pair)],
        lambda tall, pair: [tall[[0, 0]].set(pair), tall[[0, 0]].inc(pair)],
        lambda tall: [*tall.nonzero(), permute_row_elements(tall, [1, 0])],
        lambda vector, square: pt.choose([0, 2, 1], [vector, square[0], vector]),
        lambda vector, square: pt.choose(vector % 3, square),
        lambda square, scalar: extra_ops.fill_diagonal(square, scalar),
        lambda tall, scalar: extra_ops.fill_diagonal_offset(tall, scalar, 1),
        lambda vector: pt.unravel_index(vector, (2, 3)),
        lambda vector: pt.ravel_multi_index((vector, vector), (4, 4)),
    ],
    "reductions": [
        lambda tall: [tall.sum(0), tall.prod(1), tall.mean(), ProdWithoutZeros()(tall)],
        lambda tall: [tall.any(0), tall.all(), tall.argmax(0), tall.argmax()],
        lambda tall: [tall.max(0), tall.min()],
        lambda tall: [tall.cumsum(0), tall.cumprod()],
    ],
    "sorting": [
        lambda tall: [tall.sort(0), tall.argsort(0)],
        lambda vector, pair: pt.searchsorted(pair, vector),
        lambda tall: pt.unique(tall, True, True, True),
        lambda tall: pt.unique(tall, True, True, True, axis=0),
        lambda tall: pt.unique(tall, True, True, True, axis=1),
    ],
    "products": [
        lambda wide, square: [wide @ square, pt.dot(wide, square[0])],
        lambda wide, square: pt.einsum("ij,jk->ki", wide, square),
        lambda tall: [pt.einsum("ij->i", tall), pt.einsum("ij,ij", tall, tall)],
        lambda wide, square: blas.BatchedDot()(wide[None], square[None]),
        lambda wide, square: blas.Dot22()(wide, square),
        lambda wide, square, scalar: blas.Dot22Scalar()(wide, square, scalar),
        lambda wide, square, scalar: blas.Gemm(False)(
            wide, scalar, wide, square, scalar
        ),
        lambda vector, square, scalar: blas.Gemv(False)(
            vector, scalar, square, vector, scalar
        ),
    ],
    "special": [
        lambda tall: special.softmax(tall, axis=0),
        lambda tall: special.log_softmax(tall, axis=0),
        lambda tall: pt.logsumexp(tall, axis=0),
        lambda tall, pair: pt.logaddexp(tall, pair),
        lambda tall, pair: [special.xlogy(tall, pair), special.xlog1py(tall, pair)],
    ],
    "pad": [
        (partial(pt.pad, pad_width=1, mode=mode), ["tall"])
        for mode in ("constant", "edge", "mean", "maximum", "linear_ramp")
    ],
    "convolution": [
        (partial(function, mode=mode), names)
        for mode in ("full", "valid", "same")
        for function, names in (
            (signal.convolve1d, ["vector", "pair"]),
            (signal.convolve1d, ["pair", "vector"]),
            (signal.convolve2d, ["square", "tall"]),
            (signal.convolve2d, ["tall", "square"]),
        )
    ],
    "random": [
        lambda vector, scalar: draw_sample(pt.random.normal, vector, scalar),
        lambda vector: draw_sample(pt.random.poisson, vector),
        lambda vector: draw_sample(pt.random.dirichlet, vector),
        lambda vector, square: draw_sample(
            pt.random.multivariate_normal, vector, square
        ),
        lambda tall: draw_sample(pt.random.permutation, tall),
    ],
    "fft": [
        lambda batch: fft.rfft(batch),
        lambda tall: fft.rfft(tall),
        lambda spectrum: fft.irfft(spectrum),
        lambda spectrum: fft.irfft(spectrum, is_odd=True),
        lambda tall: fourier.fft(tall, None, 0),
        lambda tall: fourier.fft(tall, 4, 1),
    ],
}

SPARSE_BINARY = (
    *(sparse.add, sparse.multiply, sparse.dot, sparse.true_dot),
    *(sparse.eq, sparse.neq, sparse.lt, sparse.le, sparse.gt, sparse.ge),
)
SPARSE = {
    "sparse_structure": [
        lambda tall: sparse.CSR(*sparse.csm_properties(csr(tall))),
        lambda tall: [csr(tall).T, csr(tall).toarray(), csr(tall).astype("float32")],
        lambda tall: [
            sparse.remove0(csc(tall)),
            sparse.ensure_sorted_indices(csr(tall)),
        ],
        lambda tall: [csr(tall)[1:, :1], csr(tall)[1, 1], csr(tall)[[0, 2]]],
        lambda tall: sparse_basic.get_item_2lists(csr(tall), [0, 2], [1, 1]),
        lambda square: sparse.diag(csc(square)),
        lambda vector: sparse.square_diagonal(vector),
        lambda tall, square: sparse.hstack([csr(tall), csr(square)], format="csr"),
        lambda wide, square: sparse.vstack([csr(wide), csr(square)], format="csc"),
        lambda tall, square: sparse_linalg.block_diag(csr(tall), square),
        fill_sparse_from_list,
    ],
    "sparse_reductions": [
        lambda tall: [sparse.sp_sum(csr(tall), axis) for axis in (None, 0, 1)],
    ],
    "sparse_scaling": [
        lambda square, vector: sparse.col_scale(csc(square), vector),
        lambda square, vector: sparse.row_scale(csc(square), vector),
        lambda square, vector: sparse_math.mul_s_v(csr(square), vector),
        lambda square, vector: sparse_math.structured_add_s_v(csr(square), vector),
        lambda square, scalar: csr(square) * scalar,
    ],
    "sparse_products": [
        lambda square, tall: sparse.structured_dot(csr(square), tall),
        lambda square, tall: sparse.structured_dot(csr(square), csr(tall)),
        lambda square, vector: sparse.dot(csr(square), vector),
        lambda square, vector: sparse.dot(vector, csr(square)),
        lambda tall, square: sparse.sampling_dot(tall, tall, csr(square)),
        lambda square, other: sparse_math.add_s_s_data(
            csr(square), csr(other * 0 + square)
        ),
        lambda square, other, scalar: sparse.usmm(scalar, csc(square), other, other),
    ],
    "sparse_binary": [
        (
            lambda a, b, f=function, convert=convert: f(csr(a), convert(b)),
            ["square", "other"],
        )
        for function in SPARSE_BINARY
        for convert in (csr, pt.as_tensor)
    ],
    "sparse_gradients": [
        differentiate_sparse(function)
        for function in (
            sparse.structured_dot,
            lambda a, b: sparse.structured_dot(a.T, b),
            lambda a, b: sparse.CSR(*sparse.csm_properties(a)),
            lambda a, b: a[[0, 2]],
            lambda a, b: sparse_basic.get_item_2lists(a, [0, 2], [1, 1]),
        )
    ],
}

SAMPLES = LINALG | TENSOR | SPARSE
