"""Capacities for host and device lengths, and the errors for unbounded ones."""

import gc
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pytest

import pytensor
import pytensor.tensor as pt
from pytensor.link.jax import explain
from pytensor.link.jax.cost_model.runtime import MIN_CALLS_BEFORE_RECOMPILE
from pytensor.scan import until
from pytensor.tensor.signal import convolve1d
from tests.link.jax.helpers import (
    compare_with_reference,
    compile_function,
    compile_standalone,
    get_program,
    record_compilations,
    scan,
)


def make_device_integer(t):
    return pt.floor(t).astype("int64")


def test_importing_pytensor_does_not_import_jax():
    code = (
        "import sys, pytensor.tensor, pytensor.link.jax; sys.exit('jax' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-P", "-c", code]).returncode == 0


def test_device_length_overflow_reruns_and_updates_once():
    t, calls = pt.dscalar("t"), pytensor.shared(0)
    fn = compile_function(
        [t], pt.arange(make_device_integer(t)), updates={calls: calls + 1}
    )
    for n in (3, 500, 0, 70_000, 9):
        assert np.array_equal(fn(n + 0.5), np.arange(n))
    assert calls.get_value() == 5


def test_speculated_capacity_shrinks_after_short_lengths():
    t = pt.dscalar("t")
    fn = compile_function([t], pt.arange(make_device_integer(t)).sum())
    fn(2e6)
    for _ in range(MIN_CALLS_BEFORE_RECOMPILE + 1):
        assert fn(5.0) == 10
    assert [r.choice.capacity for r in get_program(fn, 5.0).trace_info.requests] == [8]


def test_loose_bound_allocates_no_memory():
    x = pt.dvector("x")
    positive = x[x > 0]
    data = np.zeros(300_000)
    data[[5, 77, 1234]] = 1, 2, 3
    compare_with_reference(
        [x], [(positive[:, None, None] * positive[:, None] * positive).sum(0)], [data]
    )


@pytest.mark.parametrize(
    "size",
    [lambda t, n: n, lambda t, n: make_device_integer(t)],
    ids=["host", "device"],
)
def test_huge_size_raises_and_next_call_succeeds(size):
    t, n = pt.dscalar("t"), pt.lscalar("n")
    fn = compile_function([t, n], pt.ones((size(t, n),) * 2).cumsum(0))
    with pytest.raises(MemoryError, match="Unable to allocate"):
        fn(1e7, 10**7)
    assert fn(2.0, 2).tolist() == [[1, 1], [2, 2]]


def test_standalone_error_has_source_location_and_hint():
    n = pt.lscalar("n")
    unbounded = pt.arange(n) ** 2.0
    with pytest.raises(
        NotImplementedError, match=r"(?s)ARange.*test_lengths.py.*specify_range"
    ):
        jax.jit(compile_standalone([n], [unbounded.sum()]))(4)
    bounded = pt.arange(pt.specify_range(n, 0, 9)) ** 2.0
    fn = jax.jit(compile_standalone([n], [bounded.sum()]))
    assert fn(4)[0] == 14
    with pytest.raises(Exception, match="specify_range: a value is outside"):
        jax.block_until_ready(fn(10))
    with pytest.raises(NotImplementedError, match="run-time shape"):
        jax.jit(compile_standalone([n], [bounded]))(4)


def test_jit_fn_is_plain_jit_of_graph():
    x, n, w = pt.dvector("x"), pt.lscalar("n"), pytensor.shared(2.0)
    jit_fn = compile_function([x, n], (w * x[:n]).sum()).vm.jit_fn
    assert jit_fn(np.arange(4.0), 3, 5.0) == (15,)
    assert jax.grad(lambda x: jit_fn._fun(x, 3, 5.0)[0])(np.ones(4)).tolist() == [
        5,
        5,
        5,
        0,
    ]


def test_repeated_calls_leak_no_memory():
    (a, b), total = pt.lscalars("a", "b"), pytensor.shared(0.0)
    part = pytensor.shared(np.arange(100.0))[a:b]
    fn = compile_function([a, b], part, updates={total: total + part.sum()})

    def measure_memory(call_count):
        for k in range(call_count):
            fn(k % 7, 7 + k % 90)
        gc.collect()
        return len(jax.live_arrays()), tracemalloc.get_traced_memory()[0]

    measure_memory(700)
    tracemalloc.start()
    with record_compilations() as compilations:
        (arrays, memory), (more_arrays, more_memory) = (
            measure_memory(700),
            measure_memory(2000),
        )
    tracemalloc.stop()
    assert (compilations, more_arrays) == ([], arrays)
    assert more_memory - memory < 20_000


def test_explain_reports_capacities_loops_and_guards(capsys):
    x, n, k = pt.dvector("x"), pt.lscalar("n"), pytensor.shared(0)
    prefixes = scan(lambda t, x: x[:t].sum(), [pt.arange(4)], None, [x])
    outputs = [x[:n].mean(), x[x > 0], prefixes, x[make_device_integer(x[0])]]
    fn = compile_function([x, n], outputs, updates={k: k + 1})
    explain(fn, np.r_[np.ones(48), np.zeros(1952)], 12)
    text = " ".join(capsys.readouterr().out.split())
    assert "test_lengths.py, line" in text
    assert "capacity: 16 (computed on the host); 25% padding at length 12" in text
    assert (
        "capacity: 64 (speculated, and grown on overflow); 25% padding at length 48"
        in text
    )
    assert "capacity: 3 (bounded by the graph); 50% padding" in text
    assert "one loop" in text
    assert "IndexError" in text
    assert "leaves 0..16" in text
    assert k.get_value() == 0
    with pytest.raises(TypeError, match='mode="JAX"'):
        explain(compile_function([n], n + 1, mode="FAST_COMPILE"), 1)


@pytest.mark.parametrize("kernel_ndim", [1, 2])
def test_batched_convolution_confines_nan_to_its_row(kernel_ndim):
    x, n = pt.dmatrix("x"), pt.lscalar("n")
    kernel = x[0, :2] if kernel_ndim == 1 else x[:, :2]
    data = np.arange(20.0).reshape(5, 4)
    data[[2, 4], 3] = np.nan
    outputs = [convolve1d(x[:, :n], kernel)[:n], convolve1d(x, kernel)]
    compare_with_reference([x, n], outputs, (data, 3), (data, 4))


def test_batched_product_accepts_empty_slice():
    x, w, n = pt.dtensor3("x"), pt.dvector("w"), pt.lscalar("n")
    calls = [(np.ones((2, 3, 4)), np.arange(4.0), k) for k in (0, 3)]
    compare_with_reference([x, w, n], [x[..., :n] @ w[:n]], *calls)


def test_usually_full_length_is_specialized():
    data, k = np.arange(8050.0), pytensor.shared(0)
    batch = pytensor.shared(data)[k * 200 : (k + 1) * 200]
    fn = compile_function([], batch.mean(), updates={k: (k + 1) % 41})
    with record_compilations() as compilations:
        means = [fn() for _ in range(15 * 41 + 35)]
    assert means == [data[j % 41 * 200 :][:200].mean() for j in range(len(means))]
    assert len(compilations) <= 3
    assert get_program(fn).trace_info.requests[0].choice.length == 200


def test_standalone_bounds_propagate_through_floats_and_reshapes():
    x, n = pt.dvector("x"), pt.lscalar("n")
    k = pt.specify_range(n, 1, 8)
    outputs = [
        pt.ones_like(pt.arange(1, k, 3)).cumsum().sum(),
        pt.arange((0.7 * k).astype("int64")).sum(),
        x.reshape((n, -1)).max(0).sum(),
    ]
    fn = jax.jit(compile_standalone([x, n], outputs))
    assert [[*map(float, fn(np.arange(8.0), v))] for v in (2, 8)] == [
        [1, 0, 22],
        [6, 10, 7],
    ]


@pytest.mark.slow
def test_too_many_exact_shapes_warn_and_run_on_host():
    M = pt.dmatrix("M")
    step = lambda k, M: abs(pt.linalg.eig(M[:k, :k])[0]).max()
    norms = pytensor.scan(step, [pt.arange(1, 100)], None, [M], return_updates=False)
    with pytest.warns(match=r"(?s)Eig.*step = lambda.*specify_range"):
        actual = compile_function([M], norms[1:])(np.diag(np.arange(100.0)))
    np.testing.assert_allclose(actual, np.arange(1, 99))


def test_oversized_scan_output_raises_memory_error():
    t = pt.dscalar("t")
    trace = scan(lambda s: s + 1, None, [t], n_steps=10**14)
    with pytest.raises(MemoryError, match="Unable to allocate"):
        compile_function([t], trace)(0.0)
    trace = scan(lambda s: (s + 1, until(s > 3)), None, [t], n_steps=10**14)
    assert compile_function([t], trace)(0.0).tolist() == [1, 2, 3, 4, 5]
