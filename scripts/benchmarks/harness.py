"""Time several variants of one computation, after checking that their results agree."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pytensor


type TimedCall = Callable[[], Any]
#: What a suite reports for one benchmark, as JSON data. "summary" and "met" are required.
type Result = dict[str, Any]
#: A symbolic tensor. Upstream types the result of an Op as a `Variable` or a list of them,
#: which has no operators, so `TensorVariable` would need a cast at every use.
type Tensor = Any

ROUND_COUNT = 5
SECONDS_PER_ROUND = 0.15

scan = partial(pytensor.scan, return_updates=False)


@dataclass
class Benchmark:
    """One computation in several variants, each a call without arguments.

    Attributes
    ----------
    candidate
        The idiomatic PyTensor variant.
    baselines
        The same algorithm in hand-written JAX: unrolled, padded or masked.
    reformulations
        Other algorithms with no loop. They are reported, but not counted in the ratio.
    """

    candidate: TimedCall
    baselines: dict[str, TimedCall]
    reformulations: dict[str, TimedCall] = field(default_factory=dict)

    @property
    def calls(self) -> dict[str, TimedCall]:
        return {"ours": self.candidate, **self.baselines, **self.reformulations}


def index_builders[F: Callable[..., Any]](*builders: F) -> dict[str, F]:
    """Return `builders` by command-line name, which is their name without ``build_``."""
    return {builder.__name__.removeprefix("build_"): builder for builder in builders}


def bind_jitted_function(fn: Callable[..., Any], *arrays: Any) -> TimedCall:
    """Return a call of the jitted `fn` on `arrays`, which are copied to the device once."""
    jitted, device_arrays = jax.jit(fn), jax.tree.map(jnp.asarray, arrays)
    return lambda: jitted(*device_arrays)


def run_loop(counter: Tensor, body: Callable[..., Tensor], *state: Tensor) -> Tensor:
    """Return `state` after ``state = body(i, *state)`` for each ``i`` in `counter`."""
    traces = scan(body, counter, list(state))
    return [trace[-1] for trace in traces] if len(state) > 1 else traces[-1]


def make_positive_definite(n: int) -> np.ndarray:
    m = np.random.default_rng(3).normal(size=(n, n))
    return m @ m.T + n * np.eye(n)


def time_call(call: TimedCall) -> tuple[float, Any]:
    """Return the seconds that `call` takes to complete, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def assert_results_match(actual: Any, expected: Any) -> None:
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        tolerance = 2e-3 if a.dtype == "float32" else 1e-7
        assert a.shape == b.shape, f"shapes {a.shape} and {b.shape} differ"
        np.testing.assert_allclose(
            a, b, rtol=tolerance, atol=tolerance * abs(a).max(), equal_nan=False
        )


def time_first_calls(calls: dict[str, TimedCall]) -> dict[str, float]:
    """Return the seconds of the first call of each variant, whose results must agree."""
    timings = {name: time_call(call) for name, call in calls.items()}
    (_, reference), *others = timings.values()
    for _, result in others:
        assert_results_match(reference, result)
    return {name: seconds for name, (seconds, _) in timings.items()}


def time_later_calls(calls: dict[str, TimedCall]) -> dict[str, float]:
    """Return the median seconds per call. Variants alternate, so drift affects all equally."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUND_COUNT):
        for name, call in calls.items():
            deadline = time.perf_counter() + SECONDS_PER_ROUND
            times[name].append(time_call(call)[0])
            while time.perf_counter() < deadline:
                times[name].append(time_call(call)[0])
    return {name: statistics.median(seconds) for name, seconds in times.items()}
