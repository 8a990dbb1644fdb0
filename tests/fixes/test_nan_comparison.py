import numpy as np

import pytensor.tensor as pt
from tests.reference import assert_same


def test_nan_satisfies_no_bound(run_graph):
    def build_comparison(x, module=pt):
        return [module.exp(x) >= 0, -1 < abs(x), x**2 >= 0, x**2 < 0]

    x = np.array([1.0, np.nan, -2.0])
    assert_same(run_graph(build_comparison, x), build_comparison(x, np))
