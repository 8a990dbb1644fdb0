"""Pickle a sample of what users store, with whichever release is installed.

Stack traces would hold the machine's paths, so run it as::

    PYTENSOR_FLAGS=traceback__limit=0 python -P tests/stored/write.py RELEASE.pickle.gz
"""

import gzip
import pickle
import sys
from pathlib import Path

import numpy as np

import pytensor
import pytensor.tensor as pt


def build_sample():
    """Return graphs, shared variables and functions that have each been called once."""
    weights, calls = (
        pytensor.shared(np.zeros(3), "weights"),
        pytensor.shared(np.int8(0)),
    )
    x, n = pt.dvector("x"), pt.lscalar("n")
    updates = {weights: weights + x[:3], calls: calls + np.int8(1)}
    loop = pytensor.scan(lambda a, s: a + s, x, pt.zeros(()), return_updates=False)
    step = pytensor.function([x], loop[-1] + weights.sum(), updates=updates, mode="JAX")
    step(np.arange(4.0))
    sample = {
        "step": step,
        "host": pytensor.function([], weights * 2, mode="FAST_COMPILE"),
        "shared": (weights, calls),
        "graph": ([x, n], x[:n].sum() + loop[-1]),
    }
    if hasattr(pt, "specify_range"):
        from pytensor.typed_list import length, shared_list

        items, rng = (
            shared_list([np.ones(2), np.ones(5)]),
            pytensor.shared(np.random.default_rng(0)),
        )
        next_rng, noise = pt.random.normal(rng=rng, return_next_rng=True)
        sums = pytensor.scan(
            lambda k, items: items[k][:n].sum(),
            pt.arange(length(items)),
            None,
            items,
            return_updates=False,
        )
        bounded = pt.arange(pt.specify_range(n, 0, 9))
        outputs = [x[n:].inc(1.0), sums, bounded, noise]
        sample["dynamic"] = pytensor.function(
            [x, n], outputs, updates={rng: next_rng}, mode="JAX"
        )
        sample["dynamic"](np.zeros(4), 1)
    return sample


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(gzip.compress(pickle.dumps(build_sample()), mtime=0))
