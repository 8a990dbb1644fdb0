import numpy as np
import pytest

import pytensor.tensor as pt
from tests.reference import assert_same


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "float32"])
def test_cumulative_ops_have_numpy_dtype(run_graph, dtype):
    x = np.array([100, 100, 3]).astype(dtype)
    assert pt.vector(dtype=dtype).cumsum().dtype == x.cumsum().dtype
    assert_same(
        run_graph(lambda x: [x.cumsum() - 1, x.cumprod()], x),
        [x.cumsum() - 1, x.cumprod()],
    )
