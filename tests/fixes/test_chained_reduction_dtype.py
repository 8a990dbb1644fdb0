import numpy as np
import pytest

from tests.reference import assert_same


@pytest.mark.parametrize(
    "x, inner_dtype",
    [
        (np.int8([[100, 1], [100, 2]]), "int8"),
        (np.array([[0.5, 2.5], [1.0, 0.25]]), "int64"),
    ],
)
def test_inner_sum_is_cast_before_outer_sum(run_graph, x, inner_dtype):
    actual = run_graph(lambda x: x.sum(0, dtype=inner_dtype).sum(dtype="float64"), x)
    assert_same(actual, x.sum(0).astype(inner_dtype).sum(dtype=float))
