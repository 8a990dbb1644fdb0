"""PyMC models with run-time slices, through its JAX samplers and JAX mode.

By default each model and each sampler runs at least once. Set ``FULL_SAMPLING=1`` to
run every model through every sampler.
"""

import os
import sys
from functools import cache

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pytensor.tensor as pt
from tests.cases.common import scan
from tests.test_examples import run_example


SAMPLE_OPTIONS = dict(
    draws=500,
    tune=500,
    chains=2,
    cores=1,
    random_seed=0,
    progressbar=False,
    compute_convergence_checks=False,
)


def make_ragged_groups_model():
    rng = np.random.default_rng(0)
    sizes = np.array([3, 0, 12, 1, 25])
    values = rng.normal(np.repeat([-1, 0, 0.5, 2, 1], sizes), 0.7)
    with pm.Model() as model:
        y, offsets = pm.Data("y", values), pm.Data("offsets", np.r_[0, sizes.cumsum()])
        mu, sigma = pm.Normal("mu", shape=len(sizes)), pm.HalfNormal("sigma")
        groups = scan(
            lambda a, b, mu, y, sigma: pm.logp(pm.Normal.dist(mu, sigma), y[a:b]).sum(),
            sequences=[offsets[:-1], offsets[1:], mu],
            non_sequences=[y, sigma],
        )
        pm.Potential("likelihood", groups.sum())
    return model


def make_renewal_model():
    interval, days = pt.as_tensor([0.4, 0.3, 0.2, 0.1]), 20
    cases = np.random.default_rng(0).poisson(10 * 1.08 ** np.arange(days))

    def update_infections(t, infections, R):
        past = infections[pt.maximum(0, t - 4) : t][::-1]
        return infections[t].set(R * (past @ interval[: past.shape[0]]))

    with pm.Model() as model:
        R, seed = pm.LogNormal("R", 0, 0.2), pm.LogNormal("seed", 3, 0.5)
        infections = scan(
            update_infections, pt.arange(1, days), pt.zeros(days)[0].set(seed), R
        )[-1]
        pm.Poisson("cases", infections, observed=cases)
    return model


def make_change_point_model():
    return run_example("nile", run_name="nile")["build_change_point_model"]()


SAMPLERS = {
    "numpyro": dict(nuts_sampler="numpyro"),
    "numpyro-vectorized": dict(
        nuts_sampler="numpyro", nuts=dict(chain_method="vectorized")
    ),
    "blackjax": dict(nuts_sampler="blackjax"),
    "blackjax-vectorized": dict(
        nuts_sampler="blackjax", nuts=dict(chain_method="vectorized")
    ),
    "nutpie": dict(nuts_sampler="nutpie", backend="jax"),
}
QUICK = [
    pytest.param(
        make_ragged_groups_model, "numpyro-vectorized", marks=pytest.mark.slow
    ),
    pytest.param(make_renewal_model, "blackjax-vectorized", marks=pytest.mark.slow),
    (make_change_point_model, "nutpie"),
]
FULL = [
    (model, name)
    for model in (make_ragged_groups_model, make_renewal_model, make_change_point_model)
    for name in SAMPLERS
]


def summarize_posterior(make_model, **sampler):
    """Return the posterior moments of each free parameter, and their Monte Carlo errors."""
    with make_model() as model:
        names = [rv.name for rv in model.free_RVs]
        trace = pm.sample(**SAMPLE_OPTIONS, **sampler, var_names=names)
    summary = az.summary(trace, var_names=names, round_to="none")
    assert summary["r_hat"].max() < 1.05
    return summary


@cache
def get_default_summary(make_model):
    return summarize_posterior(make_model)


@pytest.mark.parametrize(
    "make_model, sampler", FULL if os.environ.get("FULL_SAMPLING") == "1" else QUICK
)
def test_posterior_agrees_with_default_sampler(make_model, sampler):
    if sampler == "nutpie" and sys.version_info >= (3, 15):
        pytest.skip("nutpie has no wheel for this Python")
    actual = summarize_posterior(make_model, **SAMPLERS[sampler])
    expected = get_default_summary(make_model)
    for moment in ("mean", "sd"):
        error = np.hypot(actual[f"mcse_{moment}"], expected[f"mcse_{moment}"])
        np.testing.assert_array_less(abs(actual[moment] - expected[moment]), 4 * error)


def test_set_data_changes_length():
    with pm.Model(coords={"day": range(6)}) as model:
        y = pm.Data("y", np.zeros(6), dims="day")
        mu = pm.Normal("mu", shape=2)
        half = model.dim_lengths["day"] // 2
        mean = pt.concatenate([pt.full((half,), mu[0]), pt.full_like(y[half:], mu[1])])
        observed = pm.Normal("observed", mean, 1, observed=y, dims="day")
    logp, dlogp = model.compile_logp(mode="JAX"), model.compile_dlogp(mode="JAX")
    draw = pm.compile([], observed, random_seed=0, mode="JAX")

    point = np.array([0.3, -0.8])
    for n in (6, 11, 3, 40):
        values = np.random.default_rng(n).normal(size=n)
        pm.set_data({"y": values}, model=model, coords={"day": range(n)})
        early, late = values[: n // 2] - point[0], values[n // 2 :] - point[1]
        expected = stats.norm.logpdf(np.r_[point, early, late]).sum()
        np.testing.assert_allclose(logp({"mu": point}), expected)
        np.testing.assert_allclose(
            dlogp({"mu": point}), [early.sum(), late.sum()] - point
        )
        assert draw().shape == (n,)


def test_truncated_draws_match_distribution():
    # PyMC has no inverse CDF for the Poisson, so it draws in a while-scan.
    truncated = pm.Truncated.dist(pm.Poisson.dist(4.0), lower=2, upper=6, size=500)
    draws = pm.draw(truncated, draws=4, random_seed=0, mode="JAX")
    assert draws.shape == (4, 500)
    assert not np.array_equal(draws[0], draws[1])

    values, counts = np.unique(draws, return_counts=True)
    np.testing.assert_array_equal(values, np.arange(2, 7))
    mass = stats.poisson.pmf(values, 4.0)
    assert stats.chisquare(counts, draws.size * mass / mass.sum()).pvalue > 1e-3
