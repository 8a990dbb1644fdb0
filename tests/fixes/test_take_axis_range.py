import numpy as np
import pytest

import pytensor.tensor as pt


@pytest.mark.parametrize("axis", [-3, 2])
def test_take_rejects_axis_out_of_range(axis):
    with pytest.raises(np.exceptions.AxisError):
        pt.take(pt.dmatrix(), [0], axis=axis)
