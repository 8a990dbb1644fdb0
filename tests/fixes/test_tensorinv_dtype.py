import numpy as np

import pytensor.tensor as pt
from tests.reference import assert_same


def test_tensorinv_of_integers_matches_numpy(run_graph):
    a = np.array([[2, 7], [5, 3]])
    assert_same(
        run_graph(lambda a: 2 * pt.linalg.tensorinv(a, 1), a), 2 * np.linalg.inv(a)
    )
