"""Equivalent ways to write a loop are canonicalized."""

import jax
import numpy as np
import pytest

import pytensor.tensor as pt
from pytensor.graph.op import HasInnerGraph
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Join
from tests.link.jax.helpers import compile_standalone
from tests.reference import compare_with_reference, compile_function, scan


def iterate_ops(fgraph):
    for node in fgraph.toposort():
        yield node.op
        if isinstance(node.op, HasInnerGraph):
            yield from iterate_ops(node.op.fgraph)


@pytest.mark.parametrize("is_initial_state", [True, False])
def test_join_is_removed_only_for_initial_state(is_initial_state):
    x = pt.dvector("x")

    def update_row(i, y):
        trace = scan(lambda j, y: y[i].inc(pt.sin(y[j])), pt.arange(i), y)
        return pt.concatenate([(y if is_initial_state else -y)[None], trace])[-1]

    out = scan(update_row, pt.arange(4), x)[-1]
    fn = compare_with_reference([x], [out], [np.arange(1.0, 5)])
    assert (
        any(isinstance(op, Join) for op in iterate_ops(fn.maker.fgraph))
        != is_initial_state
    )
    compare_with_reference([x], pt.grad(out.prod(), x), [np.arange(1.0, 5)])


@pytest.mark.parametrize(
    "dtype, start, increment",
    [
        ("int64", 0, lambda i: i + 2),
        ("int32", 4, lambda i: i - np.int32(1)),
        ("int8", 100, lambda i: np.int8(20) + i),
    ],
)
def test_induction_variable_becomes_sequence(dtype, start, increment):
    x, first = pt.dvector("x"), pt.scalar("first", dtype=dtype)
    step = lambda i, y: (increment(i), y[i % 7].inc(y[0] * i))
    counts, trace = scan(step, None, [first, x], n_steps=5)
    outputs = [counts, trace[-1], pt.grad(trace[-1].sum(), x)]
    fn = compare_with_reference([x, first], outputs, [np.ones(7), start])
    scans = [op for op in iterate_ops(fn.maker.fgraph) if isinstance(op, Scan)]
    assert scans and all(v.dtype == "float64" for op in scans for v in op.inner_outputs)


def test_counter_is_not_materialized_for_large_trip_count():
    x, n = pt.dscalar("x"), pt.lscalar("n")
    step = lambda i, y: (i + 1, y + i % 3)
    for steps in 10**12, n:
        out = scan(step, None, [np.int64(0), x], n_steps=steps)[1][-1]
        ops = iterate_ops(compile_function([x, n], out).maker.fgraph)
        assert [op.info.n_seqs for op in ops if isinstance(op, Scan)] == [0]


def test_sequence_bounds_counter_in_standalone_lowering():
    x, n = pt.dvector("x"), pt.lscalar("n")
    step = lambda item, i, y: (i + 1, y + item * i)
    out = scan(step, x, [np.int64(1), pt.zeros(())], n_steps=n)[1][-1]
    assert jax.jit(compile_standalone([x, n], [out]))(np.ones(5), 3) == (6,)
