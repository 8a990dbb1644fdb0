"""A loop's summary, and the plans that follow from it."""

from dataclasses import replace
from unittest.mock import patch

import jax
import numpy as np
import pytest

import pytensor.tensor as pt
from pytensor.graph.op import Op
from pytensor.link.jax.core.target import Target
from pytensor.link.jax.cost_model import costs
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.link.jax.loops import driver, plans
from pytensor.link.jax.loops.analysis.dependences import StateDependence
from pytensor.link.jax.loops.analysis.summary import summarize_loop
from pytensor.scan.utils import until
from tests.link.jax.helpers import compile_standalone, count_allocated_bytes
from tests.link.jax.lowerings import LOWERINGS, NEVER, get_loop_plan
from tests.reference import assert_same, compare_with_reference, compile_function, scan


pytestmark = pytest.mark.usefixtures("quick_compilation")


N = 12
DATA = np.random.default_rng(0).normal(size=(N, N))


@pytest.fixture(autouse=True)
def force_segmentation(monkeypatch):
    monkeypatch.setattr(costs, "get_device_costs", lambda: LOWERINGS["segmented"])


def compile_loop(step):
    """Return ``for t in range(1, N): X = step(t, X, A)`` as a function of `A`."""
    A = pt.dmatrix("A")
    return compile_function([A], scan(step, pt.arange(1, N), A + 1, A)[-1])


def summarize_step(step):
    """Return the summary of the loop that `compile_loop` builds."""
    summaries = []

    def record_summary(*args):
        summaries.append(summarize_loop(*args))
        return summaries[-1]

    with patch.object(driver, "summarize_loop", record_summary):
        get_loop_plan(compile_loop(step), DATA)
    return summaries[0]


def list_plans(loop, lowering, **changes):
    """Return the plans that the transformations propose for `loop`, in order of preference."""
    target = Target.for_runtime(is_sharded=False)
    target = replace(target, costs=LOWERINGS[lowering], **changes)
    results = [plan_loop(loop, target) for plan_loop, _ in driver.TRANSFORMATIONS]
    return [result for result in results if isinstance(result, plans.LoopPlan)]


def update_column(t, X, A):
    return X[t:, t].set(X[t:, :t] @ X[t, :t] + A[0, t])


@pytest.mark.parametrize(
    "step, dependence",
    [
        (lambda t, X, A: X[t].set(A[:t].sum(0)), StateDependence.TILES),
        (lambda t, X, A: X[:t, 0].inc(A[t, :t]), StateDependence.INCREMENTS),
        (lambda t, X, A: X + A[:t].max(), StateDependence.SUM),
        (lambda t, X, A: X[t].set(X[:t].sum(0)), StateDependence.CARRIED),
        (lambda t, X, A: X[:t, 0].set(A[t, :t]), StateDependence.CARRIED),
    ],
)
def test_vectorization_requires_no_carried_dependence(step, dependence):
    loop = summarize_step(step)
    assert [state.dependence for state in loop.states] == [dependence]
    plan_types = [type(plan) for plan in list_plans(loop, "vectorized")]
    assert (plans.Vectorized in plan_types) == (
        dependence is not StateDependence.CARRIED
    )


def test_footprint_bounds_accesses_of_iteration_range():
    loop = summarize_step(update_column)
    assert (loop.trip_count, loop.exits_early, loop.is_inner) == (N - 1, False, False)
    footprint, iterations = loop.states[0].footprint, range(4, 8)
    assert footprint.compute_region(iterations) == ((5, 0), (N, 9))
    assert footprint.compute_region(iterations, only_writes=True) == ((5, 5), (N, 9))


def test_blocking_is_preferred_to_segmentation():
    loop = summarize_step(update_column)
    blocked, segmented = list_plans(loop, "segmented")
    assert [type(blocked), type(segmented)] == [plans.Blocked, plans.Segmented]
    ranges = [segment.iterations for segment in segmented.segments]
    assert ranges == [range(4), range(4, 7), range(7, 11)]
    assert blocked.segments[1].partitions[0].axis == 1
    assert list_plans(loop, "segmented", may_differentiate=True)[0] == segmented


@pytest.mark.parametrize("min_trip_count, hoists", [(2, True), (NEVER, False)])
def test_sequential_fallback_hoists_unless_loop_is_small(
    min_trip_count, hoists, monkeypatch
):
    thresholds = replace(LOWERINGS["plain"], min_trip_count=min_trip_count)
    monkeypatch.setattr(costs, "get_device_costs", lambda: thresholds)
    assert get_loop_plan(compile_loop(update_column), DATA) == plans.Sequential(hoists)


def store_neighbor_minimum(t, X):
    return X[1, t].set(1 + pt.minimum(pt.minimum(X[0, t], X[1, t - 1]), X[0, t - 1]))


@pytest.mark.parametrize(
    "step, is_forwarded",
    [
        (store_neighbor_minimum, True),
        (
            lambda t, X: X[N - 1 - t, N - 1 - t].set(X[N - t, N - t].astype("int8")),
            True,
        ),
        (lambda t, X: X[1, t].set(pt.sin(X[1, t - 1]))[1, 3].inc(1), False),
        (lambda t, X: X[1, t].inc(pt.sin(X[1, t - 1])), False),
        (lambda t, X: X[1, t].set(pt.sin(X[1, t - 2])), False),
        (lambda t, X: X[t % 2, t].set(pt.sin(X[t % 2, t - 1])), False),
    ],
)
def test_forwarding_requires_element_stored_by_previous_iteration(step, is_forwarded):
    A = pt.dmatrix("A")
    out = scan(step, pt.arange(1, N), 3 * A)[-1]
    fn = compare_with_reference([A], out, [DATA])
    assert isinstance(get_loop_plan(fn, DATA), plans.Forwarded) == is_forwarded
    value, cost = compile_standalone([A], [(out**2).sum()]), (out**2).sum()
    expected = compare_with_reference([A], pt.grad(cost, A), [DATA])(DATA)
    assert_same(jax.grad(lambda A: value(A)[0])(DATA), np.asarray(expected))


@pytest.mark.parametrize("limit", [5, 70, pytest.param(2000, marks=pytest.mark.slow)])
def test_while_scan_skips_inactive_iterations_under_grad_and_vmap(limit):
    a = pt.dscalar("a")
    run_step = lambda x, a: ((x + a / x) / 2, until(abs(x * x - a) < 1e-3))
    out = pt.sin(scan(run_step, None, pt.ones(()), a, n_steps=limit)).sum()
    values, value = np.array([1.0, 2.0, 1e9]), compile_standalone([a], [out])
    gradient = jax.jit(jax.vmap(jax.value_and_grad(lambda a: value(a)[0])))
    fn = compare_with_reference([a], [out, pt.grad(out, a)], *([x] for x in values))
    assert_same(np.transpose(gradient(values)), np.array([*map(fn, values)]))


def test_while_scan_output_capacity_follows_trip_count():
    x, end = pt.dvector("x"), pt.dscalar("end")
    trace = scan(lambda y: (y * 1.01, until(y[0] > end)), None, x, n_steps=1000)
    outputs, data = [trace, pt.grad(trace[-1].sum(), x)], np.linspace(1, 2, 100)
    ends = [1.1, 1.01**62.5, 1.01**63.5, 9.0, np.inf, 1.0]
    compare_with_reference([x, end], outputs, *([data, value] for value in ends))
    assert (
        count_allocated_bytes(compile_function([x, end], outputs), data, 1.1)
        < 1000 * data.nbytes
    )


@pytest.mark.parametrize(
    "vmap_method, plan_type",
    [(None, plans.Sequential), ("expand_dims", plans.Vectorized)],
)
def test_vectorization_requires_lowering_that_supports_vmap(
    vmap_method, plan_type, monkeypatch
):
    class Doubled(Op):
        itypes = otypes = [pt.dvector]

        def perform(self, node, inputs, outputs):
            outputs[0][0] = 2 * inputs[0]

    @jax_funcify.register(Doubled)
    def jax_funcify_Doubled(op, **kwargs):
        return lambda x: jax.pure_callback(
            lambda x: 2 * x, x, x, vmap_method=vmap_method
        )

    monkeypatch.setattr(costs, "get_device_costs", lambda: LOWERINGS["vectorized"])
    A = pt.dmatrix("A")
    fn = compare_with_reference([A], scan(lambda row: Doubled()(row), A), [DATA])
    assert type(get_loop_plan(fn, DATA)) is plan_type
