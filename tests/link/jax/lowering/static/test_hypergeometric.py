import pytensor.tensor as pt
from tests.reference import compare_with_reference


def test_hyp2f1_matches_scipy_far_from_zero():
    a, b, c, x = pt.dvectors("a", "b", "c", "x")
    arguments = [0.5, 0.5], [1.5, 1.5], [2.25, 2.25], [-30, 0.999]
    compare_with_reference([a, b, c, x], [pt.hyp2f1(a, b, c, x)], arguments)
