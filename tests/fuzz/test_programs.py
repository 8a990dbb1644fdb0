"""A seeded sample of `scripts/fuzz_programs.py`, and checks that it detects faults."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pytensor.link.jax.loops.polyhedral import accumulations, verifier
from pytensor.scan import basic as scan_module
from pytensor.scan.rewriting import invariants
from tests.fuzz.imperative.checks import check_route
from tests.fuzz.imperative.counts import count_execution
from tests.fuzz.imperative.generator import generate_program
from tests.fuzz.imperative.routes import ROUTES
from tests.fuzz.imperative.shrinking import shrink_program
from tests.fuzz.imperative.stock import measure_on_stock
from tests.fuzz.imperative.translation import format_program


pytestmark = pytest.mark.usefixtures("quick_compilation")


#: The seeds that run by default. The rest of `range(SEED_COUNT)` are marked slow.
QUICK_SEEDS = {"value": range(12), "jax.grad": range(1, 4), "pt.grad": range(2, 4)}
SEED_COUNT = 30
# On 3.4.1+dyn.5, these have two coupled accumulators and a captured Scan.
COUPLED_ACCUMULATORS_SEED, CAPTURED_SCAN_SEED = 1014, 11


@pytest.mark.parametrize(
    "route, seed",
    [
        pytest.param(route, seed, marks=[] if seed in quick else [pytest.mark.slow])
        for route, quick in QUICK_SEEDS.items()
        for seed in range(SEED_COUNT)
    ],
)
def test_program_agrees_with_numpy_at_stock_cost(route, seed):
    program, expected = generate_program(seed)
    assert check_route(program, expected, route) == [], format_program(program)


@pytest.mark.slow
@pytest.mark.parametrize(
    "route, seed",
    [
        *product(["pt.grad"], [106, 205, 370, 446, 864]),
        *product(["value"], [253, 896, 2441, 2622, 2698]),
    ],
)
def test_regression_seed(route, seed):
    assert check_route(*generate_program(seed), route) == []


def test_seed_determines_program():
    assert generate_program(1)[0] == generate_program(1)[0] != generate_program(2)[0]


@pytest.fixture
def miscompiled_program(monkeypatch):
    monkeypatch.setattr(accumulations, "find_coupled_arrays", lambda *_: set())
    monkeypatch.setattr(verifier, "verify_nest", lambda *_: None)
    return generate_program(COUPLED_ACCUMULATORS_SEED)


def test_check_detects_wrong_value(miscompiled_program):
    assert [x.kind for x in check_route(*miscompiled_program, "value")] == ["value"]


@pytest.mark.slow
def test_shrinking_keeps_failure_in_shorter_program(miscompiled_program):
    program, expected = miscompiled_program
    [failure] = check_route(program, expected, "value")
    source = format_program(shrink_program(program, failure))
    assert source.count("scan(") == 2
    assert len(source) < 0.8 * len(format_program(program))


def test_check_detects_work_that_is_not_hoisted(monkeypatch):
    monkeypatch.setattr(invariants, "_plan_hoisting", lambda *_: ([], []))
    monkeypatch.setattr(scan_module, "find_captured_results", lambda *_: [])
    failures = check_route(*generate_program(CAPTURED_SCAN_SEED), "value")
    assert {x.kind for x in failures} == {"work", "steps"}


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_stock_is_measured_on_each_route(route):
    program, _ = generate_program(215)
    assert measure_on_stock(program, route, "counts").steps > 0
    assert measure_on_stock(program, route, "memory") > 0


def test_counts_follow_runtime_trip_count():
    repeat = jax.jit(lambda n, x: lax.fori_loop(0, n, lambda _, x: jnp.sin(x), x))
    short, long = (count_execution(repeat, (n, np.ones(1000))) for n in (3, 7))
    assert (short.steps, long.steps) == (3, 7)
    assert 4000 <= long.work - short.work < 4100
