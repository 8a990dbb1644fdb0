import numpy as np

import pytensor.tensor as pt
from tests.reference import assert_same


def test_zeros_of_opposite_sign_are_not_merged(run_graph):
    zeros = np.array([0.0, -0.0])
    actual = run_graph(lambda x: [pt.arctan2(zero, x) for zero in zeros], -1.0)
    assert_same(actual, list(np.arctan2(zeros, -1)))
