"""Graphs for which upstream PyTensor's JAX mode returns a wrong value with no error."""

import numpy as np

import pytensor.tensor as pt
from tests.cases.common import append_gradients, make_rng


def build_sum_of_masked_rows():
    """Total of the rows of a square matrix selected by a run-time mask."""
    m, keep = pt.dmatrix("m"), pt.vector("keep", dtype="bool")
    v = make_rng().normal(size=(3, 3))
    masks = ([1, 0, 0], [0, 1, 1], [1, 0, 1])
    return [m, keep], [m[keep].sum()], [(v, np.array(k, bool)) for k in masks]


def build_fill_masked_rows_with_scalar():
    """Rows of a square matrix selected by a run-time mask are overwritten by a scalar."""
    m, drop = pt.dmatrix("m"), pt.vector("drop", dtype="bool")
    v = make_rng().normal(size=(3, 3))
    masks = ([1, 0, 0], [0, 1, 1], [1, 0, 1])
    return [m, drop], [m[drop].set(0.0)], [(v, np.array(k, bool)) for k in masks]


def build_row_mask():
    """M[mask].sum() and M[mask] = 0 on a square matrix: upstream masks the columns."""
    M = pt.matrix("M")
    mask = M[:, 0] > 0
    return (
        [M],
        [M[mask].sum(), *append_gradients(M[mask].set(0), [M])],
        [(make_rng(s).normal(size=(4, 4)),) for s in (0, 1)],
    )


def build_narrow_int_times_shape():
    """int8 scalar * x.shape[0] is int64 in the graph: upstream wraps it in int8."""
    k, x = pt.bscalar("k"), pt.vector("x")
    return (
        [k, x],
        append_gradients(x[k * x.shape[0] // 4], [x]),
        [(s, make_rng(s).normal(size=100)) for s in (2, 3)],
    )


def build_ignore_duplicates():
    """inc_subtensor(ignore_duplicates=True): upstream accumulates the duplicates."""
    x, idx = pt.vector("x"), pt.lvector("idx")
    out = pt.inc_subtensor(x[idx], 1.0, ignore_duplicates=True)
    return (
        [x, idx],
        append_gradients(out, [x]),
        [(make_rng(s).normal(size=3), make_rng(s).integers(0, 3, 5)) for s in (0, 1)],
    )
