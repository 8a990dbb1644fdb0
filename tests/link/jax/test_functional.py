"""Calling the fork from JAX code, and JAX code from a graph."""

import doctest
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import wrap_py
from pytensor.link.jax.functional import PaddedArray, as_jax_function
from pytensor.typed_list import shared_list
from tests.link.jax.helpers import compile_standalone
from tests.reference import REFERENCE, compile_function, scan


VALUES = np.linspace(0.5, 3, 6)


def test_manual_page_examples():
    path = Path(__file__).parents[3] / "doc" / "jax.rst"
    names = {"np": np, "pytensor": pytensor, "pt": pt}
    result = doctest.testfile(str(path), module_relative=False, globs=names)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("mode", ["JAX", REFERENCE])
def test_function_of_any_mode_has_explicit_state(mode):
    x, n, count = pt.dvector("x"), pt.lscalar("n"), pytensor.shared(0, "count")
    a, b, c = (pytensor.shared(1.0, name) for name in ("w", "w", None))
    updates = {a: b + c * x[:n].sum(), count: count + 1}
    compiled = compile_function([x, n], None, mode, updates=updates)
    function = as_jax_function(compiled)
    keys = {variable: key for key, variable in function.variables.items()}
    assert sorted(keys.values()) == ["count", "shared", "w", "w_1"]

    step = lambda state, n: function(state, VALUES, n)[::-1]
    state, outputs = lax.scan(step, function.get_state(), jnp.array([1, 3]))
    assert (outputs, state["count"], state[keys[a]]) == ([], 2, 4)
    assert a.get_value() == 1
    function.set_state(state)
    assert (a.get_value(), function.get_state()["count"]) == (4, 2)


def test_generator_in_state_continues_stream_of_function():
    rng = pytensor.shared(np.random.default_rng(0), name="rng")
    next_rng, draw = pt.random.normal(rng=rng, return_next_rng=True)
    compiled = compile_function([], draw, updates={rng: next_rng})
    function = as_jax_function(compiled)
    first, state = function(function.get_state())
    second, _ = function(state)
    assert compiled() == first != second
    compiled()
    function.set_state(state)
    assert compiled() == second


@pytest.mark.slow
def test_state_holds_growing_array_list_and_sparse_matrix():
    x = pt.dvector("x")
    log, items = pytensor.shared(np.ones(1), "log"), shared_list([VALUES, VALUES[:2]])
    matrix = pytensor.shared(scipy.sparse.csr_matrix(np.eye(2)), "matrix")
    updates = {log: pt.join(0, log, x[x > 2]), items: items * 2, matrix: matrix * 3}
    function = as_jax_function([x], updates=updates)
    state = function.get_state()
    for _ in range(2):
        _, state = function(state, VALUES)
    function.set_state(state)
    assert_array_equal(log.get_value(), [1, 2.5, 3, 2.5, 3])
    assert_array_equal(items.get_value()[1], 4 * VALUES[:2])
    assert_array_equal(matrix.get_value().toarray(), 9 * np.eye(2))


def test_padded_argument_ignores_padding_and_checks_lengths():
    x = pt.dvector("x")
    function = as_jax_function([x], [pt.log(x).sum(), x])
    data = np.array([1.0, 2, np.nan])
    compute_cost = lambda x: function({}, PaddedArray(x, np.array([2])))[0][0]
    assert_allclose(jax.grad(compute_cost)(data), [1, 0.5, 0])
    with pytest.raises(Exception, match=r"length of x on axis 0 must be in 0\.\.3"):
        jax.block_until_ready(function({}, PaddedArray(data, np.array([4]))))


def test_invalid_call_raises():
    x, n, w = pt.dvector("x", shape=(6,)), pt.lscalar("n"), pytensor.shared(1.0, "w")
    function = as_jax_function([x, n], w * x[:n].sum())
    state = function.get_state()
    for arguments, message in [
        ((VALUES, 2), "must be a state"),
        ((state, VALUES), "Expected 2 arguments"),
        ((state, VALUES[:5], 2), r"for x, got float64 of shape \(5,\)"),
        ((state, VALUES, 2.5), "for n, got float64"),
    ]:
        with pytest.raises(TypeError, match=message):
            function(*arguments)
    with pytest.raises(KeyError, match="lacks"):
        function({}, VALUES, 2)
    with pytest.raises(TypeError, match="traced state"):
        jax.jit(function.set_state)(state)


def test_traced_output_of_runtime_shape_names_as_jax_function():
    x = pt.dvector("x")
    with pytest.raises(NotImplementedError, match="as_jax_function"):
        jax.jit(compile_function([x], x[x > 0]))(VALUES)


def test_trace_neither_drops_update_nor_stores_tracer():
    count = pytensor.shared(0.0)
    increment = compile_function([], count, updates={count: count + 1})
    assert [increment() for _ in range(3)] == [0, 1, 2]
    with pytest.raises(TypeError, match="as_jax_function"):
        jax.jit(lambda y: y + increment())(1.0)
    with pytest.raises(TypeError, match="as_jax_function"):
        lax.fori_loop(0, 2, lambda _, y: y + increment(), 1.0)
    for transform in jax.jit, jax.grad:
        with pytest.raises(TypeError, match="traced value"):
            transform(count.set_value)(np.float64(1))
    assert count.get_value() == 3
    # `jax.grad` alone runs the Python function on every call.
    assert [jax.grad(lambda y: y * increment())(1.0) for _ in range(2)] == [3, 4]


@pytest.mark.parametrize(
    "make_key",
    [
        jax.random.key,
        jax.random.PRNGKey,
        pytest.param(lambda k: jax.random.key(k, impl="rbg"), marks=pytest.mark.slow),
    ],
)
def test_key_serves_as_generator(make_key):
    rng, count = pt.random.rng("rng"), pt.lscalar("count")
    next_rng, draws = rng.uniform(size=(pt.specify_range(count, 0, 8),))
    standalone = jax.jit(compile_standalone([rng, count], [next_rng, draws.sum()]))
    key, total = standalone(make_key(0), 3)
    assert jax.typeof(key) == jax.typeof(make_key(0))
    assert total != standalone(make_key(1), 3)[1] != standalone(key, 3)[1] != total
    compiled = compile_function([rng, count], draws.sum())
    assert_allclose(compiled(make_key(0), 3), total)
    assert_allclose(jax.jit(compiled)(make_key(0), 3), total)


def test_wrap_jax_takes_runtime_slice():
    x, n = pt.dvector("x"), pt.lscalar("n")
    total = pytensor.wrap_jax(lambda v: jnp.cumsum(jnp.tanh(v)))(x[:n]).sum()
    function = compile_function([x, n], [total, pt.grad(total, x)])
    compute_expected = lambda x, n: jnp.tanh(x[:n]).cumsum().sum()
    for length in 3, 0:
        value, gradient = function(VALUES, length)
        assert_allclose(value, compute_expected(VALUES, length))
        assert_allclose(gradient, jax.grad(compute_expected)(VALUES, length))


@pytest.mark.slow
def test_wrap_jax_takes_growing_slice_in_loop():
    x, w = pt.dvector("x"), pt.dmatrix("w", shape=(5, 2))
    median = pytensor.wrap_jax(lambda v: jnp.median(v))
    medians = scan(lambda k: median(x[:k]), [pt.arange(1, 5)])
    product = pytensor.wrap_jax(lambda v, w: v @ w)(x[1:], w)
    function = as_jax_function([x, w], [medians, product])
    (medians, product), _ = function({}, VALUES, np.ones((5, 2)))
    assert_allclose(medians, [0.5, 0.75, 1, 1.25])
    assert_allclose(product, [10, 10])


def make_square_root(kind):
    """Return an `OpFromGraph` for ``sqrt(x)`` that has a gradient only by its `pullback`."""

    def iterate_newton(a):
        is_inexact = lambda x: (abs(x * x - a) > 1e-14).any()
        return lax.while_loop(is_inexact, lambda x: (x + a / x) / 2, a)

    x = pt.dvector("x")
    if kind == "host":
        root = wrap_py([pt.dvector], [pt.dvector], lambda *a: a[-1])(np.sqrt)(x)
    else:
        root = pytensor.wrap_jax(iterate_newton)(1 * x)
    pullback = lambda inputs, outputs, cotangents: [cotangents[0] / (2 * outputs[0])]
    return OpFromGraph([x], [root], pullback=pullback)


@pytest.mark.parametrize(
    "kind", ["host", pytest.param("while_loop", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "is_padded", [True, pytest.param(False, marks=pytest.mark.slow)]
)
def test_jax_grad_uses_pullback_of_op_from_graph(kind, is_padded):
    x, n = pt.dvector("x"), pt.lscalar("n")
    roots = make_square_root(kind)(x[: n if is_padded else 4])
    standalone = compile_standalone([x, n], [roots.sum()])
    gradient = jax.grad(lambda x, n: standalone(x, n)[0])
    curvature = jax.grad(lambda x, n: gradient(x, n).sum())
    actual = jax.jit(lambda *x: (gradient(*x), curvature(*x)))(VALUES, 4)
    expected = np.array([0.5 * VALUES**-0.5, -0.25 * VALUES**-1.5])
    assert_allclose(actual, expected * (np.arange(6) < 4))


@pytest.mark.slow
def test_jax_grad_uses_pullback_in_loop_under_vmap():
    x, root = pt.dvector("x"), make_square_root("while_loop")
    step = lambda k, total: total + root(x[:k] * total).sum()
    result = scan(step, [pt.arange(1, 4)], [pt.ones(())])[-1]
    standalone = compile_standalone([x], [result])

    def compute_expected(x, total=1.0):
        for k in range(1, 4):
            total += jnp.sqrt(x[:k] * total).sum()
        return total

    actual, expected = (
        jax.jit(jax.vmap(jax.grad(f)))(VALUES.reshape(2, 3))
        for f in (lambda x: standalone(x)[0], compute_expected)
    )
    assert_allclose(actual, expected)


def test_differentiable_inner_graph_keeps_forward_mode():
    x = pt.dvector("x")
    op = OpFromGraph([x], [x**2], pullback=lambda x, _, g: [2 * x[0] * g[0]])
    standalone = compile_standalone([x], [op(x)])
    assert_allclose(jax.jvp(standalone, (VALUES,), (np.ones(6),))[1][0], 2 * VALUES)


@pytest.mark.slow
@pytest.mark.parametrize(
    "solve",
    [
        lambda a: pt.linalg.solve_sylvester(a, a.T @ a, a**2),
        lambda a: pt.linalg.solve_continuous_lyapunov(a, a @ a.T),
        lambda a: pt.linalg.solve_discrete_lyapunov(a, a @ a.T, method="bilinear"),
    ],
)
def test_jax_grad_of_sylvester_solve_matches_reference(solve):
    a, value = pt.dmatrix("a"), np.random.default_rng(0).normal(size=(3, 3)) / 3
    cost = pt.sin(solve(a)).sum()
    standalone = compile_standalone([a], [cost])
    expected = compile_function([a], pt.grad(cost, a), REFERENCE)(value)
    assert_allclose(
        jax.jit(jax.grad(lambda a: standalone(a)[0]))(value), expected, 1e-6
    )
