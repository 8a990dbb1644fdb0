import numpy as np
import pytest

import pytensor.tensor as pt
from tests.reference import assert_same


@pytest.mark.parametrize(
    "shape, axes", [((6, 6), None), ((6, 1, 2, 3), None), ((2, 6, 3), (0, 2))]
)
def test_tensorsolve_of_integers_matches_numpy(run_graph, shape, axes):
    a, b = np.random.default_rng(0).integers(9, size=shape), np.arange(6)
    expected = np.linalg.tensorsolve(a, b, axes)
    output = pt.linalg.tensorsolve(a, b, axes)
    assert (output.type.shape, output.dtype) == (expected.shape, expected.dtype)
    assert_same(
        run_graph(lambda a, b: 2 * pt.linalg.tensorsolve(a, b, axes), a, b),
        2 * expected,
    )
