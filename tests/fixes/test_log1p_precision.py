import numpy as np
import pytest

import pytensor.tensor as pt
from tests.reference import assert_same


@pytest.mark.parametrize("x", [np.float32([0.1, 3]), np.uint8([2, 7])])
def test_log_of_offset_has_double_precision(run_graph, x):
    actual = run_graph(lambda x: pt.log(np.float64(1) + x), x)
    assert_same(actual, np.log1p(x.astype(float)), rtol=1e-14, atol=0)


def test_log_of_one_minus_unsigned_integer(run_graph):
    actual = run_graph(lambda n: pt.log(1.0 - n), np.uint32([0, 1]))
    assert_same(actual, np.array([0, -np.inf]))
