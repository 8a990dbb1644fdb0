"""Every supported Op has a rule, or is shown here to run at its exact shape."""

import jax.numpy as jnp
import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.graph.traversal import applys_between
from pytensor.link.jax import coverage
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.link.jax.dynamic import Padded, rule
from pytensor.tensor import fft, linalg
from tests.link.jax.rules.common import (
    assert_same,
    compile_jax,
    compile_reference,
    jit_unoptimized,
    lower_standalone,
)
from tests.link.jax.rules.table import CAPACITY, LENGTHS, make_arguments, make_operands


def apply_wrapped_jax_function(v):
    function = pytensor.wrap_jax(lambda x: jnp.flip(x).cumsum())
    # `wrap_jax` infers its result's type from a shape that it can compute.
    return function(pt.as_tensor(np.arange(9.0))[: pytensor.shared(3)]).owner.op(v.x)


EXACT_SHAPE_CASES = {
    "Convolve2d": lambda v: pt.signal.convolve2d(v.A, v.A[:2, :2]),
    "Eig": lambda v: pt.sort(abs(linalg.eig(v.A)[0])),
    "Expm": lambda v: linalg.expm(v.A),
    "IRFFTOp": lambda v: fft.irfft(pt.stack([v.A, v.A.T], axis=-1)),
    "JAXOp": apply_wrapped_jax_function,
    "LU": lambda v: linalg.lu(v.A[::-1])[1],
    "RFFTOp": lambda v: fft.rfft(v.A),
    "Schur": lambda v: pt.sort(linalg.schur(v.A)[0].diagonal()),
    "SolveSylvester": lambda v: linalg.solve_sylvester(v.A, v.A.T, v.A**2),
    "Sqrtm": lambda v: linalg.sqrtm(v.A),
}


def assert_agrees_at_several_lengths(inputs, output):
    actual, expected = (
        compile_jax(inputs, [output]),
        compile_reference(inputs, [output]),
    )
    for n in (3, CAPACITY, 3):
        assert_same(actual(*make_arguments(n)), expected(*make_arguments(n)))


@pytest.mark.parametrize(
    "op_type", coverage.find_ops_without_rule(), ids=lambda t: t.__name__
)
def test_op_without_rule_runs_at_its_exact_shape(op_type):
    inputs, operands = make_operands()
    output = EXACT_SHAPE_CASES[op_type.__name__](operands)
    ops = [getattr(n.op, "core_op", n.op) for n in applys_between(inputs, [output])]
    assert any(isinstance(op, op_type) for op in ops)
    assert_agrees_at_several_lengths(inputs, output)


def test_op_table_lists_lowering_strategies():
    rows = coverage.build_table_rows()
    strategies = dict(rows)
    assert len(strategies) == len(rows)
    assert "Erf" not in strategies
    assert (
        strategies["Scalar Ops"]
        == strategies["Dot"]
        == strategies["Cholesky"]
        == "rule"
    )
    assert strategies["Einsum"] == strategies["Pad"] == "inner graph"
    assert strategies["sparse.StructuredDot"] == strategies["Choose"] == "rule"
    assert (
        strategies["Print"]
        == strategies["RootOp"]
        == strategies["HyperGeometricRV"]
        == "host"
    )
    assert not {"WeibullRV", "LogNormalRV", "Gemm"} & set(strategies)
    exact = {
        name.split(".")[-1] for name, strategy in rows if strategy == "exact shape"
    }
    assert exact == set(EXACT_SHAPE_CASES)


class Center(Op):
    __props__ = ()

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0] - inputs[0].sum() / max(len(inputs[0]), 1)


class CenterWithRule(Center):
    pass


@jax_funcify.register(Center)
def jax_funcify_Center(op, **kwargs):
    return lambda x: x - x.mean()


@rule(CenterWithRule)
def lower_center(scope, node, x):
    mean = scope.fill(x, 0).sum() / jnp.maximum(scope.value(x.lengths[0]), 1)
    return Padded(x.data - mean, x.lengths)


def test_user_op_without_rule_runs_at_exact_shape():
    inputs, operands = make_operands()
    assert_agrees_at_several_lengths(inputs, Center()(operands.x))
    assert coverage.get_lowering_strategy(Center) == "exact shape"


def test_third_party_rule_supports_every_length():
    # Too many lengths for a branch each, so only the rule keeps this on the device.
    x, n = pt.tensor("x", shape=(200,), dtype="float64"), pt.lscalar("n")
    values = np.arange(200.0)
    with pytest.warns(match="host to run Center"):
        jit_unoptimized(lower_standalone([x, n], [(Center()(x[:n]) ** 2).sum()]))(
            values, 3
        )

    outputs = [(CenterWithRule()(x[:n]) ** 2).sum()]
    actual, expected = (
        jit_unoptimized(lower_standalone([x, n], outputs)),
        compile_reference([x, n], outputs),
    )
    for length in (*LENGTHS, 200):
        assert_same(actual(values, length), expected(values, length))
