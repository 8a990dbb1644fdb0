import numpy as np
from scipy.special import erf

import pytensor.tensor as pt
from tests.reference import assert_same


def test_one_plus_erf_of_unsigned_integer(run_graph):
    x = np.uint32([0, 1, 2])
    assert_same(run_graph(lambda x: 1 + pt.erf(x), x), 1 + erf(x))


def test_log_of_difference_of_unsigned_exponentials(run_graph):
    x, y = np.uint32([3, 5]), np.uint32([1, 4])
    actual = run_graph(lambda x, y: pt.log(pt.exp(x) - pt.exp(y)), x, y)
    assert_same(actual, np.log(np.exp(x) - np.exp(y)))
