"""Programs from textbooks of optimization, signal processing, graphs, simulation and decoding."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import pytensor
import pytensor.tensor as pt
from benchmarks.harness import (
    Benchmark,
    Result,
    Tensor,
    bind_jitted_function,
    index_builders,
    scan,
)
from benchmarks.workloads import measure_speedup
from pytensor.scan.utils import until


MIN_SPEEDUP = 0.8


def make_benchmark(
    mode: str, build: Callable[..., Tensor], baseline: Callable[..., Any], *arrays: Any
) -> Benchmark:
    """Pass `arrays` to `build` as shared variables, and to `baseline` as device arrays."""
    candidate = pytensor.function([], build(*map(pytensor.shared, arrays)), mode=mode)
    return Benchmark(candidate, {"by hand": bind_jitted_function(baseline, *arrays)})


def build_limited_memory_bfgs(mode: str, scale: float) -> Benchmark:
    """Logistic regression by L-BFGS, whose history grows to 8 pairs."""
    rng, n, step_count, memory = np.random.default_rng(0), int(300 * scale), 40, 8
    features = rng.normal(size=(2 * n, n)) / n**0.5

    def compute_gradient(xp: ModuleType, A: Any, x: Any) -> Any:
        return 0.05 * x - A.T @ (1 / (1 + xp.exp(A @ x)))

    def build(A: Tensor) -> Tensor:
        def step(k: Tensor, x: Tensor, g: Tensor, S: Tensor, Y: Tensor) -> Tensor:
            def subtract(s: Tensor, y: Tensor, q: Tensor) -> Tensor:
                alpha = s @ q / (s @ y)
                return q - alpha * y, alpha

            def add(s: Tensor, y: Tensor, alpha: Tensor, r: Tensor) -> Tensor:
                return r + (alpha - y @ r / (s @ y)) * s

            first = pt.maximum(k - memory, 0)
            pairs = [S[first:k], Y[first:k]]
            qs, alphas = scan(subtract, [p[::-1] for p in pairs], [g, None])
            s = -0.3 * scan(add, [*pairs, alphas[::-1]], qs[-1])[-1]
            next_g = compute_gradient(pt, A, x + s)
            return x + s, next_g, S[k].set(s), Y[k].set(next_g - g)

        g = compute_gradient(pt, A, pt.zeros(n))
        next_g, empty = compute_gradient(pt, A, -g), pt.zeros((step_count, n))
        initial = [-g, next_g, empty[0].set(-g), empty[0].set(next_g - g)]
        return scan(step, pt.arange(1, step_count), initial)[0][-1]

    def run_by_hand(A: Array) -> Array:
        def step(k: Array, state: Any) -> Any:
            x, g, S, Y = state

            def subtract(i: Array, state: Any) -> Any:
                (q, alphas), j = state, (k - 1 - i) % memory
                alpha = S[j] @ q / (S[j] @ Y[j])
                return q - alpha * Y[j], alphas.at[j].set(alpha)

            def add(i: Array, r: Array) -> Array:
                j = i % memory
                return r + (alphas[j] - Y[j] @ r / (S[j] @ Y[j])) * S[j]

            count = jnp.minimum(k, memory)
            q, alphas = lax.fori_loop(0, count, subtract, (g, jnp.zeros(memory)))
            s = -0.3 * lax.fori_loop(k - count, k, add, q)
            next_g, j = compute_gradient(jnp, A, x + s), k % memory
            return x + s, next_g, S.at[j].set(s), Y.at[j].set(next_g - g)

        g = compute_gradient(jnp, A, jnp.zeros(n))
        next_g, empty = compute_gradient(jnp, A, -g), jnp.zeros((memory, n))
        initial = -g, next_g, empty.at[0].set(-g), empty.at[0].set(next_g - g)
        return lax.fori_loop(1, step_count, step, initial)[0]

    return make_benchmark(mode, build, run_by_hand, features)


def build_coordinate_descent(mode: str, scale: float) -> Benchmark:
    """The lasso, by sweeps over the coefficients until none changes."""
    rng, n = np.random.default_rng(1), int(200 * scale)
    features = rng.normal(size=(500, n))
    features /= np.linalg.norm(features, axis=0)

    def shrink_value(xp: ModuleType, z: Any) -> Any:
        return xp.sign(z) * xp.maximum(abs(z) - 0.5, 0)

    def build(X: Tensor, y: Tensor) -> Tensor:
        def update(j: Tensor, w: Tensor, r: Tensor) -> Tensor:
            value = shrink_value(pt, w[j] + X[:, j] @ r)
            return w[j].set(value), r - X[:, j] * (value - w[j])

        def sweep(w: Tensor, r: Tensor) -> Tensor:
            ws, rs = scan(update, pt.arange(X.shape[1]), [w, r])
            return [ws[-1], rs[-1]], until(abs(ws[-1] - w).max() < 1e-8)

        return scan(sweep, None, [pt.zeros(X.shape[1]), y], n_steps=1000)[0][-1]

    def run_by_hand(X: Array, y: Array) -> Array:
        def update(j: Array, state: Any) -> Any:
            w, r = state
            value = shrink_value(jnp, w[j] + X[:, j] @ r)
            return w.at[j].set(value), r - X[:, j] * (value - w[j])

        def sweep(state: Any) -> Any:
            w, r = lax.fori_loop(0, n, update, state[:2])
            return w, r, abs(w - state[0]).max()

        return lax.while_loop(lambda s: s[2] >= 1e-8, sweep, (jnp.zeros(n), y, 1.0))[0]

    return make_benchmark(mode, build, run_by_hand, features, rng.normal(size=500))


def build_adaptive_filter(mode: str, scale: float) -> Benchmark:
    """The errors of a normalized least-mean-squares filter with 32 taps."""
    n, taps = int(20_000 * scale), 32
    signals = np.random.default_rng(2).normal(size=(2, n))

    def adapt_weights(w: Any, window: Any, target: Any) -> Any:
        error = target - w @ window
        return w + 0.1 * error / (1e-3 + window @ window) * window, error

    def build(x: Tensor, d: Tensor) -> Tensor:
        def step(t: Tensor, w: Tensor) -> Tensor:
            return adapt_weights(w, x[t - taps : t][::-1], d[t])

        return scan(step, pt.arange(taps, x.shape[0]), [pt.zeros(taps), None])[1]

    def run_by_hand(x: Array, d: Array) -> Array:
        def step(w: Array, t: Array) -> Any:
            window = lax.dynamic_slice(x, (t - taps,), (taps,))
            return adapt_weights(w, window[::-1], d[t])

        return lax.scan(step, jnp.zeros(taps), jnp.arange(taps, n))[1]

    return make_benchmark(mode, build, run_by_hand, *signals)


def build_burg_spectrum(mode: str, scale: float) -> Benchmark:
    """Burg's autoregression: the errors lose, and the coefficients gain, an element in each step."""
    n, order = int(5000 * scale), 60
    signal = np.random.default_rng(3).normal(size=n).cumsum()

    def build(x: Tensor) -> Tensor:
        def step(a: Tensor, forward: Tensor, backward: Tensor) -> Tensor:
            f, b = forward[1:], backward[:-1]
            k = -2 * (f @ b) / (f @ f + b @ b)
            a = pt.concatenate([a, [0.0]])
            return a + k * a[::-1], f + k * b, b + k * f

        return scan(step, None, [pt.ones(1), x, x], n_steps=order)[0][-1]

    def run_by_hand(x: Array) -> Array:
        def step(m: Array, state: Any) -> Any:
            a, forward, backward = state
            is_valid = jnp.arange(n) > m
            f = jnp.where(is_valid, forward, 0)
            b = jnp.where(is_valid, jnp.roll(backward, 1), 0)
            k = -2 * (f @ b) / (f @ f + b @ b)
            return a + k * jnp.roll(a[::-1], m + 1 - order), f + k * b, b + k * f

        return lax.fori_loop(0, order, step, (jnp.eye(order + 1)[0], x, x))[0]

    return make_benchmark(mode, build, run_by_hand, signal)


def build_shortest_paths(mode: str, scale: float) -> Benchmark:
    """Dijkstra's algorithm on a dense graph, with a mask of the open nodes."""
    n = int(800 * scale)
    weights = np.random.default_rng(4).exponential(size=(n, n))

    def build(W: Tensor) -> Tensor:
        def step(distance: Tensor, is_open: Tensor) -> Tensor:
            candidates = is_open.nonzero()[0]
            u = candidates[distance[candidates].argmin()]
            return pt.minimum(distance, distance[u] + W[u]), is_open[u].set(0)

        initial = [pt.full(n, np.inf, "float64")[0].set(0), pt.ones(n, "bool")]
        return scan(step, None, initial, n_steps=n)[0][-1]

    def run_by_hand(W: Array) -> Array:
        def step(_: Array, state: Any) -> Any:
            distance, is_open = state
            u = jnp.where(is_open, distance, jnp.inf).argmin()
            return jnp.minimum(distance, distance[u] + W[u]), is_open.at[u].set(False)

        initial = jnp.full(n, jnp.inf).at[0].set(0), jnp.ones(n, bool)
        return lax.fori_loop(0, n, step, initial)[0]

    return make_benchmark(mode, build, run_by_hand, weights)


def build_critical_path(mode: str, scale: float) -> Benchmark:
    """Each task's finish time in an acyclic graph, whose predecessors are stored as CSR rows."""
    rng, n = np.random.default_rng(5), int(5000 * scale)
    degrees = np.r_[0, np.minimum(rng.geometric(0.2, n - 1), 40)]
    predecessors = rng.integers(np.repeat(np.arange(n), degrees))
    offsets, width = np.r_[0, degrees.cumsum()], int(degrees.max())

    def build(duration: Tensor, edges: Tensor, offset: Tensor) -> Tensor:
        def step(v: Tensor, finish: Tensor) -> Tensor:
            return finish[v].inc(finish[edges[offset[v] : offset[v + 1]]].max())

        return scan(step, pt.arange(1, duration.shape[0]), duration)[-1]

    def run_by_hand(duration: Array, edges: Array, offset: Array) -> Array:
        def step(v: Array, finish: Array) -> Array:
            row = lax.dynamic_slice(padded_edges, (offset[v],), (width,))
            is_edge = jnp.arange(width) < offset[v + 1] - offset[v]
            return finish.at[v].add(jnp.where(is_edge, finish[row], -jnp.inf).max())

        padded_edges = jnp.pad(edges, (0, width))
        return lax.fori_loop(1, n, step, duration)

    arrays = rng.exponential(size=n), predecessors, offsets
    return make_benchmark(mode, build, run_by_hand, *arrays)


def build_stochastic_epidemic(mode: str, scale: float) -> Benchmark:
    """Gillespie's algorithm for an SIR model, until nobody is infected."""
    n = int(10_000 * scale)
    uniforms = np.random.default_rng(6).random((2 * n, 2))
    changes, initial = np.array([[-1.0, 1, 0], [0, -1, 1]]), np.array([n - 20.0, 20, 0])

    def apply_event(xp: ModuleType, u: Any, time: Any, counts: Any) -> Any:
        rates = xp.stack([2.5 * counts[0] * counts[1] / n, counts[1]])
        event = xp.searchsorted(rates.cumsum(), u[0] * rates.sum())
        table = pt.as_tensor(changes) if xp is pt else jnp.asarray(changes)
        return time - xp.log(u[1]) / rates.sum(), counts + table[event]

    def build(U: Tensor) -> Tensor:
        def step(u: Tensor, time: Tensor, counts: Tensor) -> Tensor:
            time, counts = apply_event(pt, u, time, counts)
            return [time, counts], until(counts[1] <= 0)

        times, counts = scan(step, U, [pt.zeros(()), pt.as_tensor(initial)])
        return [times[-1], counts[-1]]

    def run_by_hand(U: Array) -> Any:
        def step(state: Any) -> Any:
            return state[0] + 1, *apply_event(jnp, U[state[0]], *state[1:])

        return lax.while_loop(lambda s: s[2][1] > 0, step, (0, 0.0, initial))[1:]

    return make_benchmark(mode, build, run_by_hand, uniforms)


def build_particle_filter(mode: str, scale: float) -> Benchmark:
    """A bootstrap filter's log-likelihood for stochastic volatility, with systematic resampling."""
    rng, n, step_count = np.random.default_rng(7), int(1000 * scale), 200
    arrays = rng.normal(size=step_count), rng.normal(size=(step_count, n))

    def advance_particles(xp: ModuleType, y: Any, noise: Any, u: Any, x: Any) -> Any:
        x = 0.9 * x + 0.3 * noise
        weights = xp.exp(-(x + y**2 * xp.exp(-x)) / 2)
        cumulative = (weights / weights.sum()).cumsum()
        ancestors = xp.searchsorted(cumulative, (u + xp.arange(n)) / n)
        return x[xp.minimum(ancestors, n - 1)], xp.log(weights.mean())

    def build(*sequences: Tensor) -> Tensor:
        initial = [pt.zeros(n), None]
        return scan(lambda *x: advance_particles(pt, *x), sequences, initial)[1].sum()

    def run_by_hand(*sequences: Array) -> Array:
        def step(x: Array, row: Any) -> Any:
            y, noise, u = row
            return advance_particles(jnp, y, noise, u, x)

        return lax.scan(step, jnp.zeros(n), sequences)[1].sum()

    return make_benchmark(mode, build, run_by_hand, *arrays, rng.random(step_count))


def build_parity_decoder(mode: str, scale: float) -> Benchmark:
    """Layered belief propagation for an irregular low-density parity-check code."""
    rng, n, width, sweep_count = np.random.default_rng(8), int(1000 * scale), 12, 5
    degrees = rng.integers(4, width + 1, n // 2)
    columns = np.concatenate([rng.choice(n, d, replace=False) for d in degrees])
    arrays = rng.normal(1, 1.5, n), columns, np.r_[0, degrees.cumsum()]

    def build(channel: Tensor, bits: Tensor, offset: Tensor) -> Tensor:
        def update(a: Tensor, b: Tensor, belief: Tensor, messages: Tensor) -> Tensor:
            incoming = belief[bits[a:b]] - messages[a:b]
            t = pt.tanh(incoming / 2)
            outgoing = 2 * pt.arctanh(0.99 * t.prod() / t)
            belief = belief[bits[a:b]].set(incoming + outgoing)
            return belief, messages[a:b].set(outgoing)

        def sweep(*state: Tensor) -> Tensor:
            return [x[-1] for x in scan(update, [offset[:-1], offset[1:]], state)]

        initial = [channel, pt.zeros(bits.shape)]
        return scan(sweep, None, initial, n_steps=sweep_count)[0][-1]

    def run_by_hand(channel: Array, bits: Array, offset: Array) -> Array:
        def update(belief: Array, row: Any) -> Any:
            indices, messages = row
            incoming = belief[indices] - messages
            t = jnp.where(indices < n, jnp.tanh(incoming / 2), 1)
            outgoing = 2 * jnp.arctanh(0.99 * t.prod() / t)
            return belief.at[indices].set(incoming + outgoing, mode="drop"), outgoing

        def sweep(_: Array, state: Any) -> Any:
            return lax.scan(update, state[0], (table, state[1]))

        edges = offset[:-1, None] + jnp.arange(width)
        table = jnp.where(edges < offset[1:, None], bits[edges], n)
        return lax.fori_loop(0, sweep_count, sweep, (channel, jnp.zeros(table.shape)))[
            0
        ]

    return make_benchmark(mode, build, run_by_hand, *arrays)


def build_dictionary_decoder(mode: str, scale: float) -> Benchmark:
    """LZ77 decompression: each token copies an earlier run of bytes, and appends a literal."""
    rng, token_count, width = np.random.default_rng(9), int(5000 * scale), 32
    lengths = rng.integers(0, width + 1, token_count)
    distances = lengths + rng.integers(0, width, token_count)
    literals = rng.integers(0, 256, token_count, "uint8")
    first = 2 * width
    size = first + int(lengths.sum()) + token_count

    def build(*tokens: Tensor) -> Tensor:
        def step(k: Tensor, d: Tensor, c: Tensor, end: Tensor, text: Tensor) -> Tensor:
            text = text[end : end + k].set(text[end - d : end - d + k])
            return end + k + 1, text[end + k].set(c)

        initial = [pt.constant(first, dtype="int64"), pt.zeros(size, "uint8")]
        return scan(step, tokens, initial)[1][-1]

    def run_by_hand(*tokens: Array) -> Array:
        def step(state: Any, token: Any) -> Any:
            (end, text), (k, d, c) = state, token
            # A later token overwrites the bytes beyond the literal.
            run = lax.dynamic_slice(text, (end - d,), (width + 1,)).at[k].set(c)
            return (end + k + 1, lax.dynamic_update_slice(text, run, (end,))), None

        initial = first, jnp.zeros(size + width, "uint8")
        return lax.scan(step, initial, tokens)[0][1][:size]

    return make_benchmark(mode, build, run_by_hand, lengths, distances, literals)


PROGRAMS = index_builders(
    build_limited_memory_bfgs,
    build_coordinate_descent,
    build_adaptive_filter,
    build_burg_spectrum,
    build_shortest_paths,
    build_critical_path,
    build_stochastic_epidemic,
    build_particle_filter,
    build_parity_decoder,
    build_dictionary_decoder,
)


def run_benchmark(name: str, mode: str, scale: float) -> Result:
    return measure_speedup(PROGRAMS[name](mode, scale), MIN_SPEEDUP)
