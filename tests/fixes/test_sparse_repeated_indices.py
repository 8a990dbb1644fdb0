import numpy as np
import pytest

import pytensor.tensor as pt
from pytensor import sparse
from tests.reference import assert_same


MATRIX = np.array([[1.0, 2], [3, 4]])
ROWS = [0, 1, 0]


@pytest.mark.parametrize("convert", [sparse.csr_from_dense, sparse.csc_from_dense])
def test_gradient_of_repeated_rows(run_graph, convert):
    def build_gradient(x):
        return pt.grad((sparse.get_item_list(convert(x), ROWS).toarray() ** 2).sum(), x)

    assert_same(run_graph(build_gradient, MATRIX), 2 * MATRIX * [[2], [1]])


@pytest.mark.parametrize("convert", [sparse.csr_from_dense, sparse.csc_from_dense])
def test_gradient_of_repeated_elements(run_graph, convert):
    def build_gradient(x):
        return pt.grad(sparse.get_item_2lists(convert(x), ROWS, ROWS).sum(), x)

    assert_same(run_graph(build_gradient, MATRIX), np.diag([2.0, 1]))
