"""Pickle graphs and functions that hold every Op and type of the fork.

Run it as `write.py` says, with the output named ``RELEASE-ops.pickle.gz``.
"""

import gzip
import pickle
import sys
from pathlib import Path

import numpy as np

import pytensor
import pytensor.tensor as pt
from pytensor.scan.last_row import Opaque
from pytensor.typed_list import shared_list


ARGUMENTS = np.array([1.0, 2.0, 4.0, 98.0]), 2, np.int8(100)


def run_scan(step, **options):
    return pytensor.scan(step, **options, return_updates=False)


def build_graph():
    """Return the inputs, and each output with its expected value for `ARGUMENTS`."""
    x, n, narrow = pt.dvector("x"), pt.lscalar("n"), pt.bscalar("narrow")
    items = shared_list([np.ones(2), np.full(3, 2.0)])
    item_gradients = pt.grad(items[n - 1].sum() + (items * items).sum(), items)
    grown = run_scan(
        lambda s: pt.concatenate([s, 2 * s[:1]]), outputs_info=x, n_steps=n
    )
    hoisted = run_scan(
        lambda s, x, n: s + x[n:].max(),
        outputs_info=pt.zeros(()),
        non_sequences=[x, n],
        n_steps=n,
    )
    cases = [
        (x[n:].inc(1.0), [1, 2, 5, 99]),
        (x[:n], [1, 2]),
        (x[1:n].shape[0], 1),
        (pt.arange(pt.specify_range(n, 0, 9)), [0, 1]),
        (pt.floor(x / (47.0 + n)), [0, 0, 0, 2]),
        ((narrow + narrow) + n, -54),
        (Opaque()(x), [1, 2, 4, 98]),
        (pt.grad(grown[-1].sum(), x), [5, 1, 1, 1]),
        (hoisted, [98, 196]),
        (item_gradients[1], [5, 5, 5]),
        (x.astype("float32").sum(acc_dtype="float64", dtype="float32"), 105),
    ]
    return [x, n, narrow], *zip(*cases, strict=True)


def build_sample():
    inputs, outputs, _ = build_graph()
    function = pytensor.function(inputs, outputs, mode="JAX")
    function(*ARGUMENTS)
    return {"graph": (inputs, outputs), "function": function}


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(gzip.compress(pickle.dumps(build_sample()), mtime=0))
