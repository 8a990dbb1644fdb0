import numpy as np
import pytest

import pytensor.tensor as pt
from tests.reference import assert_same


@pytest.mark.parametrize("name", ["linspace", "logspace", "geomspace"])
@pytest.mark.parametrize("count", [0, 1, 4])
def test_spacing_with_symbolic_count(run_graph, name, count):
    arguments = np.array([1.0, 2]), 3.0, count
    assert_same(
        run_graph(getattr(pt, name), *arguments),
        getattr(np, name)(*arguments),
        rtol=1e-6,
    )
