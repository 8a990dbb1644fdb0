"""Particles, scattering and quantum transport."""

import pytensor.tensor as pt
from benchmarks.harness import Tensor, run_loop, scan
from pytensor.ifelse import ifelse


def build_nbody(
    mass: Tensor,
    pos: Tensor,
    vel: Tensor,
    N: int,
    Nt: int,
    dt: float,
    G: float,
    softening: float,
) -> list[Tensor]:
    """Leapfrog integration. Returns the kinetic and the potential energy at each of `Nt + 1` times."""
    masses = mass[:, 0]

    def compute_separations(position: Tensor) -> list[Tensor]:
        return [position[None, :, axis] - position[:, None, axis] for axis in range(3)]

    def compute_acceleration(position: Tensor) -> Tensor:
        x, y, z = compute_separations(position)
        weight = x**2 + y**2 + z**2 + softening**2
        weight = weight[weight > 0].set(weight[weight > 0] ** -1.5)
        return pt.stack(
            [G * (component * weight) @ masses for component in (x, y, z)], axis=1
        )

    def record_energy(
        index: Tensor,
        position: Tensor,
        velocity: Tensor,
        kinetic: Tensor,
        potential: Tensor,
    ) -> tuple[Tensor, ...]:
        x, y, z = compute_separations(position)
        distance = pt.sqrt(x**2 + y**2 + z**2)
        inverse = distance[distance > 0].set(1 / distance[distance > 0])
        return (
            kinetic[index].set(0.5 * (masses[:, None] * velocity**2).sum()),
            potential[index].set(
                -G * pt.triu(masses[:, None] * masses * inverse, 1).sum()
            ),
        )

    def advance_time(
        t: Tensor,
        position: Tensor,
        velocity: Tensor,
        acceleration: Tensor,
        kinetic: Tensor,
        potential: Tensor,
    ) -> tuple[Tensor, ...]:
        velocity = velocity + acceleration * dt / 2
        position = position + velocity * dt
        acceleration = compute_acceleration(position)
        velocity = velocity + acceleration * dt / 2
        return (
            position,
            velocity,
            acceleration,
            *record_energy(t + 1, position, velocity, kinetic, potential),
        )

    centered = vel - (masses[:, None] * vel).mean(axis=0) / masses.mean()
    energies = record_energy(0, pos, centered, pt.zeros(Nt + 1), pt.zeros(Nt + 1))
    return run_loop(
        pt.arange(Nt), advance_time, pos, centered, compute_acceleration(pos), *energies
    )[3:]


def build_azimint_naive(data: Tensor, radius: Tensor, npt: int) -> Tensor:
    max_radius = radius.max()
    average_ring = lambda i: data[
        (max_radius * i / npt <= radius) & (radius < max_radius * (i + 1) / npt)
    ].mean()
    return scan(average_ring, pt.arange(npt))


def build_contour_integral(
    NR: int, NM: int, slab_per_bc: int, Ham: Tensor, int_pts: Tensor, Y: Tensor
) -> list[Tensor]:
    """The first two moments of a matrix polynomial's resolvent, over the points `int_pts`."""

    def add_point(z: Tensor, zeroth: Tensor, first: Tensor) -> tuple[Tensor, ...]:
        add_term = lambda n, T: T + z ** (slab_per_bc / 2 - n) * Ham[n]
        T = run_loop(
            pt.arange(slab_per_bc + 1), add_term, pt.zeros((NR, NR), "complex128")
        )
        X: Tensor = pt.linalg.inv(T) if NR == NM else pt.linalg.solve(T, Y)
        X = ifelse(abs(z) < 1, -X, X)
        return zeroth + X, first + z * X

    zeros = pt.zeros((NR, NM), "complex128")
    return run_loop(int_pts, add_point, zeros, zeros)


def build_scattering_self_energies(
    neigh_idx: Tensor, dH: Tensor, G: Tensor, D: Tensor, Sigma: Tensor
) -> Tensor:
    """Eight nested loops: over momenta, energies, phonon modes, directions, atoms and neighbors."""
    trip_counts = [*G.shape[:2], *D.shape[:2], *D.shape[-2:], *neigh_idx.shape]

    def add_term(
        S: Tensor,
        k: Tensor,
        E: Tensor,
        q: Tensor,
        w: Tensor,
        i: Tensor,
        j: Tensor,
        a: Tensor,
        b: Tensor,
    ) -> Tensor:
        left = G[k, E - w, neigh_idx[a, b]] @ dH[a, b, i]
        right = dH[a, b, j] * D[q, w, a, b, i, j]
        return S[k, E, a].inc(pt.where(E >= w, left @ right, 0))

    def run_nest(S: Tensor, counters: Tensor) -> Tensor:
        if len(counters) == len(trip_counts):
            return add_term(S, *counters)
        counter = pt.arange(trip_counts[len(counters)])
        return run_loop(counter, lambda index, S: run_nest(S, [*counters, index]), S)

    return run_nest(Sigma, [])
