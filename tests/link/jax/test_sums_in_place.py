"""A large slice is summed without a copy, whatever the elements outside it are."""

import numpy as np
import pytest

import pytensor.tensor as pt
from tests.link.jax.helpers import trace_parts
from tests.reference import compare_with_reference


rng = np.random.default_rng(0)


def has_window_sum(fn, *args):
    return any(
        "reduce_window_sum" in str(part.jaxpr) for part in trace_parts(fn, *args)
    )


def make_nan_outside(shape, index):
    data = np.full(shape, np.nan)
    data[index] = rng.normal(size=data[index].shape)
    return data


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_static_slice_is_summed_in_place(axis):
    x, index = pt.dmatrix("x"), np.s_[3:-1, 5:-2]
    data = make_nan_outside((401, 303), index)
    assert has_window_sum(compare_with_reference([x], x[index].sum(axis), [data]), data)


@pytest.mark.parametrize("shape", [(70_001,), (1003, 90), (90, 1003)])
@pytest.mark.parametrize("sums_all", [True, False])
def test_dynamic_slice_is_summed_in_place(shape, sums_all):
    x, bounds = pt.tensor("x", shape=shape), pt.lvector("bounds")
    axis, n = int(np.argmax(shape)), max(shape)
    make_index = lambda a, b: (*[slice(None)] * axis, slice(a, b))
    # Bounds on a tile's edge, within one tile, past the last full tile, and an empty slice.
    width = int(n**0.5)
    bound_pairs = [
        (1, n - 1),
        (0, n),
        (width, 3 * width),
        (2, 5),
        (n - 3, n),
        (7, 7),
        (0, 1),
    ]
    calls = [
        [make_nan_outside(shape, make_index(*pair)), np.array(pair)]
        for pair in bound_pairs
    ]
    total = x[make_index(bounds[0], bounds[1])].sum(None if sums_all else axis)
    assert has_window_sum(compare_with_reference([x, bounds], total, *calls), *calls[0])


def test_window_sum_with_capacity_inside_tile():
    x, n = pt.dvector("x"), pt.lscalar("n")
    calls = [
        [make_nan_outside(150_000, np.s_[9:k]), k] for k in (131_000, 131_080, 131_081)
    ]
    assert has_window_sum(
        compare_with_reference([x, n], x[9:n].sum(), *calls), *calls[0]
    )


def test_transposed_slice_is_summed_along_its_axes():
    x, n = pt.dmatrix("x"), pt.lscalar("n")
    rows = x[:n].T
    compare_with_reference(
        [x, n], [rows, rows.sum(0), rows.sum(1)], [rng.random((300, 300)), 299]
    )
