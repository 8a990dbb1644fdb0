import numpy as np
import pytest

from tests.reference import assert_same


@pytest.mark.parametrize(
    "x", [np.int8([3, 100]), np.float32([0.1, 1e25]), np.int64([2**40])]
)
def test_power_is_computed_in_result_dtype(run_graph, x):
    def compute_powers(x):
        return [x ** np.float64(exponent) for exponent in (2, 5, 0.5, -2)]

    assert_same(run_graph(compute_powers, x), compute_powers(x), rtol=1e-13, atol=0)
