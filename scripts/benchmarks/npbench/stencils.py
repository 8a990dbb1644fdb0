"""Stencils, recursive filters and tridiagonal sweeps."""

from collections.abc import Callable

import numpy as np

import pytensor.tensor as pt
from benchmarks.harness import Tensor, run_loop


def build_seidel_2d(TSTEPS: int, N: int, A: Tensor) -> Tensor:
    def relax_row(i: Tensor, U: Tensor) -> Tensor:
        sum_neighbors = lambda line: line[:-2] + line[1:-1] + line[2:]
        U = U[i, 1:-1].inc(sum_neighbors(U[i - 1]) + sum_neighbors(U[i + 1]) + U[i, 2:])
        return run_loop(
            pt.arange(1, N - 1),
            lambda j, U: U[i, j].set((U[i, j] + U[i, j - 1]) / 9),
            U,
        )

    return run_loop(
        pt.arange(TSTEPS - 1),
        lambda t, U: run_loop(pt.arange(1, N - 1), relax_row, U),
        A,
    )


def alternate_buffers(
    step_count: int, update_buffer: Callable[..., Tensor], A: Tensor, B: Tensor
) -> list[Tensor]:
    """Repeat `B = update_buffer(B, A); A = update_buffer(A, B)`, `step_count` times."""

    def advance_time(t: Tensor, A: Tensor, B: Tensor) -> tuple[Tensor, ...]:
        B = update_buffer(B, A)
        return update_buffer(A, B), B

    return run_loop(pt.arange(step_count), advance_time, A, B)


def build_jacobi_1d(TSTEPS: int, A: Tensor, B: Tensor) -> list[Tensor]:
    def average_neighbors(target: Tensor, U: Tensor) -> Tensor:
        return target[1:-1].set(0.33333 * (U[:-2] + U[1:-1] + U[2:]))

    return alternate_buffers(TSTEPS - 1, average_neighbors, A, B)


def build_jacobi_2d(TSTEPS: int, A: Tensor, B: Tensor) -> list[Tensor]:
    def average_neighbors(target: Tensor, U: Tensor) -> Tensor:
        return target[1:-1, 1:-1].set(
            0.2
            * (U[:-2, 1:-1] + U[2:, 1:-1] + U[1:-1, :-2] + U[1:-1, 2:] + U[1:-1, 1:-1])
        )

    return alternate_buffers(TSTEPS - 1, average_neighbors, A, B)


def build_heat_3d(TSTEPS: int, A: Tensor, B: Tensor) -> list[Tensor]:
    def diffuse_heat(target: Tensor, U: Tensor) -> Tensor:
        center = U[1:-1, 1:-1, 1:-1]
        along_x = U[:-2, 1:-1, 1:-1] - 2 * center + U[2:, 1:-1, 1:-1]
        along_y = U[1:-1, :-2, 1:-1] - 2 * center + U[1:-1, 2:, 1:-1]
        along_z = U[1:-1, 1:-1, :-2] - 2 * center + U[1:-1, 1:-1, 2:]
        return target[1:-1, 1:-1, 1:-1].set(
            center + 0.125 * (along_x + along_y + along_z)
        )

    return alternate_buffers(TSTEPS - 1, diffuse_heat, A, B)


def build_fdtd_2d(
    TMAX: int, ex: Tensor, ey: Tensor, hz: Tensor, _fict_: Tensor
) -> list[Tensor]:
    def advance_time(
        t: Tensor, Ex: Tensor, Ey: Tensor, H: Tensor
    ) -> tuple[Tensor, ...]:
        Ey = Ey[0].set(_fict_[t])[1:].inc(-0.5 * (H[1:] - H[:-1]))
        Ex = Ex[:, 1:].inc(-0.5 * (H[:, 1:] - H[:, :-1]))
        curl = (Ex[:-1, 1:] - Ex[:-1, :-1]) + (Ey[1:, :-1] - Ey[:-1, :-1])
        return Ex, Ey, H[:-1, :-1].inc(-0.7 * curl)

    return run_loop(pt.arange(TMAX), advance_time, ex, ey, hz)


def build_deriche(alpha: float, imgIn: Tensor) -> Tensor:
    """A causal and an anticausal second-order recursive filter along each axis."""
    decay = np.exp(-alpha)
    gain = (1 - decay) ** 2 / (1 + alpha * decay - np.exp(2 * alpha))
    lag1, lead1, lead2 = (
        gain * decay * (alpha - 1),
        gain * decay * (alpha + 1),
        -gain * decay**2,
    )
    feedback1, feedback2 = 2.0**-alpha, -(decay**2)

    def filter_axis(
        X: Tensor, make_index: Callable[..., Tensor], length: Tensor
    ) -> Tensor:
        def filter_causal(k: Tensor, Y: Tensor) -> Tensor:
            value = gain * X[make_index(k)] + lag1 * X[make_index(k - 1)]
            return Y[make_index(k)].set(
                value
                + feedback1 * Y[make_index(k - 1)]
                + feedback2 * Y[make_index(k - 2)]
            )

        def filter_anticausal(k: Tensor, Y: Tensor) -> Tensor:
            value = lead1 * X[make_index(k + 1)] + lead2 * X[make_index(k + 2)]
            return Y[make_index(k)].set(
                value
                + feedback1 * Y[make_index(k + 1)]
                + feedback2 * Y[make_index(k + 2)]
            )

        first, second = make_index(0), make_index(1)
        causal = pt.zeros_like(X)[first].set(gain * X[first])
        causal = causal[second].set(
            gain * X[second] + lag1 * X[first] + feedback1 * causal[first]
        )
        causal = run_loop(pt.arange(2, length), filter_causal, causal)
        anticausal = pt.zeros_like(X)[make_index(-2)].set(lead1 * X[make_index(-1)])
        return causal + run_loop(
            pt.arange(length - 3, -1, -1), filter_anticausal, anticausal
        )

    horizontal = filter_axis(imgIn, lambda k: (slice(None), k), imgIn.shape[1])
    return filter_axis(horizontal, lambda k: k, imgIn.shape[0])


def build_adi(TSTEPS: int, N: int, u: Tensor) -> Tensor:
    """Alternating-direction implicit steps. Each half solves a tridiagonal system for every line."""
    rate_x, rate_y = N**2 / TSTEPS, N**2 / (2 * TSTEPS)

    def eliminate_columns(
        get_line: Callable[..., Tensor], implicit: float, explicit: float
    ) -> Tensor:
        def eliminate_column(j: Tensor, P: Tensor, Q: Tensor) -> tuple[Tensor, ...]:
            line = get_line(j)
            source = explicit * (line[:-2] + line[2:]) + (1 - 2 * explicit) * line[1:-1]
            pivot = 1 + 2 * rate_y - implicit * P[1:-1, j - 1]
            solution = (source + implicit * Q[1:-1, j - 1]) / pivot
            return P[1:-1, j].set(implicit / pivot), Q[1:-1, j].set(solution)

        zeros = pt.zeros((N, N))
        return run_loop(
            pt.arange(1, N - 1), eliminate_column, zeros, zeros[1:-1, 0].set(1.0)
        )

    def advance_time(t: Tensor, U: Tensor) -> Tensor:
        backward = pt.arange(N - 2, 0, -1)
        P, Q = eliminate_columns(lambda j: U[j], rate_x, rate_y)
        V = pt.zeros((N, N))[0, 1:-1].set(1.0)[-1, 1:-1].set(1.0)
        V = run_loop(
            backward,
            lambda j, V: V[j, 1:-1].set(P[1:-1, j] * V[j + 1, 1:-1] + Q[1:-1, j]),
            V,
        )
        P, Q = eliminate_columns(lambda j: V[:, j], rate_y, rate_x)
        U = U[1:-1, 0].set(1.0)[1:-1, -1].set(1.0)
        return run_loop(
            backward,
            lambda j, U: U[1:-1, j].set(P[1:-1, j] * U[1:-1, j + 1] + Q[1:-1, j]),
            U,
        )

    return run_loop(pt.arange(TSTEPS), advance_time, u)


def build_vadv(
    utens_stage: Tensor,
    u_stage: Tensor,
    wcon: Tensor,
    u_pos: Tensor,
    utens: Tensor,
    dtr_stage: float,
) -> Tensor:
    """Implicit vertical advection: the Thomas algorithm along the last axis."""
    top = u_stage.shape[2] - 1

    def compute_flux(k: Tensor) -> Tensor:
        return (wcon[1:, :, k] + wcon[:-1, :, k]) / 8

    def compute_forcing(k: Tensor) -> Tensor:
        return dtr_stage * u_pos[:, :, k] + utens[:, :, k] + utens_stage[:, :, k]

    def compute_difference(k: Tensor) -> Tensor:
        return u_stage[:, :, k] - u_stage[:, :, k - 1]

    def eliminate_level(k: Tensor, C: Tensor, D: Tensor) -> tuple[Tensor, ...]:
        lower, upper = -compute_flux(k), compute_flux(k + 1)
        source = (
            compute_forcing(k)
            + lower * compute_difference(k)
            - upper * compute_difference(k + 1)
        )
        pivot = dtr_stage - lower - upper - lower * C[:, :, k - 1]
        return C[:, :, k].set(upper / pivot), D[:, :, k].set(
            (source - lower * D[:, :, k - 1]) / pivot
        )

    def substitute_level(
        k: Tensor, velocity: Tensor, tendency: Tensor
    ) -> tuple[Tensor, ...]:
        velocity = D[:, :, k] - C[:, :, k] * velocity
        return velocity, tendency[:, :, k].set(dtr_stage * (velocity - u_pos[:, :, k]))

    upper, lower = compute_flux(1), -compute_flux(top)
    C = pt.zeros_like(u_stage)[:, :, 0].set(upper / (dtr_stage - upper))
    D = pt.zeros_like(u_stage)[:, :, 0].set(
        (compute_forcing(0) - upper * compute_difference(1)) / (dtr_stage - upper)
    )
    C, D = run_loop(pt.arange(1, top), eliminate_level, C, D)
    source = compute_forcing(top) + lower * (compute_difference(top) - D[:, :, top - 1])
    velocity = source / (dtr_stage - lower - lower * C[:, :, top - 1])
    tendency = utens_stage[:, :, top].set(dtr_stage * (velocity - u_pos[:, :, top]))
    return run_loop(pt.arange(top - 1, -1, -1), substitute_level, velocity, tendency)[1]
