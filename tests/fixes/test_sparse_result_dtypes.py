import numpy as np
import pytest

from pytensor import sparse
from tests.reference import assert_same


MATRIX = np.int8([[100, 0], [100, 3]])


def test_sparse_sum_of_narrow_integers(run_graph):
    actual = run_graph(lambda x: sparse.sp_sum(sparse.csr_from_dense(x), 0) + 1, MATRIX)
    assert_same(actual, MATRIX.sum(0) + 1)


@pytest.mark.parametrize("x", [MATRIX, MATRIX * 1j])
def test_sparse_elements_keep_dtype(run_graph, x):
    def read_elements(x):
        return 1 + sparse.get_item_2lists(sparse.csr_from_dense(x), [0, 1], [0, 1])

    assert_same(run_graph(read_elements, x), 1 + x.diagonal())


def test_sampling_dot_with_integer_pattern(run_graph):
    def build_product(x, pattern):
        return 1 + sparse.sampling_dot(x, x, sparse.csr_from_dense(pattern)).toarray()

    x = np.array([[0.5, 0.25], [0.1, 2]])
    assert_same(run_graph(build_product, x, MATRIX), 1 + MATRIX * (x @ x.T))
