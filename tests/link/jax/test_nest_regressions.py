"""Reordering a nest keeps its values, its gradients at ties and its memory."""

from dataclasses import replace
from itertools import permutations

import jax
import numpy as np
import pytest

import pytensor.tensor as pt
from pytensor.link.jax.cost_model import costs
from pytensor.link.jax.loops.polyhedral import accumulations, driver
from pytensor.link.jax.loops.polyhedral.scheduler import Scheduler
from pytensor.link.jax.loops.polyhedral.verifier import VerificationError
from tests.link.jax.helpers import compile_standalone, count_allocated_bytes
from tests.link.jax.lowerings import LOWERINGS, count_transformations
from tests.reference import assert_same, compile_function, scan


MATRIX = np.random.default_rng(0).normal(size=(100, 100))


def integrate_rows(matrix, order=(0, 1, 2)):
    """Each accumulator reads the next. `order` is that of the states in the Scan."""

    def run_iteration(jerk, *states):
        position, velocity, acceleration = (states[order.index(k)] for k in range(3))
        updated = position + velocity, velocity + acceleration, acceleration + jerk
        return [updated[k] for k in order]

    integrate_row = lambda row: scan(run_iteration, row, [pt.zeros(())] * 3)[
        order.index(0)
    ][-1]
    return scan(integrate_row, matrix)


@pytest.mark.parametrize("order", list(permutations(range(3)))[::2])
def test_coupled_accumulators_are_vectorized(order):
    matrix = pt.dmatrix()
    with count_transformations() as applied:
        actual = compile_function([matrix], integrate_rows(matrix, order))(MATRIX)
    assert applied["vectorization"]
    assert_same(actual, MATRIX.cumsum(1).cumsum(1)[:, :-2].sum(1))


def test_verifier_rejects_load_of_dropped_buffer(monkeypatch):
    monkeypatch.setattr(accumulations, "find_coupled_arrays", lambda *_: set())
    matrix = pt.dmatrix()
    with pytest.raises(VerificationError, match=r"After lifting.*never initialized"):
        compile_function([matrix], integrate_rows(matrix))(MATRIX)


def test_verifier_rejects_schedule_that_drops_statement(monkeypatch):
    class DroppingScheduler(Scheduler):
        def find_schedule(self, *arguments):
            schedule = super().find_schedule(*arguments)
            return schedule._replace(steps=schedule.steps[1:])

    monkeypatch.setattr(driver, "Scheduler", DroppingScheduler)
    matrix = pt.dmatrix()
    with pytest.raises(VerificationError, match=r"After scheduling.*scheduled 0 times"):
        compile_function([matrix], integrate_rows(matrix))(MATRIX)


def make_extremum_scan(combine):
    return lambda row: scan(combine, row[1:], row[0])[-1]


EXTREMUM_FUNCTIONS = {
    "first wins": make_extremum_scan(lambda x, extremum: pt.maximum(extremum, x)),
    "last wins": make_extremum_scan(lambda x, extremum: pt.maximum(x, extremum)),
    "minimum": make_extremum_scan(lambda x, extremum: pt.minimum(extremum, 1 - x)),
    "maximum of maxima": lambda row: scan(
        lambda k: (row * pt.cos(0 * k) + (k > 0) * row[0]).max(), pt.arange(3)
    ).max(),
    "stacked scalars": lambda row: pt.stack([row[1], row[2], row[3]]).max(),
}


@pytest.mark.parametrize(
    "compute", EXTREMUM_FUNCTIONS.values(), ids=list(EXTREMUM_FUNCTIONS)
)
def test_gradient_at_ties_does_not_depend_on_schedule(compute, monkeypatch):
    matrix, gradients = pt.dmatrix(), []
    ties = np.ones((6, 6))
    ties[:, 0] = 0
    for name in "plain", "reordered":
        monkeypatch.setattr(
            costs, "get_device_costs", lambda name=name: LOWERINGS[name]
        )
        f = compile_standalone([matrix], [scan(compute, matrix).sum()])
        gradients.append(jax.grad(lambda x, f=f: f(x)[0])(ties))
    assert_same(*gradients)


@pytest.mark.parametrize("device", [costs.CPU, replace(costs.ACCELERATOR, is_cpu=True)])
def test_reordering_does_not_store_all_inner_traces(device, monkeypatch):
    monkeypatch.setattr(costs, "get_device_costs", lambda: device)
    rates = pt.dvector(shape=(1_000_000,))
    run_iteration = lambda x, rate: rate * x * (1 - x)
    find_maximum = lambda rate: scan(
        run_iteration, None, pt.ones(()) / 3, rate, n_steps=2000
    ).max()
    f = compile_function([rates], scan(find_maximum, rates))
    byte_count = count_allocated_bytes(f, np.full(1_000_000, 2.5))
    assert byte_count < 32 * device.max_batch_work + (32 << 20)


def test_forwarding_keeps_distinct_bodies_with_equal_loads():
    x = pt.dvector(shape=(5000,))

    def run_recurrence(combine, trip_count):
        run_iteration = lambda i, y: y[i + 1].set(combine(y[i], y[i + 1]))
        return scan(run_iteration, pt.arange(trip_count), x)[-1]

    # Scans with equal trip counts would be merged.
    sums, maxima = run_recurrence(pt.add, 4999), run_recurrence(pt.maximum, 4998)
    values = np.random.default_rng(0).normal(size=5000)
    with count_transformations() as applied:
        actual = compile_function([x], [sums, maxima[:-1]])(values)
    assert applied["Forwarded"] == 2
    assert_same(actual, [values.cumsum(), np.maximum.accumulate(values)[:-1]])
