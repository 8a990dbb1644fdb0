import ctypes
import mmap
import sys

import jax
import numpy as np
import pytest
from jax import lax

from pytensor.link.jax.kernels import host
from pytensor.link.jax.kernels.custom_call import kernel_call
from pytensor.link.jax.kernels.frame import RULES
from pytensor.link.jax.kernels.program import UnsupportedError, convert_jaxpr
from tests.link.jax.kernels.helpers import (
    PLATFORM,
    assemble_ptx,
    assert_trees_match,
    compare_kernel,
    emit_function,
)
from tests.link.jax.kernels.programs import PROGRAMS


QUICK = {"exact-int8", "read_after_update", "update_in_branches"}


def mark_slow_except(quick):
    marks = lambda name: [] if name in quick else [pytest.mark.slow]
    return [pytest.param(name, marks=marks(name)) for name in PROGRAMS]


@pytest.mark.parametrize("name", mark_slow_except(QUICK))
def test_kernel_matches_xla(name):
    function, arguments = PROGRAMS[name]
    compare_kernel(function, *arguments, checks_signs=name.startswith("exact"))


@pytest.mark.parametrize("name", mark_slow_except({"update_in_branches"}))
def test_kernel_assembles_for_cuda(name):
    assert ".entry" in assemble_ptx(emit_function(*PROGRAMS[name], "cuda")[0])


def allocate_guarded(array, is_at_end):
    """Return a copy of `array` that ends, or starts, at an inaccessible page."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), "uint8")
    for offset in (0, mmap.PAGESIZE + size):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (size - array.nbytes) * is_at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.skipif(sys.platform == "win32", reason="requires mprotect")
@pytest.mark.parametrize("name", mark_slow_except({"fill_table"}))
def test_kernel_stays_between_guard_pages(name):
    function, arguments = PROGRAMS[name]
    kernel, jaxpr = emit_function(function, arguments, "cpu")
    kernel.function.linkage = ""
    engine, address = host.compile_function(str(kernel.function.module), "run_instance")
    run_instance = ctypes.CFUNCTYPE(
        None, *[ctypes.c_void_p] * len(kernel.function.args)
    )
    inputs = [*map(np.asarray, [*arguments, *kernel.constants])]
    outputs = [np.zeros(x.shape, x.dtype) for x in jaxpr.out_avals]
    for input_index, output_index in kernel.aliases.items():
        outputs[output_index] = inputs[input_index]
    arrays, results = [*inputs, *outputs, np.zeros(kernel.scratch_bytes, "uint8")], []
    for is_at_end in (False, True):
        guarded = [allocate_guarded(x, is_at_end) for x in arrays]
        run_instance(address)(0, *(x.ctypes.data for x in guarded))
        assert_trees_match(guarded[: len(inputs)], inputs)
        results.append(guarded[len(inputs) : -1])
    engine.close()
    assert_trees_match(*results)


@pytest.mark.slow
def test_programs_cover_every_primitive():
    jaxprs = [jax.make_jaxpr(f)(*arguments) for f, arguments in PROGRAMS.values()]
    blocks = [convert_jaxpr(jaxpr, "cpu", 1) for jaxpr in jaxprs]
    covered = {node.name.replace("-", "_") for x in blocks for node in x.walk_nodes()}
    missing = {name.replace("-", "_") for name in RULES} - covered
    # The elements of an uninitialized array cannot be compared.
    assert missing == {"empty", "empty2"}


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: lax.sort(x), "primitive sort"),
        (lambda x: x.astype("float16"), "type float16"),
        (lambda x: x * 1j, "type complex128"),
        (lambda x: x.at[np.array([0, 2])].apply(lax.sin), "custom function"),
    ],
)
def test_emitter_rejects_unsupported_equation(function, message):
    with pytest.raises(UnsupportedError, match=message):
        emit_function(function, [np.ones(3)], "cpu")


def test_vector_math_is_accurate_to_few_ulps():
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.normal(size=3000) * scale for scale in (1e-9, 1, 5, 150)])
    x = np.append(x, [709.78, -708.3])
    function = lambda x, y: [lax.exp(x), lax.tanh(x), lax.log(y)]
    kernel, jaxpr = emit_function(function, [x, x], PLATFORM)
    call = lambda *x: kernel_call.bind(*x, kernel=kernel, avals=(*jaxpr.out_avals,))
    expected = np.exp(x), np.tanh(x), np.log(np.exp(x))
    for actual, reference in zip(jax.jit(call)(x, expected[0]), expected, strict=True):
        np.testing.assert_array_max_ulp(np.asarray(actual), reference, 4)
