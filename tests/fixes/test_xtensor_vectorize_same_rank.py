import numpy as np

import pytensor.xtensor as px
from pytensor.xtensor.vectorization import vectorize_graph
from tests.reference import assert_same


def test_replacement_without_new_dimension_is_applied(run_graph):
    def replace_input(x, y):
        x, y = (px.as_xtensor(v, dims=("i",)) for v in (x, y))
        return vectorize_graph(x + 1, {x: y}).values

    assert_same(run_graph(replace_input, np.zeros(2), np.ones(2)), np.full(2, 2.0))
