import numpy as np
import pytest

import pytensor.tensor as pt


@pytest.mark.parametrize("shape", [(3, 2), (2, 3)])
def test_gradient_of_qr_with_unknown_shape(run_graph, shape):
    def compute_gradient(a):
        # R has the Frobenius norm of `a`.
        return pt.grad((pt.linalg.qr(a, mode="economic")[1] ** 2).sum(), a)

    a = np.random.default_rng(0).normal(size=shape)
    actual = run_graph(compute_gradient, a, static_shapes=False)
    np.testing.assert_allclose(actual, 2 * a)
