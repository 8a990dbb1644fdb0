"""Loop nests, written as in NumPy, against hand-written JAX."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import pytensor
import pytensor.tensor as pt
from benchmarks.harness import (
    Benchmark,
    Tensor,
    bind_jitted_function,
    run_loop,
    scan,
)


def draw_normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(sum(shape)).normal(size=shape)


def make_benchmark(
    build_graph: Callable[..., Tensor],
    run_baseline: Callable[..., Array],
    mode: str,
    *arrays: np.ndarray,
) -> Benchmark:
    candidate = pytensor.function(
        [], build_graph(*map(pytensor.shared, arrays)), mode=mode
    )
    return Benchmark(
        candidate, {"vmap and scan": bind_jitted_function(run_baseline, *arrays)}
    )


def _make_pair_energy(x: Tensor) -> Tensor:
    def add_row(i: Tensor, total: Tensor) -> Tensor:
        term = lambda j, s: s + pt.exp(-((x[i] - x[j]) ** 2).sum())
        return run_loop(pt.arange(i), term, total)

    return run_loop(pt.arange(1, x.shape[0]), add_row, pt.zeros(()))


def _compute_pair_energy(x: Array) -> Array:
    return jnp.tril(jnp.exp(-((x[:, None] - x) ** 2).sum(-1)), -1).sum()


def build_pair_sum(mode: str, scale: float) -> Benchmark:
    return make_benchmark(
        _make_pair_energy, _compute_pair_energy, mode, draw_normal(int(600 * scale), 3)
    )


def build_pair_sum_gradient(mode: str, scale: float) -> Benchmark:
    build_graph = lambda x: pt.grad(_make_pair_energy(x), x)
    return make_benchmark(
        build_graph,
        jax.grad(_compute_pair_energy),
        mode,
        draw_normal(int(300 * scale), 3),
    )


def build_many_right_sides(mode: str, scale: float) -> Benchmark:
    n = int(400 * scale)

    def build_graph(L: Tensor, B: Tensor) -> Tensor:
        def solve_column(c: Tensor, X: Tensor) -> Tensor:
            compute_element = lambda i, X: X[i, c].set(
                (B[i, c] - L[i, :i] @ X[:i, c]) / L[i, i]
            )
            return run_loop(pt.arange(n), compute_element, X)

        return run_loop(pt.arange(B.shape[1]), solve_column, pt.zeros_like(B))

    def run_baseline(L: Array, B: Array) -> Array:
        row = lambda i, X: X.at[i].set((B[i] - L[i] @ X) / L[i, i])
        return lax.fori_loop(0, n, row, jnp.zeros_like(B))

    return make_benchmark(
        build_graph,
        run_baseline,
        mode,
        np.tril(draw_normal(n, n)) / n + np.eye(n),
        draw_normal(n, n // 2),
    )


def build_time_warping(mode: str, scale: float) -> Benchmark:
    n = int(500 * scale)
    start = np.full((n + 1, n + 1), 1e9)
    start[0, 0] = 0

    def build_graph(a: Tensor, b: Tensor, D: Tensor) -> Tensor:
        def update_row(i: Tensor, D: Tensor) -> Tensor:
            def update_cell(j: Tensor, D: Tensor) -> Tensor:
                best = pt.minimum(pt.minimum(D[i, j + 1], D[i + 1, j]), D[i, j])
                return D[i + 1, j + 1].set(abs(a[i] - b[j]) + best)

            return run_loop(pt.arange(n), update_cell, D)

        return run_loop(pt.arange(n), update_row, D)[n, n]

    def run_baseline(a: Array, b: Array, D: Array) -> Array:
        def update_row(above: Array, x: Array) -> tuple[Array, None]:
            cell = lambda left, item: (item[0] + jnp.minimum(item[1], left),) * 2
            items = jnp.abs(x - b), jnp.minimum(above[1:], above[:-1])
            return jnp.append(1e9, lax.scan(cell, 1e9, items)[1]), None

        return lax.scan(update_row, D[0], a)[0][n]

    return make_benchmark(
        build_graph, run_baseline, mode, draw_normal(n), draw_normal(n + 1)[:n], start
    )


def build_subject_filters(mode: str, scale: float) -> Benchmark:
    def update_level(
        y: Tensor, level: Tensor, tanh: Callable[[Tensor], Tensor] = pt.tanh
    ) -> Tensor:
        return 0.9 * level + 0.1 * tanh(y - level)

    def run_baseline(Y: Array) -> Array:
        update = lambda level, y: (update_level(y, level, jnp.tanh),) * 2
        return lax.scan(update, jnp.zeros(len(Y)), Y.T)[1].T

    build_graph = lambda Y: scan(
        lambda y: scan(lambda y, s: update_level(y, s), y, pt.zeros(())), Y
    )
    return make_benchmark(
        build_graph, run_baseline, mode, draw_normal(int(1000 * scale), 300)
    )


def build_three_loop_product(mode: str, scale: float) -> Benchmark:
    n = int(200 * scale)

    def build_graph(A: Tensor, B: Tensor) -> Tensor:
        def compute_element(i: Tensor, j: Tensor) -> Tensor:
            return run_loop(
                pt.arange(n), lambda k, s: s + A[i, k] * B[k, j], pt.zeros(())
            )

        return scan(
            lambda i: scan(lambda j: compute_element(i, j), pt.arange(n)), pt.arange(n)
        )

    return make_benchmark(
        build_graph, jnp.matmul, mode, draw_normal(n, n), draw_normal(n + 1, n)[:n]
    )


def build_viterbi(mode: str, scale: float) -> Benchmark:
    steps, states = int(500 * scale), 64

    def build_graph(T: Tensor, E: Tensor) -> Tensor:
        def update_scores(t: Tensor, V: Tensor) -> Tensor:
            update_state = lambda s, V: V[t, s].set(
                (V[t - 1] + T[:, s]).max() + E[t, s]
            )
            return run_loop(pt.arange(states), update_state, V)

        return run_loop(pt.arange(1, steps), update_scores, E)[-1]

    def run_baseline(T: Array, E: Array) -> Array:
        update_scores = lambda v, e: ((v[:, None] + T).max(0) + e, None)
        return lax.scan(update_scores, E[0], E[1:])[0]

    return make_benchmark(
        build_graph,
        run_baseline,
        mode,
        draw_normal(states, states),
        draw_normal(steps, states),
    )


def build_rolling_range(mode: str, scale: float) -> Benchmark:
    n, width = int(50_000 * scale), 32

    def build_graph(x: Tensor) -> Tensor:
        spread = lambda i: x[i : i + width].max() - x[i : i + width].mean()
        return scan(spread, pt.arange(n - width))

    def run_baseline(x: Array) -> Array:
        windows = jax.vmap(lambda i: lax.dynamic_slice_in_dim(x, i, width))(
            jnp.arange(n - width)
        )
        return windows.max(1) - windows.mean(1)

    return make_benchmark(build_graph, run_baseline, mode, draw_normal(n))


NESTS = (
    build_pair_sum,
    build_pair_sum_gradient,
    build_many_right_sides,
    build_time_warping,
    build_subject_filters,
    build_three_loop_product,
    build_viterbi,
    build_rolling_range,
)
