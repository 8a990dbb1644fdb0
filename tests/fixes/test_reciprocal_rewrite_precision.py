import numpy as np
import pytest

from tests.reference import assert_same


@pytest.mark.parametrize("x", [np.float32([3, 7, 1e-30]), np.int8([3, 7, -128])])
def test_division_of_one_has_double_precision(run_graph, x):
    assert_same(
        run_graph(lambda x: np.float64(1) / x, x), 1 / x.astype(float), 1e-14, 0
    )
