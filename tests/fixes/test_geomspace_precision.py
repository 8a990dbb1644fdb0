import numpy as np
import pytest

import pytensor.tensor as pt
from tests.reference import assert_same


@pytest.mark.parametrize("dtype", ["int8", "float32", "float64"])
def test_geomspace_has_double_precision(run_graph, dtype):
    actual = run_graph(
        lambda start, stop: pt.geomspace(start, stop, 5), *np.array([2, 100], dtype)
    )
    assert_same(actual, np.geomspace(2, 100, 5), rtol=1e-13, atol=0)
