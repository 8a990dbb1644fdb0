import numpy as np
import pytest

import pytensor.tensor as pt
from tests.reference import assert_same


@pytest.mark.parametrize("dtype", ["int8", "float32", "complex64", "complex128"])
@pytest.mark.parametrize("rhs_shape", [(3,), (3, 2)])
def test_lstsq_declares_numpy_types(run_graph, dtype, rhs_shape):
    a = np.array([[2, 7], [5, 0], [0, 3]], dtype)
    b = np.full(rhs_shape, 1 + 2j if "complex" in dtype else 1, dtype)
    expected = np.linalg.lstsq(a, b, -1)
    outputs = pt.linalg.lstsq(a, b, -1)
    assert [(x.ndim, x.dtype) for x in outputs] == [(x.ndim, x.dtype) for x in expected]
    assert_same(
        run_graph(lambda a, b: 2 * pt.linalg.lstsq(a, b, -1)[0], a, b),
        2 * expected[0],
        rtol=1e-5,
    )
