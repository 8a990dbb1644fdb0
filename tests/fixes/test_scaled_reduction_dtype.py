import numpy as np
import pytest

from tests.reference import assert_same


@pytest.mark.parametrize("dtype", ["bool", "int8"])
def test_product_of_scaled_integers_counts_every_factor(run_graph, dtype):
    actual = run_graph(lambda a, x: (a * x).prod(), 1.01, np.ones(200, dtype))
    assert_same(actual, np.float64(1.01**200))


def test_sum_of_scaled_integers_does_not_overflow(run_graph):
    x = np.int8([100, 50])
    assert_same(
        run_graph(lambda a, x, y: (a * x * y).sum(), 0.5, x, x), np.float64(6250)
    )


def test_sum_of_integer_products_wraps_like_numpy(run_graph):
    a, x = np.int8(3), np.int8([100, 50])
    assert_same(run_graph(lambda a, x: (a * x).sum(), a, x), (a * x).sum())
