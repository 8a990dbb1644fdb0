import numpy as np
import pytest

from tests.reference import assert_same


@pytest.mark.parametrize("y", [np.int8([100, 100]), np.array([True, True])])
def test_terms_beside_increment_are_promoted(run_graph, y):
    actual = run_graph(lambda x, y, z: x[1:].inc(1) + y + z, np.zeros(2), y, y)
    assert_same(actual, np.array([0.0, 1]) + y + y)
