import numpy as np
import pytest

import pytensor.tensor as pt
from tests.reference import assert_same


@pytest.mark.parametrize(
    "outer, inner", [("arccosh", "cosh"), ("cosh", "arccosh"), ("tanh", "arctanh")]
)
def test_hyperbolic_inverse_matches_numpy(run_graph, outer, inner):
    def compose_functions(x, module=pt):
        return getattr(module, outer)(getattr(module, inner)(x))

    x = np.array([-3, -1, -0.5, 0, 1, 3, np.nan])
    with np.errstate(all="ignore"):
        assert_same(run_graph(compose_functions, x), compose_functions(x, np))
