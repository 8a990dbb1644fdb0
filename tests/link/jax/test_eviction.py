"""A function evicts the programs that it has used least recently."""

import numpy as np
import pytest

import pytensor.tensor as pt
from pytensor.link.jax.cost_model import runtime as thresholds
from tests.link.jax.helpers import get_program, record_compilations
from tests.reference import compile_function


@pytest.fixture
def sum_function(monkeypatch):
    """A function that compiles a program for each size."""
    monkeypatch.setattr(thresholds, "INITIAL_EXACT_SHAPES", 99)
    x = pt.dvector("x")
    return compile_function([x], x.sum())


def is_compiled_for(fn, size):
    with record_compilations() as compilations:
        assert fn(np.ones(size)) == size
    return bool(compilations)


def test_cache_evicts_least_recently_used_program(sum_function, monkeypatch):
    footprint = get_program(sum_function, np.ones(3)).footprint
    # The limit fits one program in addition to the one being added.
    monkeypatch.setattr(thresholds, "MAX_CACHE_BYTES", 1.5 * footprint)
    actual = [is_compiled_for(sum_function, size) for size in (3, 4, 3, 5, 3, 4)]
    assert actual == [True, True, False, True, False, True]


def test_cache_keeps_last_program_over_limit(sum_function, monkeypatch):
    monkeypatch.setattr(thresholds, "MAX_CACHE_BYTES", 0)
    assert [is_compiled_for(sum_function, size) for size in (3, 3, 4, 4)] == [
        1,
        0,
        1,
        0,
    ]
