import numpy as np

import pytensor.tensor as pt
from tests.reference import assert_same


def test_sigmoid_of_logit_is_nan_outside_unit_interval(run_graph):
    actual = run_graph(lambda x: pt.sigmoid(pt.log(x / (1 - x))), [-0.5, 0, 0.25, 1, 3])
    assert_same(actual, np.array([np.nan, 0, 0.25, 1, np.nan]))
