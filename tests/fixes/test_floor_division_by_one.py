import numpy as np
import pytest

from tests.reference import assert_same


@pytest.mark.parametrize("x", [[-1.5, 0.25, 2.0], [-3, 0, 7]])
@pytest.mark.parametrize("one", [1, 1.0])
def test_floor_division_by_one_rounds_down(run_graph, x, one):
    assert_same(run_graph(lambda x: x // one, x), np.array(x) // one)
