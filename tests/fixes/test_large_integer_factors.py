import numpy as np

from tests.reference import assert_same


def test_product_with_large_integer_constant_is_exact(run_graph):
    x, factor = np.array([1, 3]), 2**60 + 1
    assert_same(run_graph(lambda x: x * factor, x), x * factor)
