import jax
import pytest

import pytensor.tensor as pt
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.dispatch import jax_funcify
from tests.reference import REFERENCE, compile_function


x = pt.dscalar("x")


@pytest.mark.parametrize("out", [abs(x), pt.maximum(x, 0.0), pt.minimum(0.0, x)])
def test_jax_grad_matches_pytensor_subgradient(out):
    lowered = jax_funcify(FunctionGraph([x], [out], clone=True))
    expected = compile_function([x], pt.grad(out, x), REFERENCE)(0.0)
    assert jax.grad(lambda value: lowered(value)[0])(0.0) == expected
