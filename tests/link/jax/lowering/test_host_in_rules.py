"""Folding, `Blockwise` and gradients of loops keep the number of a host Op's evaluations."""

import jax
import numpy as np
import pytest

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import wrap_py
from pytensor.scan.utils import until
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from tests.link.jax.helpers import compile_standalone
from tests.link.jax.lowering.test_host_callback import Cube
from tests.link.jax.lowering.test_host_evaluations import CountingScalarOp, make_spy
from tests.reference import assert_same, compile_function, scan


x, count = pt.dvector("x"), pt.lscalar("count")


def test_op_on_known_shape_is_not_folded():
    fn = compile_function([x], Elemwise(CountingScalarOp())(x.shape[0]))
    assert [int(fn(np.ones(4))) for _ in range(3)] == [4, 5, 6]


@pytest.mark.parametrize("row_count", [0, 3])
def test_blockwise_inner_graph_skips_padding(row_count):
    (seen, spy), rows = make_spy(), pt.dmatrix("rows")
    core_op = OpFromGraph([x], [2 * spy(x)], inline=False)
    fn = compile_function([rows, count], Blockwise(core_op, "(n)->(n)")(rows[:count]))
    value = np.arange(40.0).reshape(20, 2)
    assert_same(fn(value, row_count), 2 * value[:row_count])
    assert seen == value[:row_count].tolist()


@pytest.mark.slow
def test_gradient_of_while_loop_does_not_recompute():
    seen = []

    class CountingCube(Cube):
        def perform(self, node, inputs, outputs):
            seen.append(1)
            super().perform(node, inputs, outputs)

        def infer_shape(self, node, shapes):
            return shapes

    def apply_cube(state):
        return (state := CountingCube()(state)), until(state.sum() < 1e-3)

    fn = compile_standalone([x], [scan(apply_cube, None, x, n_steps=100)[-1].sum()])
    gradient = jax.jit(jax.grad(lambda value: fn(value)[0]))(np.array([0.5]))
    assert_same(gradient, np.array([27 * 0.5**26]))
    assert len(seen) == 3


def test_host_result_is_not_narrowed_to_declared_dtype():
    halve_op = wrap_py([pt.dvector], [pt.lvector])(lambda values: values / 2)
    fn = compile_function([x], halve_op(x))
    assert_same(fn([2, 4]), np.array([1, 2]))
    with pytest.raises(TypeError, match="int64, which cannot represent its float64"):
        fn([2, 3])
