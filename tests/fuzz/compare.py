"""Run a random graph in one mode and compare the result with the Python linker."""

import warnings
from copy import deepcopy
from dataclasses import dataclass
from typing import Literal

import numpy as np

import pytensor
from pytensor.compile.mode import JAX, NUMBA, Mode
from pytensor.graph.basic import Variable
from pytensor.link.vm import VMLinker
from tests.fuzz.branches import make_derivative_functions
from tests.fuzz.generate import KINDS
from tests.fuzz.random_graph import CALL_COUNT, RandomGraph
from tests.fuzz.standalone import make_gradient_functions
from tests.fuzz.threads import run_scenario
from tests.reference import REFERENCE


# These introduce Ops that only a JIT back end can run.
JAX_ONLY_REWRITES = ("jax_shape_parameter_as_tuple", "jax_size_parameter_as_tuple")


def make_python_mode(query):
    """Return a mode that applies the rewrites in `query` and runs in Python.

    The lazy VM skips the branch that an `ifelse` does not take.
    """
    query = query.excluding(*JAX.linker.incompatible_rewrites, *JAX_ONLY_REWRITES)
    return Mode(VMLinker(use_cloop=False, c_thunks=False, lazy=True), query)


SAME_REWRITES = make_python_mode(JAX.provided_optimizer)
UPSTREAM_REWRITES = make_python_mode(
    Mode("py", "fast_run").provided_optimizer.excluding("fusion")
)

#: The default back end's rewrites keep its gradients finite. The VM compiles faster.
DEFAULT_REWRITES = Mode(
    VMLinker(use_cloop=False, c_thunks=False, lazy=True),
    NUMBA.provided_optimizer.excluding("fusion", "numba", "inplace"),
)


@dataclass
class CheckResult:
    """The result of checking one seed.

    ``upstream``: the result differs from that of the unrewritten graph, but is what
    upstream's backend-independent rewrites give in Python too.
    ``skipped``: the Python linker gives nothing to compare with.
    """

    category: Literal["agrees", "mismatch", "upstream", "skipped"]
    graph: RandomGraph
    cause: str = ""
    error: BaseException | None = None


def run_calls(graph, mode):
    """Return, for each call of `graph` in `mode`, the outputs or the exception."""
    inputs = [value.variable for value in graph.arguments]
    outputs = [value.variable for value in graph.outputs]
    try:
        fn = pytensor.function(
            inputs, outputs, mode=mode, givens=graph.givens, on_unused_input="ignore"
        )
    except Exception as error:
        return [error] * CALL_COUNT
    results = []
    for call in range(CALL_COUNT):
        for value, values in graph.shared.items():
            value.variable.set_value(deepcopy(values[call]))
        arguments = [deepcopy(values[call]) for values in graph.arguments.values()]
        try:
            results.append([np.array(out) for out in fn(*arguments)])
        except Exception as error:
            results.append(error)
    return results


def is_exception(outcome):
    return isinstance(outcome, Exception)


def describe_outcome(outcome):
    if not is_exception(outcome):
        return "a result"
    return f"{type(outcome).__name__}: {' '.join(str(outcome).split())[:110]}"


def get_tolerance(graph):
    dtypes = {
        getattr(v, "dtype", None)
        for v in graph.namespace.values()
        if isinstance(v, Variable)
    }
    return 1e-3 if "float32" in dtypes else 1e-8


def find_difference(actual, expected, rtol):
    """Describe how `actual` differs from `expected`, or return an empty string."""
    if is_exception(actual) or is_exception(expected):
        if is_exception(expected) and isinstance(actual, type(expected)):
            return ""
        return f"{describe_outcome(actual)}; expected {describe_outcome(expected)}"
    for k, (x, y) in enumerate(zip(actual, expected, strict=True)):
        if (x.dtype, x.shape) != (y.dtype, y.shape):
            return (
                f"output {k} is {x.dtype}{list(x.shape)}, not {y.dtype}{list(y.shape)}"
            )
        if y.dtype.kind == "f":
            scale = np.abs(y[np.isfinite(y)]).max(initial=0.1)
            is_equal = np.isclose(x, y, rtol=rtol, atol=rtol * scale, equal_nan=True)
        else:
            is_equal = x == y
        if not is_equal.all():
            return f"output {k} has {x[~is_equal][0]} for {y[~is_equal][0]} ({(~is_equal).sum()} of {y.size} differ)"
    return ""


def compute_expected_outcomes(graph, kind):
    """Return the expected outcomes by call index, and those of the unrewritten graph."""
    unrewritten = run_calls(graph, REFERENCE)
    expected = {
        call: out for call, out in enumerate(unrewritten) if not is_exception(out)
    }
    if kind == "invalid" and len(expected) < CALL_COUNT:
        # A rewrite may remove the Op that fails; then either outcome is allowed.
        for call, out in enumerate(run_calls(graph, SAME_REWRITES)):
            is_invalid = is_exception(out) and not isinstance(out, NotImplementedError)
            if call not in expected and is_invalid:
                expected[call] = out
    return expected, unrewritten


def check_graph(graph, kind, mode, on_opt_error):
    expected, unrewritten = compute_expected_outcomes(graph, kind)
    if not expected:
        return CheckResult(
            "skipped", graph, describe_outcome(unrewritten[0]), unrewritten[0]
        )
    with pytensor.config.change_flags(on_opt_error=on_opt_error):
        actual = run_calls(graph, mode)
    rtol = get_tolerance(graph)
    causes = {
        call: find_difference(actual[call], out, rtol) for call, out in expected.items()
    }
    mismatched_calls = [call for call, cause in causes.items() if cause]
    if not mismatched_calls:
        return CheckResult("agrees", graph)
    with pytensor.config.change_flags(on_opt_error=on_opt_error):
        upstream = run_calls(graph, UPSTREAM_REWRITES)
    # Where the rewrites change which exception is raised, the original one is accepted.
    accepted = [
        unrewritten[c] if is_exception(unrewritten[c]) else upstream[c]
        for c in range(CALL_COUNT)
    ]
    own_mismatches = [
        call
        for call in mismatched_calls
        if find_difference(actual[call], accepted[call], rtol)
    ]
    call = (own_mismatches or mismatched_calls)[0]
    error = actual[call] if is_exception(actual[call]) else None
    return CheckResult(
        "mismatch" if own_mismatches else "upstream",
        graph,
        f"call {call}: {causes[call]}",
        error,
    )


def check_standalone(graph):
    compute_actual_values, compute_expected = make_gradient_functions(graph)
    try:
        expected = compute_expected()
    except Exception as error:
        return CheckResult("skipped", graph, describe_outcome(error), error)
    try:
        actual = compute_actual_values()
    except NotImplementedError as error:
        # The standalone lowering cannot rerun, so it rejects an unbounded length.
        return CheckResult("skipped", graph, describe_outcome(error), error)
    except Exception as error:
        return CheckResult("mismatch", graph, describe_outcome(error), error)
    cause = find_difference(actual, expected, get_tolerance(graph))
    return CheckResult("mismatch" if cause else "agrees", graph, cause)


def check_branches(graph, mode):
    """Compare the derivatives that the default back end finds finite."""
    compute_actual_values, compute_expected = make_derivative_functions(graph, mode)
    try:
        expected = compute_expected()
    except Exception as error:
        return CheckResult("skipped", graph, describe_outcome(error), error)
    if not (any(np.isfinite(y).any() for y in expected[1:])):
        return CheckResult("skipped", graph, "nothing is finite")
    try:
        actual = compute_actual_values()
    except Exception as error:
        return CheckResult("mismatch", graph, describe_outcome(error), error)
    actual = [
        np.where(np.isfinite(y), x, y) for x, y in zip(actual, expected, strict=True)
    ]
    cause = find_difference(actual, expected, get_tolerance(graph))
    return CheckResult("mismatch" if cause else "agrees", graph, cause)


def check_threads(scenario):
    try:
        run_scenario(scenario)
    except Exception as error:
        return CheckResult("mismatch", scenario, describe_outcome(error), error)
    return CheckResult("agrees", scenario)


def check_seed(kind, seed, mode="JAX", floatX="float64"):
    # Inner graphs would be compiled to C even under the Python linker.
    flags = dict(floatX=floatX, cxx="", on_opt_error="ignore", on_shape_error="warn")
    with pytensor.config.change_flags(**flags), warnings.catch_warnings():
        # Empty means and wrapping integers warn in NumPy, and are intended here.
        warnings.simplefilter("ignore")
        graph = KINDS[kind](seed)
        if kind == "standalone":
            return check_standalone(graph)
        if kind == "branches":
            return check_branches(graph, DEFAULT_REWRITES if mode == "JAX" else mode)
        if kind == "threads":
            return check_threads(graph)
        strict = check_graph(graph, kind, mode, on_opt_error="raise")
        if strict.category == "skipped" or strict.error is None:
            return strict
        # A rewrite may have crashed. By default that is only logged, so the result
        # must still be right.
        lenient = check_graph(graph, kind, mode, on_opt_error="ignore")
        if lenient.category != "agrees":
            return lenient
        with pytensor.config.change_flags(on_opt_error="raise"):
            is_upstream_failure = all(
                map(is_exception, run_calls(graph, UPSTREAM_REWRITES))
            )
        cause = f"right, but a rewrite crashes: {describe_outcome(strict.error)}"
        return CheckResult(
            "upstream" if is_upstream_failure else "mismatch",
            graph,
            cause,
            strict.error,
        )
