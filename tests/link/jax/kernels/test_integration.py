import gc
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pytensor
import pytensor.tensor as pt
from pytensor.link.jax import explain
from pytensor.link.jax.kernels import cuda, host, probe
from pytensor.link.jax.kernels.primitive import call_loop
from pytensor.scan.utils import until
from tests.link.jax.helpers import compile_standalone, get_program, trace_parts
from tests.link.jax.kernels.helpers import (
    PLATFORM,
    assemble_ptx,
    assert_trees_match,
    count_calls,
    emit_function,
    force_kernels,
)


needs_cpu = pytest.mark.skipif(PLATFORM != "cpu", reason="tests the host target")
OBSERVATIONS = np.random.default_rng(0).normal(size=400)
TRANSITION = np.eye(6) * 0.6 + 0.05


def scan(*args, **kwargs):
    return pytensor.scan(*args, return_updates=False, **kwargs)


def build_filter(observations=OBSERVATIONS):
    def step(y, mean, P, F):
        mean, P = F @ mean, F @ P @ F.T + np.eye(6)
        variance, residual = P[0, 0] + 1, y - mean[0]
        gain = P[:, 0] / variance
        term = pt.log(variance) + residual**2 / variance
        return mean + gain * residual, P - pt.outer(gain, P[0]), term

    F = pt.tensor(shape=(6, 6))
    states = [pt.zeros(6), pt.eye(6), None]
    return [F], [scan(step, pt.as_tensor(observations), states, F)[2].sum()]


def count_function_calls(fn, *args):
    return count_calls("".join(x.lower().as_text() for x in trace_parts(fn, *args)))


def lower_text(function, *args, platform=PLATFORM):
    return (
        jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    )


def run_recurrence(x, mark=call_loop):
    step = lambda level, row: (jnp.sin(level * x[0] + row), level * row)
    level, terms = mark(lambda: lax.scan(step, x[1], x), len(x))
    return level + terms.sum()


def count_halvings(x, limit, mark=call_loop):
    step = lambda state: (state[0] / 2, state[1] + 1)
    return mark(lambda: lax.while_loop(lambda s: s[0].sum() > limit, step, (x, 0)), 50)


def skip_marker(run_loop, max_trip_count):
    return run_loop()


TRANSFORMATIONS = {
    "grad": jax.grad,
    "vmap_of_grad": lambda f: lambda x: jax.vmap(jax.grad(f), 1)(jnp.outer(x, x[:3])),
    "jvp": lambda f: lambda x: jax.jvp(f, [x], [x]),
    "hessian": jax.hessian,
    "grad_of_grad": lambda f: jax.grad(lambda x: jax.grad(f)(x) @ x),
    "grad_of_vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(jnp.outer(x, x)).sum()),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "pmap": lambda f: lambda x: jax.pmap(jax.grad(f))(x[None]),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.filterwarnings("ignore:The jitted function")
def test_transformed_loop_is_kernel(name):
    transform, x = TRANSFORMATIONS[name], OBSERVATIONS[:5]
    with force_kernels():
        lowered = jax.jit(transform(lambda x: run_recurrence(x))).lower(x)
    kernel_count, loop_count = count_calls(lowered.as_text())
    assert kernel_count and not loop_count
    expected = jax.jit(transform(lambda x: run_recurrence(x, skip_marker)))(x)
    assert_trees_match(lowered.compile()(x), expected)


def test_nested_batches_run_own_trip_counts():
    def map_twice(mark):
        inner = jax.vmap(lambda x, limit: count_halvings(x, limit, mark), (0, None))
        return jax.jit(jax.vmap(inner, (None, 0)))

    arguments = (
        np.exp(OBSERVATIONS[:210].reshape(3, 70) * 3),
        np.array([0.1, 1e9, 5, 40]),
    )
    with force_kernels():
        lowered = map_twice(call_loop).lower(*arguments)
    assert count_calls(lowered.as_text()) == (1, 0)
    assert_trees_match(
        lowered.compile()(*arguments), map_twice(skip_marker)(*arguments)
    )


def test_input_that_is_both_carry_and_invariant_is_not_overwritten():
    def reverse_table(table, mark):
        step = lambda t, k: (t.at[k].set(table[99 - k]), None)
        return mark(lambda: lax.scan(step, table + 0, jnp.arange(100))[0], 100)

    with force_kernels():
        result = jax.jit(lambda x: reverse_table(x * 2, call_loop))(OBSERVATIONS[:100])
    np.testing.assert_array_equal(result, OBSERVATIONS[99::-1] * 2)


def test_table_update_costs_only_its_cells():
    def update_table(table):
        def step(t, k):
            write = lambda t: t.at[k + 1].set(t[k] + 1).at[k].add(t[k + 2])
            return lax.cond(k % 3 == 0, write, lambda t: t, t), t[k]

        return lax.scan(step, table, jnp.arange(10))

    kernels = [
        emit_function(update_table, [np.zeros(n)], "cpu")[0] for n in (100, 10**5)
    ]
    assert kernels[0].operation_count == kernels[1].operation_count
    assert kernels[1].aliases == {0: 0} and not kernels[1].scratch_bytes


def test_filter_is_kernel_unless_flag_is_off():
    inputs, outputs = build_filter()
    fn = pytensor.function(inputs, outputs, mode="JAX")
    assert count_function_calls(fn, TRANSITION) == (1, 0)
    with pytensor.config.change_flags(jax__loop_kernels=False):
        plain = pickle.loads(pickle.dumps(fn))
        assert count_function_calls(plain, TRANSITION) == (0, 1)
    assert_trees_match(fn(TRANSITION), plain(TRANSITION))


def test_wide_loop_stays_with_xla():
    W = pt.tensor(shape=(256, 256))
    function = compile_standalone(
        [W], [scan(lambda h: pt.tanh(W @ h), None, W, n_steps=50)[-1]]
    )
    for platform in ("cpu", "cuda"):
        assert count_calls(lower_text(function, np.eye(256), platform=platform)) == (
            0,
            1,
        )


def test_check_and_early_exit_in_kernel():
    table, start = pt.tensor(shape=(4,), dtype="int64"), pt.lscalar()
    chain = scan(
        lambda k: (table[k], until(pt.eq(table[k], 0))), None, start, n_steps=40
    )
    with force_kernels():
        fn = pytensor.function([table, start], chain, mode="JAX")
        assert count_function_calls(fn, [1, 3, 0, 2], 0) == (1, 0)
        assert fn([1, 3, 0, 2], 0).tolist() == [1, 3, 2, 0]
        with pytest.raises(IndexError) as error:
            fn([1, 7, 0, 2], 0)
    assert "table[k]" in "".join(error.value.__notes__)


@needs_cpu
def test_program_with_kernel_receives_donation():
    state = pytensor.shared(np.ones(100), shape=(100,))
    result = scan(lambda k, x: x[k].inc(x[k - 1] * x[k - 7]), pt.arange(3), state)[-1]
    with force_kernels():
        fn = pytensor.function([], [], updates={state: result}, mode="JAX")
        fn()
    assert state.get_value()[:4].tolist() == [2, 3, 4, 1]
    assert get_program(fn).executable.donated


def test_explain_names_unsupported_primitive(capsys):
    x = pt.tensor(shape=(5,))
    result = scan(lambda x: pt.sort(pt.sin(x * 9)), None, x, n_steps=40)[-1]
    explain(pytensor.function([x], result, mode="JAX"), np.ones(5))
    assert (
        "XLA loop: kernels do not support the primitive sort" in capsys.readouterr().out
    )


def test_export_uses_xla_loop():
    with force_kernels():
        exported = jax.export.export(jax.jit(lambda x: run_recurrence(x)))(OBSERVATIONS)
    assert count_calls(exported.mlir_module()) == (0, 1)


@needs_cpu
def test_kernel_is_freed_with_its_executable():
    gc.collect()
    before = set(host._kernels.values())
    with force_kernels():
        compiled = (
            jax.jit(lambda x: run_recurrence(x)).lower(OBSERVATIONS[:11]).compile()
        )
    [reference] = map(weakref.ref, set(host._kernels.values()) - before)
    gc.collect()
    assert np.isfinite(compiled(OBSERVATIONS[:11]))
    del compiled
    jax.clear_caches()
    gc.collect()
    assert reference() is None


@needs_cpu
def test_unknown_kernel_raises():
    call = jax.ffi.ffi_call(host.TARGET_NAME, jax.ShapeDtypeStruct((), "int32"))
    host._register_dispatcher()
    with pytest.raises(Exception, match="another process compiled"):
        call(digest=np.uint64(5), slot=np.uint64(5)).block_until_ready()


@pytest.mark.slow
def test_ffi_offsets_match_header(tmp_path):
    lines = ['#include "xla/ffi/api/c_api.h"']
    for name, offset in host.OFFSETS.items():
        structure, field = name.split(".", 1)
        lines.append(f"static_assert(offsetof({structure}, {field}) == {offset});")
    command = [
        "c++",
        "-std=c++17",
        "-fsyntax-only",
        "-I",
        jax.ffi.include_dir(),
        "-xc++",
        "-",
    ]
    subprocess.run(command, input="\n".join(lines).encode(), check=True)


_CACHED_PROGRAM = """
import sys, jax
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
sys.path.append(sys.argv[2])
from tests.link.jax.kernels.test_integration import *
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
x = np.float32(OBSERVATIONS[:8])
expected = jax.jit(lambda x: run_recurrence(x, skip_marker))(x)
with force_kernels():
    hits.clear()
    assert_trees_match(jax.jit(run_recurrence)(x), expected)
    print(any(hits), len(host._kernels))
    assert_trees_match(jax.pmap(run_recurrence)(np.stack([x, x]))[1], expected)
    mesh = jax.sharding.Mesh(jax.devices(), "d")
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("d")))
    assert count_calls(jax.jit(run_recurrence).lower(sharded).as_text()) == (0, 1)
"""


@pytest.mark.slow
def test_persistent_cache_and_several_devices(tmp_path):
    command = [
        sys.executable,
        "-P",
        "-c",
        _CACHED_PROGRAM,
        tmp_path,
        Path(__file__).parents[4],
    ]
    outputs = [subprocess.check_output(command, text=True).strip() for _ in range(2)]
    assert outputs == ["False 1", "True 1"]


@pytest.mark.slow
def test_probe_passes_and_assembles():
    probe.run_probe(PLATFORM)
    kernel, _ = probe.emit_probe("cuda")
    assert kernel.aliases and kernel.scratch_bytes
    assemble_ptx(kernel)


@pytest.mark.parametrize("failure", ["libdevice", "probe"])
def test_cuda_loop_stays_with_xla_after_failure(failure, monkeypatch):
    def raise_error(*args):
        raise RuntimeError(f"no {failure}")

    monkeypatch.setattr(
        cuda, "find_libdevice", raise_error if failure == "libdevice" else str
    )
    monkeypatch.setattr(probe, "backends", lambda: ["cuda"])
    monkeypatch.setattr(probe, "run_probe", raise_error)
    probe.is_cuda_usable.cache_clear()
    try:
        with pytest.warns(RuntimeWarning, match=f"stay with XLA: no {failure}"):
            text = lower_text(
                lambda x: run_recurrence(x), OBSERVATIONS, platform="cuda"
            )
    finally:
        probe.is_cuda_usable.cache_clear()
    assert count_calls(text) == (0, 1)


@pytest.mark.slow
def test_filter_gradient_has_no_xla_loop_on_cuda():
    assemble_ptx(emit_function(run_recurrence, [OBSERVATIONS], "cuda")[0])
    function = compile_standalone(*build_filter())
    gradient = jax.grad(lambda F: function(F)[0])
    assert count_calls(lower_text(gradient, TRANSITION, platform="cuda")) == (2, 0)


def test_output_reduced_over_batch_is_not_computed_per_instance():
    is_any = jax.custom_batching.custom_vmap(lambda x: x)
    is_any.def_vmap(lambda size, batched, x: (x.any(), False))

    def count_steps(limit):
        return call_loop(
            lambda: lax.while_loop(lambda k: is_any(k < limit), lambda k: k + 1, 0), 9
        )

    with force_kernels():
        assert jax.jit(jax.vmap(count_steps))(np.array([2, 7, 4])).tolist() == [7, 7, 7]
