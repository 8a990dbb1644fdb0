import numpy as np
import pytest

import pytensor.tensor as pt
from tests.reference import assert_same


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("axis", [None, 0])
def test_any_and_all_of_alloc_match_numpy(run_graph, count, axis):
    flags = np.array([True, False])

    def reduce_repeats(flags, count):
        repeated = pt.alloc(flags, count, 2)
        return [repeated.any(axis), repeated.all(axis)]

    expected = np.tile(flags, (count, 1))
    assert_same(
        run_graph(reduce_repeats, flags, count),
        [expected.any(axis), expected.all(axis)],
    )
