import pytensor.tensor as pt
from pytensor.tensor.linalg.solvers.linear_control import TRSYL


def test_trsyl_of_integers_is_declared_float():
    assert TRSYL()(*pt.lmatrices("abc")).dtype == "float64"
