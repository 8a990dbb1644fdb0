"""Gradients as PyMC's JAX samplers compute them, each against an expert's variant."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import pytensor.tensor as pt
from benchmarks.harness import (
    Benchmark,
    Tensor,
    TimedCall,
    bind_jitted_function,
    scan,
)
from pytensor.scan.utils import until


type TensorFunction = Callable[[Tensor], Tensor]


def compile_gradient(
    term: TensorFunction, mode: str, shape: tuple[int, ...] = ()
) -> TimedCall:
    """Compile the gradient of ``term(theta).sum()``, for a positive `theta`."""
    import pymc as pm
    from pymc.sampling.jax import get_jaxified_logp

    with pm.Model() as model:
        pm.Potential("fit", term(pm.HalfFlat("theta", shape=shape)).sum())
    point = np.full(shape, 0.1)
    if mode != "JAX":
        dlogp = model.compile_dlogp(mode=mode)
        return lambda: dlogp({"theta_log__": point}).reshape(shape)
    logp = get_jaxified_logp(model)
    return bind_jitted_function(jax.grad(lambda theta: logp([theta])), point)


def build_group_mask(mode: str, scale: float) -> Benchmark:
    """One small Gaussian process for each subject."""
    rng, groups = np.random.default_rng(0), int(40 * scale)
    labels = np.sort(rng.integers(groups, size=10 * groups))
    t = pt.as_tensor(rng.uniform(0, 5, labels.size))
    y = pt.as_tensor(rng.normal(size=labels.size))
    offsets = pt.as_tensor(np.searchsorted(labels, np.arange(groups + 1)))

    def make_likelihood(get_rows: TensorFunction) -> TensorFunction:
        def compute_subject_logp(k: Tensor, length_scale: Tensor) -> Tensor:
            times = t[get_rows(k)]
            kernel = pt.exp(-abs(times[:, None] - times) / length_scale)
            L = pt.linalg.cholesky(kernel + 0.1 * pt.eye(times.size))
            z = pt.linalg.solve_triangular(L, y[get_rows(k)], lower=True)
            return -z @ z / 2 - pt.log(pt.diagonal(L)).sum()

        return lambda length_scale: scan(
            compute_subject_logp, pt.arange(groups), None, length_scale
        )

    by_mask = make_likelihood(lambda k: pt.eq(labels, k))
    by_slice = make_likelihood(lambda k: slice(offsets[k], offsets[k + 1]))
    return Benchmark(
        compile_gradient(by_mask, mode),
        {"sorted slices": compile_gradient(by_slice, "JAX")},
    )


def build_window_mask(mode: str, scale: float) -> Benchmark:
    """Each event is excited by those of the ten days before it."""
    times = np.random.default_rng(1).exponential(size=int(3000 * scale)).cumsum()
    t, starts = pt.as_tensor(times), pt.as_tensor(np.searchsorted(times, times - 10))

    def make_likelihood(get_history: TensorFunction) -> TensorFunction:
        def compute_event_logp(i: Tensor, decay: Tensor) -> Tensor:
            return pt.log(0.5 + pt.exp(-decay * (t[i] - t[get_history(i)])).sum())

        return lambda decay: scan(
            compute_event_logp, pt.arange(times.size), None, decay
        )

    by_mask = make_likelihood(lambda i: (t < t[i]) & (t > t[i] - 10))
    by_slice = make_likelihood(lambda i: slice(starts[i], i))
    return Benchmark(
        compile_gradient(by_mask, mode),
        {"searchsorted": compile_gradient(by_slice, "JAX")},
    )


def build_generous_step_limit(mode: str, scale: float) -> Benchmark:
    """Newton's method stops after about six steps."""
    shape = (int(500 * scale),)

    def take_newton_step(x: Tensor, a: Tensor) -> tuple[Tensor, until]:
        return (x + a / x) / 2, until(abs(x * x - a).max() < 1e-12)

    def make_likelihood(limit: int) -> TensorFunction:
        return lambda a: scan(
            take_newton_step, None, pt.ones(shape) * 2, a, n_steps=limit
        )[-1]

    baseline = compile_gradient(make_likelihood(20), "JAX", shape)
    return Benchmark(
        compile_gradient(make_likelihood(10_000), mode, shape),
        {"limit of 20": baseline},
    )


def build_hypergeometric(mode: str, scale: float) -> Benchmark:
    """The costly term of a Pareto/NBD model, against the JAX function that upstream calls."""
    rng, n = np.random.default_rng(2), int(2000 * scale)
    counts, x = rng.poisson(1.0, n) + 0.05, rng.uniform(0.3, 0.85, n)

    def make_operands(s: Any) -> tuple[Any, ...]:
        return counts + s, s + 0.5, counts + s + 1, x

    def compute_baseline_logp(log_s: Array) -> Array:
        values = jax.scipy.special.hyp2f1(*make_operands(jnp.exp(log_s)))
        return log_s + jnp.log(values).sum()

    candidate = compile_gradient(lambda s: pt.log(pt.hyp2f1(*make_operands(s))), mode)
    return Benchmark(
        candidate,
        {
            "jax.scipy": bind_jitted_function(
                jax.grad(compute_baseline_logp), np.float64(0.1)
            )
        },
    )
