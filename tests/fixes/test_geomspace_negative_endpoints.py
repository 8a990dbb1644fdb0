import numpy as np

import pytensor.tensor as pt
from tests.reference import assert_same


def test_geomspace_with_negative_endpoints(run_graph):
    arguments = np.array([-1.0, 2]), np.array([-100.0, 8])
    actual = run_graph(lambda start, stop: pt.geomspace(start, stop, 3), *arguments)
    assert_same(actual, np.geomspace(*arguments, 3), rtol=1e-6)
