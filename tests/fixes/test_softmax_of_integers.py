import numpy as np
import pytest
from scipy import special

import pytensor.tensor as pt
from tests.reference import assert_same


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
@pytest.mark.parametrize("x", [np.uint8([1, 2, 4]), np.int8([-100, 100, 99])])
def test_integer_operand_does_not_wrap(run_graph, name, x):
    expected = getattr(special, name)(x.astype("float32"))
    assert_same(run_graph(getattr(pt.special, name), x), expected, rtol=1e-5)
