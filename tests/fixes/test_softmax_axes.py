import numpy as np
import pytest

import pytensor.tensor as pt
from tests.reference import assert_same


@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("keepdims", [False, True])
def test_normalized_exponential_matches_numpy(run_graph, axis, keepdims):
    def normalize_exponential(x, module=pt):
        return module.exp(x) / module.exp(x).sum(axis, keepdims=keepdims)

    x = np.array([[0.0, 1], [2, 4]])
    assert_same(run_graph(normalize_exponential, x), normalize_exponential(x, np))
