"""A cast to a wrongly declared dtype raises if it would change a value."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import lu_factor

import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.link.jax.dynamic import rule
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.decomposition.lu import LUFactor
from tests.reference import assert_same, compile_function, scan


class Scale(Op):
    """Declares the dtype of its input, whatever `factor` is."""

    __props__ = ("factor",)
    gufunc_signature = "(n)->(n)"

    def __init__(self, factor):
        self.factor = factor

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0] * self.factor


class PaddedScale(Scale):
    pass


@jax_funcify.register(Scale)
def jax_funcify_Scale(op, **kwargs):
    return lambda x: x * op.factor


@rule(PaddedScale)
def lower_padded_scale(scope, node, x):
    return x.with_data(jnp.asarray(x.data) * node.op.factor)


@pytest.mark.parametrize(
    "factor, exact, lossy",
    [
        (np.float64(0.5), np.array([2, 4]), np.array([2, 3])),
        (np.complex128(1j), np.zeros(2), np.ones(2)),
        (np.int64(2), np.int8([1, 63]), np.int8([1, 64])),
        (np.int64(2), np.array([False, False]), np.array([False, True])),
        (np.int64(-1), np.uint32([0, 0]), np.uint32([0, 1])),
    ],
)
def test_cast_raises_only_if_it_loses_a_value(factor, exact, lossy):
    x = pt.vector(dtype=exact.dtype)
    scale = compile_function([x], Scale(factor)(x))
    assert_same(scale(exact), (exact * factor).real.astype(exact.dtype))
    with pytest.raises(TypeError, match=f"declares output 0 as {exact.dtype}"):
        scale(lossy)


def test_cast_ignores_padding():
    x, n = pt.lvector(), pt.lscalar()
    halve = compile_function([x, n], PaddedScale(0.5)(x[:n]))
    assert_same(halve([2, 4, 6, 7], 3), np.array([1, 2, 3]))
    with pytest.raises(TypeError, match="cannot represent"):
        halve([2, 4, 6, 7], 4)


@pytest.mark.parametrize(
    "apply_to_rows", [Blockwise(Scale(0.5)), lambda x: scan(Scale(0.5), x)]
)
def test_cast_is_checked_for_each_row(apply_to_rows):
    x = pt.lmatrix()
    halve = compile_function([x], apply_to_rows(x))
    assert_same(halve([[2], [4]]), np.array([[1], [2]]))
    with pytest.raises(TypeError, match="cannot represent"):
        halve([[2], [3]])


def test_cast_is_checked_in_standalone_lowering():
    x = pt.lvector()
    halve = jax.jit(jax_funcify(FunctionGraph([x], [Scale(0.5)(x)])))
    with pytest.raises(Exception, match="cannot represent"):
        jax.block_until_ready(halve(np.array([3])))


def declare_stale_cumsum(x):
    """Return the node that PyTensor 3.4.1 builds, and so pickles."""
    return Apply(CumOp(axis=0), [x], [x.type()]).out


def test_unpickled_graph_with_stale_dtypes_is_redeclared():
    mask, a = pt.vector(dtype="bool"), pt.lmatrix()
    factors, _ = Apply(Blockwise(LUFactor()), [a], [a.type(), pt.ivector()]).outputs
    ranks = declare_stale_cumsum(mask)
    graph = [mask, a], [ranks, ranks - 1, ranks > 200, 2 * factors]
    counts, matrix = np.arange(1, 301), np.array([[2, 7], [5, 3]])
    actual = compile_function(*pickle.loads(pickle.dumps(graph)))(counts > 0, matrix)
    assert_same(actual, [counts, counts - 1, counts > 200, 2 * lu_factor(matrix)[0]])


def test_stale_dtype_of_an_update_is_checked():
    state = pytensor.shared(np.int8([50, 50]))
    step = compile_function([], [], updates={state: declare_stale_cumsum(state)})
    step()
    with pytest.raises(TypeError, match="rebuild the graph"):
        step()
    assert_same(state.get_value(), np.int8([50, 100]))


def test_stale_dtype_in_a_scan_is_checked():
    x = pt.bmatrix()
    accumulate = compile_function([x], scan(declare_stale_cumsum, x))
    assert_same(accumulate(np.int8([[1, 2]])), np.int8([[1, 3]]))
    with pytest.raises(TypeError, match="rebuild the graph"):
        accumulate(np.int8([[100, 100]]))


def test_folded_float_functions_of_lengths_keep_precision():
    x = pt.dmatrix()
    outputs = [1 / x.shape[0], 1 / x.shape[1], pt.sqrt(x.shape[0].astype("int8"))]
    expected = [np.float64(1 / 3), np.float64(1 / 4), np.sqrt(np.float32(3))]
    for _ in range(2):
        assert_same(compile_function([x], outputs)(np.ones((3, 4))), expected)
