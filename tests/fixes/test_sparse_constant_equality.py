import numpy as np
from scipy.sparse import csr_matrix

from pytensor import sparse
from tests.reference import assert_same


def test_small_sparse_constants_are_not_merged(run_graph):
    matrices = [csr_matrix(scale * np.eye(2)) for scale in (1e-8, 3e-8)]
    x = np.ones((2, 2))
    actual = run_graph(lambda x: [sparse.structured_dot(m, x) for m in matrices], x)
    assert_same(actual, [m @ x for m in matrices], atol=0)


def test_sparse_constants_with_nan_are_equal():
    first, second = (sparse.as_sparse(csr_matrix([[np.nan, 0]])) for _ in range(2))
    assert first.signature() == second.signature()
