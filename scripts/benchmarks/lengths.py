"""Lengths that change at every call, against JAX that is padded to powers of two by hand.

Each variant makes one pass over all the lengths, so its first call includes every compilation.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import pytensor
import pytensor.tensor as pt
from benchmarks.harness import Benchmark, scan


def _choose_capacity(n: int) -> int:
    """Return the smallest power of two that is at least `n`."""
    return 1 << (n - 1).bit_length()


def build_sentences(mode: str, scale: float) -> Benchmark:
    """The gradient of a recurrent network, for 60 arguments of different lengths."""
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(32, 32)) / 10
    lengths = rng.permutation(np.arange(5, int(300 * scale)))[:60]
    texts = [rng.normal(size=(n, 32)) for n in lengths]
    x, W, device_array = pt.dmatrix(), pytensor.shared(weights), jnp.asarray(weights)
    last = scan(lambda u, h: pt.tanh(h @ W + u), x, pt.zeros(32))[-1]
    candidate = pytensor.function([x], pt.grad(last.sum(), W), mode=mode)

    @jax.jit
    @jax.grad
    def compute_masked_gradient(W: Array, x: Array, n: Array) -> Array:
        def update_hidden(h: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
            t, u = row
            return jnp.where(t < n, jnp.tanh(h @ W + u), h), None

        return lax.scan(update_hidden, jnp.zeros(32), (jnp.arange(len(x)), x))[0].sum()

    def run_baseline(text: np.ndarray) -> Array:
        n = len(text)
        return compute_masked_gradient(
            device_array,
            np.pad(text, ((0, _choose_capacity(n) - n), (0, 0))),
            n,
        )

    return Benchmark(
        lambda: [*map(candidate, texts)],
        {"padded": lambda: [*map(run_baseline, texts)]},
    )


def build_prefix_variance(mode: str, scale: float) -> Benchmark:
    """The variances of 30 prefixes of a million elements."""
    rng, size = np.random.default_rng(1), int(2**20 * scale)
    values, lengths = rng.normal(size=size), rng.integers(size // 8, size, 30).tolist()
    n, device_array = pt.lscalar(), jnp.asarray(values)
    candidate = pytensor.function([n], pytensor.shared(values)[:n].var(), mode=mode)

    @partial(jax.jit, static_argnums=2)
    def compute_masked_variance(x: Array, n: Array, capacity: int) -> Array:
        return x[:capacity].var(where=jnp.arange(capacity) < n)

    def run_baseline() -> list[Array]:
        return [
            compute_masked_variance(device_array, k, min(_choose_capacity(k), size))
            for k in lengths
        ]

    return Benchmark(lambda: [*map(candidate, lengths)], {"masked": run_baseline})


def build_ragged_output(mode: str, scale: float) -> Benchmark:
    """200 small results of run-time length, read as NumPy arrays."""
    rng = np.random.default_rng(2)
    values = rng.normal(size=4096)
    lengths = rng.integers(1, int(1000 * scale), 200).tolist()
    n, device_array = pt.lscalar(), jnp.asarray(values)
    candidate = pytensor.function(
        [n], pt.tanh(pytensor.shared(values)[n : 2 * n]), mode=mode
    )

    @partial(jax.jit, static_argnums=2)
    def compute_padded_result(x: Array, n: Array, capacity: int) -> Array:
        return jnp.tanh(lax.dynamic_slice(x, (n,), (capacity,)))

    def run_baseline() -> np.ndarray:
        parts = [
            np.asarray(compute_padded_result(device_array, k, _choose_capacity(k)))[:k]
            for k in lengths
        ]
        return np.concatenate(parts)

    return Benchmark(
        lambda: np.concatenate([np.asarray(candidate(k)) for k in lengths]),
        {"padded": run_baseline},
    )
