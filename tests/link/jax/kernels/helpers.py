"""Running JAX functions as kernels, whatever they cost."""

import subprocess
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import jax
import numpy as np
import pytest

from pytensor.link.jax.cost_model import kernels as thresholds
from pytensor.link.jax.kernels import cuda, host
from pytensor.link.jax.kernels.custom_call import kernel_call
from pytensor.link.jax.kernels.emitter import emit_kernel
from pytensor.link.jax.kernels.program import convert_jaxpr


PLATFORM = "cuda" if jax.default_backend() == "gpu" else "cpu"


@contextmanager
def force_kernels():
    """Compile every supported loop that is traced and lowered in the block to a kernel."""
    overrides = dict(min_saved_time=-np.inf, min_speedup=0, min_iteration_count=0)
    forced = {k: replace(x, **overrides) for k, x in thresholds.PLATFORM_COSTS.items()}
    with patch.dict(thresholds.PLATFORM_COSTS, forced):
        yield


def count_calls(text):
    """Return the numbers of kernels and of XLA loops in the StableHLO `text`."""
    kernel_count = text.count(host.TARGET_NAME) + text.count(cuda.TARGET_NAME)
    return kernel_count, text.count("stablehlo.while")


def assemble_ptx(kernel):
    """Compile the CUDA `kernel` to machine code, and return its PTX."""
    try:
        toolkit = cuda.find_libdevice().parents[2]
    except FileNotFoundError as error:
        pytest.skip(str(error))
    _, ptx = cuda.compile_ptx(kernel)
    command = [toolkit / "bin/ptxas", "-O0", "-arch=sm_90", "-o", "/dev/null", "-"]
    subprocess.run(command, input=ptx.encode(), check=True)
    assert ".extern" not in ptx
    return ptx


def emit_function(function, arguments, platform):
    jaxpr = jax.make_jaxpr(function)(*arguments)
    return emit_kernel(convert_jaxpr(jaxpr, platform, 1), [], platform), jaxpr


def assert_trees_match(actual, expected, checks_signs=False):
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for index, (a, b) in enumerate(pairs):
        a, b, message = np.asarray(a), np.asarray(b), f"output {index}"
        if a.dtype.kind != "f":
            np.testing.assert_array_equal(a, b, message, strict=True)
            continue
        tolerance = 2e-5 if a.dtype == "float32" else 1e-11
        np.testing.assert_allclose(
            a, b, tolerance, tolerance, err_msg=message, strict=True
        )
        if checks_signs:
            signs = [np.signbit(x[(a == 0) & (b == 0)]) for x in (a, b)]
            np.testing.assert_array_equal(*signs, message)


def compare_kernel(function, *arguments, checks_signs=False):
    """Compare all of `function`, as one kernel, with XLA. Return the kernel."""
    kernel, jaxpr = emit_function(function, arguments, PLATFORM)
    avals = tuple(jaxpr.out_avals)
    actual = jax.jit(lambda *x: kernel_call.bind(*x, kernel=kernel, avals=avals))(
        *arguments
    )
    assert_trees_match(actual, jax.jit(function)(*arguments), checks_signs)
    return kernel
