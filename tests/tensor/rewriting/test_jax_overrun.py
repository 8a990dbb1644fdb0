import numpy as np
import pytest

import pytensor.tensor as pt
from tests.tensor.helpers import rewrite_and_compare


@pytest.mark.parametrize("size", [None, 5])
def test_constant_slice_may_overrun_updated_array(size):
    x = pt.tensor("x", shape=(size,))
    rewrite_and_compare([x], [x[np.array([3, 0])].set(9.0)[1:12]], [np.arange(5.0)])
