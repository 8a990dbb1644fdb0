import numpy as np
import pytest

import pytensor.tensor as pt
from tests.reference import assert_same


@pytest.mark.parametrize(
    "shape, axis", [((), None), ((0, 2), 0), ((0, 2), None), ((3, 2), 0)]
)
def test_roll_matches_numpy(run_graph, shape, axis):
    x = np.random.default_rng(0).random(shape)
    actual = run_graph(
        lambda x, shift: pt.roll(x, shift, axis), x, 4, static_shapes=False
    )
    assert_same(actual, np.roll(x, 4, axis))
