import numpy as np
import pytest

import pytensor.tensor as pt
from tests.tensor.helpers import rewrite_and_compare


@pytest.mark.parametrize("shape", [(5, None), (None, 5), (5, 5)])
def test_index_keeps_partly_specified_shape(shape):
    x, k = pt.dmatrix("x"), pt.lscalar("k")
    call = np.arange(25.0).reshape(5, 5), -2
    fgraph = rewrite_and_compare([x, k], [pt.specify_shape(x, shape)[k]], call)
    assert fgraph.outputs[0].type.shape == shape[1:]
