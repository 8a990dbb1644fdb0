"""Slices of a table that stays on the device."""

from collections.abc import Callable
from itertools import cycle
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import pytensor
import pytensor.tensor as pt
from benchmarks.harness import Benchmark, Tensor


def _make_table(scale: float) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(
        (int(60_000 * scale), 784), dtype="float32"
    )


def _make_counter(stop: int) -> Callable[[], int]:
    return cycle(range(0, stop, 7)).__next__


def build_fetch(mode: str, scale: float) -> Benchmark:
    """128 rows of a resident table, at an offset that changes on every call."""
    table, i = _make_table(scale), pt.lscalar("i")
    candidate = pytensor.function([i], pytensor.shared(table)[i : i + 128], mode=mode)
    baseline, resident = (
        jax.jit(lambda x, i: lax.dynamic_slice_in_dim(x, i, 128)),
        jnp.asarray(table),
    )
    a, b = _make_counter(len(table) - 128), _make_counter(len(table) - 128)
    return Benchmark(
        lambda: candidate(a()), {"dynamic_slice": lambda: baseline(resident, b())}
    )


def build_row_write(mode: str, scale: float) -> Benchmark:
    """128 rows of a resident table are updated in place."""
    table, i = _make_table(scale), pt.lscalar("i")
    state = pytensor.shared(table)
    rows = state[i : i + 128] * np.float32(0.5) + np.float32(1)
    candidate = pytensor.function(
        [i], rows.sum(1), updates={state: state[i : i + 128].set(rows)}, mode=mode
    )

    def write_rows(x: Array, i: int) -> tuple[Array, Array]:
        x = lax.dynamic_update_slice_in_dim(
            x, lax.dynamic_slice_in_dim(x, i, 128) * 0.5 + 1, i, 0
        )
        return x, lax.dynamic_slice_in_dim(x, i, 128).sum(1)

    write_rows, resident = jax.jit(write_rows, donate_argnums=0), [jnp.array(table)]
    a, b = _make_counter(len(table) - 128), _make_counter(len(table) - 128)

    def run_baseline() -> Array:
        resident[0], sums = write_rows(resident[0], b())
        return sums

    return Benchmark(lambda: candidate(a()), {"donated": run_baseline})


def build_sgd_step(mode: str, scale: float) -> Benchmark:
    """One step of a 784-256-10 network on data[i*128:(i+1)*128]."""
    rng, table = np.random.default_rng(1), _make_table(scale)
    labels = rng.integers(0, 10, len(table))
    initial_weights = [
        rng.standard_normal(s, dtype="float32") / 30 for s in ((784, 256), (256, 10))
    ]
    i, weights = pt.lscalar("i"), [pytensor.shared(w) for w in initial_weights]
    x, y = (pytensor.shared(v)[i * 128 : (i + 1) * 128] for v in (table, labels))
    logp = pt.special.log_softmax(pt.tanh(x @ weights[0]) @ weights[1], axis=-1)
    cost = -logp[pt.arange(y.shape[0]), y].mean()
    grads = cast(list[Tensor], pt.grad(cost, weights))
    updates = [
        (w, w - g * np.float32(0.01)) for w, g in zip(weights, grads, strict=True)
    ]
    candidate = pytensor.function([i], cost, updates=updates, mode=mode)

    def update_weights(
        params: list[Array], data: tuple[Array, Array], i: int
    ) -> tuple[list[Array], Array]:
        x, y = (lax.dynamic_slice_in_dim(v, i * 128, 128) for v in data)

        def compute_loss(params: list[Array]) -> Array:
            logp = jax.nn.log_softmax(jnp.tanh(x @ params[0]) @ params[1])
            return -logp[jnp.arange(128), y].mean()

        value, grads = jax.value_and_grad(compute_loss)(params)
        return [w - 0.01 * g for w, g in zip(params, grads, strict=True)], value

    update_weights, state = (
        jax.jit(update_weights, donate_argnums=0),
        [[jnp.array(w) for w in initial_weights]],
    )
    data = jnp.asarray(table), jnp.asarray(labels)
    a, b = _make_counter(len(table) // 128), _make_counter(len(table) // 128)

    def run_baseline() -> Array:
        state[0], value = update_weights(state[0], data, b())
        return value

    return Benchmark(lambda: candidate(a()), {"donated": run_baseline})


def build_window(mode: str, scale: float) -> Benchmark:
    """A reduction over x[a:b], about 1000 elements out of millions."""
    x, (a, b) = (
        np.random.default_rng(2).normal(size=int(4e6 * scale)),
        pt.lscalars("a", "b"),
    )
    candidate = pytensor.function(
        [a, b], pt.exp(pytensor.shared(x)[a:b]).sum(), mode=mode
    )

    @jax.jit
    def compute_masked_sum(x: Array, a: Array, b: Array) -> Array:
        k = jnp.arange(len(x))
        return jnp.where((a <= k) & (k < b), jnp.exp(x), 0).sum()

    resident, p, q = jnp.asarray(x), _make_counter(200), _make_counter(200)
    return Benchmark(
        lambda: candidate(777, 1600 + p()),
        {"full mask": lambda: compute_masked_sum(resident, 777, 1600 + q())},
    )
