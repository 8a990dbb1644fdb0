import numpy as np
import pytest

import pytensor.tensor as pt
from tests.tensor.helpers import rewrite_and_compare


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("b_shape", [(2,), (2, 3)])
def test_positive_definite_solve_reads_the_named_triangle(lower, b_shape):
    a, b = pt.dmatrix("a"), pt.tensor("b", shape=b_shape)
    x = pt.linalg.solve(a, b, assume_a="pos", lower=lower)
    rewrite_and_compare([a, b], [x], ([[4.0, 1.0], [-2.0, 3.0]], np.ones(b_shape)))
