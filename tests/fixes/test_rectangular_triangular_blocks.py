import numpy as np
import pytest
from scipy.linalg import block_diag

import pytensor.tensor as pt
from tests.reference import assert_same


@pytest.mark.parametrize(
    "combine, compute_expected",
    [(pt.linalg.block_diag, block_diag), (pt.linalg.kron, np.kron)],
)
def test_solve_with_rectangular_blocks(run_graph, combine, compute_expected):
    def build_solution(scale):
        blocks = combine(scale * pt.eye(2, 3), pt.eye(3, 2))
        size = len(expected_blocks)
        return pt.linalg.solve(blocks + pt.eye(size), np.ones(size))

    expected_blocks = compute_expected(2 * np.eye(2, 3), np.eye(3, 2))
    matrix = expected_blocks + np.eye(len(expected_blocks))
    assert_same(
        run_graph(build_solution, 2.0), np.linalg.solve(matrix, np.ones(len(matrix)))
    )
