"""Scans whose bodies, states or trip counts have run-time lengths."""

from itertools import pairwise

import numpy as np
import pymc as pm

import pytensor.tensor as pt
from pytensor.scan import until
from pytensor.typed_list import TypedListType, length, make_list
from tests.cases.common import (
    append_gradients,
    make_int_scalar,
    make_logp_case,
    make_positive_definite,
    make_rng,
    scan,
)


def build_growing_update():
    """Write ones((2, i+1)) * i at row i in a loop."""
    A = pt.matrix("A")
    out = scan(
        lambda i, M: M[i : i + 2, : i + 1].set(pt.ones((2, i + 1)) * i),
        sequences=pt.arange(5),
        outputs_info=A,
    )[-1]
    return (
        [A],
        append_gradients(out, [A]),
        [(make_rng(s).normal(size=(6, 6)),) for s in (0, 1)],
    )


def build_strided_update():
    """Q[:, i::3, j::3] += S[z] in a loop."""
    S = pt.tensor4("S")
    out = scan(
        lambda z, Q, S: Q[:, z % 3 :: 3, z // 3 :: 3].inc(S[z]),
        sequences=pt.arange(9),
        outputs_info=pt.zeros((2, 6, 6)),
        non_sequences=S,
    )[-1]
    return (
        [S],
        append_gradients(out, [S]),
        [(make_rng(s).normal(size=(9, 2, 2, 2)),) for s in (0, 1)],
    )


def build_matrix_chain():
    """Chain of differently shaped matrices sliced and reshaped from one buffer."""
    dims = np.array([1, 2, 4, 3, 1])
    offsets = np.r_[0, np.cumsum(dims[:-1] * dims[1:])]
    flat = pt.vector("flat")

    def multiply_next_matrix(o, m, n, vector, flat):
        return pt.zeros(4)[:n].set(vector[:m] @ flat[o : o + m * n].reshape((m, n)))

    out = scan(
        multiply_next_matrix,
        sequences=[pt.as_tensor(a) for a in (offsets[:-1], dims[:-1], dims[1:])],
        outputs_info=pt.ones(4),
        non_sequences=flat,
    )[-1, 0]
    return (
        [flat],
        append_gradients(out, [flat]),
        [(make_rng(s).normal(size=offsets[-1]),) for s in (0, 1)],
    )


def build_banded_scatter():
    """Final[j, index_map[lo:hi+1]] += f(vec[j], arange(lo, hi+1))."""
    vec, lo, hi, index_map = (
        pt.vector("vec"),
        pt.lvector("lo"),
        pt.lvector("hi"),
        pt.lvector("imap"),
    )

    def increment_row(j, v, a, b, F, index_map):
        return F[j, index_map[a : b + 1]].inc(pt.exp(-v * pt.arange(a, b + 1)))

    p = vec.shape[0]
    out = scan(
        increment_row,
        sequences=[pt.arange(p), vec, lo, hi],
        outputs_info=pt.zeros((p, p)),
        non_sequences=index_map,
    )[-1]
    calls = []
    for rng in map(make_rng, (0, 1)):
        a = rng.integers(0, 4, 6)
        calls.append(
            (rng.uniform(size=6), a, a + rng.integers(0, 3, 6), rng.integers(0, 6, 6))
        )
    return [vec, lo, hi, index_map], append_gradients(out, [vec]), calls


def build_growing_block_written_in_scan():
    """Each iteration writes a block one column wider than the last."""
    m = pt.tensor("m", shape=(5, 5))
    out = scan(
        lambda k, a: a[k : k + 2, : k + 1].set(pt.full((2, k + 1), k * 0.5)),
        [pt.arange(m.shape[0] - 1)],
        outputs_info=[m],
    )[-1]
    return [m], [out], [(make_rng().normal(size=(5, 5)) + k,) for k in range(3)]


def build_interleave_by_strided_increment():
    """A scan interleaves tiles with increments at [r::3, c::3]."""
    tiles = pt.tensor("tiles", shape=(9, 2, 2))
    order = pt.tensor("order", shape=(9,), dtype="int64")
    out = scan(
        lambda z, t, a: a[z // 3 :: 3, z % 3 :: 3].inc(t),
        [order, tiles],
        outputs_info=[pt.zeros((6, 6))],
    )[-1]
    rng = make_rng()
    calls = [(rng.normal(size=(9, 2, 2)), rng.permutation(9)) for _ in range(3)]
    return [tiles, order], [out], calls


def build_chain_of_differently_shaped_matrices():
    """A scan indexes a typed list of differently shaped matrices by its counter."""

    matrices, first = pt.dmatrices("a", "b", "c"), pt.dvector("first")

    def multiply_next_matrix(k, buffer, chain):
        m = chain[k]
        return pt.zeros_like(buffer)[: m.shape[1]].set(buffer[: m.shape[0]] @ m)

    out = scan(
        multiply_next_matrix,
        [pt.arange(3)],
        outputs_info=[first],
        non_sequences=[make_list(matrices)],
    )[-1]
    rng, calls = make_rng(), []
    for d in ((1, 2, 4, 1), (2, 3, 3, 2), (4, 1, 2, 3)):
        values = [rng.normal(size=d[k : k + 2]) for k in range(3)]
        calls.append((*values, rng.normal(size=4)))
    return [*matrices, first], [out], calls


def build_banded_scatter_between_bounds():
    """Each row is incremented at columns taken from a run-time range of an index map."""
    lo, hi, index_map = pt.lvectors("lo", "hi", "where")
    w = pt.dvector("w")
    out = scan(
        lambda a, b, v, index_map: pt.zeros(5)[index_map[a:b]].inc(v * pt.arange(a, b)),
        [lo, hi, w],
        non_sequences=[index_map],
    )
    rng, calls = make_rng(), []
    for _ in range(3):
        a = rng.integers(0, 3, size=5)
        b = a + rng.integers(1, 4, size=5)
        calls.append((a, b, rng.permutation(5), rng.normal(size=5)))
    return [lo, hi, index_map, w], [out], calls


def build_lagged_copies_of_latent_in_scan_model():
    """PyMC carry-over regression whose scan pads a shrinking, parameter-dependent prefix."""

    rng = make_rng()
    with pm.Model() as model:
        retention = pm.Beta("keep", 2, 2)
        effect = pt.tanh(pm.HalfNormal("gain") * rng.uniform(size=8))
        lags = pt.arange(3)
        shifted = scan(
            lambda k, e: pt.join(0, pt.zeros(k), e[: 8 - k]),
            [lags],
            non_sequences=[effect],
        )
        pm.Normal("sales", retention**lags @ shifted, 0.5, observed=rng.normal(size=8))
    return make_logp_case(model)


def build_regression_scan_on_single_column_data():
    """PyMC latent recursion with one regressor held in a data container."""

    rng = make_rng()
    with pm.Model() as model:
        exog = pm.Data("exog", rng.normal(size=(6, 1)))
        beta = pm.Normal("beta", shape=(1,))
        level = scan(
            lambda row, prev, b: 0.5 * prev + row @ b,
            [exog],
            outputs_info=[pt.zeros(())],
            non_sequences=[beta],
        )
        pm.Normal("y", level, 1, observed=rng.normal(size=6))
    return make_logp_case(model)


def build_while_scan_last_state():
    """Newton iteration for a cube root that stops on convergence; last state only."""
    a = pt.dscalar("a")

    def take_newton_step(r, a):
        new = (2 * r + a / r**2) / 3
        return new, until(abs(new - r) < 1e-9)

    roots = scan(take_newton_step, outputs_info=[a], non_sequences=[a], n_steps=60)
    return [a], [roots[-1]], [(np.array(v),) for v in (1.0, 27.0, 900.0)]


def build_scan_with_runtime_step_count():
    """Compound growth over a number of steps given at call time, with its gradient."""
    rate, n = pt.dvector("rate"), pt.lscalar("n")
    path = scan(
        lambda s, r: s * (1 + r) + 1,
        outputs_info=[pt.zeros_like(rate)],
        non_sequences=[rate],
        n_steps=n,
    )
    v = make_rng().uniform(size=3)
    outputs = [path[-1], pt.grad(path[-1].sum(), rate)]
    return [rate, n], outputs, [(v, make_int_scalar(k)) for k in (1, 4, 7)]


def build_scan_with_matrix_taps():
    """A two-lag vector recurrence driven by a matrix sequence of unknown length."""
    rng = make_rng()
    start, forcing = pt.dmatrix("start"), pt.dmatrix("push")
    out = scan(
        lambda u, a, b: 0.2 * a + 0.5 * b + u,
        [forcing],
        outputs_info=[{"initial": start, "taps": [-2, -1]}],
    )
    calls = [(rng.normal(size=(2, 3)), rng.normal(size=(n, 3))) for n in (1, 4, 6)]
    return [start, forcing], [out], calls


def build_solve_on_growing_block_in_scan():
    """Absorption probabilities from a linear solve on a growing leading block."""
    p = pt.dmatrix("p")
    out = scan(
        lambda k, p: pt.linalg.solve(pt.eye(k) - p[:k, :k], p[:k, k], b_ndim=1)[-1],
        [pt.arange(1, p.shape[0])],
        non_sequences=[p],
    )
    calls = [(make_rng().dirichlet(np.ones(n), size=n),) for n in (3, 4, 5)]
    return [p], [out], calls


def build_pm_ar_window():
    """AR(3) mean as dot(rho, y[t-p:t][::-1]) in a scan."""
    y = make_rng(0).normal(size=12)
    with pm.Model() as m:
        rho = pm.Normal("rho", 0, 0.5, shape=3)
        mu = scan(
            lambda t, y, rho: rho @ y[t - 3 : t][::-1],
            sequences=pt.arange(3, 12),
            non_sequences=[pt.as_tensor(y), rho],
        )
        pm.Normal("y", mu, 1, observed=y[3:])
    return make_logp_case(m)


def build_pm_renewal():
    """Renewal equation I[t] = R[t] * sum(I[max(0,t-4):t][::-1] * g[:min(t,4)])."""
    g = pt.as_tensor(np.array([0.4, 0.3, 0.2, 0.1]))
    with pm.Model() as m:
        R = pt.exp(pm.Normal("logR", 0, 0.2, shape=10))
        seed = pm.Exponential("seed", 0.1)

        def update_infections(t, Rt, infections):
            past = infections[pt.maximum(0, t - 4) : t][::-1]
            return infections[t].set(Rt * pt.sum(past * g[: past.shape[0]]))

        infections = scan(
            update_infections,
            sequences=[pt.arange(1, 10), R[1:]],
            outputs_info=pt.zeros(10)[0].set(seed),
        )[-1]
        pm.Poisson("y", infections, observed=make_rng(0).poisson(5, 10))
    return make_logp_case(m)


def build_pm_ragged_offsets():
    """Ragged groups y[off[g]:off[g+1]] in a scan, one group empty."""
    with pm.Model() as m:
        y, offsets = (
            pm.Data("y", make_rng(0).normal(size=12)),
            pm.Data("off", np.array([0, 3, 3, 8, 12])),
        )
        mu, sd = pm.Normal("mu", shape=4), pm.HalfNormal("sd")
        log_likelihood = scan(
            lambda a, b, mu, y, sd: pm.logp(pm.Normal.dist(mu, sd), y[a:b]).sum(),
            sequences=[offsets[:-1], offsets[1:], mu],
            non_sequences=[y, sd],
        )
        pm.Potential("ll", log_likelihood.sum())
    return make_logp_case(m)


def build_scan_cholesky():
    """Column Cholesky with L[j,:j] and L[j+1:,:j]."""
    A = pt.matrix("A")

    def factor_column(j, L, A):
        d = pt.sqrt(A[j, j] - L[j, :j] @ L[j, :j])
        return (
            L[j, j]
            .set(d)[j + 1 :, j]
            .set((A[j + 1 :, j] - L[j + 1 :, :j] @ L[j, :j]) / d)
        )

    L = scan(
        factor_column,
        sequences=pt.arange(A.shape[0]),
        outputs_info=pt.zeros_like(A),
        non_sequences=A,
    )[-1]
    return (
        [A],
        append_gradients(L, [A]),
        [(make_positive_definite(0, 5),), (make_positive_definite(1, 3),)],
    )


def build_scan_forward_substitution():
    """x[i] = (b[i] - L[i,:i] @ x[:i]) / L[i,i]."""
    L, b = pt.matrix("L"), pt.vector("b")
    x = scan(
        lambda i, x, L, b: x[i].set((b[i] - L[i, :i] @ x[:i]) / L[i, i]),
        sequences=pt.arange(b.shape[0]),
        outputs_info=pt.zeros_like(b),
        non_sequences=[L, b],
    )[-1]
    return (
        [L, b],
        append_gradients(x, [L, b]),
        [
            (np.tril(make_positive_definite(n, n)), make_rng(n).normal(size=n))
            for n in (5, 3)
        ],
    )


def build_scan_prefix_attention():
    """Causal attention softmax(K[:t+1] @ q) @ V[:t+1]."""
    Q, K, V = pt.matrices("Q", "K", "V")
    out = scan(
        lambda t, q, K, V: pt.special.softmax(K[: t + 1] @ q / 2, axis=-1) @ V[: t + 1],
        sequences=[pt.arange(Q.shape[0]), Q],
        non_sequences=[K, V],
    )
    return (
        [Q, K, V],
        append_gradients(out, [Q, K, V]),
        [tuple(make_rng(n).normal(size=(3, n, 4))) for n in (5, 3)],
    )


def build_scan_dtw_window():
    """DTW in two nested scans with D[i-1, j-1:j+1].min()."""
    x, y = pt.vectors("x", "y")

    def update_row(i, D, x, y):
        def update_cell(j, D, i, x, y):
            best = pt.minimum(D[i - 1, j - 1 : j + 1].min(), D[i, j - 1])
            return D[i, j].set((x[i - 1] - y[j - 1]) ** 2 + best)

        return scan(
            update_cell,
            sequences=pt.arange(1, 5),
            outputs_info=D,
            non_sequences=[i, x, y],
        )[-1]

    D = scan(
        update_row,
        sequences=pt.arange(1, 5),
        outputs_info=pt.full((5, 5), np.float64(1e6))[0, 0].set(0),
        non_sequences=[x, y],
    )
    return (
        [x, y],
        append_gradients(D[-1, -1, -1], [x, y]),
        [tuple(make_rng(s).normal(size=(2, 4))) for s in (0, 1)],
    )


def build_scan_over_slice():
    """RNN over x[:n]: the number of steps is a run-time value."""
    n, x, w = pt.lscalar("n"), pt.vector("x"), pt.scalar("w")
    h = scan(
        lambda xt, h, w: pt.tanh(w * h + xt),
        sequences=x[:n],
        outputs_info=pt.zeros((), "float64"),
        non_sequences=w,
    )
    return (
        [n, x, w],
        append_gradients(h[-1], [x, w]),
        [(k, make_rng(k).normal(size=6), 0.5) for k in (2, 6)],
    )


def build_scan_while_newton():
    """Newton square root in a while-scan of at most 30 steps."""
    a = pt.scalar("a")

    def take_newton_step(x, a):
        new = (x + a / x) / 2
        return new, until(abs(new - x) < 1e-9)

    out = scan(take_newton_step, outputs_info=a, non_sequences=a, n_steps=30)[-1]
    return (
        [a],
        append_gradients(out, [a]),
        [(make_rng(s).uniform(2, 9),) for s in (0, 1)],
    )


def build_shape_only_rnn():
    """Plain RNN over a vector of unknown static length, no slice written by the user."""
    x, w = pt.vector("x"), pt.scalar("w")
    h = scan(
        lambda xt, h, w: pt.tanh(w * h + xt),
        sequences=x,
        outputs_info=pt.zeros((), "float64"),
        non_sequences=w,
    )
    return (
        [x, w],
        append_gradients(h, [x, w]),
        [(make_rng(n).normal(size=n), 0.5) for n in (6, 3)],
    )


def build_chain_over_list_input():
    """A list argument of differently shaped matrices; the carried vector changes length."""

    matrices, first = TypedListType(pt.dmatrix)("mats"), pt.dvector("first")
    out = scan(
        lambda k, vector, matrices: vector @ matrices[k],
        sequences=pt.arange(length(matrices)),
        outputs_info=first,
        non_sequences=[matrices],
    )[-1]
    calls = []
    for d in ((1, 2, 4, 8, 1), (3, 1, 5), (2, 7, 3, 3, 6, 2, 4)):
        rng = make_rng(len(d))
        calls.append(([rng.normal(size=s) for s in pairwise(d)], rng.normal(size=d[0])))
    return [matrices, first], [out], calls


# The Python linker cannot carry a state that changes shape; the default back end can.
build_chain_over_list_input.reference = "NUMBA"
