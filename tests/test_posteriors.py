"""NumPyro finds the exact posterior of models whose `switch` discards an invalid value."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pytensor.tensor as pt


TIMES = np.linspace(0, 3, 12)
TABLE = np.array([0.0, 1.0, 1.6, 2.0])


def interpolate_table(xp, dose):
    """Interpolate in a table, after whose end the response stays at its last value."""
    if xp is np:
        return np.interp(dose * TIMES, np.arange(4), TABLE)
    x, table = dose * TIMES, pt.as_tensor(TABLE)
    k = pt.floor(x).astype(int)
    return pt.switch(x < 3, table[k] + (x - k) * (table[k + 1] - table[k]), TABLE[-1])


def compute_guarded_power(xp, onset):
    if xp is np:
        return np.maximum(TIMES - onset, 0) ** 1.5
    return pt.switch(TIMES > onset, (TIMES - onset) ** 1.5, 0)


@pytest.mark.slow
@pytest.mark.parametrize("chains", ["sequential", "vectorized"])
@pytest.mark.parametrize("mean", [interpolate_table, compute_guarded_power])
def test_posterior_is_exact(mean, chains):
    y = np.random.default_rng(0).normal(mean(np, 1.4), 0.5)
    with pm.Model():
        pm.Normal("y", mean(pt, pm.LogNormal("theta")), 0.5, observed=y)
        trace = pm.sample(
            2000,
            chains=2,
            cores=1,
            nuts_sampler="numpyro",
            nuts=dict(chain_method=chains),
            random_seed=0,
            progressbar=False,
            compute_convergence_checks=False,
        )
    assert not trace.sample_stats["diverging"].any()

    grid = np.linspace(0, 30, 30_001)[1:]
    likelihood = stats.norm.pdf(y, mean(np, grid[:, None]), 0.5).prod(1)
    weights = likelihood * stats.lognorm.pdf(grid, 1)
    exact = {"mean": np.average(grid, weights=weights)}
    exact["sd"] = np.sqrt(np.average((grid - exact["mean"]) ** 2, weights=weights))
    summary = az.summary(trace, round_to="none").loc["theta"]
    for moment, value in exact.items():
        assert abs(summary[moment] - value) < 4 * summary[f"mcse_{moment}"]
