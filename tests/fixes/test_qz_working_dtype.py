import numpy as np
import pytest

import pytensor.tensor as pt
from tests.fixes.helpers import evaluate_graph
from tests.reference import REFERENCE, assert_same


@pytest.mark.parametrize("dtype, scale", [("float32", 0.1), ("float64", 1 + 2j)])
def test_qz_reconstructs_wider_second_matrix(dtype, scale):
    a, b = np.array([[2, 7], [5, 3]], dtype), scale * np.array([[1, 4], [2, 3]])
    _, triangle, q, z = evaluate_graph(pt.linalg.qz, a, b, mode=REFERENCE)
    assert_same(q @ triangle @ z.conj().T, b, rtol=1e-12, atol=0)
