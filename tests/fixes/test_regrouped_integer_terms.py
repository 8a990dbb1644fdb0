import numpy as np
import pytest

from pytensor.compile.mode import Mode
from tests.fixes.helpers import evaluate_graph
from tests.reference import assert_same


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32"])
def test_integers_stay_promoted_when_regrouped(run_graph, dtype):
    def combine_terms(x, y):
        one, zero = np.float64(1), np.float64(0)
        return [x * one * y, x + zero + y, zero - x - y, 3 * one / x / y]

    x = np.array([100, 120 if dtype != "int32" else 2**31 - 1]).astype(dtype)
    assert_same(run_graph(combine_terms, x, x[::-1]), combine_terms(x, x[::-1]))
    assert_same(run_graph(combine_terms, x, x), combine_terms(x, x))


def test_sum_of_booleans_stays_a_disjunction():
    x = np.array([True, False])
    actual = evaluate_graph(
        lambda x, y, z: (x + y) - z,
        x,
        x,
        0.5,
        mode=Mode("py", "fast_run").excluding("fusion"),
    )
    assert_same(actual, (x + x) - 0.5)
