import numpy as np

import pytensor.tensor as pt
from tests.reference import assert_same


def test_nan_differs_from_itself(run_graph):
    x = np.array([1.0, np.nan, np.inf])
    actual = run_graph(lambda x: [pt.neq(x, x), pt.eq(x, x), x >= x, x <= x], x)
    assert_same(actual, [np.isnan(x), *[~np.isnan(x)] * 3])
