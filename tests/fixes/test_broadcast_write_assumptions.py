import numpy as np
import pytest

from pytensor.assumptions import assume
from tests.reference import assert_same


@pytest.mark.parametrize("method", ["set", "inc"])
def test_product_after_write_of_broadcast_value(run_graph, method):
    zeros, value = np.zeros((2, 3, 3)), np.array([[2.0]])
    other = np.arange(18.0).reshape(2, 3, 3)

    def build_product(x, value, other):
        return getattr(assume(x, diagonal=True)[1], method)(value) @ other

    actual = run_graph(build_product, zeros.copy(), value, other)
    zeros[1] = value
    assert_same(actual, zeros @ other)
