import numpy as np
import pytest

import pytensor.tensor as pt
from tests.reference import assert_same


@pytest.mark.parametrize(
    "value, count, reduce",
    [
        (np.int8(90), np.int8(20), lambda x: x.sum()),
        (np.int8(3), np.int8(3), lambda x: x.prod()),
        (np.True_, np.int8(16), lambda x: x.sum()),
        (np.uint64(2**60 + 1), 3, lambda x: x.sum()),
        (np.float32(0.1), 7, lambda x: x.sum(dtype="float64")),
    ],
)
def test_reduction_of_alloc_matches_numpy(run_graph, value, count, reduce):
    actual = run_graph(lambda x, n: reduce(pt.alloc(x, n, n)), value, count)
    assert_same(actual, reduce(np.full((count, count), value)), rtol=1e-13, atol=0)


def test_reduction_of_alloc_by_constant_count_does_not_overflow(run_graph):
    assert_same(
        run_graph(lambda x: pt.alloc(x, 3).prod(), np.int8(90)), np.int64(90**3)
    )
