import pytest

import pytensor.tensor as pt
from pytensor.tensor.optimize import minimize_scalar, root_scalar


@pytest.mark.parametrize("solve", [minimize_scalar, root_scalar])
def test_integer_variable_is_rejected(solve):
    x = pt.lscalar()
    with pytest.raises(TypeError, match="must be a float, got int64"):
        solve((2.0 * x - 1) ** 2, x)
