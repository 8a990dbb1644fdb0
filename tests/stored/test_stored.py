"""What earlier releases pickled still opens and runs."""

import gzip
import pickle
from pathlib import Path

import numpy as np
import pytest

import pytensor
from tests.stored import write_loops, write_ops
from tests.stored.write import build_sample


DIRECTORY = Path(__file__).parent


def read_pickle(name):
    return gzip.decompress((DIRECTORY / f"{name}.pickle.gz").read_bytes())


@pytest.mark.filterwarnings("ignore:The RandomType SharedVariables")
@pytest.mark.parametrize(
    "release", ["3.4.1", "3.4.1+dyn.2", "3.4.1+dyn.3", "3.4.1+dyn.5", "current"]
)
def test_pickled_functions_keep_their_state(release):
    is_current = release == "current"
    sample = pickle.loads(
        pickle.dumps(build_sample()) if is_current else read_pickle(release)
    )
    weights, calls = sample["shared"]
    assert weights.get_value().tolist() == [0, 1, 2]
    assert calls.get_value().dtype == "int8"
    assert sample["step"](np.ones(5)) == 8
    assert (sample["host"]().tolist(), calls.get_value()) == ([2, 4, 6], 2)
    assert pytensor.function(*sample["graph"], mode="JAX")(np.ones(5), 2) == 7
    if release != "3.4.1":
        *values, noise = sample["dynamic"](np.zeros(4), 3)
        assert [v.tolist() for v in values] == [[0, 0, 0, 1], [2, 3], [0, 1, 2]]
        assert noise == build_sample()["dynamic"](np.zeros(4), 3)[-1]


@pytest.mark.parametrize(
    "name, writer",
    [
        ("3.4.1+dyn.5-ops", write_ops),
        ("3.4.1+dyn.6-ops", write_ops),
        ("3.4.1+dyn.6-loops", write_loops),
        ("3.4.1+dyn.6-pullbacks", write_loops),
    ],
)
def test_pickled_ops_give_their_values(name, writer):
    sample = pickle.loads(read_pickle(name))
    *_, expected = writer.build_graph()
    for function in sample["function"], pytensor.function(*sample["graph"], mode="JAX"):
        actual = tuple(x.tolist() for x in function(*writer.ARGUMENTS))
        # A writer appends the cases of newer Ops.
        assert actual == expected[: len(sample["graph"][1])]
