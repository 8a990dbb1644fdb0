import numpy as np

import pytensor.tensor as pt
from tests.reference import compare_with_reference


def test_integer_power_accepts_large_exponents():
    base, exponent = pt.lvectors("base", "exponent")
    compare_with_reference(
        [base, exponent], [base**exponent], ([2, 3, -1], [64, 70, 65])
    )


def test_sign_matches_numpy_at_complex_infinity():
    z, parts = pt.zvector("z"), (np.inf, -np.inf, 2, 0)
    values = [complex(a, b) for a in parts for b in parts if abs(a) != abs(b)]
    compare_with_reference(
        [z], [pt.sign(z), pt.isclose(z, z[::-1]), pt.isclose(z, z * 1)], [values]
    )


def test_special_functions_match_scipy_in_tails():
    x = pt.dvector("x")
    compare_with_reference(
        [x], [pt.tri_gamma(x), pt.polygamma(2, x), pt.ndtri_exp(x)], [[-1000.2, -0.25]]
    )
