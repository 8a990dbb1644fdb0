"""The values, gradients and memory of Scans under the default thresholds."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import scipy.linalg

import pytensor.tensor as pt
from pytensor.link.jax.cost_model import costs
from pytensor.link.jax.loops.plans import Blocked, Segmented
from pytensor.scan import until
from tests.link.jax.helpers import (
    assert_same,
    compare_with_reference,
    compile_function,
    compile_standalone,
    count_equations,
    get_program,
    scan,
)
from tests.link.jax.lowerings import LOWERINGS, get_loop_plan


pytestmark = pytest.mark.usefixtures("quick_compilation")


rng = np.random.default_rng(0)


def build_cholesky(A):
    def run_step(j, L, A):
        v = A[j:, j] - L[j:, :j] @ L[j, :j]
        return L[j:, j].set(v / pt.sqrt(v[0]))

    return scan(run_step, pt.arange(A.shape[0]), pt.zeros_like(A), A)[-1]


def make_spd_matrix(n):
    m = np.random.default_rng(n).normal(size=(n, n))
    return m @ m.T + n * np.eye(n)


def test_cholesky_matches_scipy():
    A = pt.dmatrix("A")
    assert_same(
        [compile_function([A], build_cholesky(A))(make_spd_matrix(1000))],
        [scipy.linalg.cholesky(make_spd_matrix(1000), lower=True)],
    )


def test_cholesky_gradient_matches_cholesky_op():
    A, weights = pt.dmatrix("A"), rng.normal(size=(50, 50))
    grads = [
        pt.grad((f(A) * weights).sum(), A) for f in (build_cholesky, pt.linalg.cholesky)
    ]
    actual, expected = (
        g + g.T for g in compile_function([A], grads)(make_spd_matrix(50))
    )
    assert_same([actual], [np.asarray(expected)])


def test_program_size_is_independent_of_trip_count():
    A = pt.dmatrix("A")
    fn = compile_standalone([A], [build_cholesky(A)])
    small, large = (
        jax.make_jaxpr(fn)(jax.ShapeDtypeStruct((n, n), "float64"))
        for n in (100, 10_000)
    )
    assert count_equations(large) <= 1.05 * count_equations(small)


def test_loop_keeps_only_final_state_without_copies():
    A = pt.dmatrix("A")
    lowered = jax.jit(compile_standalone([A], [build_cholesky(A)])).lower(
        jax.ShapeDtypeStruct((400, 400), "float64")
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 4 * 400 * 400 * 8


@pytest.mark.slow
def test_gradient_does_not_stack_matrix_state():
    A, n = pt.dmatrix("A"), 200
    fn = compile_function([A], pt.grad(pt.sin(build_cholesky(A)).sum(), A))
    program = get_program(fn, make_spd_matrix(n))
    memory = (
        program.executable.compute.lower(make_spd_matrix(n)).compile().memory_analysis()
    )
    assert memory.temp_size_in_bytes < 10 * n * n * 8


def test_loop_is_specialized_once_compilation_is_amortized(monkeypatch):
    slow_device = replace(LOWERINGS["fixed"], work_per_second=1e6)
    monkeypatch.setattr(costs, "get_device_costs", lambda: slow_device)
    A, n = pt.dmatrix("A"), pt.lscalar("n")
    fn, matrix = (
        compile_function([A, n], build_cholesky(A[:n, :n])),
        make_spd_matrix(20),
    )
    for size in (*range(9, 16), *[12] * 100):
        expected = scipy.linalg.cholesky(matrix[:size, :size], lower=True)
        assert_same([fn(matrix, size)], [expected])
    assert isinstance(get_loop_plan(fn, matrix, 12), Blocked)
    [programs] = fn.vm.program_caches.values()
    assert len(programs.programs) == 2


def test_segmentation_allows_inactive_out_of_bounds_iterations(monkeypatch):
    monkeypatch.setattr(costs, "get_device_costs", lambda: LOWERINGS["segmented"])
    x, n = pt.dvector("x"), pt.lscalar("n")
    out = scan(lambda t, x: x[t] * x[t:].sum(), pt.arange(n), None, x)
    fn = compare_with_reference([x, n], [out], (np.arange(9.0), 9))
    assert isinstance(get_loop_plan(fn, np.arange(9.0), 9), Segmented)
    with pytest.raises(IndexError):
        fn(np.arange(9.0), 10)


def test_while_scan_exits_before_its_limit():
    a = pt.dscalar("a")
    halves = scan(lambda x: (x / 2, until(x < 1)), None, [a], n_steps=10**15)
    assert compile_function([a], halves[-1])(40.0) == 40 / 128


def test_while_scan_returns_rows_and_gradients():
    a = pt.dscalar("a")
    trace = scan(lambda x, a: (x * a, until(x > 9)), None, [a], [a], n_steps=20)
    compare_with_reference(
        [a], [trace, trace[-2:], pt.grad(trace.sum(), a)], [2.0], [10.0], [1.01]
    )
    fn = compile_standalone([a], [trace.sum()])
    assert jax.vmap(jax.grad(lambda a: fn(a)[0]))(np.array([10.0, 4.0])).tolist() == [
        20,
        56,
    ]


def test_scan_accepts_runtime_trip_count():
    x, n = pt.dmatrix("x"), pt.lscalar("n")
    states, squares = scan(
        lambda row, a, b: (a + b + row, row**2),
        [x[:n]],
        [{"initial": x[:2], "taps": [-2, -1]}, None],
    )
    data = rng.normal(size=(12, 2))
    compare_with_reference(
        [x, n],
        [states, squares.sum(), states[-3:]],
        *((data, k) for k in (0, 1, 5, 12)),
    )


def test_state_may_grow_in_every_iteration():
    x, n = pt.dvector("x"), pt.lscalar("n")
    grown = scan(
        lambda s: pt.concatenate([s, s[-2:].sum(keepdims=True)]), None, [x], n_steps=n
    )[-1]
    fn = compile_function([x, n], grown)
    assert fn([1.0, 1.0], 5).tolist() == [1, 1, 2, 3, 5, 8, 13]
    assert fn([0.0, 0.0], 2000).shape == (2002,)
    doubled = scan(lambda s: pt.concatenate([s, s + 1]), None, [x], n_steps=n)[-1]
    assert compile_function([x, n], doubled)([0.0], 9).tolist() == [
        k.bit_count() for k in range(512)
    ]


def test_induction_variable_is_bounded():
    x, sizes = pt.dvector("x"), np.array([2, 0, 3, 1])

    def run_step(size, offset, x):
        return offset + size, x[offset : offset + size] @ pt.arange(size) + pt.arange(
            offset
        ).sum()

    _, sums = scan(run_step, [sizes], [pt.as_tensor(0, dtype="int64"), None], [x])
    expected = compare_with_reference([x], [sums], [np.arange(6.0)])(np.arange(6.0))
    assert_same(
        jax.jit(compile_standalone([x], [sums]))(np.arange(6.0)),
        [*map(np.asarray, expected)],
    )


def test_slice_capacity_is_computed_from_arguments():
    x, ends = pt.dvector("x"), pt.lvector("ends")
    sums = scan(lambda a, b, x: x[a:b].sum(), [ends[:-1], ends[1:]], None, [x])
    calls = [(rng.normal(size=5000), np.array(e)) for e in ([0, 20, 23], [0, 9, 700])]
    fn = compare_with_reference([x, ends], [sums], *calls)
    assert {
        r.choice.capacity for r in get_program(fn, *calls[1]).trace_info.requests
    } == {1024}


def test_scan_rejects_rows_of_different_lengths():
    x = pt.dvector("x")
    with pytest.raises(ValueError, match="differ in shape"):
        compile_function([x], scan(lambda t, x: x[:t], [pt.arange(2, 4)], None, [x]))(
            np.ones(5)
        )


@pytest.mark.parametrize("outer", ["FAST_COMPILE", "CVM"])
def test_jax_body_runs_in_scan_of_another_backend(outer):
    x = pt.dvector("x")
    run_step = lambda t, total, x: (total * x[0] + x[:t].sum(), x[t] ** 2)
    graphs = []
    for mode in ("JAX", None):
        totals, squares = scan(run_step, [pt.arange(3)], [x[0], None], [x], mode=mode)
        graphs.append([totals, squares])
    actual = compile_function([x], graphs[0], outer)(np.arange(2.0, 5.0))
    assert_same(
        actual, compile_function([x], graphs[1], "FAST_COMPILE")(np.arange(2.0, 5.0))
    )
