"""Compare a program's results with the oracle's, and its cost with stock PyTensor's."""

import warnings
from contextlib import nullcontext
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

import pytensor
from pytensor.link.jax.cost_model import costs
from tests.fuzz.imperative.counts import count_execution, measure_memory
from tests.fuzz.imperative.oracle import is_close
from tests.fuzz.imperative.routes import ROUTES
from tests.fuzz.imperative.stock import measure_on_stock
from tests.link.jax.kernels.helpers import force_kernels
from tests.link.jax.lowerings import LOWERINGS


MAX_COUNT_RATIO = 1.25
MAX_MEMORY_RATIO, MAX_EXTRA_BYTES = 2, 64 << 20


class Failure(NamedTuple):
    """Two failures of one `kind` on one `route` count as the same while shrinking."""

    route: str
    kind: str
    message: str


def _compare_outputs(results, expected):
    for k, pair in enumerate(zip(results, expected.outputs, strict=True)):
        actual, output = map(np.asarray, pair)
        if (actual.dtype, actual.shape) != (output.dtype, output.shape):
            yield (
                "type",
                f"output {k} is {actual.dtype}{actual.shape}, not {output.dtype}{output.shape}",
            )
        elif not is_close(actual, output, expected.tolerance):
            yield "value", f"output {k} is off by {abs(actual - output).max():.3g}"


def _compare_gradients(results, expected):
    cost, *gradients = map(np.asarray, results)
    terms = [g * x for g, x in zip(gradients, expected.direction.values(), strict=True)]
    derivative = sum(x.sum() for x in terms)
    # Each is a sum with cancellation, so its error follows the norm of its terms.
    for kind, actual, value, parts in (
        ("value", cost, expected.cost, expected.outputs),
        ("gradient", derivative, expected.derivative, terms),
    ):
        scale = 1 + sum(np.linalg.norm(np.ravel(x)) for x in parts)
        if not abs(actual - value) <= expected.tolerance * scale < np.inf:
            yield kind, f"{actual}, expected {value}"


def _compare_results(results, expected, route):
    compare = _compare_outputs if route == "value" else _compare_gradients
    return list(compare(results, expected))


def _compare_with_stock(program, route, compiled):
    stock_counts = measure_on_stock(program, route, "counts")
    if stock_counts is None:
        return
    jitted, arguments = compiled.get_jitted()
    counts = count_execution(jitted, arguments)
    for name, actual, stock in zip(counts._fields, counts, stock_counts, strict=True):
        if actual > MAX_COUNT_RATIO * stock:
            yield name, f"{actual}, against stock's {stock}"
    if (actual := measure_memory(jitted, arguments)) > MAX_EXTRA_BYTES:
        stock = measure_on_stock(program, route, "memory")
        if actual > max(MAX_MEMORY_RATIO * stock, stock + MAX_EXTRA_BYTES):
            yield "memory", f"{actual >> 20} MiB, against stock's {stock >> 20}"


def check_route(program, expected, route, *, compares_costs=True, checks_kernels=False):
    """Return the `Failure`s of `program` on `route`. Forced thresholds may cost anything.

    With `checks_kernels`, the program runs a second time with loop kernels forced.
    """
    forced = LOWERINGS.get(program.thresholds)
    with (
        patch.object(costs, "get_device_costs", lambda: forced)
        if forced
        else nullcontext(),
        pytensor.config.change_flags(cxx="", on_opt_error="raise"),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            compiled = ROUTES[route](program)
            results = [np.asarray(x) for x in compiled.run()]
            if checks_kernels:
                with force_kernels():
                    kernel_results = [np.asarray(x) for x in compiled.retrace()]
        except Exception as error:
            message = " ".join(str(error).split())[:160]
            return [Failure(route, type(error).__name__, message)]
        failures = _compare_results(results, expected, route)
        if checks_kernels:
            mismatches = _compare_results(kernel_results, expected, route)
            failures += [(f"kernel {kind}", message) for kind, message in mismatches]
        if compares_costs and not forced:
            excesses = list(_compare_with_stock(program, route, compiled))
            # Stock can do less work by computing a wrong value.
            baseline = excesses and measure_on_stock(program, route, "results")
            if baseline and not _compare_results(baseline, expected, route):
                failures += excesses
    return [Failure(route, *failure) for failure in failures]
