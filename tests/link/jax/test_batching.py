"""Independent loops and branches that run as a batch, whatever their trip counts."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.conditional.op import ifelse
from pytensor.link.jax.cost_model import batching, costs
from pytensor.link.jax.loops import plans
from pytensor.raise_op import Assert
from pytensor.scan.utils import until
from tests.fuzz.imperative.counts import count_execution
from tests.link.jax.helpers import (
    assert_same,
    compare_with_reference,
    compile_function,
    compile_standalone,
    count_allocated_bytes,
    lower_for_cuda,
    scan,
    trace_parts,
)
from tests.link.jax.lowerings import ControlFlow, get_loop_plan


THRESHOLDS = {
    "accelerator": costs.ACCELERATOR,
    "accelerator classes": replace(costs.ACCELERATOR, max_batch_work=2000),
    # Both the batch and the stragglers run.
    "cpu": replace(costs.CPU, kernel_launch_work=2, min_switched_work=0),
}
slow = lambda name: pytest.param(name, marks=pytest.mark.slow)


@pytest.fixture
def thresholds(request, monkeypatch):
    name = getattr(request, "param", "accelerator")
    monkeypatch.setattr(costs, "get_device_costs", lambda: THRESHOLDS[name])
    monkeypatch.setattr(batching, "MIN_LOCKSTEP_SPEEDUP", 0)


def parametrize_thresholds(*names):
    return pytest.mark.parametrize("thresholds", names, indirect=True)


def draw_offsets(count, max_length, min_length=1):
    lengths = np.random.default_rng(1).lognormal(2, 1, count).astype(int)
    lengths = lengths.clip(min_length, max_length)
    lengths[count // 2], lengths[3] = max_length, min_length
    return lengths.cumsum() - lengths, lengths.cumsum()


def draw_normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def count_steps(fn, *args):
    """Return the sequential steps of the runtime's program for `args`."""
    fn._validate_inputs(args, {})
    program, call, _ = fn.vm.dry_run()
    return count_execution(program.replay, call.arguments).steps


def make_filters(wrap_offsets):
    """Return a graph's input and output, its argument and result, and the longest trip count."""
    starts, stops = draw_offsets(60, 150)
    values, y = draw_normal(stops[-1]), pt.dvector("y")
    update = lambda xp, y, level: 0.9 * level + 0.1 * xp.tanh(y - level)
    step = lambda y, level: update(pt, y, level)
    filter_series = lambda a, b: scan(step, y[a:b], pt.zeros(()))[-1]
    expected = np.zeros(len(starts))
    for k, (a, b) in enumerate(zip(starts, stops, strict=True)):
        for value in values[a:b]:
            expected[k] = update(np, value, expected[k])
    out = scan(filter_series, [wrap_offsets(starts), wrap_offsets(stops)])
    return y, out, values, expected, 150


def make_newton(wrap_offsets):
    values, anomalies = np.linspace(0.1, 6, 200), pt.dvector("anomalies")
    residual = lambda xp, x, M: x - 0.8 * xp.sin(x) - M
    update = lambda xp, x, M: x - residual(xp, x, M) / (1 - 0.8 * xp.cos(x))

    def solve(M):
        step = lambda x: (y := update(pt, x, M), until(abs(residual(pt, y, M)) < 1e-12))
        return scan(step, None, pt.constant(np.float64(3)), n_steps=50)[-1]

    expected, longest = np.full(len(values), 3.0), 0
    while abs(residual(np, expected, values)).max() >= 1e-12:
        expected, longest = update(np, expected, values), longest + 1
    return anomalies, scan(solve, anomalies), values, expected, longest


def make_hawkes(wrap_offsets):
    starts, stops = draw_offsets(40, 40, min_length=0)
    times, theta = abs(draw_normal(stops[-1])).cumsum(), pt.dvector("theta")

    def compute_log_rate(xp, theta, t, k):
        return xp.log(theta[0] + theta[1] * xp.exp(theta[2] * (t[:k] - t[k])).sum())

    def sum_series(a, b):
        t = pt.as_tensor(times)[a:b]
        return scan(lambda k: compute_log_rate(pt, theta, t, k), pt.arange(b - a)).sum()

    values = np.array([0.5, 0.3, 1.1])
    expected = [
        sum((compute_log_rate(np, values, times[a:b], k) for k in range(b - a)), 0.0)
        for a, b in zip(starts, stops, strict=True)
    ]
    out = scan(sum_series, [wrap_offsets(starts), wrap_offsets(stops)])
    return theta, out, values, np.array(expected), 40


PROGRAMS = pytest.mark.parametrize("make", [make_filters, make_newton, make_hawkes])


@PROGRAMS
@pytest.mark.usefixtures("thresholds")
def test_runtime_steps_follow_longest_instance(make):
    x, out, value, expected, longest = make(pytensor.shared)
    fn = compile_function([x], out)
    assert_same(fn(value), expected)
    assert count_steps(fn, value) <= 3 * longest


@PROGRAMS
@pytest.mark.usefixtures("thresholds")
def test_standalone_steps_follow_longest_instance(make):
    x, out, value, expected, longest = make(pt.as_tensor)
    function = compile_standalone([x], [out])
    assert_same(jax.jit(function)(value)[0], expected)
    assert count_execution(function, [value]).steps <= 3 * longest


@pytest.mark.parametrize("function, is_batched", [(pt.cos, True), (pt.abs, False)])
def test_cpu_batches_only_expensive_scalar_steps(function, is_batched, monkeypatch):
    monkeypatch.setattr(costs, "get_device_costs", lambda: costs.CPU)
    x = pt.dvector("x")
    step = lambda y: (function(y) / 2, until(y < 0.5))
    fn = compile_function([x], scan(lambda x: scan(step, None, x, n_steps=50)[-1], x))
    assert isinstance(get_loop_plan(fn, np.ones(500)), plans.Vectorized) == is_batched


@pytest.mark.slow
@PROGRAMS
@parametrize_thresholds(*THRESHOLDS)
def test_batched_gradient_matches_finite_difference(make, thresholds):
    x, out, value, expected, _ = make(pt.as_tensor)
    fn, function = compile_function([x], out), compile_standalone([x], [out.sum()])
    assert_same(fn(value), expected)
    gradient = jax.jit(jax.grad(lambda x: function(x)[0]))(value)
    step = 1e-6 * draw_normal(len(value))
    slope = (np.sum(fn(value + step)) - np.sum(fn(value - step))) / 2
    np.testing.assert_allclose(gradient @ step, slope, rtol=1e-4)


@pytest.mark.slow
@parametrize_thresholds("cpu", "accelerator classes")
def test_runtime_classes_keep_traces_and_sums(thresholds):
    starts, stops = draw_offsets(50, 140, min_length=0)
    Y, a, b = pt.dvector("Y"), pt.lvector("a"), pt.lvector("b")

    def filter_series(a, b, total):
        states = scan(lambda y, h: pt.tanh(h + y), Y[a:b], pt.zeros(()))
        return total + (states**2).sum(), states.sum(0)

    totals, sums = scan(filter_series, [a, b], [pt.zeros(()), None])
    args = draw_normal(stops[-1]), starts, stops
    fn = compare_with_reference([Y, a, b], [totals[-1], sums], args)
    assert isinstance(get_loop_plan(fn, *args), plans.PartitionedByClass)


@parametrize_thresholds("accelerator classes", slow("accelerator"), slow("cpu"))
@pytest.mark.parametrize("wrap_offsets", [pytensor.shared, slow(pt.as_tensor)])
def test_first_failed_instance_raises(wrap_offsets, thresholds):
    """The longest series runs last, in the largest class, but is not the last of the loop."""
    starts, stops = draw_offsets(40, 140)
    y = pt.dvector("y")

    def step(y, level):
        y = Assert("is low")(Assert("is high")(y, y < 50), y > -50)
        return pt.tanh(level + y)

    filter_series = lambda a, b: scan(step, y[a:b], pt.zeros(()))[-1]
    out = scan(filter_series, [wrap_offsets(starts), wrap_offsets(stops)])
    fn = compare_with_reference([y], [out], [draw_normal(stops[-1])])
    for other, message in (3, "is low"), (21, "is high"):
        value = draw_normal(stops[-1])
        value[stops[20] - 1], value[starts[other]] = 99, -99
        with pytest.raises(AssertionError, match=message):
            fn(value)


@parametrize_thresholds("cpu", slow("accelerator"))
def test_endless_instance_after_failure_does_not_hang(thresholds):
    counts = pt.lvector("counts")

    def count_steps(n):
        total = scan(lambda x: x * 1.0000001 + 1, None, pt.zeros(()), n_steps=n)[-1]
        return Assert("is unlucky")(total, pt.neq(n, 13))

    fn = compile_function([counts], scan(count_steps, counts))
    value = np.arange(40) % 7 + 1
    value[30] = 70_000
    assert_same(fn(value), (1.0000001**value - 1) / (1.0000001 - 1))
    assert isinstance(get_loop_plan(fn, value), plans.Vectorized)
    value[[5, 30]] = 13, 1 << 60
    with pytest.raises(AssertionError, match="is unlucky"):
        fn(value)


@parametrize_thresholds(slow("cpu"), slow("accelerator"))
def test_three_levels_with_table_match_reference(thresholds):
    """The innermost loop would not end on the state that follows the middle loop's exit."""
    x = pt.dvector("x")

    def halve(value):
        step = lambda y: (y / 2, until((y > 0) & (y < 1)))
        return scan(step, None, value, n_steps=1 << 40)[-1]

    def descend(start):
        def step(value, k, table):
            table = table[k].set(halve(value))
            return [value - 1.5, k + 1, table], until(value < 1.5)

        initial = [start, pt.constant(0, dtype="int64"), pt.zeros(12)]
        return scan(step, None, initial, n_steps=12)[2][-1]

    value = np.linspace(0.1, 14, 33)
    expected = np.zeros((33, 12))
    for row, start in zip(expected, value, strict=True):
        for k, y in enumerate(np.arange(start, 0, -1.5)):
            while y >= 1:
                y /= 2
            row[k] = y / 2
    fn = compile_function([x], scan(descend, x))
    assert_same(fn(value), expected)
    assert isinstance(get_loop_plan(fn, value), plans.Vectorized)


@pytest.mark.usefixtures("thresholds")
def test_inactive_iterations_keep_gradient_finite():
    """Past its trip count, the inner loop would divide by the distance of a point to itself."""
    x, value = pt.tensor(shape=(40, 2)), draw_normal(40, 2)
    energy = lambda i, j: 1 / pt.sqrt(((x[i] - x[j]) ** 2).sum())
    sum_row = lambda i: scan(lambda j: energy(i, j), pt.arange(i)).sum()
    function = compile_standalone([x], [scan(sum_row, pt.arange(40)).sum()])
    compute_gradient = jax.grad(lambda x: function(x)[0])
    offsets = value[:, None] - value
    distances = np.linalg.norm(offsets, axis=-1, keepdims=True) + np.eye(40)[..., None]
    assert_same(jax.jit(compute_gradient)(value), -(offsets / distances**3).sum(1))
    assert count_execution(compute_gradient, [value]).steps == 0


@pytest.mark.usefixtures("thresholds")
def test_batched_branches_share_table():
    table, x = pt.dmatrix("table"), pt.dvector("x")
    look_up = lambda x: pt.sort(table[x.astype("int64")]).cumsum()[-1]
    out = scan(lambda x: ifelse(x < 500, look_up(x), x), x)
    args = draw_normal(500, 20), np.arange(1000.0)
    fn = compare_with_reference([table, x], [out], args)
    assert count_steps(fn, *args) == 0
    assert count_allocated_bytes(fn, *args) < 20 * args[0].nbytes


@pytest.mark.usefixtures("thresholds")
def test_cheap_ifelse_in_step_is_select():
    """The branch that is not selected neither raises nor makes the gradient NaN."""
    y, value = pt.dvector("y"), np.array([0.5, -1, 0, 2, -3, 1.5])

    def step(y, level):
        logarithm = pt.log(Assert("is not positive")(y, y > 0) * level)
        return ifelse(y > 0, 1 + logarithm**2, level / 2)

    out = scan(step, y, pt.ones(()))[-1]
    fn = compare_with_reference([y], [out], [value])
    assert "stablehlo.case" not in lower_for_cuda(fn, value)
    function = compile_standalone([y], [out])
    steps = 1e-6 * np.eye(6)[value > 0]
    expected = np.zeros(6)
    expected[value > 0] = [(fn(value + h)[0] - fn(value - h)[0]) / 2e-6 for h in steps]
    assert_same(jax.grad(lambda y: function(y)[0])(value), expected, rtol=1e-5)


@pytest.mark.usefixtures("thresholds", "xla_loops")
def test_expensive_ifelse_in_step_stays_conditional():
    A = pt.dmatrix("A")
    step = lambda A: ifelse(A[0, 0] > 2, pt.linalg.cholesky(A), A)
    fn = compile_function([A], scan(step, None, A, n_steps=40)[-1])
    assert "stablehlo.case" in lower_for_cuda(fn, np.eye(4))


@pytest.mark.usefixtures("thresholds")
def test_filter_with_missing_observations_has_no_conditional():
    Y, H = pt.dmatrix("Y"), pt.as_tensor(draw_normal(6, 2))

    def update(y, mean):
        G = H[is_observed := ~pt.isnan(y)]
        L = pt.linalg.cholesky(G @ G.T + pt.eye(G.shape[0]))
        z = pt.linalg.cho_solve((L, True), y[is_observed] - G @ mean, b_ndim=1)
        return mean + z @ G, pt.log(pt.diag(L)).sum()

    value = np.where(draw_normal(40, 6) > 0.5, np.nan, 1.0)
    fn = compare_with_reference([Y], scan(update, Y, [pt.zeros(2), None]), [value])
    [part] = trace_parts(fn, value)
    assert ControlFlow.from_jaxpr(part.jaxpr).conditionals == 0


def build_checksum(data):
    def shift_bit(register, byte):
        return pt.where(
            (register ^ byte) % 2, register // 2 ^ 0x8408, register // 2
        ), byte // 2

    def add_byte(byte, register):
        return scan(shift_bit, None, [register, byte.astype("int64")], n_steps=8)[0][-1]

    return scan(add_byte, data, pt.constant(0xFFFF, dtype="int64"))[-1]


@pytest.mark.usefixtures("thresholds")
def test_short_inner_loop_is_unrolled():
    data, value = pt.vector(dtype="uint8"), np.frombuffer(b"123456789", "uint8")
    fn = compile_function([data], build_checksum(data))
    # The check value of CRC-16/MCRF4XX.
    assert fn(value) == 0x6F91
    assert count_steps(fn, value) == len(value)


def test_sequence_is_widened_in_body():
    data = pt.vector(dtype="uint8")
    fgraph = compile_function([data], build_checksum(data)).maker.fgraph
    [node] = [x for x in fgraph.apply_nodes if hasattr(x.op, "outer_seqs")]
    assert [x.dtype for x in node.op.outer_seqs(node.inputs)] == ["uint8"]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64"])
def test_division_by_power_of_two_rounds_down(dtype):
    x, limits = pt.vector(dtype=dtype), np.iinfo(dtype)
    value = np.array([limits.min, limits.min + 5, 0, 7, limits.max], dtype)
    outputs = [y for n in (1, 2, 64, np.int16(256)) for y in (x // n, x % n)]
    fn = compare_with_reference([x], outputs, [value])
    assert "stablehlo.divide" not in lower_for_cuda(fn, value)


@pytest.mark.parametrize("width, count", [(24, 300), (2, 1001)])
def test_sliding_windows_need_no_gather(width, count, monkeypatch):
    few_per_batch = replace(costs.CPU, max_batch_work=1000)
    monkeypatch.setattr(costs, "get_device_costs", lambda: few_per_batch)
    x, value = pt.dvector("x"), draw_normal(count)
    spread = lambda t: x[t - width : t].max() - x[t - width : t].mean()
    fn = compare_with_reference(
        [x], [scan(spread, pt.arange(width, x.shape[0]))], [value]
    )
    assert "stablehlo.gather" not in lower_for_cuda(fn, value)
