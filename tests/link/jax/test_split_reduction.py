"""Split reductions, and materialized slices of a loop's state, give NumPy's values."""

import numpy as np
import pytest

import pytensor.tensor as pt
from tests.link.jax.helpers import trace_parts
from tests.reference import compare_with_reference, scan


rng = np.random.default_rng(0)


def format_jaxprs(fn, *args):
    return "".join(str(part.jaxpr) for part in trace_parts(fn, *args))


@pytest.mark.parametrize(
    "dtype, width",
    [("float64", 131), ("complex128", 128), ("int8", 128), ("bool", 131)],
)
def test_long_reduction_in_loop_is_split(dtype, width):
    x = pt.matrix("x", dtype=dtype)

    def run_step(t, previous):
        part = x[:, t:] * previous.astype(dtype)
        results = [
            part.sum(1),
            part.sum(),
            pt.neq(part, 0).sum(),
            part.ravel() @ part.ravel(),
        ]
        if dtype != "complex128":
            results += [part.max(1), part.min(), part.all(1), part.any()]
        return [~previous if dtype == "bool" else pt.neq(previous, 2), *results]

    outputs = [np.array(True), *[None] * (4 if dtype == "complex128" else 8)]
    data = rng.integers(100, size=(3, width)).astype(dtype)
    calls = [[data], [np.where(data == 7, np.nan, data)]][: 1 + (dtype == "float64")]
    fn = compare_with_reference([x], scan(run_step, pt.arange(3), outputs), *calls)
    assert "split" in format_jaxprs(fn, data)


def test_row_and_column_are_materialized_before_state_update():
    D, data = pt.dmatrix("D"), rng.random((64, 64))
    run_step = lambda k, D: pt.minimum(D, D[:, k, None] + D[k])
    fn = compare_with_reference([D], scan(run_step, pt.arange(64), D)[-1], [data])
    assert format_jaxprs(fn, data).count("optimization_barrier") == 2


def test_state_read_in_reverse_is_extended_by_concatenation():
    w, data = pt.dvector("w"), rng.random(300) / 300
    run_step = lambda t, y: (
        y[:t].inc(y[:t][::-1] * w[t])[t].set(1 + w[:t] @ y[:t][::-1])
    )
    fn = compare_with_reference([w], scan(run_step, pt.arange(1, 300), w)[-1], [data])
    assert "concatenate" in format_jaxprs(fn, data)
