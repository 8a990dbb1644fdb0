from itertools import product

import numpy as np
import pytest

from pytensor.compile.mode import Mode
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.link.jax.cost_model import costs
from pytensor.link.jax.runtime import dispatcher
from pytensor.tensor.math import tanh
from tests.fuzz.compare import check_seed, find_difference
from tests.fuzz.generate import KINDS
from tests.link.jax.every_axis import SHAPE_HISTORIES
from tests.link.jax.lowerings import LOWERINGS


pytestmark = pytest.mark.usefixtures("quick_compilation")


QUICK_RUN = {
    ("graphs", "float64"): range(32),
    ("scans", "float64"): range(20),
    ("standalone", "float64"): range(6),
    ("branches", "float64"): range(6),
    ("invalid", "float64"): range(14),
    ("invalid", "float32"): range(14, 24),
    ("large", "float64"): range(4),
    ("threads", "float64"): range(8),
}


def make_seed_param(*values, seed):
    """Return the parameters, marked slow unless `seed` is a multiple of 3."""
    return pytest.param(*values, seed, marks=[pytest.mark.slow] * bool(seed % 3))


@pytest.mark.parametrize(
    "kind, floatX, seed",
    [
        make_seed_param(*key, seed=seed)
        for key, seeds in QUICK_RUN.items()
        for seed in seeds
    ],
)
def test_random_graph_matches_python_linker(kind, floatX, seed):
    result = check_seed(kind, seed, floatX=floatX)
    assert result.category == "agrees", f"{result.cause}\n{result.graph}"


@pytest.mark.parametrize("lowering", [name for name in LOWERINGS if name != "tiled"])
@pytest.mark.parametrize("seed", [make_seed_param(seed=seed) for seed in range(20, 24)])
def test_random_scan_matches_under_each_lowering(lowering, seed, monkeypatch):
    monkeypatch.setattr(costs, "get_device_costs", lambda: LOWERINGS[lowering])
    result = check_seed("scans", seed)
    assert result.category == "agrees", f"{result.cause}\n{result.graph}"


@pytest.mark.parametrize(
    "kind, axes", [*product(["graphs", "invalid"], SHAPE_HISTORIES)]
)
@pytest.mark.parametrize("seed", range(2))
def test_random_graph_matches_with_every_axis_dynamic(kind, axes, seed, monkeypatch):
    monkeypatch.setattr(dispatcher, "ShapeHistory", SHAPE_HISTORIES[axes])
    result = check_seed(kind, seed)
    assert result.category == "agrees", f"{result.cause}\n{result.graph}"


@pytest.mark.parametrize("kind", KINDS)
def test_seed_determines_graph(kind):
    assert str(KINDS[kind](1)) == str(KINDS[kind](1)) != str(KINDS[kind](2))


@pytest.mark.parametrize(
    "actual",
    [
        [np.ones(3, "float32")],
        [np.ones(2)],
        [np.array([1, 1, np.nan])],
        [np.ones(3) + 1e-6],
        IndexError(),
    ],
)
def test_find_difference_detects_mismatch(actual):
    assert find_difference(actual, [np.ones(3)], 1e-8)
    assert find_difference(actual, ValueError(), 1e-8)
    assert not find_difference(actual, actual, 1e-8)


def test_check_seed_detects_wrong_rewrite():
    @node_rewriter([tanh])
    def drop_tanh(fgraph, node):
        return node.inputs

    broken = Mode("py", dfs_rewriter(drop_tanh))
    assert any(
        check_seed("graphs", seed, broken).category == "mismatch" for seed in range(20)
    )
