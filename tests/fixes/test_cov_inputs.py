import numpy as np
import pytest

import pytensor.tensor as pt
from tests.reference import assert_same


X = np.array([[1.0, 4, 2], [0, 3, 8]])


@pytest.mark.parametrize("rowvar", [True, False])
@pytest.mark.parametrize("arguments", [(X[0],), tuple(X), (X, X**2)])
def test_cov_matches_numpy(run_graph, arguments, rowvar):
    assert_same(
        run_graph(lambda *xs: pt.cov(*xs, rowvar=rowvar), *arguments),
        np.cov(*arguments, rowvar=rowvar),
    )


def test_cov_without_degrees_of_freedom_is_infinite(run_graph):
    assert_same(run_graph(lambda x: pt.cov(x, ddof=4), X), np.full((2, 2), np.inf))
