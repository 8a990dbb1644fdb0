"""Each row is written over its own band. The widest band is found from the data."""

import numpy as np

import pytensor
import pytensor.tensor as pt


def add_band(j, lo, hi, rate, F, index_map):
    return F[j, index_map[lo : hi + 1]].inc(pt.sin(rate * pt.arange(lo, hi + 1)))


(lo, hi, index_map), rate = pt.lvectors("lo", "hi", "index_map"), pt.dvector("rate")
p = rate.shape[0]
tables = pytensor.scan(
    add_band,
    sequences=[pt.arange(p), lo, hi, rate],
    outputs_info=pt.zeros((p, p)),
    non_sequences=index_map,
    return_updates=False,
)
fill = pytensor.function([lo, hi, rate, index_map], tables[-1], mode="JAX")

rng = np.random.default_rng(0)
starts = rng.integers(0, 290, size=300)
stops = starts + rng.integers(0, 10, size=300)
rates, columns = rng.normal(size=300), rng.permutation(300)

expected = np.zeros((300, 300))
for j, (a, b) in enumerate(zip(starts, stops, strict=True)):
    expected[j, columns[a : b + 1]] += np.sin(rates[j] * np.arange(a, b + 1))
np.testing.assert_allclose(fill(starts, stops, rates, columns), expected, atol=1e-12)
print("The 300 bands match NumPy's.")
