import numpy as np
import pytest

import pytensor.scalar as ps
import pytensor.tensor as pt


@pytest.mark.parametrize("make_constant", [pt.constant, ps.constant])
def test_complex_constants_differ_in_part_beside_nan(make_constant):
    first, same, different = (
        make_constant(np.complex128(complex(np.nan, imag))).signature()
        for imag in (1, 1, 2)
    )
    assert first == same
    assert not first == different
