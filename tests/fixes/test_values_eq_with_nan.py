import numpy as np
import pytest

import pytensor.tensor as pt


def test_values_eq_compares_elements_beside_nan():
    x = np.array([np.nan, 1.0])
    assert pt.dvector.values_eq(x, x.copy())
    assert not pt.dvector.values_eq(x, x + 1)


def test_filter_rejects_lossy_list_with_nan():
    with pytest.raises(TypeError):
        pt.fvector.filter([np.nan, 0.1])
