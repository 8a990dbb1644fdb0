"""Interleave k * k tiles into one image, with a strided update per step."""

import numpy as np

import pytensor
import pytensor.tensor as pt


k, channels, side = 4, 3, 16


def add_tile(z, Q, S):
    return Q[:, z // k :: k, z % k :: k].inc(S[z])


S = pt.dtensor4("S")
images = pytensor.scan(
    add_tile,
    sequences=pt.arange(k * k),
    outputs_info=pt.zeros((channels, side * k, side * k)),
    non_sequences=S,
    return_updates=False,
)
interleave = pytensor.function([S], images[-1], mode="JAX")

tiles = np.random.default_rng(0).normal(size=(k * k, channels, side, side))
expected = np.zeros((channels, side * k, side * k))
for z, tile in enumerate(tiles):
    expected[:, z // k :: k, z % k :: k] += tile
np.testing.assert_allclose(interleave(tiles), expected)
print(f"The image of {k * k} tiles matches NumPy's.")
