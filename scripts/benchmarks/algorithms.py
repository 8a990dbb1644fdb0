"""Textbook algorithms whose idiomatic code slices by the loop counter."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve, lu_factor, solve_triangular

import pytensor
import pytensor.tensor as pt
from benchmarks.harness import (
    Benchmark,
    Tensor,
    bind_jitted_function,
    make_positive_definite,
    scan,
)


def build_householder_qr(mode: str, scale: float) -> Benchmark:
    """The factor R, by reflections of a shrinking trailing block."""
    n = int(384 * scale)
    matrix = np.random.default_rng(9).normal(size=(2 * n, n))

    def reflect_column(j: Tensor, R: Tensor) -> Tensor:
        x = R[j:, j]
        v = x[0].inc(pt.sign(x[0]) * pt.sqrt(x @ x))
        return R[j:, j:].inc(pt.outer(-2 / (v @ v) * v, v @ R[j:, j:]))

    out = pt.triu(scan(reflect_column, pt.arange(n), pytensor.shared(matrix))[-1][:n])

    def run_masked_loop(A: Array) -> Array:
        def reflect_masked_columns(j: Array, R: Array) -> Array:
            x = jnp.where(jnp.arange(2 * n) >= j, R[:, j], 0)
            v = x.at[j].add(jnp.sign(x[j]) * jnp.sqrt(x @ x))
            return R + jnp.outer(-2 / (v @ v) * v, v @ R)

        return jnp.triu(lax.fori_loop(0, n, reflect_masked_columns, A)[:n])

    return Benchmark(
        pytensor.function([], out, mode=mode),
        {"masked loop": bind_jitted_function(run_masked_loop, matrix)},
        {
            "jnp.linalg.qr": bind_jitted_function(
                lambda A: jnp.linalg.qr(A, mode="r"), matrix
            )
        },
    )


def build_kalman_missing(mode: str, scale: float) -> Benchmark:
    """A Kalman filter's log-likelihood, with a third of each observation missing."""
    rng, steps, states, sensors = np.random.default_rng(10), int(500 * scale), 8, 32
    observed = rng.normal(size=(steps, sensors))
    observed[rng.random(observed.shape) < 1 / 3] = np.nan
    transition = 0.9 * np.linalg.qr(rng.normal(size=(states, states)))[0]
    data = observed, transition, rng.normal(size=(sensors, states))
    initial_state: tuple[Any, Any] = np.zeros(states), np.eye(states)

    def update_filter(
        y: Tensor, m: Tensor, P: Tensor, F: Tensor, H: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        is_observed = ~pt.isnan(y)
        m, P, H = F @ m, F @ P @ F.T + 0.1 * pt.eye(states), H[is_observed]
        residual, HP = y[is_observed] - H @ m, H @ P
        L = pt.linalg.cholesky(HP @ H.T + pt.eye(H.shape[0]))
        z = pt.linalg.cho_solve((L, True), residual, b_ndim=1)
        gain = pt.linalg.cho_solve((L, True), HP)
        return m + z @ HP, P - HP.T @ gain, -residual @ z / 2 - pt.log(pt.diag(L)).sum()

    Y, *model = map(pytensor.shared, data)
    outputs_info = [*map(pt.as_tensor, initial_state), None]
    out = scan(update_filter, Y, outputs_info, model)[2].sum()

    def run_masked_loop(Y: Array, F: Array, H: Array) -> Array:
        def update_masked_state(
            state: tuple[Array, Array], y: Array
        ) -> tuple[tuple[Array, Array], Array]:
            is_observed, (m, P) = ~jnp.isnan(y), state
            m, P = F @ m, F @ P @ F.T + 0.1 * jnp.eye(states)
            G = jnp.where(is_observed[:, None], H, 0)
            residual, GP = jnp.where(is_observed, y, 0) - G @ m, G @ P
            L = jnp.linalg.cholesky(GP @ G.T + jnp.eye(sensors))
            z, gain = cho_solve((L, True), residual), cho_solve((L, True), GP)
            logp = -residual @ z / 2 - jnp.log(jnp.diag(L)).sum()
            return (m + z @ GP, P - GP.T @ gain), logp

        return lax.scan(update_masked_state, initial_state, Y)[1].sum()

    return Benchmark(
        pytensor.function([], out, mode=mode),
        {"masked loop": bind_jitted_function(run_masked_loop, *data)},
    )


def build_kv_decoder(mode: str, scale: float) -> Benchmark:
    """Each iteration appends a key and a value to a cache, and attends to all so far."""
    rng, n, width = np.random.default_rng(11), int(2048 * scale), 64
    data = rng.normal(size=(n, width)), *rng.normal(size=(3, width, width)) / 8
    initial_hidden: Any = np.zeros(width)
    cache_shape = n, width

    def decode_token(
        t: Tensor,
        u: Tensor,
        h: Tensor,
        K: Tensor,
        V: Tensor,
        Wq: Tensor,
        Wk: Tensor,
        Wv: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        x = h + u
        K, V = K[t].set(x @ Wk), V[t].set(x @ Wv)
        weights = pt.special.softmax(K[: t + 1] @ (x @ Wq) / 8, axis=-1)
        return pt.tanh(weights @ V[: t + 1]), K, V

    U, *projections = map(pytensor.shared, data)
    states = [
        pt.as_tensor(initial_hidden),
        pt.zeros(cache_shape),
        pt.zeros(cache_shape),
    ]
    out = scan(decode_token, [pt.arange(n), U], states, projections)[0]

    def run_masked_loop(U: Array, Wq: Array, Wk: Array, Wv: Array) -> Array:
        def decode_masked_token(
            state: tuple[Array, Array, Array], t: Array
        ) -> tuple[tuple[Array, Array, Array], Array]:
            h, K, V = state
            x = h + U[t]
            K, V = K.at[t].set(x @ Wk), V.at[t].set(x @ Wv)
            scores = jnp.where(jnp.arange(n) <= t, K @ (x @ Wq) / 8, -jnp.inf)
            h = jnp.tanh(jax.nn.softmax(scores) @ V)
            return (h, K, V), h

        return lax.scan(
            decode_masked_token,
            (initial_hidden, jnp.zeros(cache_shape), jnp.zeros(cache_shape)),
            jnp.arange(n),
        )[1]

    return Benchmark(
        pytensor.function([], out, mode=mode),
        {"masked loop": bind_jitted_function(run_masked_loop, *data)},
    )


def build_forward_substitution(mode: str, scale: float) -> Benchmark:
    """Solve a triangular system row by row."""
    n = int(2048 * scale)
    data = np.tril(make_positive_definite(n)), np.random.default_rng(13).normal(size=n)

    def solve_row(i: Tensor, x: Tensor, L: Tensor, b: Tensor) -> Tensor:
        return x[i].set((b[i] - L[i, :i] @ x[:i]) / L[i, i])

    out = scan(solve_row, pt.arange(n), pt.zeros(n), [*map(pytensor.shared, data)])[-1]

    def run_full_rows(L: Array, b: Array) -> Array:
        # No mask is needed: the unsolved elements of x are zero.
        def solve_full_row(i: Array, x: Array) -> Array:
            return x.at[i].set((b[i] - L[i] @ x) / L[i, i])

        return lax.fori_loop(0, n, solve_full_row, jnp.zeros(n))

    return Benchmark(
        pytensor.function([], out, mode=mode),
        {"full rows": bind_jitted_function(run_full_rows, *data)},
        {
            "solve_triangular": bind_jitted_function(
                partial(solve_triangular, lower=True), *data
            )
        },
    )


def build_lu(mode: str, scale: float) -> Benchmark:
    """Gaussian elimination, which updates a shrinking trailing block."""
    n = int(512 * scale)
    matrix = make_positive_definite(n)

    def eliminate_column(k: Tensor, A: Tensor) -> Tensor:
        A = A[k + 1 :, k].set(A[k + 1 :, k] / A[k, k])
        return A[k + 1 :, k + 1 :].inc(-pt.outer(A[k + 1 :, k], A[k, k + 1 :]))

    def run_masked_loop(A: Array) -> Array:
        def eliminate_masked_column(k: Array, A: Array) -> Array:
            is_trailing = jnp.arange(n) > k
            column = jnp.where(is_trailing, A[:, k] / A[k, k], 0)
            A -= jnp.outer(column, jnp.where(is_trailing, A[k], 0))
            return A.at[:, k].set(jnp.where(is_trailing, column, A[:, k]))

        return lax.fori_loop(0, n - 1, eliminate_masked_column, A)

    out = scan(eliminate_column, pt.arange(n - 1), pytensor.shared(matrix))[-1]
    return Benchmark(
        pytensor.function([], out, mode=mode),
        {"masked loop": bind_jitted_function(run_masked_loop, matrix)},
        {"lu_factor": bind_jitted_function(lambda A: lu_factor(A)[0], matrix)},
    )


def build_gram_schmidt(mode: str, scale: float) -> Benchmark:
    """Subtract from each column its projection on the preceding columns."""
    n = int(400 * scale)
    matrix = np.random.default_rng(14).normal(size=(2 * n, n))

    def orthogonalize_column(j: Tensor, Q: Tensor, A: Tensor) -> Tensor:
        v = A[:, j] - Q[:, :j] @ (Q[:, :j].T @ A[:, j])
        return Q[:, j].set(v / pt.sqrt(v @ v))

    def run_full_width(A: Array) -> Array:
        # No mask is needed: the unwritten columns are zero.
        def orthogonalize_full(j: Array, Q: Array) -> Array:
            v = A[:, j] - Q @ (A[:, j] @ Q)
            return Q.at[:, j].set(v / jnp.sqrt(v @ v))

        return lax.fori_loop(0, n, orthogonalize_full, jnp.zeros_like(A))

    out = scan(
        orthogonalize_column,
        pt.arange(n),
        pt.zeros(matrix.shape),
        pytensor.shared(matrix),
    )[-1]
    return Benchmark(
        pytensor.function([], out, mode=mode),
        {"full width": bind_jitted_function(run_full_width, matrix)},
    )


def build_volterra(mode: str, scale: float) -> Benchmark:
    """A recurrence in which each element convolves all those before it with a kernel."""
    rng, n = np.random.default_rng(15), int(3000 * scale)
    data = rng.normal(size=n) / n, rng.normal(size=n)

    def compute_element(t: Tensor, x: Tensor, kernel: Tensor, drive: Tensor) -> Tensor:
        return x[t].set(drive[t] + pt.tanh(x[:t] @ kernel[:t][::-1]))

    def run_padded_loop(kernel: Array, drive: Array) -> Array:
        weights = jnp.concatenate([kernel[::-1], jnp.zeros(n)])

        def compute_padded_result(t: Array, x: Array) -> Array:
            past = x @ lax.dynamic_slice(weights, [n - t], [n])
            return x.at[t].set(drive[t] + jnp.tanh(past))

        return lax.fori_loop(0, n, compute_padded_result, jnp.zeros(n))

    out = scan(
        compute_element, pt.arange(n), pt.zeros(n), [*map(pytensor.shared, data)]
    )[-1]
    return Benchmark(
        pytensor.function([], out, mode=mode),
        {"padded": bind_jitted_function(run_padded_loop, *data)},
    )
