import numpy as np
import pytest

import pytensor.tensor as pt
from tests.reference import assert_same, scan


@pytest.mark.parametrize("is_state", [True, False])
def test_gradient_beside_constant_output(run_graph, is_state):
    def compute_gradient(x):
        rate = pt.constant(np.float64(0.25))
        step = lambda value, total, *_: (total + pt.sin(value + rate), rate)
        start = pt.zeros((), "float64")
        totals, rates = scan(step, x, [start, start if is_state else None])
        return pt.grad(totals[-1] + rates.sum(), x)

    x = np.arange(3.0)
    assert_same(run_graph(compute_gradient, x), np.cos(x + 0.25))
