"""Each loop plan, forced on small inputs."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.scipy.linalg import solve_triangular

import pytensor.tensor as pt
from pytensor.link.jax.cost_model import costs
from pytensor.link.jax.loops.plans import (
    Blocked,
    Segmented,
    Sequential,
    Switched,
    Vectorized,
    VectorizedByClass,
)
from tests.fuzz.imperative.counts import count_execution
from tests.link.jax.helpers import (
    assert_same,
    compare_with_reference,
    compile_function,
    compile_standalone,
    scan,
)
from tests.link.jax.lowerings import LOWERINGS, get_loop_plan


pytestmark = pytest.mark.usefixtures("quick_compilation")


rng = np.random.default_rng(0)
slow = partial(pytest.param, marks=pytest.mark.slow)


# Row and column 0 are outside every slice, and hold NaN.
N = 16
ENDS = np.cumsum([1, 1, 2, 1, 150, 0, 3, 1, 1, 2])


def build_prefixes(x):
    run_step = lambda t, x: (
        pt.special.softmax(x[1 : t + 1, 1:] @ x[t, 1:], axis=0) @ x[1 : t + 1, 1:]
    )
    return scan(run_step, [pt.arange(1, N)], None, [x])


def build_triangular_update(x):
    run_step = lambda j, L: L[j:, j].inc(pt.tanh(L[j:, 1:j] @ L[j, 1:j]))
    return scan(run_step, [pt.arange(1, N)], [x])[-1][1:, 1:]


def build_back_substitution(x):
    run_step = lambda i, X, U: X[i, 1:].inc(pt.tanh(U[i, i + 1 :] @ X[i + 1 :, 1:]))
    return scan(run_step, [pt.arange(N - 1, 0, -1)], [x], [x / 2])[-1][1:, 1:]


def build_last_column_scaling(x):
    def run_step(j, L):
        last = pt.specify_shape(L[j, j - 1 : j], 1)
        return L[j:, j].set(pt.tanh(L[j:, 1:j] @ L[j, 1:j] + last * L[j:, j - 1]))

    return scan(run_step, [pt.arange(2, N)], [x])[-1][1:, 1:]


def build_orthogonalization(x):
    def run_step(j, Q, scales, A):
        v = A[1:, j] - Q[1:, 1:j] @ (Q[1:, 1:j].T @ A[1:, j] * scales[1:j])
        return Q[1:, j].set(pt.tanh(v) / 4), scales[j].set(pt.cos(v.sum()))

    return scan(run_step, [pt.arange(1, N)], [x, x[1]], [x])[0][-1][1:, 1:]


def build_outer_sums(x):
    run_step = lambda t, total, x: total[1 : t + 1, t:].inc(
        pt.outer(x[1 : t + 1, t], x[t, t:])
    )
    return scan(run_step, [pt.arange(1, N)], [pt.zeros((N, N))], [x])[-1]


def build_suffixes(x):
    def run_step(t, y):
        v = pt.log1p(y[t:] ** 2)[0].inc(1)
        return pt.special.softmax(v, axis=0) @ y[t:][::-1] + v.max() + v[-1]

    return scan(run_step, [pt.arange(1, N)], None, [x[-2]])


def build_group_means(x):
    run_step = lambda a, b, m, y: pt.log1p((y[a:b] - m) ** 2).sum()
    ends = pt.as_tensor(ENDS)
    return scan(run_step, [ends[:-1], ends[1:], x[1, 1:]], None, [x[1:, 1:].ravel()])


def build_group_sums(x):
    run_step = lambda a, b, total, y: total + pt.log1p(y[a:b] ** 2).sum()
    ends = pt.as_tensor(ENDS)
    return scan(run_step, [ends[:-1], ends[1:]], [pt.zeros(())], [x[1:, 1:].ravel()])[
        -1
    ]


def build_band(x):
    run_step = lambda j, F, x: F[:2, pt.arange(j // 2, j) % 5].inc(
        pt.sin(x[1:3, j // 2 : j])
    )
    return scan(run_step, [pt.arange(2, N)], [pt.zeros((3, 5))], [x])[-1]


def build_sliding_window(x):
    run_step = lambda t, y: y[t].set(
        pt.tanh(y[pt.maximum(1, t - 3) : t][::-1].cumsum().sum())
    )
    return scan(run_step, [pt.arange(2, N)], [x[1]])[-1][1:]


def build_reflections(x):
    run_step = lambda j, R: R[j:, j:].inc(
        pt.outer(R[j:, j], pt.tanh(R[j:, j] @ R[j:, j:])) / 9
    )
    return scan(run_step, [pt.arange(1, N)], [x])[-1][1:, 1:]


def build_recorded_reflections(x):
    run_step = lambda j, R: R[j:, j:].inc(pt.outer(R[j:, j], pt.tanh(R[j, j:])) / 9)
    return scan(run_step, [pt.arange(1, N)], [x])[:, 1:, 1:]


def build_interleaving(x):
    run_step = lambda z, Q, x: Q[z % 2 :: 2, z // 2 :: 3].inc(
        x[1 + z : 4 + z, 1:3] ** 2
    )
    return scan(run_step, [pt.arange(5)], [x[1:7, 1:7]], [x])[-1]


def build_row_overwrites(x):
    run_step = lambda t, row, out, x: out[row].set(x[1:t, 1:3].sum(0))
    return scan(
        run_step, [pt.arange(2, 7), pt.as_tensor([3, 0, 3, -1, 0])], [x[1:6, 1:3]], [x]
    )[-1]


@pytest.mark.parametrize(
    "build, lowering, plan_type",
    [
        (build_prefixes, "plain", Sequential),
        slow(build_prefixes, "segmented", Segmented),
        slow(build_prefixes, "vectorized", Vectorized),
        (build_triangular_update, "plain", Sequential),
        (build_triangular_update, "segmented", Blocked),
        slow(build_back_substitution, "segmented", Blocked),
        slow(build_last_column_scaling, "segmented", Blocked),
        slow(build_orthogonalization, "segmented", Blocked),
        (build_outer_sums, "vectorized", Vectorized),
        (build_suffixes, "plain", Sequential),
        (build_suffixes, "vectorized", Vectorized),
        slow(build_recorded_reflections, "segmented", Segmented),
        (build_group_means, "vectorized", VectorizedByClass),
        (build_group_sums, "size_classes", Switched),
        slow(build_group_sums, "vectorized", VectorizedByClass),
        (build_band, "segmented", Segmented),
        (build_band, "vectorized", Vectorized),
        (build_sliding_window, "plain", Sequential),
        slow(build_reflections, "segmented", Segmented),
        (build_interleaving, "plain", Sequential),
        (build_interleaving, "vectorized", Vectorized),
        (build_row_overwrites, "vectorized", Vectorized),
    ],
)
def test_plan_matches_reference_and_ignores_unread_nan(
    build, lowering, plan_type, monkeypatch
):
    monkeypatch.setattr(costs, "get_device_costs", lambda: LOWERINGS[lowering])
    x = pt.dmatrix("x")
    finite = rng.normal(size=(N, N)) / 2
    data, with_infinity = finite.copy(), finite.copy()
    data[0] = data[:, 0] = np.nan
    with_infinity[N - 2, 3] = np.inf
    out = build(x)
    cost = pt.sin(out).sum()
    with np.errstate(invalid="ignore"):
        fn = compare_with_reference([x], [out], [data], [with_infinity])
    assert type(get_loop_plan(fn, data)) is plan_type

    [expected] = compare_with_reference([x], [pt.grad(cost, x)], [data])(data)
    assert np.isfinite(expected).all()
    assert_same(
        jax.jit(compile_standalone([x], [out]))(with_infinity), fn(with_infinity)
    )
    value = compile_standalone([x], [cost])
    assert_same(
        [jax.jit(jax.grad(lambda x: value(x)[0]))(data)], [np.asarray(expected)]
    )


def test_vectorized_loop_raises_error_of_one_iteration(monkeypatch):
    monkeypatch.setattr(costs, "get_device_costs", lambda: LOWERINGS["vectorized"])
    x, sizes = pt.dvector("x"), pt.lvector("sizes")
    fn = compile_function(
        [x, sizes], scan(lambda n, x: x[:n].max(), [sizes], None, [x])
    )
    assert fn(np.arange(4.0), [1, 3, 2]).tolist() == [0, 2, 1]
    with pytest.raises(ValueError, match="zero-size"):
        fn(np.arange(4.0), [1, 0, 2])


def test_jax_grad_accumulates_no_full_cotangent_per_iteration():
    L, n = pt.dmatrix("L"), 64
    run_step = lambda i, x, L: x[i].set((1 - L[i, :i] @ x[:i]) / L[i, i])
    fn = compile_standalone(
        [L], [scan(run_step, pt.arange(n), pt.zeros(n), L)[-1].sum()]
    )
    gradient, matrix = jax.grad(lambda L: fn(L)[0]), np.tri(n) / n + np.eye(n)
    expected = jax.grad(lambda L: solve_triangular(L, np.ones(n), lower=True).sum())(
        matrix
    )
    assert_same([gradient(matrix)], [np.asarray(expected)])

    # One pass over the matrix in each iteration would exceed this.
    assert count_execution(gradient, [matrix]).work < n**3


def test_short_loop_is_vectorized_only_for_large_array():
    S = pt.dtensor3("S")
    run_step = lambda z, Q, S: Q[z % 3 :: 3, z // 3 :: 3].inc(S[z])
    out = scan(run_step, pt.arange(9), pt.zeros((3 * S.shape[1], 3 * S.shape[2])), S)[
        -1
    ]
    small, large = rng.normal(size=(9, 2, 2)), rng.normal(size=(9, 50, 50))
    fn = compare_with_reference([S], [out], [small], [large])
    assert isinstance(get_loop_plan(fn, small), Sequential)
    assert isinstance(get_loop_plan(fn, large), Vectorized)
