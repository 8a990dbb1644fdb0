import numpy as np
import pytest

import pytensor.tensor as pt
from tests.reference import assert_same


@pytest.mark.parametrize(
    "start, stop", [np.int8([-100, 100]), np.uint8([9, 1]), np.array([False, True])]
)
def test_linspace_with_integer_endpoints(run_graph, start, stop):
    actual = run_graph(
        lambda start, stop: list(pt.linspace(start, stop, 5, retstep=True)), start, stop
    )
    assert_same(actual, np.linspace(float(start), float(stop), 5, retstep=True))
