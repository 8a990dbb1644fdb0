"""Closures over the results of earlier Scans and of other expensive Ops."""

from functools import partial
from unittest import mock

import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import apply_ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.rewriting.shape import ShapeFeature


scan = partial(pytensor.scan, return_updates=False)
PYTHON = Mode(linker="py", optimizer=None)


def count_scans(outputs):
    ops = [node.op for node in apply_ancestors(outputs) if isinstance(node.op, Scan)]
    return sum(1 + count_scans(op.inner_outputs) for op in ops)


def double_by_updates(x):
    def fill_row(i, y):
        fill_cell = lambda j, y: y[i, j].set(2 * x[i, j])
        return scan(fill_cell, pt.arange(x.shape[1]), y)[-1]

    return scan(fill_row, pt.arange(x.shape[0]), pt.zeros(tuple(x.shape)))[-1]


def double_by_maps(x):
    map_row = lambda i: scan(lambda j: 2 * x[i, j], pt.arange(x.shape[1]))
    return scan(map_row, pt.arange(x.shape[0]))


@pytest.mark.parametrize("double", [double_by_updates, double_by_maps])
def test_chain_of_nests_has_each_scan_once(double):
    x = pt.dmatrix("x")
    y = double(double(double(x)))
    assert count_scans([y]) == 6
    np.testing.assert_array_equal(y.eval({x: np.eye(2)}, mode=PYTHON), 8 * np.eye(2))


def test_gradient_flows_through_captured_result():
    x = pt.dvector("x")
    cube = scan(lambda y: y * x, outputs_info=x, n_steps=2)[-1]
    total = scan(lambda i: cube[i] * x[i], pt.arange(2)).sum()
    actual = pt.grad(total, x).eval({x: [1.0, 2.0]}, mode=PYTHON)
    np.testing.assert_allclose(actual, [4, 32])


def test_result_of_updated_shared_variable_is_recomputed():
    counter = pytensor.shared(1.0)
    quadruple = scan(lambda y: 2 * y, outputs_info=counter, n_steps=2)[-1]
    with pytest.warns(DeprecationWarning):
        trace, _ = pytensor.scan(lambda: (quadruple, {counter: counter + 1}), n_steps=3)
    np.testing.assert_array_equal(trace.eval(mode=PYTHON), [4, 8, 12])


def test_scan_built_in_step_does_not_run_without_iterations():
    x, n = pt.dvector("x"), pt.lscalar("n")
    step = lambda y: y + scan(lambda i: x[i], pt.arange(5)).sum()
    trace = scan(step, outputs_info=pt.zeros((), "float64"), n_steps=n)
    assert trace.eval({x: [1.0], n: 0}, mode=PYTHON).size == 0


def test_trace_is_not_captured_for_its_last_row():
    x = pt.dvector("x")
    first = scan(lambda y: 2 * y, outputs_info=x, n_steps=100)
    second = scan(lambda i: first[-1] * i, pt.arange(3))
    assert first not in second.owner.inputs


def test_shape_inference_of_deep_nest_is_not_exponential():
    def build_nest(x, depth):
        if not depth:
            return x[0].inc(1)
        return scan(lambda i, x: build_nest(x, depth - 1), pt.arange(2), x)[-1]

    def count_inferences(depth):
        fgraph = FunctionGraph(outputs=[build_nest(pt.dvector(), depth)])
        options = dict(autospec=True, side_effect=Scan.infer_shape)
        with mock.patch.object(Scan, "infer_shape", **options) as spy:
            ShapeFeature().shape_tuple(fgraph.outputs[0])
        return spy.call_count

    assert count_inferences(6) <= 6**2


def test_gradient_does_not_repeat_captured_decomposition():
    A, x = pt.dmatrix("A"), pt.dvector("x")
    L = pt.linalg.cholesky(A @ A.T)
    closed = scan(lambda h: pt.tanh(L @ h), None, x, n_steps=3)
    passed = scan(lambda h, L: pt.tanh(L @ h), None, x, L, n_steps=3)
    gradients = [pt.grad(trace.sum(), A) for trace in (closed, passed)]
    scans = [n.op for n in apply_ancestors(gradients[:1]) if isinstance(n.op, Scan)]
    assert not any(
        "Cholesky" in str(n.op) for op in scans for n in op.fgraph.apply_nodes
    )
    with pytensor.config.change_flags(cxx=""):
        fn = pytensor.function([A, x], gradients, mode=PYTHON)
        np.testing.assert_allclose(*fn([[2, 1], [0, 1]], [0.5, -1]))
