import numpy as np
import pytest
from scipy import linalg

import pytensor.tensor as pt
from tests.reference import assert_same


@pytest.mark.parametrize("name", ["lu", "lu_factor"])
@pytest.mark.parametrize("shape", [(3, 2), (2, 3)])
@pytest.mark.parametrize("static_shapes", [True, False])
def test_shapes_of_rectangular_factors(run_graph, name, shape, static_shapes):
    def get_shapes(a):
        return [output.shape for output in getattr(pt.linalg, name)(a)]

    a = np.random.default_rng(0).random(shape)
    expected = [np.array(output.shape) for output in getattr(linalg, name)(a)]
    assert_same(run_graph(get_shapes, a, static_shapes=static_shapes), expected)
