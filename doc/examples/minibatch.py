"""Minibatches of a table that stays on the device. The last batch is short."""

import numpy as np

import pytensor
import pytensor.tensor as pt


table = np.random.default_rng(0).normal(size=(1000, 8))
data = pytensor.shared(table)

i = pt.lscalar("i")
batch = data[i * 128 : (i + 1) * 128]
fetch = pytensor.function([i], [batch, batch.mean(axis=0)], mode="JAX")

for k in range(8):
    rows, mean = fetch(k)
    expected = table[k * 128 : (k + 1) * 128]
    np.testing.assert_array_equal(rows, expected, strict=True)
    np.testing.assert_allclose(mean, expected.mean(axis=0))
    print(f"batch {k}: {len(rows)} rows")
