import numpy as np

from pytensor.compile.mode import Mode
from tests.fixes.helpers import evaluate_graph
from tests.reference import assert_same


def test_fused_reciprocal_has_double_precision():
    x = np.array([3.0, 7.0])
    actual = evaluate_graph(lambda x: 1 / x + x, x, mode=Mode("py", "fast_run"))
    assert_same(actual, 1 / x + x, rtol=1e-14, atol=0)
