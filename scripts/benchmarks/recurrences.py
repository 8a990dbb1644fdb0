"""Recurrences with a small state, with and without loop kernels, by hand in JAX, and in Numba."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pytensor
import pytensor.tensor as pt
from benchmarks.harness import (
    Result,
    Tensor,
    TimedCall,
    bind_jitted_function,
    index_builders,
    scan,
    time_first_calls,
    time_later_calls,
)
from pytensor.compile.mode import JAX
from pytensor.graph import FunctionGraph
from pytensor.link.jax.dispatch import jax_funcify


STEP_COUNT = 2000
MIN_SPEEDUP_OVER_XLA_LOOP = 0.95


class Recurrence(NamedTuple):
    """``step(xp, row, *state, theta)`` returns the next state, and a term of the objective."""

    step: Callable[..., Sequence[Tensor]]
    initial_state: Sequence[np.ndarray]
    row_shape: tuple[int, ...]
    theta: np.ndarray


def draw_normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(sum(shape)).normal(size=shape)


def make_kalman_filter(state_count: int, observation_count: int) -> Recurrence:
    H, identity = draw_normal(observation_count, state_count), np.eye(state_count)

    def step(xp: Any, y: Tensor, mean: Tensor, P: Tensor, F: Tensor) -> list[Tensor]:
        linalg = pt.linalg if xp is pt else jax.scipy.linalg
        mean, P = F @ mean, F @ P @ F.T + identity
        L = xp.linalg.cholesky(H @ P @ H.T + np.eye(observation_count))
        gain = linalg.solve_triangular(L, H @ P, lower=True)
        z = linalg.solve_triangular(L, y - H @ mean, lower=True)
        term = 2 * xp.log(xp.diag(L)).sum() + z @ z
        return [mean + gain.T @ z, P - gain.T @ gain, term]

    transition = identity * 0.6 + draw_normal(state_count, state_count) / 20
    state = np.zeros(state_count), identity
    return Recurrence(step, state, (observation_count,), transition)


def build_kalman_2x2() -> Recurrence:
    return make_kalman_filter(2, 2)


def build_kalman_5x3() -> Recurrence:
    return make_kalman_filter(5, 3)


def build_kalman_12x4() -> Recurrence:
    return make_kalman_filter(12, 4)


def build_log_hmm() -> Recurrence:
    """The forward algorithm for four states, on logarithms."""

    def step(xp: Any, emission: Tensor, scores: Tensor, T: Tensor) -> list[Tensor]:
        logsumexp = pt.logsumexp if xp is pt else jax.nn.logsumexp
        scores = logsumexp(scores[:, None] + T, axis=0) + emission
        return [scores - scores.max(), scores.max()]

    return Recurrence(step, [np.zeros(4)], (4,), draw_normal(4, 4))


def build_scaled_hmm() -> Recurrence:
    """The forward algorithm for ten states, on normalized probabilities."""

    def step(xp: Any, emission: Tensor, p: Tensor, T: Tensor) -> list[Tensor]:
        joint = (p @ T) * xp.exp(emission)
        return [joint / joint.sum(), xp.log(joint.sum())]

    return Recurrence(step, [np.ones(10) / 10], (10,), np.exp(draw_normal(10, 10)))


def build_predator_prey() -> Recurrence:
    """The classical Runge-Kutta method."""

    def step(xp: Any, y: Tensor, u: Tensor, rates: Tensor) -> list[Tensor]:
        def compute_slope(u: Tensor) -> Tensor:
            prey = u[0] * (rates[0] - rates[1] * u[1])
            return xp.stack([prey, u[1] * (rates[2] * u[0] - rates[3])]) / 100

        k1 = compute_slope(u)
        k2 = compute_slope(u + k1 / 2)
        k3 = compute_slope(u + k2 / 2)
        u = u + (k1 + 2 * k2 + 2 * k3 + compute_slope(u + k3)) / 6
        return [u, ((u - y) ** 2).sum()]

    return Recurrence(step, [np.ones(2)], (2,), np.array([1.5, 1.0, 1.0, 3.0]))


def build_oscillators() -> Recurrence:
    """The midpoint method for eight coupled phases."""

    def step(xp: Any, noise: Tensor, phase: Tensor, K: Tensor) -> list[Tensor]:
        def compute_slope(phase: Tensor) -> Tensor:
            sine, cosine = xp.sin(phase), xp.cos(phase)
            return (noise + cosine * (K @ sine) - sine * (K @ cosine)) / 50

        phase = phase + compute_slope(phase + compute_slope(phase) / 2)
        return [phase, phase.var()]

    return Recurrence(step, [draw_normal(8)], (8,), abs(draw_normal(8, 8)) / 8)


def build_epidemic() -> Recurrence:
    """An SEIR model with waning immunity, for six age groups."""

    def step(
        xp: Any, noise: Tensor, S: Tensor, E: Tensor, I: Tensor, contacts: Tensor
    ) -> list[Tensor]:
        infected = S * (1 - xp.exp(-(contacts @ I) * (1 + noise / 10)))
        S = S - infected + (1 - S - E - I) / 100
        return [S, E * 0.75 + infected, I * 0.8 + E / 4, xp.log(infected).sum()]

    state = np.full(6, 0.99), np.zeros(6), np.full(6, 0.01)
    return Recurrence(step, state, (), abs(draw_normal(6, 6)) / 10)


def build_inventory() -> Recurrence:
    """A dynamic program over twelve stock levels, with a random price at each step."""

    def step(xp: Any, price: Tensor, values: Tensor, costs: Tensor) -> list[Tensor]:
        orders = np.subtract.outer(np.arange(12.0), np.arange(12.0))
        values = (costs + price * orders + 0.95 * values).min(axis=1)
        return [values, values[0]]

    return Recurrence(step, [np.zeros(12)], (), draw_normal(12, 12))


def build_holt_winters() -> Recurrence:
    """Exponential smoothing with a trend and twelve seasons."""

    def step(
        xp: Any, y: Tensor, level: Tensor, trend: Tensor, seasons: Tensor, gains: Tensor
    ) -> list[Tensor]:
        error = y - level - trend - seasons[0]
        seasons = xp.concatenate([seasons[1:], seasons[:1] + gains[2] * error])
        level, trend = level + trend + gains[0] * error, trend + gains[1] * error
        return [level, trend, seasons, error**2]

    state = np.zeros(()), np.zeros(()), np.zeros(12)
    return Recurrence(step, state, (), np.array([0.3, 0.01, 0.1]))


RECURRENCES = index_builders(
    *(build_kalman_2x2, build_kalman_5x3, build_kalman_12x4),
    *(build_log_hmm, build_scaled_hmm, build_predator_prey, build_oscillators),
    *(build_epidemic, build_inventory, build_holt_winters),
)
NAMES = [f"{name}/{kind}" for name in RECURRENCES for kind in ("value", "gradient")]


def compile_graph(
    recurrence: Recurrence, rows: np.ndarray, mode: str, is_gradient: bool
) -> TimedCall:
    """Compile the value by `pytensor.function`, and in JAX the gradient as PyMC's samplers do."""
    theta = pt.tensor(shape=recurrence.theta.shape)
    state = [*map(pt.as_tensor, recurrence.initial_state), None]
    step = lambda *x: recurrence.step(pt, *x)
    objective = scan(step, pt.as_tensor(rows), state, theta)[-1].sum()
    if is_gradient and mode == "JAX":
        fgraph = FunctionGraph([theta], [objective])
        JAX.optimizer.rewrite(fgraph)
        function = jax_funcify(fgraph)
        gradient = jax.grad(lambda x: function(x)[0])
        return bind_jitted_function(gradient, recurrence.theta)
    output = pt.grad(objective, theta) if is_gradient else objective
    function = pytensor.function([theta], output, mode=mode)
    return lambda: function(recurrence.theta)


def compile_by_hand(
    recurrence: Recurrence, rows: np.ndarray, is_gradient: bool
) -> TimedCall:
    def compute_objective(theta: jax.Array) -> jax.Array:
        def update_state(state: list[Any], row: Any) -> Any:
            *state, term = recurrence.step(jnp, row, *state, theta)
            return state, term

        return lax.scan(update_state, [*recurrence.initial_state], rows)[1].sum()

    function = jax.grad(compute_objective) if is_gradient else compute_objective
    return bind_jitted_function(function, recurrence.theta)


def run_benchmark(name: str, mode: str, scale: float) -> Result:
    name, kind = name.split("/")
    recurrence, is_gradient = RECURRENCES[name](), kind == "gradient"
    rows = draw_normal(int(STEP_COUNT * scale), *recurrence.row_shape)
    calls = {
        "ours": compile_graph(recurrence, rows, mode, is_gradient),
        "kernels off": compile_graph(recurrence, rows, mode, is_gradient),
        "lax.scan": compile_by_hand(recurrence, rows, is_gradient),
        "numba": compile_graph(recurrence, rows, "NUMBA", is_gradient),
    }
    without_kernels = pytensor.config.change_flags(jax__loop_kernels=False)
    first_calls = calls | {"kernels off": without_kernels(calls["kernels off"])}
    first, later = time_first_calls(first_calls), time_later_calls(calls)
    gain, speedup = (later[x] / later["ours"] for x in ("kernels off", "lax.scan"))
    return {
        "summary": f"{gain:.2f}x of kernels off, {speedup:.2f}x of hand-written JAX",
        "met": gain >= MIN_SPEEDUP_OVER_XLA_LOOP,
        "first": first,
        "later": later,
    }
