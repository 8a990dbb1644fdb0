"""Krylov methods, whose basis grows by a row in each step until they converge."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

import pytensor
import pytensor.tensor as pt
from benchmarks.harness import Benchmark, Tensor, bind_jitted_function, scan
from pytensor.scan.utils import until


MAX_STEP_COUNT = 80
TOLERANCE = 1e-9

type LoopState = tuple[Array, ...]


def make_problem(scale: float) -> tuple[np.ndarray, np.ndarray]:
    """Return a random matrix of spectral radius near 1, and a unit vector."""
    rng, n = np.random.default_rng(0), max(int(600 * scale), 2 * MAX_STEP_COUNT)
    vector = rng.normal(size=n)
    return rng.normal(size=(n, n)) / np.sqrt(n), vector / np.linalg.norm(vector)


def orthogonalize(basis: Any, w: Any) -> tuple[Any, Any, Any]:
    """Return the coordinates of `w` in `basis`, and the norm and direction of the rest."""
    coordinates = basis @ w
    w = w - coordinates @ basis
    w = w - (basis @ w) @ basis
    norm = (w @ w) ** 0.5
    return coordinates, norm, w / norm


def is_running(state: LoopState) -> Array:
    step, residual, *_ = state
    return (step < MAX_STEP_COUNT) & (residual >= TOLERANCE)


def build_lanczos(mode: str, scale: float) -> Benchmark:
    """The largest eigenvalue, with an `eigh` of the projected matrix in each step."""
    noise, vector = make_problem(scale)
    matrix = noise + noise.T + 2.5 / len(vector)
    A, b = pytensor.shared(matrix), pytensor.shared(vector)

    def extend_basis(k: Tensor, Q: Tensor, T: Tensor) -> tuple[list[Tensor], until]:
        coordinates, norm, q = orthogonalize(Q, A @ Q[-1])
        T = T[k, : k + 1].set(coordinates)
        values, vectors = pt.linalg.eigh(T[: k + 1, : k + 1])
        outputs = [pt.concatenate([Q, q[None]]), T, values[-1]]
        return outputs, until(abs(norm * vectors[-1, -1]) < TOLERANCE)

    initial = [b[None], pt.zeros((MAX_STEP_COUNT,) * 2), None]
    out = scan(extend_basis, pt.arange(MAX_STEP_COUNT), initial)[2][-1]

    def run_padded_loop(A: Array, b: Array) -> Array:
        def extend_padded_basis(state: LoopState) -> LoopState:
            k, _, _, Q, T = state
            coordinates, norm, q = orthogonalize(Q, A @ Q[k])
            T = T.at[k].set(coordinates[:-1])
            # The padding's eigenvalues of 0 are below the largest.
            values, vectors = jnp.linalg.eigh(T, symmetrize_input=False)
            residual = abs(norm * vectors[k, -1])
            return k + 1, residual, values[-1], Q.at[k + 1].set(q), T

        Q = jnp.zeros((MAX_STEP_COUNT + 1, len(b))).at[0].set(b)
        state = jnp.array(0), jnp.ones(()), b[0], Q, jnp.zeros((MAX_STEP_COUNT,) * 2)
        return lax.while_loop(is_running, extend_padded_basis, state)[2]

    return Benchmark(
        pytensor.function([], out, mode=mode),
        {"padded loop": bind_jitted_function(run_padded_loop, matrix, vector)},
    )


def build_gmres(mode: str, scale: float) -> Benchmark:
    """A linear solve, with a `qr` of the Hessenberg matrix in each step."""
    noise, vector = make_problem(scale)
    matrix = np.eye(len(vector)) + 0.7 * noise
    A, b = pytensor.shared(matrix), pytensor.shared(vector)
    hessenberg_shape = MAX_STEP_COUNT + 1, MAX_STEP_COUNT

    def extend_basis(k: Tensor, V: Tensor, H: Tensor) -> tuple[list[Tensor], until]:
        coordinates, norm, v = orthogonalize(V, A @ V[-1])
        H = H[: k + 1, k].set(coordinates)[k + 1, k].set(norm)
        block = H[: k + 2, : k + 1]
        Q, R = pt.linalg.qr(block, mode="economic")
        y = pt.linalg.solve_triangular(R, Q[0])
        residual = pt.linalg.norm((block @ y)[0].inc(-1))
        return [pt.concatenate([V, v[None]]), H, y @ V], until(residual < TOLERANCE)

    initial = [b[None], pt.zeros(hessenberg_shape), None]
    out = scan(extend_basis, pt.arange(MAX_STEP_COUNT), initial)[2][-1]

    def run_padded_loop(A: Array, b: Array) -> Array:
        def extend_padded_basis(state: LoopState) -> LoopState:
            k, _, _, V, H = state
            coordinates, norm, v = orthogonalize(V, A @ V[k])
            H = H.at[:, k].set(coordinates.at[k + 1].set(norm))
            Q, R = jnp.linalg.qr(H)
            is_padding = jnp.arange(MAX_STEP_COUNT) > k
            y = solve_triangular(R + jnp.diag(is_padding), Q[0] * ~is_padding)
            residual = jnp.linalg.norm((H @ y).at[0].add(-1))
            return k + 1, residual, y @ V[:-1], V.at[k + 1].set(v), H

        V = jnp.zeros((MAX_STEP_COUNT + 1, len(b))).at[0].set(b)
        state = jnp.array(0), jnp.ones(()), b, V, jnp.zeros(hessenberg_shape)
        return lax.while_loop(is_running, extend_padded_basis, state)[2]

    return Benchmark(
        pytensor.function([], out, mode=mode),
        {"padded loop": bind_jitted_function(run_padded_loop, matrix, vector)},
    )
