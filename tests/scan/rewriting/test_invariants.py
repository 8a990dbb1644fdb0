"""Loop-invariant work runs once, and raises only where the loop would have run it."""

import jax
import numpy as np
import pytest

import pytensor.tensor as pt
from pytensor.conditional.op import ifelse
from pytensor.graph.fg import FunctionGraph
from pytensor.raise_op import Assert
from pytensor.scan.deferred_errors import DeferErrors
from pytensor.scan.op import Scan
from pytensor.scan.rewriting.invariants import scan_hoist_invariants
from tests.fuzz.imperative.counts import count_execution
from tests.link.jax.helpers import compile_standalone
from tests.reference import assert_same, compile_function, scan


SIZE = 40
MATRIX = np.random.default_rng(0).normal(size=(SIZE, SIZE))


def count_work(inputs, output, *arguments):
    f = compile_function(inputs, output)
    result = f(*arguments)
    f._validate_inputs(arguments, {})
    program, call, _ = f.vm.dry_run()
    return result, count_execution(program.executable.compute, call.arguments).work


def smooth_columns(X):
    step = lambda k, Y: Y[:, k].set(pt.tanh(Y[:, k - 1] + X[:, k]))
    return scan(step, pt.arange(1, X.shape[1]), pt.zeros_like(X))[-1]


def sum_prefix(k, s, H):
    step = lambda j, s: pt.tanh(s + H[k, j])
    return scan(step, pt.arange(k + 1), s)[-1]


CONSUMERS = {
    "plain": lambda k, s, H: pt.tanh(s + H[k].sum()),
    "branch": lambda k, s, H: ifelse(s > 0, s - H[k].sum(), s + 1),
    "inner loop of varying length": sum_prefix,
}


@pytest.mark.parametrize("has_runtime_trip_count", [False, True])
@pytest.mark.parametrize("consume", CONSUMERS.values(), ids=list(CONSUMERS))
def test_captured_scan_costs_no_more_than_non_sequence(consume, has_runtime_trip_count):
    X, count = pt.dmatrix(), pt.lscalar()
    H, start = smooth_columns(X), pt.zeros(())
    steps = pt.arange(count if has_runtime_trip_count else SIZE)
    captured = scan(lambda k, s: consume(k, s, H), steps, start)
    passed = scan(consume, steps, start, H)
    (actual, work), (expected, passed_work) = (
        count_work([X, count], x[-1], MATRIX, SIZE) for x in (captured, passed)
    )
    assert_same(actual, expected)
    assert work <= 1.25 * passed_work


FALLIBLE = {
    "index": (lambda X, k: X[k] @ X, IndexError),
    "indices": (
        lambda X, k: X[pt.arange(3) * (X[0, 0] * 0 + k).astype("int64")].sum(0),
        IndexError,
    ),
    "check": (
        lambda X, k: Assert()(X, (X[0, 0] * 0 + k) < SIZE).sum(0),
        AssertionError,
    ),
}


@pytest.mark.parametrize("compute, error", FALLIBLE.values(), ids=list(FALLIBLE))
def test_hoisted_failure_is_raised_only_if_reached(compute, error):
    X, k, x = pt.dmatrix(), pt.lscalar(), pt.dvector()
    step = lambda value: ifelse(value > 0, compute(X, k)[0] * value, value)
    f = compile_function([X, k, x], scan(step, x[pt.neq(x, 0)]).sum())
    assert_same(
        f(MATRIX, 1, [2]), 2 * compile_function([X, k], compute(X, k)[0])(MATRIX, 1)
    )
    assert f(MATRIX, SIZE, [0]) == 0
    assert f(MATRIX, SIZE, [-1]) == -1
    with pytest.raises(error):
        f(MATRIX, SIZE, [2])


def test_jax_grad_passes_through_deferred_errors():
    X, k = pt.dmatrix(shape=MATRIX.shape), pt.lscalar()
    step = lambda value: ifelse(value > 0, (X[k] @ X[k]) * value, value)
    f = compile_standalone(
        [X, k], [scan(step, pt.as_tensor([2.0, -1.0]).astype("float64")).sum()]
    )
    expected = np.zeros_like(MATRIX)
    expected[3] = 4 * MATRIX[3]
    assert_same(jax.grad(lambda X: f(X, 3)[0])(MATRIX), expected)


def test_state_set_to_an_invariant_keeps_its_trace():
    x = pt.dvector()
    states, values = scan(lambda s: (x.sum(), 2 * x), None, [x[0], None], n_steps=3)
    f = compile_function([x], [states, values])
    assert_same(f([1, 2]), [np.full(3, 3.0), np.tile([2.0, 4], (3, 1))])


def test_fallible_invariant_state_needs_no_loop():
    x, k, counts = pt.dvector(), pt.lscalar(), pt.lvector()
    states = scan(lambda s: pt.sin(x[k]), None, pt.zeros(()), n_steps=counts[0])
    f = compile_function([x, k, counts], states.sum())
    assert not any(isinstance(node.op, Scan) for node in f.maker.fgraph.apply_nodes)
    assert_same(f([1, 2], 1, [3]), 3 * np.sin(2))
    assert f([1, 2], 5, [0]) == 0
    with pytest.raises(IndexError):
        f([1, 2], 5, [3])


def test_reordered_nest_does_not_repeat_outer_reduction():
    X = pt.dmatrix(shape=(80, 80))

    def integrate_row(row):
        step = lambda x, v: (x + v, v - row @ X[:, :5])
        return scan(step, None, [pt.zeros(5)] * 2, n_steps=80)[0][-1]

    matrix = np.tile(MATRIX, (2, 2))
    actual, work = count_work([X], scan(integrate_row, X), matrix)
    assert_same(actual, -(80 * 79 / 2) * matrix @ matrix[:, :5])
    assert work < 10 * 80 * 80 * 5


def test_hoisting_does_not_multiply_source_locations():
    """A copy from every output to every output grows exponentially over the rewrites."""
    x = pt.dvector()
    step = lambda *states: [state * x.sum() for state in states]
    states = scan(step, None, [x[0]] * 8, n_steps=3)
    fgraph = FunctionGraph([x], states)
    [node] = (node for node in fgraph.apply_nodes if isinstance(node.op, Scan))
    outputs = scan_hoist_invariants.transform(fgraph, node)
    assert 0 < len(outputs[0].tag.trace) <= 2 * len(node.outputs[0].tag.trace)


def test_deferred_output_is_hoisted_once():
    x, k, counts = pt.dvector(), pt.lscalar(), pt.lvector()
    states = scan(lambda s, t: (x[k], s + t), None, [x[0]] * 2, n_steps=counts[0])
    f = compile_function([x, k, counts], states[1][-1])
    nodes = f.maker.fgraph.apply_nodes
    assert sum(isinstance(node.op, DeferErrors) for node in nodes) == 1
    assert f([1, 2], 1, [3]) == 6


def test_gradient_of_invariant_read_in_branch_is_linear_in_size():
    X, y = pt.dmatrix(), pt.dvector()
    step = lambda v, s: ifelse(v > 0, pt.tanh(s + X[:, -1]), s * X[:, 1])
    function = compile_standalone([X, y], [scan(step, y, X[0])[-1].sum()])
    gradient = jax.grad(lambda X: function(X, MATRIX[0])[0])
    assert count_execution(gradient, [MATRIX]).work < SIZE**3
