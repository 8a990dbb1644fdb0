import numpy as np
import pytest

import pytensor.xtensor as px
from tests.reference import assert_same


@pytest.mark.parametrize(
    "dims", [("i", "j"), ("j", "i"), ("i", "j", "k"), ("k", "j", "i")]
)
def test_solution_contracts_to_right_hand_side(run_graph, dims):
    a = np.array([[2.0, 7], [5, 3]])
    b = np.array([1.0, 4]) if len(dims) == 2 else np.array([[1.0, 4], [2, 9]])

    def build_solution(a, b):
        a, b = (
            px.as_xtensor(a, dims=("i", "j")),
            px.as_xtensor(b, dims=("i", "k")[: b.ndim]),
        )
        return px.linalg.solve(a, b, dims).transpose("j", ...).values

    assert_same(a @ run_graph(build_solution, a, b), b)
