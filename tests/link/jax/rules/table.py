"""One graph or more for each rule. Every operand is the first `n` of `CAPACITY` elements."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional import ifelse
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import linalg
from pytensor.tensor.blas import BatchedDot
from pytensor.tensor.extra_ops import bartlett, fill_diagonal_offset
from pytensor.tensor.signal.conv import Convolve1d, convolve1d


CAPACITY = 5
LENGTHS = 0, 1, 3, CAPACITY


class Operands(NamedTuple):
    x: pt.TensorVariable
    y: pt.TensorVariable
    #: Square, not symmetric, and positive definite whichever triangle is read.
    A: pt.TensorVariable
    #: Integers from 0 to 2.
    k: pt.TensorVariable
    n: pt.TensorVariable


def make_operands():
    """Return the graph's inputs, and the operands sliced from them."""
    x, y = (pt.tensor(name, shape=(CAPACITY,), dtype="float64") for name in "xy")
    A = pt.tensor("A", shape=(CAPACITY, CAPACITY), dtype="float64")
    k, n = pt.tensor("k", shape=(CAPACITY,), dtype="int64"), pt.lscalar("n")
    bounded = pt.specify_range(n, 0, CAPACITY)
    counts = pt.specify_range(k[:n], 0, 2)
    return [x, y, A, k, n], Operands(x[:n], y[:n], A[:n, :n], counts, bounded)


def make_arguments(n):
    """Return values for the inputs, with invalid elements from index `n` on."""
    rng = np.random.default_rng(0)
    x = np.array([0.7, 1.9, 0.4, 1.3, 1.6])
    y = np.array([1.1, 0.5, 1.7, 0.9, 0.6])
    A = rng.uniform(-0.5, 0.5, (CAPACITY, CAPACITY)) + 3 * np.eye(CAPACITY)
    k = np.array([2, 0, 2, 1, 0])
    x[n:], y[n:], A[n:], A[:, n:], k[n:] = np.nan, -np.inf, np.nan, np.inf, -77
    return x, y, A, k, np.int64(n)


class Case(NamedTuple):
    build: Callable
    #: Whether `pt.grad` knows the derivative; `jax.grad` always must.
    has_pullback: bool = True
    #: False where the rewrites would remove the Op under test.
    is_rewritten: bool = True


def pad_to_capacity(v):
    return pt.specify_shape(pt.zeros(CAPACITY)[: v.shape[0]].set(v), CAPACITY)


def apply_inner_graph(v):
    a, b = pt.dvectors("a", "b")
    return OpFromGraph([a, b], [pt.log(a) * b.sum()], inline=False)(v.x, v.y)


def make_pad_case(mode, **options):
    return Case(lambda v: pt.pad(v.x, (v.n // 2, 2), mode, **options))


def solve_by_lu(v):
    # The rows are reversed so that the factorization must pivot.
    return linalg.lu_solve(linalg.lu_factor(v.A[::-1]), v.x)


CASES = {
    "elemwise": Case(lambda v: pt.log(v.x) * pt.sqrt(v.y) / v.A),
    "sum_prod": Case(lambda v: [v.A.sum(0), v.A.prod(1), v.x.sum()]),
    "max_argmax": Case(lambda v: [v.A.max(0), v.x.min(), v.A.argmax()]),
    "all_any": Case(lambda v: [(v.x > 0.5).all(), (v.A > 1).any(0)]),
    "slices": Case(lambda v: [v.x[1:], v.A[::-1, ::2]]),
    "slice_updates": Case(lambda v: [v.x[1:].set(v.y[:-1]), v.A[::2].inc(v.x)]),
    "gather_scatter": Case(
        lambda v: [v.x[v.k % v.n], v.x[v.k % v.n].inc(v.y), v.x[-1]]
    ),
    "masks": Case(lambda v: [v.A[v.x > 1], v.x[v.y > 1].set(2.0)]),
    "shapes": Case(
        lambda v: [v.A.T[None], pt.stack([v.x.sum(), v.n]), pad_to_capacity(v.x)]
    ),
    "reshape": Case(lambda v: [v.A.ravel(), v.A.T.reshape((1, v.n * v.n))]),
    "join_split": Case(
        lambda v: pt.split(pt.join(0, v.x, v.y), [v.n // 2, 2 * v.n - v.n // 2])
    ),
    "alloc": Case(lambda v: pt.alloc(v.x, v.n, v.n)),
    "alloc_empty": Case(lambda v: pt.empty((v.n,))[::1].set(v.x), is_rewritten=False),
    "arange": Case(lambda v: pt.arange(v.n) * v.x),
    "assert": Case(
        lambda v: CheckAndRaise(AssertionError, "too long")(v.x, v.n < CAPACITY)
    ),
    "dot": Case(lambda v: [v.A @ v.A, v.A @ v.x, v.x @ v.y]),
    "batched_dot": Case(lambda v: BatchedDot()(v.A[:, None], v.A[:, :, None])),
    "blockwise": Case(lambda v: linalg.det(v.x[:, None, None] * v.A / 4)),
    "ifelse": Case(lambda v: ifelse(v.n > 2, pt.log(v.x), v.y[1:])),
    "inner_graph": Case(apply_inner_graph),
    "cumulative": Case(lambda v: [pt.cumsum(v.A, 1), pt.cumprod(v.x), v.A.cumprod(0)]),
    "sort": Case(lambda v: [pt.sort(v.x), pt.sort(v.A, 0), pt.argsort(v.A)]),
    "searchsorted": Case(
        lambda v: [
            pt.searchsorted(pt.sort(v.x), v.A),
            pt.searchsorted(v.k, v.k, "right", sorter=pt.argsort(v.k)),
        ],
        has_pullback=False,
    ),
    "unique": Case(
        lambda v: [*pt.unique(v.k, True, True, True), pt.unique(v.A)], False
    ),
    "unique_axis": Case(
        lambda v: pt.unique(v.k[:, None] // (v.k + 1), True, True, True, axis=1), False
    ),
    "repeat": Case(lambda v: [pt.repeat(v.A, v.k, axis=1), pt.repeat(v.x, v.n)]),
    "diagonal": Case(lambda v: [v.A.diagonal(), v.A.diagonal(1), v.A[1:].diagonal(-1)]),
    "eye": Case(lambda v: pt.eye(v.n, v.n + 1, v.n - 2) * v.x.sum()),
    "fill_diagonal": Case(
        lambda v: [
            pt.fill_diagonal(v.A[:, 1:], v.x.sum()),
            fill_diagonal_offset(v.A, v.y.sum(), v.n // 2),
        ]
    ),
    "fill_diagonal_3d": Case(
        lambda v: pt.fill_diagonal(v.x[:, None, None] * v.A, v.y.sum()), False
    ),
    "block_diag": Case(lambda v: linalg.block_diag(v.A[1:], v.x[:, None], v.A)),
    "multi_index": Case(
        lambda v: [
            *pt.unravel_index(v.k * v.n, pt.stack([v.n, 3]), order="F"),
            pt.ravel_multi_index((v.k, v.k[::-1]), (3, v.n + 2)),
            pt.ravel_multi_index((v.k - 1, v.k), (2, v.n + 1), "wrap", "F"),
            pt.ravel_multi_index((v.k - 1, v.k), (2, v.n + 1), "clip"),
        ]
    ),
    "bartlett": Case(lambda v: bartlett(v.n) * v.x),
    "convolve_full": Case(lambda v: convolve1d(v.x, v.y[:2], "full")),
    "convolve_valid": Case(lambda v: convolve1d(v.x, np.array([1.0, -2]), "valid")),
    "convolve_flag": Case(lambda v: Convolve1d()(v.x, v.y[v.n // 2 :], v.n > 3)),
    "pad_constant": Case(lambda v: pt.pad(v.A, v.n // 2, constant_values=(1, 2))),
    "pad_edge": make_pad_case("edge"),
    "pad_linear_ramp": make_pad_case("linear_ramp", end_values=(1, 2)),
    "pad_maximum": make_pad_case("maximum", stat_length=2),
    "pad_minimum": make_pad_case("minimum"),
    "pad_mean": make_pad_case("mean"),
    "pad_wrap": make_pad_case("wrap"),
    "pad_symmetric": make_pad_case("symmetric"),
    "pad_reflect": make_pad_case("reflect"),
    "einsum": Case(lambda v: pt.einsum("ij,j,ik->k", v.A, v.x, v.A)),
    "kron": Case(lambda v: linalg.kron(v.A, v.x[None])),
    "cholesky": Case(
        lambda v: [linalg.cholesky(v.A), linalg.cholesky(v.A, lower=False)]
    ),
    "solve": Case(lambda v: linalg.solve(v.A[::-1], v.x)),
    "solve_symmetric": Case(
        lambda v: [
            linalg.solve(v.A + v.A.T, v.A, assume_a=kind) for kind in ("sym", "pos")
        ]
    ),
    "solve_tridiagonal": Case(
        lambda v: linalg.solve(
            pt.triu(pt.tril(v.A, 1), -1), v.x, assume_a="tridiagonal"
        )
    ),
    "solve_triangular": Case(
        lambda v: [
            linalg.solve_triangular(v.A, v.x, lower=True),
            linalg.solve_triangular(v.A, v.A, unit_diagonal=True),
        ]
    ),
    "cho_solve": Case(lambda v: linalg.cho_solve((pt.tril(v.A), True), v.x)),
    "lu_solve": Case(solve_by_lu),
    "lu_factor_tall": Case(
        lambda v: pt.sin(linalg.lu_factor(v.A[::-1, :2])[0].cumsum(0)).sum(), False
    ),
    "inverse": Case(lambda v: linalg.inv(v.A)),
    "determinants": Case(lambda v: [linalg.det(v.A), *linalg.slogdet(v.A[::-1])]),
    # Functions that are built from the Ops above.
    "compress_where": Case(
        lambda v: [pt.compress(v.x > 1, v.A, axis=1), *pt.where(v.A > 0)], False
    ),
    "bincount": Case(lambda v: [pt.bincount(v.k), pt.bincount(v.k, v.x, 4)]),
    "linspace": Case(lambda v: pt.linspace(v.x.sum(), 3, v.n + 2)),
    "triangles": Case(lambda v: [pt.tri(v.n), pt.tril(v.A), pt.triu(v.A, 1)]),
    "broadcast_tile": Case(
        lambda v: [pt.broadcast_to(v.x, (v.n, v.n)), pt.tile(v.x, (2, v.n))]
    ),
    "diag": Case(lambda v: [pt.diag(v.x, 1), pt.trace(v.A)]),
    "softmax": Case(
        lambda v: [
            pt.logsumexp(v.A, 0),
            pt.special.softmax(v.A, axis=1),
            pt.special.log_softmax(v.x, axis=0),
        ]
    ),
    "moments": Case(lambda v: [v.A.mean(0), v.A.var(1)]),
    "median": Case(lambda v: pt.median(v.A, axis=1)),
    "roll_diff": Case(lambda v: [pt.roll(v.x, 2), pt.diff(v.A)]),
    "take_along_axis": Case(lambda v: pt.take_along_axis(v.A, pt.argsort(v.A), 1)),
}
