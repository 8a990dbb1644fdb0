import numpy as np
import pytest

from pytensor.assumptions import assume
from tests.reference import assert_same


@pytest.mark.parametrize(
    "make_index",
    [lambda i: (i, i), lambda i: (i, slice(None), i), lambda i: (slice(None), i, i)],
)
def test_product_after_write_to_diagonal_matrices(run_graph, make_index):
    diagonals, index = np.stack([np.eye(3)] * 3), np.array([0, 1])
    other = np.arange(27.0).reshape(3, 3, 3)

    def build_product(x, index, other):
        return assume(x, diagonal=True)[make_index(index)].set(5.0) @ other

    actual = run_graph(build_product, diagonals.copy(), index, other)
    diagonals[make_index(index)] = 5
    assert_same(actual, diagonals @ other)
