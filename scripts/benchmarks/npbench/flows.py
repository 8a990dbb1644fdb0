"""Incompressible flow in two dimensions, by finite differences."""

import pytensor.tensor as pt
from benchmarks.harness import Tensor, run_loop, scan
from pytensor.scan.utils import until


#: The center, west and east column indices of a five-point stencil.
type Columns = tuple[int | slice, int | slice, int | slice]

INTERIOR_COLUMNS: Columns = (slice(1, -1), slice(None, -2), slice(2, None))
PERIODIC_COLUMNS: list[Columns] = [INTERIOR_COLUMNS, (-1, -2, 0), (0, -1, 1)]
#: `scan` requires `n_steps` with `until`. NPBench's presets converge in about 1000 steps.
CHANNEL_MAX_STEPS = 10_000


def get_stencil(field: Tensor, columns: Columns) -> tuple[Tensor, ...]:
    """The center, west, east, south and north values of `field` for the interior rows."""
    center, west, east = columns
    return (
        field[1:-1, center],
        field[1:-1, west],
        field[1:-1, east],
        field[:-2, center],
        field[2:, center],
    )


def compute_gradient(
    field: Tensor, columns: Columns, dx: float, dy: float
) -> tuple[Tensor, ...]:
    _, west, east, south, north = get_stencil(field, columns)
    return (east - west) / (2 * dx), (north - south) / (2 * dy)


def compute_pressure_source(
    U: Tensor, V: Tensor, columns: Columns, dt: float, dx: float, dy: float, rho: float
) -> Tensor:
    (u_x, u_y), (v_x, v_y) = (
        compute_gradient(U, columns, dx, dy),
        compute_gradient(V, columns, dx, dy),
    )
    return rho * ((u_x + v_y) / dt - u_x**2 - 2 * u_y * v_x - v_y**2)


def relax_pressure(
    P: Tensor, source: Tensor, columns: Columns, dx: float, dy: float
) -> Tensor:
    _, west, east, south, north = get_stencil(P, columns)
    total = (
        (west + east) * dy**2
        + (south + north) * dx**2
        - dx**2 * dy**2 * source[1:-1, columns[0]]
    )
    return total / (2 * (dx**2 + dy**2))


def advance_velocity(
    U: Tensor,
    V: Tensor,
    P: Tensor,
    columns: Columns,
    dt: float,
    dx: float,
    dy: float,
    rho: float,
    nu: float,
) -> tuple[Tensor, ...]:
    """Both components of the velocity at `columns` after one explicit upwind step."""

    def advance_component(field: Tensor, pressure_gradient: Tensor) -> Tensor:
        center, west, east, south, north = get_stencil(field, columns)
        advection = (
            U[1:-1, columns[0]] * (center - west) / dx
            + V[1:-1, columns[0]] * (center - south) / dy
        )
        laplacian = (west - 2 * center + east) / dx**2 + (
            south - 2 * center + north
        ) / dy**2
        return center + dt * (nu * laplacian - advection - pressure_gradient / rho)

    p_x, p_y = compute_gradient(P, columns, dx, dy)
    return advance_component(U, p_x), advance_component(V, p_y)


def build_channel_flow(
    nit: int,
    u: Tensor,
    v: Tensor,
    dt: float,
    dx: float,
    dy: float,
    p: Tensor,
    rho: float,
    nu: float,
    F: float,
) -> list[Tensor]:
    """Step until the relative change of `u.sum()` is at most 0.001. Returns the step count, u, v and p."""

    def advance_time(
        step_count: Tensor, U: Tensor, V: Tensor, P: Tensor
    ) -> tuple[Tensor, ...]:
        source = pt.zeros_like(U)
        for columns in PERIODIC_COLUMNS:
            source = source[1:-1, columns[0]].set(
                compute_pressure_source(U, V, columns, dt, dx, dy, rho)
            )

        def iterate_pressure(iteration: Tensor, previous: Tensor) -> Tensor:
            P = previous
            for columns in PERIODIC_COLUMNS:
                P = P[1:-1, columns[0]].set(
                    relax_pressure(previous, source, columns, dx, dy)
                )
            P = P[-1].set(P[-2])
            return P[0].set(P[1])

        P = run_loop(pt.arange(nit), iterate_pressure, P)
        next_U, next_V = U, V
        for columns in PERIODIC_COLUMNS:
            next_u, next_v = advance_velocity(U, V, P, columns, dt, dx, dy, rho, nu)
            next_U, next_V = (
                next_U[1:-1, columns[0]].set(next_u + F * dt),
                next_V[1:-1, columns[0]].set(next_v),
            )
        next_U, next_V = (
            next_U[0].set(0.0)[-1].set(0.0),
            next_V[0].set(0.0)[-1].set(0.0),
        )
        change = (next_U.sum() - U.sum()) / next_U.sum()
        return [step_count + 1, next_U, next_V, P], until(change <= 0.001)

    initial = [pt.zeros((), "int64"), u, v, p]
    traces = scan(advance_time, outputs_info=initial, n_steps=CHANNEL_MAX_STEPS)
    return [trace[-1] for trace in traces]


def build_cavity_flow(
    nx: int,
    ny: int,
    nt: int,
    nit: int,
    u: Tensor,
    v: Tensor,
    dt: float,
    dx: float,
    dy: float,
    p: Tensor,
    rho: float,
    nu: float,
) -> list[Tensor]:
    """Flow in a box whose last row moves at unit speed. Returns u, v and p."""
    columns = INTERIOR_COLUMNS

    def apply_walls(field: Tensor, lid_speed: Tensor) -> Tensor:
        return field[0].set(0.0)[:, 0].set(0.0)[:, -1].set(0.0)[-1].set(lid_speed)

    def advance_time(t: Tensor, U: Tensor, V: Tensor, P: Tensor) -> tuple[Tensor, ...]:
        source = pt.zeros((ny, nx))[1:-1, 1:-1].set(
            compute_pressure_source(U, V, columns, dt, dx, dy, rho)
        )

        def iterate_pressure(iteration: Tensor, P: Tensor) -> Tensor:
            P = P[1:-1, 1:-1].set(relax_pressure(P, source, columns, dx, dy))
            P = P[:, -1].set(P[:, -2])
            P = P[0].set(P[1])
            return P[:, 0].set(P[:, 1])[-1].set(0.0)

        P = run_loop(pt.arange(nit), iterate_pressure, P)
        next_u, next_v = advance_velocity(U, V, P, columns, dt, dx, dy, rho, nu)
        return (
            apply_walls(U[1:-1, 1:-1].set(next_u), 1.0),
            apply_walls(V[1:-1, 1:-1].set(next_v), 0.0),
            P,
        )

    return run_loop(pt.arange(nt), advance_time, u, v, p)
