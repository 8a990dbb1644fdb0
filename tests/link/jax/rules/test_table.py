from functools import cache

import jax
import numpy as np
import pytest

import pytensor.tensor as pt
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.core.registry import get_rule_for_type
from pytensor.link.jax.coverage import find_supported_ops, get_lowering_strategy
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.scalar.math import Hyp2F1
from tests.link.jax.rules.common import (
    assert_same,
    compile_reference,
    jit_unoptimized,
    rewrite_graph,
)
from tests.link.jax.rules.table import (
    CAPACITY,
    CASES,
    LENGTHS,
    make_arguments,
    make_operands,
)


pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BUFFER_LENGTH = CAPACITY**2
FLOAT_INPUT_COUNT = 3


def pad_to_static_shape(output):
    """Return `output` in an array of fixed shape, as the standalone lowering requires."""
    index = tuple(slice(output.shape[axis]) for axis in range(output.ndim))
    buffer = pt.zeros((BUFFER_LENGTH,) * output.ndim, "float64")
    return buffer[index].set(output) if index else output.astype("float64")


@cache
def build_graph(name):
    """Return the inputs, a loss followed by the values and shapes, and `pt.grad`."""
    inputs, operands = make_operands()
    outputs = CASES[name].build(operands)
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
    buffers = [pad_to_static_shape(output) for output in outputs]
    rng = np.random.default_rng(1)
    loss = pt.add(*((pt.sin(c) * rng.normal(size=c.type.shape)).sum() for c in buffers))
    gradients = []
    if CASES[name].has_pullback and any(out.dtype == "float64" for out in outputs):
        gradients = pt.grad(
            loss, inputs[:FLOAT_INPUT_COUNT], disconnected_inputs="ignore"
        )
    return inputs, [loss, *buffers, *(output.shape for output in outputs)], gradients


@cache
def build_jax_fgraph(name):
    inputs, values, gradients = build_graph(name)
    prepare = rewrite_graph if CASES[name].is_rewritten else FunctionGraph
    return prepare(inputs, values + gradients)


def make_direction(args):
    rng = np.random.default_rng(2)
    return [rng.normal(size=a.shape) * np.isfinite(a) for a in args[:FLOAT_INPUT_COUNT]]


def compute_central_difference(function, args, direction, step=1e-6):
    upper, lower = (
        function(
            *(a + h * d for a, d in zip(args, direction, strict=False)),
            *args[FLOAT_INPUT_COUNT:],
        )
        for h in (step, -step)
    )
    return [(a - b) / (2 * step) for a, b in zip(upper, lower, strict=True)]


def try_call(function, args):
    try:
        return function(*args)
    except (ValueError, IndexError, ZeroDivisionError, AssertionError):
        return None


@pytest.mark.parametrize("name", CASES)
def test_rule_matches_reference_values_and_gradients(name):
    inputs, values, gradients = build_graph(name)
    expected_values, expected_loss = (
        compile_reference(inputs, values),
        compile_reference(inputs, values[:1]),
    )
    expected_gradients = compile_reference(inputs, gradients)
    function = jax_funcify(build_jax_fgraph(name))

    def compute_loss_and_outputs(*args):
        outputs = function(*args)
        return outputs[0], outputs

    compute_gradients_and_outputs = jit_unoptimized(
        jax.grad(
            compute_loss_and_outputs, tuple(range(FLOAT_INPUT_COUNT)), has_aux=True
        )
    )
    failed_lengths = []
    for n in LENGTHS:
        args = make_arguments(n)
        expected = try_call(expected_values, args)
        try:
            jax_gradients, outputs = jax.block_until_ready(
                compute_gradients_and_outputs(*args)
            )
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            assert expected is None or np.isnan(expected[0])
            assert "Raised by" in str(error)
            outputs = [np.nan]
        if expected is None or np.isnan(expected[0]):
            assert np.isnan(outputs[0])
            failed_lengths.append(n)
            continue
        assert_same(outputs[: len(values)], expected)
        # At length 0, some pullbacks raise in Python too.
        python_gradients = (
            expected_gradients(*args) if n else try_call(expected_gradients, args)
        )
        if python_gradients is not None:
            assert_same(outputs[len(values) :], python_gradients)

        for arg, gradient in zip(args, jax_gradients, strict=False):
            assert (np.asarray(gradient)[~np.isfinite(arg)] == 0).all()
        direction = make_direction(args)
        slope = sum(
            np.vdot(g, d) for g, d in zip(jax_gradients, direction, strict=True)
        )
        (finite_difference,) = compute_central_difference(
            expected_loss, args, direction
        )
        np.testing.assert_allclose(slope, finite_difference, rtol=1e-5, atol=1e-6)
    assert len(failed_lengths) <= 1


NON_LINEAR = ["elemwise", "cumulative", "convolve_flag", "cholesky", "solve", "softmax"]


@pytest.mark.parametrize("name", NON_LINEAR)
def test_second_derivative_under_vmap_matches_finite_differences(name):
    inputs, values, gradients = build_graph(name)
    expected_gradients = compile_reference(inputs, gradients)
    function = jax_funcify(rewrite_graph(inputs, values[:1]))

    def compute_gradient_and_hvp(args, direction):
        gradient = jax.grad(
            lambda floats: function(*floats, *args[FLOAT_INPUT_COUNT:])[0]
        )
        return jax.jvp(gradient, (list(args[:FLOAT_INPUT_COUNT]),), (direction,))

    calls = [
        (make_arguments(n), make_direction(make_arguments(n))) for n in LENGTHS[1:]
    ]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *calls)
    jax_gradients, hessian_products = jit_unoptimized(
        jax.vmap(compute_gradient_and_hvp)
    )(*stacked)
    for batch_index, (args, direction) in enumerate(calls):
        assert_same([g[batch_index] for g in jax_gradients], expected_gradients(*args))
        finite_difference = compute_central_difference(
            expected_gradients, args, direction
        )
        assert_same(
            [h[batch_index] for h in hessian_products],
            finite_difference,
            rtol=1e-4,
            atol=1e-5,
        )


def walk_ops(fgraph):
    for node in fgraph.apply_nodes:
        op = getattr(node.op, "core_op", node.op)
        yield from (node.op, op)
        if hasattr(op, "fgraph"):
            yield from walk_ops(op.fgraph)


def test_every_rule_is_in_the_table():
    rules = {
        get_rule_for_type(op_type).function
        for op_type in find_supported_ops()
        if get_lowering_strategy(op_type) != "exact shape"
    }
    covered_rules = {
        get_rule_for_type(type(op))
        for name in CASES
        for op in walk_ops(build_jax_fgraph(name))
    }
    covered_rules.add(
        get_rule_for_type(Hyp2F1)
    )  # Slow to compile, so only in test_edges.py.
    missing = rules - {rule.function for rule in covered_rules if rule}
    tested_elsewhere = {"random", "lists", "list_elements", "loops", "static", "sparse"}
    tested_elsewhere.add("decompositions")
    assert not [
        f for f in missing if not tested_elsewhere & set(f.__module__.split("."))
    ]
