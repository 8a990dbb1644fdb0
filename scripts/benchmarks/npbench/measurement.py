"""One measurement of one program. As a script, it takes and prints JSON."""

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import pytensor
import pytensor.tensor as pt
from benchmarks.harness import (
    Result,
    Tensor,
    TimedCall,
    bind_jitted_function,
    time_call,
    time_later_calls,
)
from benchmarks.npbench.programs import PROGRAMS, Kernel
from pytensor.compile.mode import JAX
from pytensor.graph import FunctionGraph
from pytensor.link.jax.dispatch import jax_funcify


#: The most seconds by which building and first calling may exceed NPBench's first call.
MAX_EXTRA_FIRST_SECONDS = 5
#: The largest ratio of a gradient's time to the value's.
MAX_GRADIENT_RATIO = 10
#: The largest ratio between the times of the two gradients.
MAX_GRADIENT_DISPARITY = 1.5
TOLERANCES = {"float32": 1e-4, "float64": 1e-6, "complex128": 1e-6}


def assert_close(actual: Any, expected: Any, tolerance_factor: float = 1) -> None:
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        b = np.asarray(b)
        tolerance = TOLERANCES.get(str(b.dtype), 0) * tolerance_factor
        np.testing.assert_allclose(a, b, tolerance, tolerance * np.nanmax(abs(b)))


def measure_value(kernel: Kernel, mode: str) -> Result:
    """Time the program beside NPBench's JAX, after checking it against NPBench's NumPy."""
    program, baseline = PROGRAMS[kernel.name], kernel.bind_jax_version()
    arguments, start = kernel.convert_arrays(pytensor.shared), time.perf_counter()
    candidate = pytensor.function([], program.build(*arguments), mode=mode)
    build_seconds = time.perf_counter() - start
    first_seconds, actual = time_call(candidate)
    first = {"ours": build_seconds + first_seconds, "NPBench": time_call(baseline)[0]}
    assert_close(actual, kernel.compute_expected())
    later = time_later_calls({"ours": candidate, "NPBench": baseline})
    ratio, extra = later["NPBench"] / later["ours"], first["ours"] - first["NPBench"]
    return {
        "first": first,
        "later": later,
        "npbench_ratio": ratio,
        "summary": f"{ratio:.2f}x the speed of NPBench (target {program.target}x); "
        f"build and first call {extra:+.1f} s (at most {MAX_EXTRA_FIRST_SECONDS})",
        "met": ratio >= program.target and extra <= MAX_EXTRA_FIRST_SECONDS,
    }


def build_loss(name: str, arguments: Sequence[Any]) -> tuple[Tensor, list[Tensor]]:
    """Return the sum of the squared results of program `name`, and its float arrays."""
    results = jax.tree.leaves(PROGRAMS[name].build(*arguments))
    loss = sum((x**2).sum() for x in results if x.dtype.startswith("float"))
    tensors = [x for x in arguments if isinstance(x, pt.TensorVariable)]
    return loss, [x for x in tensors if x.dtype.startswith("float")]


def bind_jax_gradient(kernel: Kernel) -> TimedCall:
    """Return `jax.grad` of the standalone lowering, as PyMC's samplers apply it."""
    arrays: list[np.ndarray] = []

    def make_input(array: np.ndarray) -> Tensor:
        if array.dtype.kind != "f":
            return pt.constant(array)
        arrays.append(array)
        return pt.tensor(dtype=array.dtype.name, shape=array.shape)

    loss, inputs = build_loss(kernel.name, kernel.convert_arrays(make_input))
    fgraph = FunctionGraph(inputs, [loss])
    JAX.optimizer.rewrite(fgraph)
    function = jax_funcify(fgraph)
    return bind_jitted_function(jax.grad(lambda xs: function(*xs)[0]), arrays)


def measure_gradients(kernel: Kernel, mode: str) -> Result:
    """Time the value of `build_loss` and its two gradients, which must agree."""
    loss, inputs = build_loss(kernel.name, kernel.convert_arrays(pytensor.shared))
    gradients = pt.grad(loss, inputs, disconnected_inputs="ignore")
    calls = {
        "value": pytensor.function([], loss, mode=mode),
        "pt.grad": pytensor.function([], gradients, mode=mode),
        "jax.grad": bind_jax_gradient(kernel),
    }
    timings = {name: time_call(call) for name, call in calls.items()}
    assert_close(timings["pt.grad"][1], timings["jax.grad"][1], tolerance_factor=10)
    later = time_later_calls(calls)
    ratios = {name: later[name] / later["value"] for name in ("pt.grad", "jax.grad")}
    low, high = sorted(ratios.values())
    return {
        "first": {name: seconds for name, (seconds, _) in timings.items()},
        "later": later,
        "gradient_ratios": ratios,
        "summary": ", ".join(f"{name} {x:.2f}x" for name, x in ratios.items())
        + f" the value's time (at most {MAX_GRADIENT_RATIO}x, "
        f"and within {MAX_GRADIENT_DISPARITY}x of each other)",
        "met": high <= min(MAX_GRADIENT_RATIO, MAX_GRADIENT_DISPARITY * low),
    }


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    is_gradient, checkout, name, preset, mode, scale = json.loads(sys.argv[1])
    measure = measure_gradients if is_gradient else measure_value
    print(json.dumps(measure(Kernel(Path(checkout), name, preset, scale), mode)))
