import numpy as np
import pytest

import pytensor.tensor as pt
from tests.fixes.helpers import evaluate_graph
from tests.reference import REFERENCE


@pytest.mark.parametrize(
    "build_graph",
    [
        *(pt.linalg.det, pt.linalg.expm, pt.linalg.inv, pt.linalg.pinv),
        lambda a: pt.linalg.svd(a, compute_uv=False),
        lambda a: pt.linalg.solve(a, a),
    ],
)
def test_perform_returns_declared_dtype(build_graph):
    a = np.int8([[2, 1], [0, 3]])
    assert (
        evaluate_graph(build_graph, a, mode=REFERENCE).dtype
        == build_graph(pt.bmatrix()).dtype
    )
