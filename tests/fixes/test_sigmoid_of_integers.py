import numpy as np
import pytest
from scipy.special import expit

import pytensor.tensor as pt
from tests.reference import assert_same


@pytest.mark.parametrize(
    "build_graph, compute_expected",
    [
        (lambda n: 1 - pt.sigmoid(n), lambda x: expit(-x)),
        (lambda n: pt.log(pt.sigmoid(n)), lambda x: np.log(expit(x))),
        (lambda n: 1 / (1 + pt.exp(n)), lambda x: expit(-x)),
        (lambda n: (1 - pt.sigmoid(n)) / pt.sigmoid(n), lambda x: np.exp(-x)),
    ],
)
def test_unsigned_operand_does_not_wrap(run_graph, build_graph, compute_expected):
    n = np.uint32([0, 1, 3])
    assert_same(run_graph(build_graph, n), compute_expected(n.astype(float)))
