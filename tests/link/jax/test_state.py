"""No reader, thread, signal or failure loses an update or observes a partial one."""

import copy
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.jax.dispatch import jax_funcify
from pytensor.scan import until
from tests.link.jax.helpers import (
    compile_function,
    count_allocated_bytes,
    get_program,
    repeat_in_thread,
    run_in_subprocess,
    scan,
)


needs_timer = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no timer")


def check_out_of_memory():
    import resource

    weights, table = pytensor.shared(np.zeros(3)), pytensor.shared(np.zeros((9000, 8)))
    x = pt.dvector("x")
    sum_differences = lambda v: pt.sort((v[:, None] - v).ravel())[::7].sum()
    updates = {weights: weights + 1, table: table[0].inc(1)}
    speculated = compile_function([x], sum_differences(x[x > 0]), updates=updates)
    static = compile_function([x], sum_differences(x), updates=updates)
    small, large = -np.ones(16384), np.ones(16384)
    small[:5] = np.arange(1, 6)
    expected = float(speculated(small)), float(static(small[:5]))
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + 2**30,) * 2)
    for fn in (speculated, static):
        with pytest.raises(MemoryError):
            fn(large)
    assert_array_equal(weights.get_value(), [2, 2, 2])
    assert (float(speculated(small)), float(static(small[:5]))) == expected
    assert table.get_value().sum() == 4 * 8


@pytest.mark.skipif(sys.platform != "linux", reason="limits memory as Linux does")
def test_out_of_memory_preserves_shared_values():
    run_in_subprocess(check_out_of_memory)


@pytest.mark.parametrize("side", [10**6, 10**8, 2**31, 2**40])
def test_oversized_static_array_raises_memory_error(side):
    x = pt.dscalar("x")
    table = pt.full((side, side), x)
    for out in (table, pt.sort(pt.sin(table.cumsum()))[::7].std()):
        with pytest.raises(MemoryError):
            compile_function([x], out)(1.0)


def test_debug_nans_preserves_shared_values_and_ignores_padding():
    weights, x, n = pytensor.shared(np.zeros(3)), pt.dvector("x"), pt.lscalar("n")
    fn = compile_function([x, n], pt.log(x[:n]), updates={weights: weights + 1})
    data = np.array([1.0, 1, 1, -1, -1, 0])
    fn(data, 3)
    with jax.debug_nans(True):
        assert_array_equal(fn(data, 3), [0, 0, 0])
        with pytest.raises(FloatingPointError):
            fn(data, 4)
    with jax.debug_infs(True), pytest.raises(FloatingPointError):
        fn(data[::-1], 1)
    assert_array_equal(weights.get_value(), [2, 2, 2])


class Callback(Op):
    """Passes its input through `callback`, on the host."""

    def __init__(self, callback):
        self.callback = callback

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = self.callback(*inputs)


@jax_funcify.register(Callback)
def jax_funcify_Callback(op, **kwargs):
    return lambda x: jax.pure_callback(op.callback, jax.typeof(x), x)


def test_callback_can_read_shared_value_or_raise():
    table, i, seen = pytensor.shared(np.zeros((9000, 8))), pt.lscalar("i"), []

    def increment_row(row):
        seen.append(table.get_value().sum())
        if len(seen) == 3:
            raise KeyError("third")
        return np.asarray(row) + 1

    fn = compile_function(
        [i], [], updates={table: table[i].set(Callback(increment_row)(table[i]))}
    )
    fn(0), fn(0)
    with pytest.raises(Exception, match="third"):
        fn(0)
    fn(1)
    assert (seen, table.get_value().sum()) == ([0, 8, 16, 16], 24)
    assert count_allocated_bytes(fn, 0) < 10_000


def test_only_infallible_program_receives_donations():
    weights, x = pytensor.shared(np.zeros(3)), pt.dvector("x")
    cost = pt.sort((x[:, None] - x).ravel())[::7].sum()
    fn = compile_function([x], cost, updates={weights: weights + cost})
    assert get_program(fn, np.ones(10)).executable.donated
    assert not get_program(fn, np.ones(3000)).executable.donated


READERS = {
    "get_value": lambda w: w.get_value,
    "borrow": lambda w: lambda: w.get_value(borrow=True),
    "internal": lambda w: lambda: w.get_value(return_internal_type=True),
    "pickle": lambda w: lambda: pickle.loads(pickle.dumps(w)).get_value(),
    "deepcopy": lambda w: lambda: copy.deepcopy(w).get_value(),
    "jax": lambda w: compile_function([], w * 1.0 + 0),
    "numba": lambda w: compile_function([], w * 2.0 - w, "NUMBA"),
}


@pytest.mark.parametrize("size", [40, 200_000])
@pytest.mark.parametrize("reader", READERS)
def test_concurrent_reader_sees_complete_updates_and_reverts_none(reader, size):
    weights, seen = pytensor.shared(np.zeros(size)), [0]
    step, read = (
        compile_function([], [], updates={weights: weights + 1}),
        READERS[reader](weights),
    )
    step(), read()

    def check_value():
        value = np.asarray(read())
        assert seen[-1] <= value.min() == value.max()
        seen.append(value[0])

    steps = 1
    with repeat_in_thread(check_value) as thread:
        while (steps < 300 or len(seen) < 30) and not thread.done():
            step()
            steps += 1
    assert weights.get_value()[0] == steps


def test_function_supports_concurrent_calls():
    calls, x, n = pytensor.shared(0), pt.dvector("x"), pt.lscalar("n")
    selected = x[x < n]
    functions = [
        compile_function([x, n], [selected, x[:n].sum()]),
        compile_function([x, n], [selected, x[:n].sum()], updates={calls: calls + 1}),
    ]
    data = np.arange(300.0)

    def call_functions(k):
        n = [3, 20, 250][k % 3]
        for selected, total in (functions[0](data, n), functions[1](x=data, n=n)):
            assert_array_equal(selected, data[:n])
            assert total == data[:n].sum()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call_functions, range(300)))
    assert calls.get_value() == 300


def test_concurrent_back_ends_lose_no_update():
    state = pytensor.shared(np.zeros(50))
    steps = [
        compile_function([], [], m, updates={state: state + 1})
        for m in ("JAX", "NUMBA")
    ]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda step: [step() for _ in range(500)], steps))
    assert_array_equal(state.get_value(), np.full(50, 1000))


@needs_timer
def test_signal_handler_can_read_and_update():
    weights, handled = pytensor.shared(np.zeros((100, 100))), []
    step = compile_function([], [], updates={weights: weights + 1})

    def handle_signal(*_):
        value = weights.get_value()
        step()
        handled.append(np.ptp(value))

    previous, steps = signal.signal(signal.SIGALRM, handle_signal), 0
    try:
        for k, delay in enumerate(np.random.default_rng(0).uniform(1e-5, 1e-3, 200)):
            signal.setitimer(signal.ITIMER_REAL, delay)
            while len(handled) <= k:
                step()
                steps += 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert (any(handled), weights.get_value()[0, 0]) == (False, steps + 200)


HUGE_TRIP_COUNT = 10**12


def build_sum_loop(x, steps):
    zero = pt.constant(0, dtype="int64")
    step = lambda i, s: (i + 1, s + x[i])
    return scan(step, None, [zero, pt.zeros(())], n_steps=steps)[1][-1]


def build_count_loop(limit):
    step = lambda k: (k + 1, until(pt.eq(k + 1, limit)))
    return scan(step, None, [pt.zeros(())], n_steps=HUGE_TRIP_COUNT)[-1]


def build_endless_loop(x):
    return scan(lambda s: pt.sin(s) + 1, None, [x], n_steps=HUGE_TRIP_COUNT)[-1]


@pytest.mark.parametrize(
    "build",
    [
        lambda x, n: build_sum_loop(x, n),
        lambda x, n: build_sum_loop(x, HUGE_TRIP_COUNT),
        lambda x, n: build_endless_loop(x[x.sum().astype("int64")]),
        lambda x, n: build_count_loop(x[x.sum().astype("int64")] - 0.5),
        lambda x, n: scan(
            lambda s: s + build_sum_loop(x * s, n), None, [x[0]], n_steps=9
        )[-1],
    ],
    ids=[
        "run-time count",
        "fixed count",
        "fixed, after it",
        "until, after it",
        "inner",
    ],
)
def test_loop_stops_at_first_failure(build):
    x, n, raised = pt.dvector("x"), pt.lscalar("n"), []
    fn = compile_function([x, n], build(x, n))

    def call_and_expect_error():
        with pytest.raises(IndexError):
            fn(np.ones(1000), HUGE_TRIP_COUNT)
        raised.append(True)

    # A running loop cannot be interrupted, so it must not block the other tests.
    thread = threading.Thread(target=call_and_expect_error, daemon=True)
    thread.start()
    thread.join(120)
    assert raised
