import numpy as np

from tests.reference import assert_same


def test_negation_of_unsigned_bound_wraps(run_graph):
    x, bound = np.arange(10.0), np.array(250, "uint8")
    assert_same(run_graph(lambda x, bound: x[:-bound], x, bound), x[:6])
