from itertools import product

import numpy as np
import pytest

from pytensor.bounds.reals import FloatInterval, compute_image


ENDPOINTS = [-np.inf, -3, -0.5, 0, 0.25, 2, np.inf]
POINTS = np.r_[ENDPOINTS, -0.0, np.linspace(-4, 4, 33)]


@pytest.mark.parametrize(
    "function",
    [np.add, np.multiply, np.divide, np.abs, np.log, np.log1p, np.reciprocal, np.ceil],
)
def test_compute_image_contains_every_value(function):
    ranges = [FloatInterval(a, b) for a, b in product(ENDPOINTS, ENDPOINTS) if a <= b]
    for operands in product(ranges, repeat=function.nin):
        inside = (POINTS[(x.low <= POINTS) & (POINTS <= x.high)] for x in operands)
        with np.errstate(all="ignore"):
            values = function(*np.ix_(*inside))
        low, high = compute_image(function, *operands)
        assert not ((values < low) | (values > high)).any(), operands
