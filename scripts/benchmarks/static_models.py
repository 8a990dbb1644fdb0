"""Ordinary PyMC models with no run-time length, each inside a model's context."""

import numpy as np
import pymc as pm

import pytensor.tensor as pt
from benchmarks.harness import Tensor, index_builders, scan


def build_eight_schools(rng: np.random.Generator, scale: float) -> None:
    effects = pm.Normal("mu") + pm.HalfCauchy("tau", 5) * pm.Normal("z", shape=8)
    pm.Normal("y", effects, rng.uniform(9, 18, 8), observed=rng.normal(8, 10, 8))


def build_robust_regression(rng: np.random.Generator, scale: float) -> None:
    n = int(5000 * scale)
    mean = rng.normal(size=(n, 20)) @ pm.Laplace("beta", 0, 1, shape=20)
    nu, sigma = pm.Gamma("nu", 2, 0.1), pm.HalfNormal("sigma")
    pm.StudentT("y", nu, mu=mean, sigma=sigma, observed=rng.normal(size=n))


def build_logistic_regression(rng: np.random.Generator, scale: float) -> None:
    n = int(10_000 * scale)
    logits = pm.Data("X", rng.normal(size=(n, 10))) @ pm.Normal("beta", shape=10)
    pm.Bernoulli("y", logit_p=logits, observed=rng.integers(2, size=n))


def build_varying_slopes(rng: np.random.Generator, scale: float) -> None:
    n = int(10_000 * scale)
    county = pm.Data("county", rng.integers(85, size=n))
    a, b = (pm.Normal(k, 0, pm.HalfNormal(f"sd_{k}"), shape=85) for k in "ab")
    mean = a[county] + b[county] * rng.normal(size=n)
    pm.Normal("y", mean, pm.Exponential("sigma", 1), observed=rng.normal(size=n))


def build_inflated_counts(rng: np.random.Generator, scale: float) -> None:
    n = int(5000 * scale)
    mean = pt.exp(rng.normal(size=(n, 5)) @ pm.Normal("beta", shape=5))
    psi, alpha = pm.Beta("psi", 2, 2), pm.Exponential("alpha", 1)
    pm.ZeroInflatedNegativeBinomial("y", psi, mean, alpha, observed=rng.poisson(2, n))


def build_normal_mixture(rng: np.random.Generator, scale: float) -> None:
    weights, means = pm.Dirichlet("w", np.ones(4)), pm.Normal("mu", shape=4)
    y = rng.normal(size=int(3000 * scale))
    pm.NormalMixture("y", weights, means, pm.HalfNormal("sigma", shape=4), observed=y)


def build_ordinal_ratings(rng: np.random.Generator, scale: float) -> None:
    n = int(3000 * scale)
    eta = rng.normal(size=(n, 4)) @ pm.Normal("beta", shape=4)
    cuts = pm.HalfNormal("gaps", shape=4).cumsum() - 2
    pm.OrderedLogistic("y", eta, cuts, observed=rng.integers(5, size=n))


def build_censored_lifetimes(rng: np.random.Generator, scale: float) -> None:
    n = int(5000 * scale)
    life = pt.exp(rng.normal(size=(n, 4)) @ pm.Normal("beta", shape=4))
    lifetime = pm.Weibull.dist(pm.Gamma("shape", 2, 2), life)
    pm.Censored("y", lifetime, upper=2, observed=rng.weibull(1.2, n).clip(max=2))


def build_marginal_process(rng: np.random.Generator, scale: float) -> None:
    n = int(150 * scale)
    kernel = pm.HalfNormal("size") ** 2 * pm.gp.cov.Matern52(1, pm.Gamma("reach", 2, 1))
    x, y = rng.uniform(0, 10, (n, 1)), rng.normal(size=n)
    pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", x, y, pm.HalfNormal("s"))


def build_changing_volatility(rng: np.random.Generator, scale: float) -> None:
    returns = rng.normal(size=int(2000 * scale))

    def update_variance(
        previous: Tensor, variance: Tensor, floor: Tensor, shock: Tensor, memory: Tensor
    ) -> Tensor:
        return floor + shock * previous**2 + memory * variance

    parameters = [pm.HalfNormal("floor"), pm.Beta("shock", 2, 5), pm.Beta("mem", 2, 2)]
    variances = scan(
        update_variance, pt.as_tensor(returns[:-1]), pt.ones(()), parameters
    )
    pm.Normal("y", 0, pt.sqrt(variances), observed=returns[1:])


MODELS = index_builders(
    build_eight_schools,
    build_robust_regression,
    build_logistic_regression,
    build_varying_slopes,
    build_inflated_counts,
    build_normal_mixture,
    build_ordinal_ratings,
    build_censored_lifetimes,
    build_marginal_process,
    build_changing_volatility,
)
