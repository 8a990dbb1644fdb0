"""A capacity in a loop follows the length that the loop reaches."""

import jax
import numpy as np
import pytest

import pytensor.tensor as pt
from pytensor.scan.utils import until
from tests.link.jax.helpers import (
    assert_same,
    compile_function,
    compile_standalone,
    get_program,
    record_compilations,
    scan,
)


RNG = np.random.default_rng(0)
x, k, X = pt.dvector("x"), pt.lscalar("k"), pt.dmatrix("X")


def get_max_capacity(fn, *args):
    return max(r.choice.capacity for r in get_program(fn, *args).trace_info.requests)


def format_plans(fn, *args):
    return " ".join(str(loop.plan) for loop in get_program(fn, *args).trace_info.loops)


def test_state_that_gains_one_element_needs_no_speculation():
    append = lambda t, state: pt.concatenate([state, [pt.cos(state.sum() + t)]])
    fn = compile_function([x], scan(append, pt.arange(40), x)[-1])
    expected = np.zeros(0)
    for t in range(40):
        expected = np.append(expected, np.cos(expected.sum() + t))
    assert_same(fn(np.zeros(0)), expected)
    assert get_max_capacity(fn, np.zeros(0)) == 40
    assert not get_program(fn, np.zeros(0)).sites


def test_state_that_outgrows_its_first_gain_is_speculated():
    # The first iterations add one element, and later ones more.
    append = lambda state: pt.concatenate([state, state[: 1 + state.shape[0] // 8] + 1])
    fn = compile_function([x], scan(append, None, x, n_steps=20)[-1])
    expected = np.ones(1)
    for _ in range(20):
        expected = np.append(expected, expected[: 1 + len(expected) // 8] + 1)
    assert_same(fn(np.ones(1)), expected)


def test_mask_that_gains_one_element_is_bounded_by_trip_count():
    def select_next(active):
        active = active[pt.switch(active, -np.inf, x).argmax()].set(1)
        return active, pt.sort(x[active])[0]

    minima = scan(select_next, None, [pt.zeros(x.shape, bool), None], n_steps=12)[1]
    fn, values = compile_function([x], minima), RNG.normal(size=3000)
    assert_same(fn(values), np.sort(values)[::-1][:12])
    assert get_max_capacity(fn, values) == 12


def test_integer_input_bounds_data_dependent_length():
    def keep_largest(row, best):
        return -pt.sort(-pt.concatenate([best, row]))[:k]

    fn = compile_function([X, x, k], scan(keep_largest, X, x)[-1])
    rows = RNG.normal(size=(9, 300))
    for count in (5, 20, 0):
        expected = -np.sort(-rows.ravel())[:count]
        assert_same(fn(rows, np.zeros(0), count), expected)
        assert not get_program(fn, rows, np.zeros(0), count).sites


def build_thresholded_products(thresholds):
    def step(threshold, total):
        columns = X[:, X[0] + 1e-9 * total > threshold]
        return total + pt.tanh(columns.T @ columns).sum()

    return scan(step, thresholds, pt.zeros((), "float64"))[-1]


@pytest.mark.parametrize(
    "differentiates", [False, pytest.param(True, marks=pytest.mark.slow)]
)
def test_computed_length_switches_between_classes(differentiates):
    matrix, thresholds = RNG.normal(size=(8, 120)), np.linspace(3, -3, 40)
    result = build_thresholded_products(x)

    def compute_expected(matrix, selectors):
        total = 0.0
        for threshold in thresholds:
            columns = matrix[:, selectors + 1e-9 * total.real > threshold]
            total += np.tanh(columns.T @ columns).sum()
        return total

    fn = compile_function([X, x], result)
    assert_same(fn(matrix, thresholds), compute_expected(matrix, matrix[0]))
    assert "capacities 16, 32, 64, 120" in format_plans(fn, matrix, thresholds)

    if not differentiates:
        return
    standalone, direction = compile_standalone([X, x], [result]), np.cos(matrix)
    gradient = jax.jit(jax.grad(lambda m: standalone(m, thresholds)[0]))(matrix)
    expected = compute_expected(matrix + 1e-20j * direction, matrix[0]).imag * 1e20
    assert_same((gradient * direction).sum(), expected)


def test_overflow_in_while_loop_does_not_compile_for_each_doubling():
    def step(count, total):
        return [count + 20, total + pt.sort(x[x < count]).sum()], until(count >= 480)

    start = [pt.constant(0, dtype="int64"), pt.zeros((), "float64")]
    fn = compile_function([x], scan(step, None, start, n_steps=10_000)[1][-1])
    with record_compilations() as compilations:
        result = fn(np.arange(5000.0))
    assert result == sum(n * (n - 1) / 2 for n in range(0, 481, 20))
    assert len(compilations) <= 4


def build_fft(signal, stage_count):
    def apply_stage(stage, signal):
        count = 2**stage
        blocks = signal.reshape((count, 2, -1))
        twiddle = pt.exp(-1j * np.pi * pt.arange(count) / count)[:, None]
        even, odd = blocks[:, 0], blocks[:, 1] * twiddle
        return pt.concatenate([even + odd, even - odd]).ravel()

    return scan(apply_stage, pt.arange(stage_count), signal.astype("complex128"))[-1]


def test_lengths_with_fixed_product_are_static():
    fn = compile_function([x, k], build_fft(x, k))
    for stage_count in (9, 2):
        signal = RNG.normal(size=2**stage_count)
        assert_same(fn(signal, stage_count), np.fft.fft(signal))
    assert "unrolled 9 times" in format_plans(fn, np.zeros(512), 9)
    with pytest.raises(ValueError, match="cannot reshape"):
        fn(np.zeros(48), 6)


@pytest.mark.slow
def test_trip_count_from_dynamic_axis_is_specialized():
    fn = compile_function(
        [x], build_fft(x, pt.log2(x.shape[0]).round().astype("int64"))
    )
    for size in (2, 4, 512):
        signal = RNG.normal(size=size)
        assert_same(fn(signal), np.fft.fft(signal))
    assert "unrolled 9 times" in format_plans(fn, signal)


@pytest.mark.parametrize("exits_early", [False, True])
def test_pyramid_is_unrolled(exits_early):
    def halve(level):
        coarse = (level[::2] + level[1::2]) / 2
        outputs = [coarse, ((level[::2] - coarse) ** 2).sum()]
        return (outputs, until(coarse.shape[0] <= 256)) if exits_early else outputs

    levels, energies = scan(halve, None, [x, None], n_steps=99 if exits_early else 5)
    fn, signal = compile_function([x], [levels[-1], energies]), RNG.normal(size=8192)
    level, expected = signal, []
    for _ in range(5):
        expected.append((((level[::2] - level[1::2]) / 2) ** 2).sum())
        level = (level[::2] + level[1::2]) / 2
    assert_same(fn(signal), [level, np.array(expected)])
    assert "unrolled 5 times" in format_plans(fn, signal)


def test_unrolled_loop_is_not_specialized_on_offset():
    step = lambda t, total: total + pt.sort(x[k : k + 2][0] + x[: 4**t])[-1]
    fn = compile_function([x, k], scan(step, pt.arange(6), pt.zeros((), "float64"))[-1])
    values = np.arange(3000.0)
    assert "unrolled" in format_plans(fn, values, 1)
    assert fn(values, 1) == 1365
    with record_compilations() as compilations:
        assert fn(values, 7) == 1365 + 6 * 6
    assert not compilations


def test_standalone_lowering_unrolls_unbounded_geometric_length():
    step = lambda t, total: total + (pt.arange(2**t) * x[: 2**t] ** 2).sum()
    total = scan(step, pt.arange(5), pt.zeros((), "float64"))[-1]
    standalone, values = compile_standalone([x], [total]), RNG.normal(size=16)
    counts = sum(np.arange(16) < 2**t for t in range(5))
    gradient = jax.jit(jax.grad(lambda x: standalone(x)[0]))(values)
    assert_same(gradient, 2 * counts * np.arange(16) * values)


def test_sparse_mask_gives_indices_in_order():
    fn = compile_function([X], pt.nonzero(X))
    for count in (60, 0, 1, 33, 64):
        flat = np.zeros(7 * 193)
        # Full and empty words, and the first and the last element.
        flat[np.r_[0, 1350, 32:64, RNG.permutation(1351)][:count]] = 1
        assert_same(fn(flat.reshape(7, 193)), np.nonzero(flat.reshape(7, 193)))
