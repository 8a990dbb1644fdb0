import numpy as np
import pytest

import pytensor.tensor as pt
from tests.reference import assert_same


@pytest.mark.parametrize("mode", ["clip", "wrap"])
def test_take_without_axis_applies_mode(run_graph, mode):
    x, indices = np.arange(6.0).reshape(2, 3), np.array([-1, 2, 9])
    assert_same(
        run_graph(lambda x, i: pt.take(x, i, mode=mode), x, indices),
        np.take(x, indices, mode=mode),
    )
