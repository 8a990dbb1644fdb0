import numpy as np
import pytest

import pytensor.tensor as pt


@pytest.mark.parametrize("m, n", [(3, 2), (2, 3)])
@pytest.mark.parametrize("static_shapes", [True, False])
def test_shapes_of_raw_qr(run_graph, m, n, static_shapes):
    def get_shapes(a):
        return [output.shape for output in pt.linalg.qr(a, mode="raw")]

    actual = run_graph(get_shapes, np.eye(m, n), static_shapes=static_shapes)
    assert [tuple(shape) for shape in actual] == [(m, n), (2,), (2, n)]
