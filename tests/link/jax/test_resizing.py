"""Loops whose states have data-dependent lengths."""

import numpy as np
import pytest

import pytensor.tensor as pt
from pytensor.link.jax.cost_model import costs
from pytensor.link.jax.loops.plans import Predicated, Resized
from pytensor.scan.utils import until
from tests.link.jax.lowerings import LOWERINGS, get_loop_plan
from tests.reference import REFERENCE, assert_same, compile_function, scan


N, STEPS = 40, 9


@pytest.fixture(autouse=True)
def force_resizing(monkeypatch):
    monkeypatch.setattr(costs, "get_device_costs", lambda: LOWERINGS["resized"])


def build_scan(run_step, *states):
    """Return the final states, and the values that `run_step` returns after them."""
    *traces, recorded = scan(run_step, pt.arange(STEPS), [*states, None])
    return [*(trace[-1] for trace in traces), recorded]


def build_unrolled(run_step, *states):
    """Like `build_scan`, unrolled, since the Python linker cannot reshape a Scan's state."""
    recorded = []
    for t in range(STEPS):
        *states, value = run_step(pt.constant(t, dtype="int64"), *states)
        recorded.append(value)
    return [*states, pt.stack(recorded)]


def build_escape_times(build_loop, x):
    def run_step(t, z, remaining, times):
        z = z * z + x[remaining]
        escaped = abs(z) > 1
        return (
            z[~escaped],
            remaining[~escaped],
            times[remaining[escaped]].set(t + 1),
            escaped.any(),
        )

    return build_loop(
        run_step, pt.zeros_like(x), pt.arange(N), pt.zeros_like(x, "int64")
    )


def build_particles(build_loop, x):
    def run_step(t, p):
        p = pt.tanh(p @ np.array([[1.0, 0.5], [-0.5, 1.0]])) * 1.2
        p = p[p[:, 0] < 0.8]
        return p, p.shape[0] + p.sum()

    return build_loop(run_step, pt.stack([x, x[::-1]], 1))


def build_running_sums(build_loop, x):
    return build_loop(lambda t, y: (pt.cumsum(y[y < 0.3]) / 3 + 0.2, y.sum()), x)


def build_branching_process(build_loop, x):
    def run_step(t, y):
        y = pt.concatenate([y, y[y > 0.5] - 0.6])
        return y[y > -0.9 + t / 10], y.shape[0]

    return build_loop(run_step, x)


@pytest.mark.parametrize(
    "build, plan_type",
    [
        (build_escape_times, Predicated),
        (build_particles, Predicated),
        (build_running_sums, Resized),
        pytest.param(build_branching_process, Resized, marks=pytest.mark.slow),
    ],
)
def test_resized_loop_matches_unrolled_loop(build, plan_type):
    x, rng = pt.dvector("x"), np.random.default_rng(0)
    fn = compile_function([x], build(build_scan, x))
    expected = compile_function([x], build(build_unrolled, x), REFERENCE)
    for high in 1, 0, 2:
        data = rng.uniform(-1, high, N)
        assert_same(fn(data), expected(data))
    plan = get_loop_plan(fn, data)
    assert type(plan) is plan_type
    assert len(plan.capacities) > 2


def test_predicated_loop_exits_on_state_length():
    def trim_outliers(y):
        return y[abs(y - y.mean()) < 1.5 * y.std()]

    x, expected = pt.dvector("x"), (data := np.random.default_rng(0).normal(size=N))
    run_step = lambda y: (trim_outliers(y), until(trim_outliers(y).shape[0] < 20))
    fn = compile_function([x], scan(run_step, None, x, n_steps=N)[-1])
    while len(expected) >= 20:
        expected = trim_outliers(expected)
    assert_same(fn(data), expected)
    assert isinstance(get_loop_plan(fn, data), Predicated)


def test_predication_checks_bounds_of_active_elements_only():
    k, table = pt.lvector("k"), pt.dvector("table")
    run_step = lambda t, k: (k[k < 20] + 3, table[k[k < 20] + 3].sum())
    fn = compile_function([k, table], build_scan(run_step, k))
    expected = compile_function([k, table], build_unrolled(run_step, k), REFERENCE)
    arguments = np.arange(N), np.arange(23.0)
    assert_same(fn(*arguments), expected(*arguments))
    assert isinstance(get_loop_plan(fn, *arguments), Predicated)
    with pytest.raises(IndexError):
        fn(np.arange(N), np.arange(22.0))
