"""Compression of a matrix product state, with ranks that the data decide, as one loop."""

from itertools import pairwise

import numpy as np

import pytensor
import pytensor.tensor as pt
from pytensor.typed_list import TypedListType


def truncate_bond(xp, core, next_core, tolerance=1e-8):
    """Return both cores, with the least rank between them. `xp` is `np` or `pt`."""
    left, physical, right = core.shape
    matrix = core.reshape((left * physical, right))
    U, s, Vh = xp.linalg.svd(matrix, full_matrices=False)
    rank = (s > tolerance * s[0]).sum()
    remainder = s[:rank, None] * Vh[:rank]
    core = U[:, :rank].reshape((left, physical, rank))
    return core, xp.tensordot(remainder, next_core, 1)


def update_cores(k, cores):
    core, next_core = truncate_bond(pt, cores[k], cores[k + 1])
    cores = cores[k].set(core)
    return cores[k + 1].set(next_core)


cores = TypedListType(pt.dtensor3)("cores")
new_cores = pytensor.scan(
    update_cores,
    sequences=pt.arange(cores.length() - 1),
    outputs_info=[cores],
    return_updates=False,
)
compress = pytensor.function([cores], new_cores, mode="JAX")


# Checking
def make_state(rng, site_count=200, bond=16):
    """Return cores whose bonds have random ranks below their length `bond`."""
    bonds = [1, *[bond] * (site_count - 1), 1]
    state = []
    for left, right in pairwise(bonds):
        rank = min(rng.integers(2, bond), right)
        core = rng.normal(size=(left, 2, rank)) @ rng.normal(size=(rank, right))
        state.append(core / np.sqrt(2 * rank * right))
    return state


def compress_with_numpy(state):
    state = list(state)
    for k in range(len(state) - 1):
        state[k], state[k + 1] = truncate_bond(np, state[k], state[k + 1])
    return state


def compute_overlap(a, b):
    environment = np.ones((1, 1))
    for x, y in zip(a, b, strict=True):
        environment = np.einsum("ab,apc,bpd->cd", environment, x, y, optimize=True)
    return environment.item()


state = make_state(np.random.default_rng(0))
actual, expected = compress(state), compress_with_numpy(state)
assert [core.shape for core in actual] == [core.shape for core in expected]
# Singular vectors are unique only up to their signs, so compare the states themselves.
norm = compute_overlap(expected, expected)
np.testing.assert_allclose(compute_overlap(actual, expected), norm)
np.testing.assert_allclose(compute_overlap(actual, actual), norm)
sizes = [sum(core.size for core in cores) for cores in (state, actual)]
print(f"{len(state)} cores went from {sizes[0]} to {sizes[1]} elements, as in NumPy.")
