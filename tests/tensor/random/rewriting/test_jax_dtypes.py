import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.tensor.random import basic
from tests.tensor.helpers import PERFORM, compile_fgraph, find_nodes, rewrite_for_jax


def rewrite_draw(op, *params):
    rng = pt.random.rng("rng")
    return rewrite_for_jax([rng], [op.make_node(rng, (4000,), *params).outputs[1]])


@pytest.mark.parametrize(
    "op, params, mean",
    [
        (basic.LogNormalRV(dtype="float32"), (0.0, 0.5), np.exp(0.125)),
        (basic.InvGammaRV(dtype="float32"), (9.0, 4.0), 0.5),
        (basic.NegBinomialRV(dtype="int32"), (6, 0.5), 6),
        (basic.BetaBinomialRV(dtype="int32"), (10, 2.0, 2.0), 5),
        (basic.GeometricRV(dtype="int32"), (0.25,), 4),
        (basic.WaldRV(dtype="float64"), (np.int8(20), np.int8(100)), 20),
    ],
)
def test_draws_keep_their_dtype_and_mean(op, params, mean):
    fgraph = rewrite_draw(op, *params)
    assert not find_nodes(fgraph, type(op))
    [draws] = compile_fgraph(fgraph)(np.random.default_rng(0))
    assert draws.dtype == op.dtype
    assert draws.mean() == pytest.approx(mean, rel=0.05)


def test_geometric_is_finite_when_the_uniform_draw_is_zero():
    fgraph = rewrite_draw(basic.geometric, 0.5)
    [uniform] = find_nodes(fgraph, basic.UniformRV)
    fn = pytensor.function([uniform.outputs[1]], fgraph.outputs[0], mode=PERFORM)
    assert 50 <= fn(np.zeros(4000))[0] <= 55
