"""Pickle graphs and functions with the Ops for gradients of loops, list states and masks.

Run it as `write.py` says, with the output named ``RELEASE-loops.pickle.gz``.
"""

import gzip
import pickle
import sys
from pathlib import Path

import numpy as np

import pytensor
import pytensor.tensor as pt
from pytensor.typed_list import empty_list


ARGUMENTS = np.array([1.0, -2.0, 4.0]), 3


def run_scan(*args, **options):
    return pytensor.scan(*args, **options, return_updates=False)


def build_graph():
    """Return the inputs, and each output with its expected value for `ARGUMENTS`."""
    x, n = pt.dvector("x"), pt.lscalar("n")
    products = run_scan(lambda i, y: y[i].set(y[i - 1] * y[i]), pt.arange(1, n), x)
    prefixes = run_scan(
        lambda i, items: items.append(x[:i])[0].set(2 * x[:1]),
        pt.arange(1, n + 1),
        [empty_list(x.type)],
    )
    _, totals = run_scan(
        lambda i, items: (items.append(x[:i]), items.sum()),
        pt.arange(1, n + 1),
        [empty_list(x.type), None],
    )
    maxima = run_scan(lambda i, y: y[i].set(y[i + 1 :].max()), pt.arange(n - 2), x)
    is_positive = x > 0
    images = x[:, None, None] * np.ones((2, 2))
    cases = [
        (pt.grad(products[-1][-1], x), [-8, 4, -2]),
        (prefixes[1], [1, -2]),
        (pt.grad(prefixes[0].sum() + prefixes[2].sum(), x), [3, 1, 1]),
        (pt.grad(totals.sum(), x), [3, 1, 0]),
        (x[is_positive].set(pt.sqrt(x[is_positive]) * n), [3, -2, 6]),
        (pt.signal.convolve2d(images, 2 * images, mode="valid").sum(0), [[168]]),
        (pt.grad(maxima[-1].sum(), x), [0, 1, 2]),
    ]
    return [x, n], *zip(*cases, strict=True)


def build_sample():
    inputs, outputs, _ = build_graph()
    function = pytensor.function(inputs, outputs, mode="JAX")
    function(*ARGUMENTS)
    return {"graph": (inputs, outputs), "function": function}


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(gzip.compress(pickle.dumps(build_sample()), mtime=0))
