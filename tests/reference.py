"""The reference mode, and helpers that compare results with it."""

import warnings

import numpy as np

import pytensor
from pytensor.compile.mode import Mode


REFERENCE = Mode(linker="py", optimizer=None)


def compile_function(inputs, outputs, mode="JAX", **kwargs):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The RandomType SharedVariables")
        return pytensor.function(
            inputs, outputs, mode=mode, on_unused_input="ignore", **kwargs
        )


def scan(*args, **kwargs):
    return pytensor.scan(*args, return_updates=False, **kwargs)


def assert_same(actual, expected, rtol=1e-7, atol=1e-9, label="result"):
    """Check the shapes, dtypes and values of arrays, or of nested lists of them.

    The tolerances are for inexact dtypes only.
    """
    __tracebackhide__ = True
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected), (
            f"{label} has {len(actual)} elements, expected {len(expected)}"
        )
        for k, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, rtol, atol, f"{label}[{k}]")
    elif (actual := np.asarray(actual)).dtype.kind in "fc":
        np.testing.assert_allclose(
            actual, expected, rtol, atol, err_msg=label, strict=True
        )
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=label, strict=True)


def compare_with_reference(inputs, outputs, *calls, reference=REFERENCE):
    """Check each call in JAX mode against the reference, and return the JAX function."""
    fn = compile_function(inputs, outputs)
    # Inner graphs would be compiled to C even under the Python linker.
    with pytensor.config.change_flags(cxx=""):
        reference_fn = compile_function(inputs, outputs, mode=reference)
        for k, args in enumerate(calls):
            assert_same(fn(*args), reference_fn(*args), label=f"call {k}: result")
    return fn


def draw_samples(variable, *params):
    """Return 10,000 seeded draws in JAX mode, whose random stream no other mode shares."""
    rng = pytensor.shared(np.random.default_rng(0))
    _, values = variable(*params, size=10_000, rng=rng, return_next_rng=True)
    return np.asarray(compile_function([], values)())
