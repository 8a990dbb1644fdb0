"""Gradients of loops, by `pt.grad` and as PyMC's samplers compute them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import stats
from pymc import Model

import pytensor
import pytensor.tensor as pt
from benchmarks.harness import (
    Benchmark,
    Tensor,
    TimedCall,
    bind_jitted_function,
    make_positive_definite,
    scan,
)
from benchmarks.loops import (
    compute_masked_cholesky,
    make_attention_scan,
    make_cholesky_scan,
    make_ragged_matrices,
)
from pytensor import typed_list


def compile_logp_gradient(model: Model, mode: str, point: np.ndarray) -> TimedCall:
    """Compile a PyMC model of one free variable, as its samplers do."""
    from pymc.sampling.jax import get_jaxified_graph

    logp, inputs = model.logp(), model.value_vars
    if mode != "JAX":
        return partial(
            pytensor.function(inputs, [logp, model.dlogp()], mode=mode), point
        )
    jaxified = get_jaxified_graph(inputs, [logp])
    return bind_jitted_function(jax.value_and_grad(lambda x: jaxified(x)[0]), point)


def build_renewal(mode: str, scale: float) -> Benchmark:
    """A PyMC renewal model's logp and gradient, compiled as PyMC's samplers do it."""
    import pymc as pm

    rng, days, lags = np.random.default_rng(12), int(365 * scale), 21
    interval = rng.dirichlet(np.ones(lags))
    cases, point = rng.poisson(10, days), rng.normal(size=days - 1) / 50

    def update_infections(t: Tensor, R: Tensor, infections: Tensor) -> Tensor:
        past = infections[pt.maximum(0, t - lags) : t][::-1]
        return infections[t].set(
            1 + R * (past @ pt.as_tensor(interval)[: past.shape[0]])
        )

    with pm.Model() as model:
        R = pt.exp(pm.Normal("log_R", -0.1, 0.2, shape=days - 1))
        infections = scan(
            update_infections, [pt.arange(1, days), R], pt.zeros(days)[0].set(10)
        )[-1]
        pm.Poisson("cases", infections, observed=cases)

    def compute_rolling_logp(log_R: Array) -> Array:
        def shift_window(past: Array, R: Array) -> tuple[Array, Array]:
            new = 1 + R * (past @ interval)
            return jnp.concatenate([new[None], past[:-1]]), new

        later = lax.scan(shift_window, jnp.zeros(lags).at[0].set(10), jnp.exp(log_R))[1]
        likelihood = stats.poisson.logpmf(
            cases, jnp.concatenate([jnp.full(1, 10.0), later])
        )
        return stats.norm.logpdf(log_R, -0.1, 0.2).sum() + likelihood.sum()

    return Benchmark(
        compile_logp_gradient(model, mode, point),
        {
            "rolling window": bind_jitted_function(
                jax.value_and_grad(compute_rolling_logp), point
            )
        },
    )


def build_group_model(mode: str, scale: float) -> Benchmark:
    """A PyMC model with a mean for each of many groups, of heavy-tailed sizes."""
    import pymc as pm

    rng, n = np.random.default_rng(16), int(1000 * scale)
    sizes = np.minimum(rng.pareto(1.2, n) * 15 + 1, 1000).astype("int64")
    ends = sizes.cumsum()
    starts, y, point = ends - sizes, rng.normal(size=ends[-1]), rng.normal(size=n)

    def compute_group_logp(mean: Tensor, a: Tensor, b: Tensor, y: Tensor) -> Tensor:
        return -pt.log1p((y[a:b] - mean) ** 2).sum()

    with pm.Model() as model:
        means = pm.Normal("means", shape=n)
        bounds = map(pt.as_tensor, (starts, ends))
        groups = scan(compute_group_logp, [means, *bounds], None, pm.Data("y", y))
        pm.Potential("groups", groups.sum())

    def compute_padded_logp(means: Array) -> Array:
        k = starts[:, None] + jnp.arange(sizes.max())
        terms = jnp.log1p((jnp.asarray(y)[k] - means[:, None]) ** 2)
        return stats.norm.logpdf(means).sum() - terms.sum(where=k < ends[:, None])

    return Benchmark(
        compile_logp_gradient(model, mode, point),
        {
            "padded": bind_jitted_function(
                jax.value_and_grad(compute_padded_logp), point
            )
        },
    )


def build_cholesky_gradient(mode: str, scale: float) -> Benchmark:
    """The gradient of a loop over growing blocks."""
    spd = make_positive_definite(int(192 * scale))
    A = pytensor.shared(spd)
    out = pt.grad(pt.sin(make_cholesky_scan((A + A.T) / 2)).sum(), A)

    def bind_gradient(factor: Callable[[Array], Array]) -> TimedCall:
        return bind_jitted_function(
            jax.grad(lambda A: jnp.sin(factor((A + A.T) / 2)).sum()), spd
        )

    return Benchmark(
        pytensor.function([], out, mode=mode),
        {"masked loop": bind_gradient(compute_masked_cholesky)},
        {"jnp.linalg.cholesky": bind_gradient(jnp.linalg.cholesky)},
    )


def build_attention_gradient(mode: str, scale: float) -> Benchmark:
    """The gradient, with respect to the keys, of attention to rows [:t+1]."""
    n = int(1024 * scale)
    data = np.random.default_rng(17).normal(size=(3, n, 64)) / 4
    K, Q, V = map(pytensor.shared, data)

    out = pt.grad(pt.sin(make_attention_scan(n, Q, K, V)).sum(), K)

    def compute_masked_cost(K: Array, Q: Array, V: Array) -> Array:
        scores = jnp.where(jnp.tri(n, dtype=bool), Q @ K.T, -jnp.inf)
        return jnp.sin(jax.nn.softmax(scores) @ V).sum()

    return Benchmark(
        pytensor.function([], out, mode=mode),
        {"masked": bind_jitted_function(jax.grad(compute_masked_cost), *data)},
    )


def build_chain_training(mode: str, scale: float) -> Benchmark:
    """A step of gradient descent on a long list of differently shaped matrices."""
    values, rate = make_ragged_matrices(int(1000 * scale)), 1e-6
    matrices = typed_list.shared_list(values)
    last = scan(
        lambda k, vector, matrices: pt.tanh(vector @ matrices[k]),
        pt.arange(matrices.length()),
        pytensor.shared(np.ones(1)),
        [matrices],
    )[-1]
    cost = ((last - 1) ** 2).sum()
    gradient: Any = pt.grad(cost, matrices)
    updates: Any = {matrices: matrices - rate * gradient}

    def compute_unrolled_cost(matrices: list[Array]) -> Array:
        vector = jnp.ones(1)
        for matrix in matrices:
            vector = jnp.tanh(vector @ matrix)
        return ((vector - 1) ** 2).sum()

    @partial(jax.jit, donate_argnums=0)
    def update_matrices(matrices: list[Array]) -> tuple[Array, list[Array]]:
        cost, gradients = jax.value_and_grad(compute_unrolled_cost)(matrices)
        return cost, [m - rate * g for m, g in zip(matrices, gradients, strict=True)]

    state = [[jax.device_put(value.copy()) for value in values]]

    def run_baseline() -> Array:
        cost, state[0] = update_matrices(state[0])
        return cost

    candidate = pytensor.function([], cost, updates=updates, mode=mode)
    return Benchmark(candidate, {"unrolled": run_baseline})
