"""JAX mode returns the correct result or raises, and a failed call preserves shared state."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.conditional import ifelse
from pytensor.raise_op import Assert, CheckAndRaise
from pytensor.scan import until
from pytensor.typed_list import make_list
from tests.link.jax.helpers import (
    REFERENCE,
    compare_with_reference,
    compile_function,
    get_program,
    scan,
)


pytestmark = pytest.mark.usefixtures("quick_compilation")


DATA = np.arange(1.0, 6.0)

# Each is valid for n = 2, and fails for the other value.
FAILURES = {
    "index": (lambda x, n: x[n], 5, IndexError),
    "negative index": (lambda x, n: x[n], -6, IndexError),
    "index into a slice": (lambda x, n: x[:n][1], 1, IndexError),
    "index array": (lambda x, n: x[pt.arange(3) + n], 3, IndexError),
    "write": (lambda x, n: x[n].set(0.0), 5, IndexError),
    "scatter": (lambda x, n: x[pt.arange(3) + n].inc(1.0), 3, IndexError),
    "operands": (lambda x, n: x[:n] * x[-2:], 3, ValueError),
    "operand of length 1": (lambda x, n: x[:n] * x[-2:], 1, ValueError),
    "dot": (lambda x, n: x[:n] @ x[-2:], 3, ValueError),
    "update": (lambda x, n: x[:n].set(x[-2:]), 3, ValueError),
    "mask": (lambda x, n: x[:2][x[:n] > 1] ** 2, 3, IndexError),
    "reshape": (lambda x, n: x[:n].reshape((-1, 2)).sum(0) ** 2, 3, ValueError),
    "negative size": (
        lambda x, n: pt.ones(pt.minimum(n, 9)),
        -1,
        ValueError,
    ),
    "empty max": (lambda x, n: x[:n].max(), 0, ValueError),
    "empty argmax": (lambda x, n: x[:n].argmax() * 1.0, 0, ValueError),
    "list index": (lambda x, n: make_list([x, x[:1], x[:2]])[n], 3, IndexError),
    "range": (lambda x, n: x[: pt.specify_range(n, 0, 3)], 4, ValueError),
    "assert": (lambda x, n: CheckAndRaise(KeyError, "too big")(x, n < 3), 3, KeyError),
}
parametrize_failures = pytest.mark.parametrize(
    "build, invalid_value, error", FAILURES.values(), ids=FAILURES
)


def make_device_integer(t):
    return pt.floor(t).astype("int64")


@parametrize_failures
@pytest.mark.parametrize("context", ["host", "device", "scan", "branch"])
def test_failed_check_raises_and_preserves_state(build, invalid_value, error, context):
    x, n, t, state = (
        pt.dvector("x"),
        pt.lscalar("n"),
        pt.dscalar("t"),
        pytensor.shared(np.ones(3)),
    )
    if context == "scan":
        out = scan(
            lambda k, x: build(x, k).sum(), [pt.stack([2, n, 2])], None, [x]
        ).sum()
    elif context == "branch":
        out = ifelse(t > -100, build(x, n).sum(), x[0])
    else:
        out = build(x, n if context == "host" else make_device_integer(t)).sum()
    fn = compile_function([x, n, t], out, updates={state: state + out})
    first = float(fn(DATA, 2, 2.0))
    with pytest.raises(error):
        fn(DATA, invalid_value, float(invalid_value))
    assert state.get_value().tolist() == [1 + first] * 3
    assert fn(DATA, 2, 2.0) == first
    if context == "host":
        with pytensor.config.change_flags(cxx=""), pytest.raises(error):
            compile_function([x, n], out, mode=REFERENCE)(DATA, invalid_value)


def test_unexecuted_code_does_not_raise():
    x, n, rows = pt.dvector("x"), pt.lscalar("n"), pt.lvector("rows")
    outputs = [
        x[rows[:n]],
        ifelse(x[0] < 0, x[99] + x[n + 99], x[0]),
        scan(lambda k, x: x[k], [rows], None, [x], n_steps=n),
        scan(lambda k, x: (x[k], until(k > 0)), [rows], None, [x]),
        scan(
            lambda s, x: s + x[99],
            None,
            [x[0]],
            [x],
            n_steps=make_device_integer(x[0]) - 1,
        ),
    ]
    actual = compile_function([x, n, rows], outputs)(DATA, 2, [0, 1, 99, -99])
    assert [np.asarray(out).tolist() for out in actual] == [
        [1, 2],
        1,
        [1, 2],
        [1, 2],
        [],
    ]


def test_error_has_source_location():
    x = pt.dvector("x")
    checked = Assert("must be positive")(x, x.min() > 0)
    with pytest.raises(AssertionError, match=r"(?s)must be positive.*test_errors.py"):
        compile_function([x], checked)(-DATA)


def test_shared_indices_are_rechecked_after_change():
    x, labels = pt.dvector("x"), pytensor.shared(np.array([0, 4]))
    fn = compile_function([x], x[labels])
    assert fn(DATA).tolist() == [1, 5]
    labels.get_value(borrow=True)[1] = 5
    with pytest.raises(IndexError):
        fn(DATA)
    labels.set_value([-1, 2])
    assert fn(DATA).tolist() == [5, 3]


def test_failed_call_preserves_donated_buffer():
    table, t = pytensor.shared(np.zeros((6, 2))), pt.dscalar("t")
    i = make_device_integer(t)
    fn = compile_function(
        [t], table[i], updates={table: table[i : i + 2].inc(1.0)[0].set(t)}
    )
    fn(1.0)
    before = table.get_value()
    with pytest.raises(IndexError):
        fn(-7.0)
    assert np.array_equal(table.get_value(), before)
    assert before[:, 0].tolist() == [1, 1, 1, 0, 0, 0]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_interrupt_applies_all_updates_or_none():
    states = [pytensor.shared(np.zeros(n)) for n in (1, 2000, 3, 40, 5)]
    fn = compile_function([], [], updates={state: state + 1 for state in states})
    fn(), fn()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(1e-5, 4e-4, 300):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(10_000):
                    fn()
            assert len({v for state in states for v in state.get_value()}) == 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    # This call would block if an interrupt had left a lock held.
    other = threading.Thread(target=fn, daemon=True)
    other.start()
    other.join(60)
    assert not other.is_alive()


def test_interrupt_in_first_run_preserves_updates():
    state = pytensor.shared(np.zeros(3))
    compile_function([], [], updates={state: state + 1})()
    fn = compile_function([], [], updates={state: state * 5})
    program = get_program(fn)
    commit = program.executable.commit

    def commit_and_interrupt(*arguments):
        outputs = commit(*arguments)
        signal.raise_signal(signal.SIGINT)
        return outputs

    commit_and_interrupt.lower = commit.lower
    object.__setattr__(
        program, "executable", program.executable._replace(commit=commit_and_interrupt)
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fn()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert state.get_value().tolist() == [5, 5, 5]


@pytest.mark.parametrize("size", [64, 400_000])
def test_overwriting_argument_after_call_changes_no_result(size):
    x, stored = pt.dvector("x"), pytensor.shared(np.zeros(size))
    fn = compile_function([x], [pt.sin(x).cumsum()[-1], x], updates={stored: x})
    memory = np.empty(size + 8)
    aligned = memory[-memory.ctypes.data % 64 // 8 :][:size]
    for _ in range(10):
        aligned[:] = 0
        results = fn(aligned)
        aligned[:] = 1
        assert not any(np.any(value) for value in (*results, stored.get_value()))


def test_narrow_integers_keep_their_dtype():
    k, x, small = pt.bscalar("k"), pt.fvector("x"), pytensor.shared(np.int8(126))
    outputs = [k * x.shape[0], k * k, k // 0, x[0] * x.shape[0], x.astype("int8").sum()]
    with np.errstate(all="ignore"):
        compare_with_reference([k, x], outputs, (100, np.full(100, 100.1, "float32")))
    step = compile_function([], [], updates={small: small + np.int8(1)})
    step(), step()
    assert (small.get_value(), small.get_value().dtype) == (-128, "int8")


def test_cumulative_sums_of_narrow_integers_widen():
    x, n = pt.bvector("x"), pt.lscalar("n")
    ranks = pt.cumsum(x > 0)
    outputs = [ranks, ranks[-1], ranks > 100, pt.cumsum(x[:n])]
    compare_with_reference([x, n], outputs, (np.full(300, 9, "int8"), 200))
    state = pytensor.shared(np.ones(3, "int8"))
    step = compile_function([], [], updates={state: state.cumsum().astype("int8")})
    step(), step()
    assert (state.get_value().tolist(), state.get_value().dtype) == ([1, 3, 6], "int8")


def test_widened_sums_pass_through_lists_and_branches():
    x, n = pt.bvector("x"), pt.lscalar("n")
    outputs = [
        make_list([x.cumsum(), x[1:].cumsum()])[n],
        ifelse(n > 0, x.cumsum(), x.astype("int64")),
    ]
    actual = compile_function([x, n], outputs)(np.full(3, 100, "int8"), 1)
    assert [out.tolist() for out in actual] == [[100, 200], [100, 200, 300]]


def test_narrow_sums_overflow_before_they_are_widened():
    x, n = pt.vector("x", dtype="uint8"), pt.lscalar("n")
    compare_with_reference(
        [x, n], [x + x[::-1] + n, n * (x * x), n - (x - x[::-1]) + 0.5], ([200, 100], 7)
    )


def test_empty_mask_is_valid_for_any_axis():
    x, mask = pt.dvector("x"), pt.vector("mask", dtype="bool")
    compare_with_reference([x, mask], [x[mask]], (DATA, np.zeros(0, bool)))


def test_integer_arithmetic_edge_cases():
    a, b = pt.lvectors("a", "b")
    fn = compile_function([a, b], [a**b, a // b, a % b, (a > 0) // (b > 0)])
    assert [out.tolist() for out in fn([2], [0])] == [[1], [0], [0], [False]]
    with pytest.raises(ValueError, match="negative integer powers"):
        fn([2], [-1])


def test_declared_dtypes_are_kept_under_float32():
    code = """
import jax, numpy as np, pytensor, pytensor.tensor as pt
big, fine, n = pytensor.shared(np.int64(2**40 + 3)), pytensor.shared(np.float64(1 + 1e-12)), pt.iscalar()
x = pt.vector()
fn = pytensor.function([x, n], [big + 1, fine * 1, x[:n]], updates={big: big + 1}, mode="JAX")
a, b, c = fn(np.ones(4, "float32"), 3)
assert (int(a), float(b), int(big.get_value())) == (2**40 + 4, 1 + 1e-12, 2**40 + 4)
assert (c.dtype, c.shape) == ("float32", (3,))
assert pytensor.function([n], pt.arange(n) + big, mode="JAX")(2).tolist() == [2**40 + 4, 2**40 + 5]
assert pytensor.function([x, n], x[n : n + 2].mean(), mode="JAX").vm.jit_fn(np.arange(4.0), 3) == (3,)
assert not jax.config.jax_enable_x64
"""
    flags = {**os.environ, "PYTENSOR_FLAGS": "floatX=float32"}
    subprocess.run([sys.executable, "-P", "-c", code], env=flags, check=True)
