import numpy as np
import pytest

import pytensor.tensor as pt
from tests.reference import assert_same


@pytest.mark.parametrize(
    "compose",
    [
        lambda x, module=pt: module.sqrt(module.square(x)),
        lambda x, module=pt: module.square(module.sqrt(x)),
        lambda x, module=pt: module.arcsinh(module.sinh(x)),
        lambda x, module=pt: module.arctanh(module.tanh(x)),
        lambda x, module=pt: module.log1p(module.exp(x)),
        lambda x, module=pt: 1 / (1 + module.exp(x)),
    ],
)
def test_complex_composition_matches_numpy(run_graph, compose):
    x = np.array([1 + 4j, -2 - 5j])
    assert_same(run_graph(compose, x), compose(x, np))
