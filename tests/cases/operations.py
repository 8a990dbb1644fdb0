"""Other sources of run-time lengths, and the Ops that consume them."""

import numpy as np
import pymc as pm

import pytensor
import pytensor.tensor as pt
from pytensor.tensor.signal import convolve1d
from tests.cases.common import (
    append_gradients,
    make_int_scalar,
    make_int_vector,
    make_logp_case,
    make_rng,
)


def build_slice_by_count_of_missing_data():
    """PyMC likelihood split at the number of sentinel values in a data container."""

    with pm.Model() as model:
        times = pm.Data("times", np.array([-1.0, -1.0, 0.4, 1.3, 0.8, 2.1]))
        rate = pm.HalfNormal("rate")
        n_lost = (times < 0).sum()
        seen = pm.logp(pm.Exponential.dist(rate), times[n_lost:])
        lost = pt.full_like(times[:n_lost], -3.0) * rate
        pm.Potential("lik", pt.concatenate([lost, seen]))
    return make_logp_case(model)


def build_slices_sized_by_model_dim():
    """PyMC model that joins and writes slices sized by half of a coordinate length."""

    with pm.Model(coords={"slot": range(8)}) as model:
        n = model.dim_lengths["slot"]
        free = pm.Normal("free", shape=(n // 2 - 1,))
        head = pt.concatenate([pt.zeros(1), free])
        mean = pt.zeros(n)[: n // 2].set(head)[n // 2 :].set(-head)
        pm.Normal("y", mean, 1, observed=make_rng().normal(size=8))
    return make_logp_case(model)


def build_imputed_vector_with_dims():
    """PyMC model that reuses a partly missing observed vector labeled with dims."""

    rng = make_rng()
    seen = rng.normal(size=5)
    seen[[1, 3]] = np.nan
    with pm.Model(coords={"row": range(5)}) as model:
        center = pm.Normal("centre")
        filled = pm.Normal("filled", center, 1, observed=seen, dims="row")
        pm.Normal("y", 2 * filled, 1, observed=rng.normal(size=5), dims="row")
    return make_logp_case(model)


def build_valid_convolution_gradient():
    """Gradient of a batched valid convolution when no length is known statically."""

    rng = make_rng()
    x, w = pt.dmatrix("x"), pt.dvector("w")
    out = convolve1d(x, w, mode="valid")
    sizes = ((9, 3), (7, 4), (6, 2))
    calls = [(rng.normal(size=(2, n)), rng.normal(size=k)) for n, k in sizes]
    return [x, w], [out, pt.grad((out**2).sum(), w)], calls


def build_arange_of_runtime_length():
    """arange(n) returned as is and used as exponents in a sum."""
    r, n = pt.dscalar("r"), pt.lscalar("n")
    calls = [(np.array(0.7), make_int_scalar(k)) for k in (3, 0, 8)]
    return [r, n], [pt.arange(n), (r ** pt.arange(n)).sum()], calls


def build_reshape_to_runtime_shape():
    """A slice of a flat vector reshaped to a shape passed as an integer vector."""
    flat, shape = pt.dvector("flat"), pt.tensor("shape", shape=(2,), dtype="int64")
    v = make_rng().normal(size=13)
    calls = [
        (v, s)
        for s in (make_int_vector(3, 4), make_int_vector(2, 6), make_int_vector(12, 1))
    ]
    return [flat, shape], [flat[1:].reshape(shape)], calls


def build_broadcast_to_runtime_shape():
    """A row broadcast to a number of rows given at call time."""
    row, n = pt.dvector("row"), pt.lscalar("n")
    v = make_rng().normal(size=3)
    out = pt.broadcast_to(row, (n, row.shape[0]))
    return [row, n], [out], [(v, make_int_scalar(k)) for k in (2, 1, 5)]


def build_unique_values_and_counts():
    """Distinct labels of an integer vector and how often each occurs."""
    labels = pt.lvector("labels")
    calls = [
        (v,)
        for v in (
            make_int_vector(3, 1, 3, 0, 1),
            make_int_vector(2, 2, 2, 2, 2),
            make_int_vector(4, 3, 2, 1, 0),
        )
    ]
    return [labels], list(pt.unique(labels, return_counts=True)), calls


def build_write_vector_through_mask():
    """Elements selected by a run-time mask are replaced by a function of themselves."""
    x, threshold = pt.dvector("x"), pt.dscalar("cut")
    is_above = x > threshold
    v = make_rng().normal(size=7)
    calls = [(v, np.array(c)) for c in (-9.0, 0.0, 9.0)]
    return [x, threshold], [x[is_above].set(pt.tanh(x[is_above]))], calls


def build_pm_adstock_shift():
    """Adstock by Python-loop shifts x[:n-lag] with n = x.shape[0] of a pm.Data."""
    rng = make_rng(0)
    with pm.Model() as m:
        x = pm.Data("x", rng.uniform(size=10))
        alpha = pm.Beta("alpha", 2, 2)
        mu = sum(
            alpha**k * pt.concatenate([pt.zeros(k), x[: x.shape[0] - k]])
            for k in range(3)
        )
        pm.Normal("y", mu, 1, observed=rng.normal(size=10))
    return make_logp_case(m)


def build_pm_ragged_repeat():
    """Group means expanded by repeat(mu, diff(offsets)), offsets in pm.Data."""
    with pm.Model() as m:
        offsets = pm.Data("off", np.array([0, 3, 4, 8, 12]))
        mu = pm.Normal("mu", shape=4)
        pm.Normal(
            "y",
            pt.repeat(mu, pt.diff(offsets)),
            1,
            observed=make_rng(0).normal(size=12),
        )
    return make_logp_case(m)


def build_pm_missing_mask():
    """Likelihood of y[~isnan(y)] given mu[~isnan(y)], y in pm.Data."""
    y = make_rng(0).normal(size=8)
    y[[1, 5]] = np.nan
    with pm.Model() as m:
        yd = pytensor.shared(y)
        mu = pm.Normal("mu", shape=8)
        is_observed = ~pt.isnan(yd)
        pm.Potential(
            "ll", pm.logp(pm.Normal.dist(mu[is_observed], 1), yd[is_observed]).sum()
        )
    return make_logp_case(m)


def build_pm_latent_mask():
    """Threshold regression whose mask x > c depends on a parameter."""
    x, y = map(pt.as_tensor, make_rng(0).normal(size=(2, 30)))
    with pm.Model() as m:
        c, b = pm.Normal("c"), pm.Normal("b")
        is_above = x > c
        pm.Potential("ll", -pt.mean((y[is_above] - b * x[is_above]) ** 2))
    return make_logp_case(m)


def build_pm_gp_marginal():
    """Marginal GP with a Cholesky factor, inputs in pm.Data."""
    rng = make_rng(0)
    with pm.Model() as m:
        X = pm.Data("X", rng.normal(size=(6, 1)))
        gp = pm.gp.Marginal(cov_func=pm.gp.cov.ExpQuad(1, pm.HalfNormal("ls")))
        gp.marginal_likelihood("y", X, rng.normal(size=6), sigma=0.5)
    return make_logp_case(m)


def build_gp_first_n():
    """GP likelihood of the first n rows of a buffer: cholesky(K[:n,:n]) and a solve."""
    n, x, y, ls = pt.lscalar("n"), pt.vector("x"), pt.vector("y"), pt.scalar("ls")
    K = pt.exp(-(((x[:n, None] - x[None, :n]) / ls) ** 2)) + 0.1 * pt.eye(n)
    L = pt.linalg.cholesky(K)
    z = pt.linalg.solve_triangular(L, y[:n], lower=True)
    log_likelihood = -0.5 * z @ z - pt.log(pt.diag(L)).sum()
    return (
        [n, x, y, ls],
        append_gradients(log_likelihood, [ls, y]),
        [(k, *make_rng(k).normal(size=(2, 6)), 0.8) for k in (3, 6, 1)],
    )
