import numpy as np
import pytest

import pytensor.tensor as pt
from tests.reference import compare_with_reference


a = pt.dmatrix("a")
ASYMMETRIC = np.array([[4.0, 1.0], [-2.0, 3.0]])


@pytest.mark.parametrize("lower", [False, True])
def test_eigvalsh_reads_selected_triangle(lower):
    compare_with_reference([a], [pt.linalg.eigvalsh(a, lower=lower)], [ASYMMETRIC])


def test_hermitian_pinv_reads_the_lower_triangle():
    compare_with_reference([a], [pt.linalg.pinv(a, hermitian=True)], [ASYMMETRIC])
