import numpy as np

import pytensor.tensor as pt
from pytensor.tensor import fft
from tests.reference import compare_with_reference


def test_rfft_matches_reference():
    x = pt.matrix("x", shape=(2, 6))
    compare_with_reference([x], [fft.rfft(x)], [np.arange(12.0).reshape(2, 6)])
