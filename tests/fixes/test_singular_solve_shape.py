import numpy as np
import pytest

import pytensor.tensor as pt


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_singular_solve_has_shape_of_solution(run_graph, dtype):
    actual = run_graph(pt.linalg.solve, np.ones((2, 2), dtype), np.array([1.0, 2]))
    assert (actual.shape, actual.dtype) == ((2,), "float64")
    assert not np.isfinite(actual).any()
