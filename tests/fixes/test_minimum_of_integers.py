import numpy as np
import pytest

from tests.reference import assert_same


@pytest.mark.parametrize("dtype", ["int8", "int64"])
def test_minimum_finds_lowest_integer(run_graph, dtype):
    x = np.array([3, np.iinfo(dtype).min, -5, np.iinfo(dtype).max], dtype)
    assert_same(run_graph(lambda x: [x.min(), x.argmin()], x), [x.min(), x.argmin()])
