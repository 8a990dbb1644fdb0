import numpy as np
import pytest

import pytensor.tensor as pt
from tests.reference import assert_same


@pytest.mark.parametrize(
    "outer, inner",
    [("log", "exp"), ("log1p", "expm1"), ("exp", "log"), ("expm1", "log1p")],
)
def test_complex_composition_matches_numpy(run_graph, outer, inner):
    def compose_functions(x, module=pt):
        return getattr(module, outer)(getattr(module, inner)(x))

    x = np.array([1 + 4j, -2 - 5j])
    assert_same(run_graph(compose_functions, x), compose_functions(x, np))


def test_log1mexp_of_log_of_unsigned_integer(run_graph):
    actual = run_graph(lambda x: pt.log1mexp(pt.log(x)), np.uint32([0, 1, 2]))
    assert_same(actual, np.array([0, -np.inf, np.nan]))
