import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest


EXAMPLES = Path(__file__).parents[1] / "doc" / "examples"


def run_example(name, run_name="__main__"):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name=run_name)


@pytest.mark.parametrize(
    "name, last_line",
    [
        ("minibatch", "batch 7: 104 rows"),
        ("growing_blocks", "matches SciPy's"),
        ("strided_update", "matches NumPy's"),
        ("ragged_list", "matches NumPy's"),
        ("bounded_band", "match NumPy's"),
        ("decoder", "match NumPy's"),
        ("nile", "First year at the new level: 1899"),
    ],
)
def test_example_prints_expected_line(name, last_line, capsys):
    run_example(name)
    assert last_line in capsys.readouterr().out.splitlines()[-1]


def test_digits_example_matches_default_mode():
    example = run_example("digits")
    result = example["result"]
    assert result.accuracy >= 0.95
    assert 1 <= result.compilations <= 3

    saved = example["train_network"](checkpoint_seconds=1e-3)
    np.testing.assert_array_equal(saved.losses, result.losses)
    assert len(pickle.loads(saved.checkpoint)) == 4

    default = example["train_network"](mode=None)
    np.testing.assert_allclose(result.losses, default.losses, rtol=1e-6)
    assert result.accuracy == default.accuracy
