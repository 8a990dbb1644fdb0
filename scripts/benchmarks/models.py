"""The gradient of PyMC models, as its JAX samplers compute it and in ``mode="JAX"``.

A ragged model compares these two entry points. A static model is timed against upstream
PyTensor, from ``.venv/stock`` or the directory that STOCK_PYTENSOR names. Both are also timed
on the default Numba back end, which has no target.
"""

import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, lru_cache
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from pymc import Model

import pytensor
from benchmarks import ragged_models, static_models
from benchmarks.harness import (
    Result,
    TimedCall,
    assert_results_match,
    bind_jitted_function,
    time_call,
    time_first_calls,
    time_later_calls,
)


MAX_SAMPLER_SLOWDOWN = 1.5
MAX_UPSTREAM_SLOWDOWN = 1.1
ENTRY_POINTS = "sampler", "function"
ROUND_COUNT = 15
SECONDS_PER_ROUND = 0.02

MODELS = {
    f"{kind}/{name}": builder
    for kind, module in (("ragged", ragged_models), ("static", static_models))
    for name, builder in module.MODELS.items()
}


@lru_cache(1)
def compile_gradients(name: str, mode: str, scale: float) -> dict[str, TimedCall]:
    """Return the gradient of the model `name` near its initial point, by each entry point."""
    # Imported late, because it changes JAX's devices for every other benchmark.
    from pymc.sampling.jax import get_jaxified_logp

    def build_model() -> Model:
        with Model() as model:
            MODELS[name](np.random.default_rng(0), scale)
        return model

    model, rng = build_model(), np.random.default_rng(1)
    start = model.initial_point(random_seed=0)
    point = {
        v.name: np.asarray(start[v.name] + rng.normal(0, 0.1, start[v.name].shape))
        for v in model.value_vars
    }
    # The sampler borrows the data of its model, so the functions have another.
    function_model = build_model()

    @cache
    def compile_sampler() -> TimedCall:
        gradient = jax.grad(get_jaxified_logp(model))
        return bind_jitted_function(
            lambda values: jnp.concatenate([g.ravel() for g in gradient(values)]),
            list(point.values()),
        )

    @cache
    def compile_function(mode: str) -> Any:
        # Numba's cache on disk would hide its compile time.
        with pytensor.config.change_flags(numba__cache=False):
            dlogp = function_model.compile_dlogp(mode=mode)
            if mode == "NUMBA":
                dlogp(point)
        return dlogp

    # Each compiles in its first call, whose time so includes the rewrites.
    return {
        "sampler": lambda: compile_sampler()(),
        "function": lambda: compile_function(mode)(point),
        "numba": lambda: compile_function("NUMBA")(point),
    }


def measure_ragged_model(name: str, mode: str, scale: float) -> Result:
    calls = compile_gradients(name, mode, scale)
    first, later = time_first_calls(calls), time_later_calls(calls)
    ratio = later["sampler"] / later["function"]
    return {
        "first": first,
        "later": later,
        "summary": f"{ratio:.2f}x the time of the function (at most {MAX_SAMPLER_SLOWDOWN}x)",
        "met": ratio <= MAX_SAMPLER_SLOWDOWN,
    }


@cache
def get_worker(*directories: str) -> ProcessPoolExecutor:
    """Return a worker process that searches `directories` first for modules."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with patch.object(sys, "path", [*directories, *sys.path]):
        pool.submit(int).result()
    return pool


def time_first_call(entry_point: str, *model_args: Any) -> tuple[float, np.ndarray]:
    seconds, result = time_call(compile_gradients(*model_args)[entry_point])
    return seconds, np.asarray(result)


def time_round(entry_point: str, *model_args: Any) -> list[float]:
    call, times = compile_gradients(*model_args)[entry_point], [0.0]
    while sum(times) < SECONDS_PER_ROUND:
        times.append(time_call(call)[0])
    return times[1:]


def measure_static_model(*model_args: Any) -> Result:
    directory = os.environ.get("STOCK_PYTENSOR", f"{sys.prefix}/stock")
    workers = {"ours": get_worker(), "stock": get_worker(directory)}
    variants = {
        f"{entry_point}, {version}": (pool, entry_point)
        for entry_point in ENTRY_POINTS
        for version, pool in workers.items()
    }
    variants["numba"] = workers["ours"], "numba"
    first = {
        k: p.submit(time_first_call, r, *model_args).result()
        for k, (p, r) in variants.items()
    }
    for _, result in first.values():
        assert_results_match(result, first["function, stock"][1])
    times: dict[str, list[float]] = {variant: [] for variant in variants}
    for _ in range(ROUND_COUNT):
        for variant, (pool, entry_point) in variants.items():
            times[variant] += pool.submit(time_round, entry_point, *model_args).result()
    later = {variant: statistics.median(seconds) for variant, seconds in times.items()}
    ratios = {r: later[f"{r}, ours"] / later[f"{r}, stock"] for r in ENTRY_POINTS}
    ratio_text = ", ".join(
        f"{entry_point} {ratio:.2f}x" for entry_point, ratio in ratios.items()
    )
    return {
        "first": {variant: seconds for variant, (seconds, _) in first.items()},
        "later": later,
        "summary": f"{ratio_text} stock's time (at most {MAX_UPSTREAM_SLOWDOWN}x)",
        "met": max(ratios.values()) <= MAX_UPSTREAM_SLOWDOWN,
    }


def run_benchmark(name: str, mode: str, scale: float) -> Result:
    return (
        measure_ragged_model if name.startswith("ragged/") else measure_static_model
    )(name, mode, scale)
