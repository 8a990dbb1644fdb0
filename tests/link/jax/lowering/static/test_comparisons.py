import numpy as np

import pytensor.tensor as pt
from tests.reference import assert_same, compile_function


def test_inclusive_comparison_with_zero_is_false_for_nan():
    def build_comparisons(x, module):
        return [module.exp(x) >= 0, module.maximum(x, 0) >= 0, x * x >= 0, abs(x) >= 0]

    x, value = pt.dvector(), np.array([1.0, np.nan, 0, -2])
    outputs = [*build_comparisons(x, pt), pt.le(0, pt.exp(x))]
    assert_same(
        compile_function([x], outputs)(value),
        [*build_comparisons(value, np), ~np.isnan(value)],
    )
