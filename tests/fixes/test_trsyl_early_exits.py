import numpy as np

from pytensor.tensor.linalg.solvers.linear_control import TRSYL
from tests.fixes.helpers import evaluate_graph
from tests.reference import REFERENCE, assert_same


def test_trsyl_stores_empty_solution():
    c = np.zeros((0, 2))
    assert_same(evaluate_graph(TRSYL(), np.eye(0), np.eye(2), c, mode=REFERENCE), c)
