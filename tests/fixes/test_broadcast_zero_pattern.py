import numpy as np
import pytest

import pytensor.tensor as pt
from tests.reference import assert_same


@pytest.mark.parametrize("shape", [(3, 1), (1, 3)])
@pytest.mark.parametrize("combine", [lambda a, b: a * b, lambda a, b: b + 0 * a])
def test_solve_with_broadcast_eye(run_graph, shape, combine):
    a, b = np.arange(1.0, 10).reshape(3, 3), np.ones(3)
    actual = run_graph(
        lambda a: pt.linalg.solve(combine(a, pt.eye(*shape)) + pt.eye(3), b), a
    )
    assert_same(actual, np.linalg.solve(combine(a, np.eye(*shape)) + np.eye(3), b))
