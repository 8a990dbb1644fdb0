"""Under `jax.grad`, an access to k elements costs O(k), and a loop's residuals are bounded."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pytensor.tensor as pt
from pytensor.graph import Op
from pytensor.link.jax import explain
from pytensor.link.jax.cost_model import reverse as thresholds
from pytensor.printing import Print
from pytensor.raise_op import Assert
from pytensor.scan.utils import until
from tests.fuzz.imperative.counts import count_execution, measure_memory
from tests.link.jax.helpers import compile_standalone
from tests.reference import assert_same, scan


pytestmark = pytest.mark.usefixtures("quick_compilation")
slow = pytest.mark.slow


def run_loop(counter, step, state):
    return scan(step, counter, state)[-1]


def update_rows(X):
    step = lambda i, X: X[i].set(pt.tanh(X[i - 1] * X[i]))
    return run_loop(pt.arange(1, X.shape[0]), step, X)


def update_columns(X):
    step = lambda i, Y: Y[:, i].set(pt.tanh(Y[:, i - 1] * Y[:, i]))
    return run_loop(pt.arange(1, X.shape[0]), step, X.T)


def update_cells(X):
    def update_row(i, Y):
        step = lambda j, Y: Y[i, j].set(
            pt.sin(X[i, j] + Y[i, j - 1] * Y[i - 1, j * j % 4])
        )
        return run_loop(pt.arange(1, 4), step, Y)

    return run_loop(pt.arange(1, X.shape[0]), update_row, 2 * X)


def update_windows(X):
    def step(i, x):
        count = i % 4
        return x[2 * i : 2 * i + count].set(pt.sin(x[2 * i - 1 : 2 * i - 1 + count]))

    return run_loop(pt.arange(1, X.shape[0]), step, X.ravel())


def update_strides(X):
    n = X.type.shape[0]
    step = lambda i, x: x[i::n].set(pt.sin(x[i - 1 :: n]))
    return run_loop(pt.arange(1, n), step, X.ravel())


def scatter_with_repeats(X):
    step = lambda i, x: x[i + np.array([0, 2, 2, 0])].set(pt.sin(x[i + np.arange(4)]))
    return run_loop(pt.arange(X.shape[0]), step, X.ravel())


def increment_with_repeats(X):
    step = lambda i, x: x[i + np.array([0, 2, 2, 0])].inc(pt.sin(x[i + np.arange(4)]))
    return run_loop(pt.arange(X.shape[0]), step, X.ravel())


def read_invariant(X):
    step = lambda i, h: pt.sin(h + X[(i + (h[0] > 0)) % X.shape[0]])
    return scan(step, pt.arange(X.shape[0]), X[0])


def exit_early(X):
    def step(i, Y):
        Y = Y[i, : i % 4].set(pt.tanh(Y[i - 1, : i % 4] * X[i, : i % 4]))
        return Y, until(i + Y[i, 3] > X.shape[0] * 0.7)

    return run_loop(pt.arange(1, X.shape[0]), step, 2 * X)


def read_prefixes(X):
    """Each iteration writes two elements, and reads all earlier ones between the writes."""
    weights = X.ravel()

    def step(i, x):
        x = x[i].inc(pt.sin(x[i - 1]))
        return x[i + 1].set(pt.tanh((x[:i] ** 2) @ weights[:i]) * x[i] * weights[i])

    return run_loop(pt.arange(1, weights.shape[0] - 2), step, weights / 2)


def compile_cost(build, shape, dtype="float64"):
    """Return the standalone sum of squares of ``build(X)``, and a value for `X`."""
    X = pt.tensor("X", shape=shape, dtype=dtype)
    function = compile_standalone([X], [(build(X) ** 2).sum()])
    value = np.random.default_rng(0).normal(size=shape).astype(dtype)
    return lambda x: function(x)[0], jnp.asarray(value)


def assert_matches_differences(function, derivative, point):
    """Compare `derivative`, a Jacobian-vector product, with central differences."""
    direction, step = np.random.default_rng(1).normal(size=point.shape), 1e-6
    function = jax.jit(function)
    change = function(point + step * direction) - function(point - step * direction)
    actual = jax.jit(derivative)(point, direction)
    np.testing.assert_allclose(actual, change / (2 * step), rtol=1e-5, atol=1e-6)


def assert_gradient_matches_differences(cost, point):
    derivative = lambda x, direction: jnp.vdot(jax.grad(cost)(x), direction)
    assert_matches_differences(cost, derivative, point)


ACCESSES = [
    update_rows,
    update_windows,
    scatter_with_repeats,
    *(
        pytest.param(build, marks=slow)
        for build in (
            read_invariant,
            update_columns,
            update_cells,
            update_strides,
            increment_with_repeats,
            exit_early,
        )
    ),
]


@pytest.mark.parametrize("build", ACCESSES)
def test_partial_access_gradient_matches_differences(build):
    assert_gradient_matches_differences(*compile_cost(build, (80, 4)))


@pytest.mark.parametrize("build", ACCESSES)
def test_partial_access_gradient_is_linear_in_trip_count(build):
    def count_work(row_count):
        cost, point = compile_cost(build, (row_count, 4))
        return count_execution(jax.grad(cost), [point]).work

    assert count_work(1000) <= 12 * count_work(100)


@pytest.mark.parametrize("build", ACCESSES)
@pytest.mark.usefixtures("xla_loops")
def test_partial_access_gradient_copies_no_array_in_loop(build):
    cost, point = compile_cost(build, (250, 4))
    compiled = jax.jit(jax.grad(cost)).lower(point).compile()
    text = compiled.as_text()
    bodies = re.findall(r"body=(%[\w.]+)", text)
    loops = "".join(text.split(f"\n{name} ")[1].split("\n}")[0] for name in bodies)
    assert "dynamic-update-slice" in loops
    assert not re.findall(r"f64\[(?:250,4|4,250|1000)\]\S* copy\(", loops)
    assert compiled.memory_analysis().temp_size_in_bytes <= 16 * point.nbytes


@pytest.fixture
def undo_log(monkeypatch):
    monkeypatch.setattr(thresholds, "MIN_UNDONE_BYTES", 0)
    monkeypatch.setattr(thresholds, "MIN_UNDO_GAIN", 1)


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(thresholds, "MAX_RESIDUAL_BYTES", 1 << 12)


def test_undo_log_gradient_matches_differences(undo_log, capsys):
    cost, point = compile_cost(read_prefixes, (20, 4))
    assert_gradient_matches_differences(cost, point)
    explain(cost, point)
    assert "from an undo log" in capsys.readouterr().out


@slow
def test_undo_log_memory_is_linear_in_trip_count():
    cost, point = compile_cost(read_prefixes, (600, 4))
    assert measure_memory(jax.jit(jax.grad(cost)), [point]) <= 32 * point.nbytes


@slow
@pytest.mark.parametrize("build", [read_prefixes, update_cells, scatter_with_repeats])
def test_transformations_compose(build, undo_log):
    cost, point = compile_cost(build, (20, 4))
    gradient = jax.grad(cost)
    forward = lambda x, direction: jax.jvp(cost, [x], [direction])[1]
    assert_matches_differences(cost, forward, point)
    forward_over_reverse = lambda x, direction: jax.jvp(gradient, [x], [direction])[1]
    assert_matches_differences(gradient, forward_over_reverse, point)
    reverse_over_reverse = lambda x, direction: jax.vjp(gradient, x)[1](direction)[0]
    assert_matches_differences(gradient, reverse_over_reverse, point)
    reverse_over_forward = lambda x, direction: jax.grad(forward)(x, direction)
    assert_matches_differences(gradient, reverse_over_forward, point)

    points = jnp.stack([point, point[::-1]])
    expected = np.stack([*map(jax.jit(gradient), points)])
    assert_same(jax.jit(jax.vmap(gradient))(points), expected)
    total = lambda points: jax.vmap(cost)(points).sum()
    assert_same(jax.jit(jax.grad(total))(points), expected)
    assert_same(jax.pmap(gradient)(points[:1]), expected[:1])
    assert_same(jax.jit(jax.grad(jax.checkpoint(cost)))(point), expected[0])
    assert_same(jax.grad(jax.jit(cost))(point), expected[0])
    assert_same(gradient(point), expected[0])


def test_repeated_writes_in_half_precision_keep_only_last_cotangent():
    indices = np.arange(3000) % 7

    def build(x):
        step = lambda i, state: state[indices + i].set(x[:3000] + state[i + 9] * 0)
        return run_loop(pt.arange(2), step, pt.zeros_like(x))

    cost, point = compile_cost(build, (4000,), "float16")
    gradient = jax.jit(jax.grad(cost))(point)
    assert np.flatnonzero(gradient).tolist() == [*range(2993, 3000)]


def advance_state(x):
    return x + pt.sin(x * x[::-1]) / 100


@pytest.mark.parametrize("trip_count", [1009, pytest.param(1000, marks=slow)])
def test_checkpointed_gradient_matches_differences(trip_count, small_budget, capsys):
    def build(x):
        step = lambda scale, x: [advance_state(x * scale), x.sum()]
        scales = 1 + pt.cos(x[0] * pt.arange(trip_count) / 100) / 1000
        states, totals = scan(step, scales, [x, None])
        return states[-1].sum() + totals / 100

    cost, point = compile_cost(build, (8,))
    assert_gradient_matches_differences(cost, point)
    explain(cost, point)
    assert re.search(r"recomputes chunks of \d+ and \d+ iter", capsys.readouterr().out)


def test_long_loop_gradient_fits_budget(capsys):
    build = lambda x: scan(advance_state, None, x, n_steps=10_000)[-1]
    cost, point = compile_cost(build, (100_000,))
    assert measure_memory(jax.jit(jax.grad(cost)), [point]) <= 1 << 29
    assert count_execution(cost, [point]).steps == 10_000
    explain(cost, point)
    assert "from checkpoints" in capsys.readouterr().out


@slow
@pytest.mark.parametrize("limit", [-1, 0.5, 1000])
def test_checkpointed_gradient_stops_at_early_exit(limit, small_budget):
    def build(x):
        step = lambda t, x: (advance_state(x), until(t / 100 > limit + 0 * x[0]))
        return run_loop(pt.arange(61), step, x)

    assert_gradient_matches_differences(*compile_cost(build, (40,)))


@slow
def test_checkpointed_gradient_raises_failed_check(small_budget):
    step = lambda t, x: Assert("too large")(advance_state(x), x[0] + t < 500)
    cost, point = compile_cost(lambda x: run_loop(pt.arange(97), step, x), (40,))
    gradient = jax.jit(jax.grad(cost))
    assert np.isfinite(gradient(point)).all()
    with pytest.raises(Exception, match="too large"):
        jax.block_until_ready(gradient(point + 450))


class RecordedSine(Op):
    itypes, otypes = [pt.dvector], [pt.dvector]

    def __init__(self, calls):
        self.calls = calls

    def perform(self, node, inputs, outputs):
        self.calls.append(inputs[0].copy())
        outputs[0][0] = np.sin(inputs[0])

    def infer_shape(self, node, shapes):
        return shapes

    def pullback(self, inputs, outputs, cotangents):
        return [pt.cos(inputs[0]) * cotangents[0]]


@pytest.mark.parametrize("prints", [False, pytest.param(True, marks=slow)])
def test_checkpointed_gradient_calls_host_once(prints, small_budget, capsys):
    calls = []
    record_call = lambda op, value: calls.append(value)
    host_op = Print(global_fn=record_call) if prints else RecordedSine(calls)
    step = lambda x: advance_state(pt.specify_shape(host_op(x), 40))
    cost, point = compile_cost(lambda x: scan(step, None, x, n_steps=49)[-1], (40,))
    gradient = jax.block_until_ready(jax.jit(jax.grad(cost))(point))
    assert len(calls) == 49
    explain(cost, point)
    assert "from checkpoints" in capsys.readouterr().out
    assert_matches_differences(cost, lambda x, dx: jnp.vdot(gradient, dx), point)
