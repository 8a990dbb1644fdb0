import numpy as np
import pytest

import pytensor.tensor as pt
from tests.reference import assert_same


@pytest.mark.parametrize(
    "combine",
    [
        lambda m, n, module=pt: np.float64(3) / module.exp(n),
        lambda m, n, module=pt: module.exp(m) / module.exp(n),
        lambda m, n, module=pt: np.float64(3) ** m / np.float64(3) ** n,
    ],
)
def test_unsigned_exponents_do_not_wrap(run_graph, combine):
    m, n = np.uint32([1, 5]), np.uint32([4, 2])
    assert_same(run_graph(combine, m, n), combine(m, n, np))
