import numpy as np
from scipy.linalg import lu_factor

import pytensor.tensor as pt
from tests.reference import assert_same


MATRIX = np.array([[2, 7], [5, 3]])


def test_lu_factors_of_integers_are_floats(run_graph):
    assert pt.linalg.lu_factor(pt.lmatrix())[0].dtype == "float64"
    assert_same(run_graph(pt.linalg.lu_factor, MATRIX), lu_factor(MATRIX))


def test_gradient_of_solve_with_integer_matrix(run_graph):
    def build_gradient(a, b):
        solution = pt.linalg.solve(a, b)
        return [solution, pt.grad(solution.sum(), b)]

    b = np.ones(2)
    assert_same(
        run_graph(build_gradient, MATRIX, b),
        [np.linalg.solve(a, b) for a in (MATRIX, MATRIX.T)],
    )
