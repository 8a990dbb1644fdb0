"""Checking once, against XLA, that kernels work on this process's GPU.

The custom call for PTX is not a stable interface, and the driver's compiler is not ours.
"""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.backend import backends

from pytensor.link.jax.kernels import cuda
from pytensor.link.jax.kernels.custom_call import kernel_call
from pytensor.link.jax.kernels.emitter import Kernel, emit_kernel
from pytensor.link.jax.kernels.instances import BatchAxis
from pytensor.link.jax.kernels.program import convert_jaxpr


#: More than one block of threads, and not a multiple of one.
_INSTANCE_COUNT = 35
_REAL_FUNCTIONS = """
    exp exp2 expm1 log log1p sin cos tan asin acos atan sinh cosh tanh atanh asinh cbrt erf erfc
    lgamma digamma sqrt rsqrt logistic floor ceil round abs sign neg square is_finite
""".split()
_BINARY_FUNCTIONS = "add sub mul div rem max min lt le eq ne".split()
_BIT_FUNCTIONS = """
    bitwise_and bitwise_or bitwise_xor shift_left shift_right_logical shift_right_arithmetic
""".split()


def _apply_scalar_functions(x: jax.Array, k: jax.Array) -> list[jax.Array]:
    results = []
    for dtype in ("float32", "float64"):
        a, b = x.astype(dtype), (x + 1.25).astype(dtype)
        values = [getattr(lax, name)(a) for name in _REAL_FUNCTIONS]
        values += [getattr(lax, f)(a, b) for f in [*_BINARY_FUNCTIONS, "pow", "atan2"]]
        values += [
            lax.acosh(b),
            jnp.round(a),
            (a * 1e30).astype("int32"),
            b.astype("uint8"),
        ]
        results.append(jnp.stack([value.astype(dtype) for value in values]))
    for dtype in ("int8", "uint32", "int64"):
        a, b = (k * 37 - 99).astype(dtype), (k - 2).astype(dtype)
        values = [getattr(lax, f)(a, b) for f in [*_BINARY_FUNCTIONS, *_BIT_FUNCTIONS]]
        values += [lax.clz(a), lax.population_count(a), ~a, (a / 3).astype(dtype)]
        results.append(jnp.stack([value.astype(dtype) for value in values]))
    return results


def _run_instance(table: jax.Array, x: jax.Array, k: jax.Array) -> list[jax.Array]:
    """Use every kind of instruction, a buffer that is updated in place, and scratch memory."""

    def update_table(table: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
        indices = jnp.arange(3) * k * 20
        table = table.at[indices].add(table.at[indices + 1].get(mode="clip") * value)
        matrix = lax.dynamic_slice_in_dim(table, k * 9, 4).reshape(2, 2)
        return table, lax.cond(value > 0.5, lambda: matrix @ matrix, lambda: matrix.T)

    table, rows = lax.scan(update_table, table, x * jnp.arange(1.0, 4.0))
    count = lax.while_loop(lambda n: n * n < k, lambda n: n + 1, k * 0)
    sums = jnp.cumsum(table)
    reductions = [sums.sum(), sums.max(), sums.argmin(), jnp.searchsorted(sums, x)]
    return [table, rows, count, *reductions, *_apply_scalar_functions(x, k)]


def emit_probe(platform: str) -> tuple[Kernel, list[Any]]:
    """Return the kernel of the probe, and its arguments."""
    k = np.arange(_INSTANCE_COUNT)
    arguments = [np.cos(np.outer(k + 1, np.arange(600))), (k + 0.3) / 37, k]
    jaxpr = jax.make_jaxpr(_run_instance)(*(x[0] for x in arguments))
    axis = BatchAxis(len(k), (True,) * len(arguments), (True,) * len(jaxpr.outvars))
    return emit_kernel(convert_jaxpr(jaxpr, platform, 1), [axis], platform), arguments


def run_probe(platform: str) -> None:
    """Raise unless the probe's kernel gives XLA's results on `platform`."""
    with jax.enable_x64(), jax.default_device(jax.local_devices(backend=platform)[0]):
        kernel, arguments = emit_probe(platform)
        expected = jax.jit(jax.vmap(_run_instance))(*arguments)
        avals = tuple(map(jax.typeof, expected))
        call_kernel = lambda *x: kernel_call.bind(*x, kernel=kernel, avals=avals)
        for actual, reference in zip(
            jax.jit(call_kernel)(*arguments), expected, strict=True
        ):
            tolerance = {"float32": 1e-4, "float64": 1e-9}.get(actual.dtype.name, 0)
            np.testing.assert_allclose(actual, reference, tolerance, tolerance)


@cache
def is_cuda_usable() -> bool:
    """Return whether CUDA kernels may be used, and warn with the cause if not."""
    try:
        cuda.find_libdevice()
        # Without a GPU, the program is only being inspected.
        if "cuda" in backends():
            # A new thread is outside the caller's trace, mesh and settings.
            with ThreadPoolExecutor(1) as executor:
                executor.submit(run_probe, "cuda").result()
    except Exception as error:
        message = f"CUDA loop kernels are off, so loops stay with XLA: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True
