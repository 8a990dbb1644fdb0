import numpy as np

import pytensor.tensor as pt
from tests.reference import draw_samples


def test_categorical_has_the_given_probabilities():
    counts = np.bincount(draw_samples(pt.random.categorical, [0.6, 0.3, 0.1]))
    np.testing.assert_allclose(counts / counts.sum(), [0.6, 0.3, 0.1], atol=0.02)
