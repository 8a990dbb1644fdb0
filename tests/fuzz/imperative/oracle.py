"""Run a program with NumPy and Python loops."""

from itertools import count
from typing import NamedTuple

import numpy as np

from tests.fuzz.imperative.syntax import (
    Assign,
    If,
    Loop,
    Update,
    find_assigned_names,
    indent_lines,
)


MAX_STEPS = 20_000
MAX_MAGNITUDE = 1e8
#: The imaginary step by which derivatives are taken. It needs no subtraction.
COMPLEX_STEP = 2.0**-50
#: A perturbation of the states that grows from the first of these to the second is unstable.
STATE_STEP, MAX_STATE_PERTURBATION = 2.0**-120 * 1j, 2.0**-10


class InvalidProgram(Exception):
    """NumPy raises, or the result is too expensive or too ill-conditioned to compare."""


class Expected(NamedTuple):
    """The `outputs`, and the `derivative` of their `cost` along `direction`."""

    outputs: list
    cost: float
    direction: dict
    derivative: float
    tolerance: float


class TieDetector(np.ndarray):
    """`max` has no derivative at a tie, where `pt.grad` counts every tied element."""

    def max(self, axis):
        array = np.asarray(self)
        maximum = array.max(axis, keepdims=True)
        is_tie = (array.real == maximum.real).sum(axis, keepdims=True) > 1
        if (is_tie & (maximum.imag != 0)).any():
            raise InvalidProgram("a tie in max")
        return maximum.squeeze(axis)[()]


def format_numpy(statements):
    lines = []
    for statement in statements:
        match statement:
            case Assign(name, value):
                lines.append(f"{name} = np.array({value})")
            case Update(name, index, "set", value):
                lines.append(f"{name}[{index}] = {value}")
            case Update(name, index, "inc", value):
                lines.append(f"increment({name}, np.s_[{index}], {value})")
            case If(condition, then, otherwise):
                lines += [f"if {condition}:", *indent_lines(format_numpy(then))]
                lines += ["else:", *indent_lines(format_numpy(otherwise))]
            case Loop():
                lines += _format_loop(statement)
    return lines


def _find_states(loop):
    """Return an expression for each variable that `loop` may assign."""
    return [f"globals().get({name!r}, 0)" for name in find_assigned_names(loop.body)]


def _format_loop(loop):
    steps = f"range({loop.start}, {loop.stop})" + "[::-1]" * loop.is_reversed
    before = [f"{trace.name} = []" for trace in loop.traces]
    before += [f"{lag.name}_next = np.array({lag.state})" for lag in loop.lags]
    body = ["count_step()", f"perturb_states({sorted(find_assigned_names(loop.body))})"]
    body += [f"{r.name} = {r.array}[{loop.counter} + {r.offset}]" for r in loop.rows]
    body += [
        f"{lag.name}, {lag.name}_next = {lag.name}_next, np.array({lag.state})"
        for lag in loop.lags
    ]
    body += format_numpy(loop.body)
    body += [f"{trace.name}.append(np.array({trace.value}))" for trace in loop.traces]
    body += [f"if {loop.until}: break"] * (loop.until is not None)
    after = [f"{trace.name} = np.stack({trace.name})" for trace in loop.traces]
    after += [f"record_magnitude({name})" for name in _find_states(loop)]
    return [*before, f"for {loop.counter} in {steps}:", *indent_lines(body), *after]


def compute_cost(xp, outputs):
    """Return a scalar that depends on each float output, with a weight for each element."""
    flat = [x.ravel() for x in outputs if not str(x.dtype).startswith("int")]
    return sum((x * xp.cos(xp.arange(x.shape[0]))).sum() for x in flat)


def _increment_array(array, index, value):
    # Repeated indices accumulate, as in `inc_subtensor`.
    np.add.at(array, index, np.array(value))


def run_numpy(
    program, values, float32="float32", float64="float64", peaks=None, state_step=0
):
    """Return the outputs, and append to `peaks` each state's magnitude after each loop.

    The imaginary `state_step` is added to each complex state in each iteration.
    """
    steps = count()

    def perturb_states(names):
        for name in names if state_step else ():
            if np.iscomplexobj(state := namespace.get(name)):
                if np.abs(state.imag).max(initial=0) > MAX_STATE_PERTURBATION:
                    raise InvalidProgram(
                        f"the derivative of the state {name} overflows"
                    )
                namespace[name] = state + state_step

    def record_magnitude(state):
        if peaks is not None:
            peaks.append(np.abs(state).max(initial=0))

    def count_step():
        if next(steps) > MAX_STEPS:
            raise InvalidProgram(f"more than {MAX_STEPS} steps")

    namespace = dict(np=np, xp=np, constant=np.array, increment=_increment_array)
    namespace |= dict(float32=float32, float64=float64, count_step=count_step)
    namespace |= dict(record_magnitude=record_magnitude, perturb_states=perturb_states)
    namespace |= dict(TieDetector=np.ndarray if state_step else TieDetector)
    namespace |= {k: x.copy() if np.ndim(x) else x for k, x in values.items()}
    try:
        with np.errstate(all="raise", under="ignore"):
            source = "\n".join(format_numpy(program.body))
            exec(source.replace(".max(", ".view(TieDetector).max("), namespace)
        return [namespace[name] for name in program.outputs]
    except (ArithmeticError, LookupError, NameError, ValueError) as error:
        raise InvalidProgram(repr(error)) from error


def is_close(actual, expected, tolerance):
    scale = np.abs(expected).max(initial=1)
    return np.shape(actual) == np.shape(expected) and np.allclose(
        actual, expected, rtol=0, atol=tolerance * scale
    )


def compute_expected(program):
    """Return what `program` must give, or raise `InvalidProgram`."""
    values, rng = program.draw_inputs(), np.random.default_rng(program.data_seed)
    floats = [x for x in program.inputs if x.dtype.startswith("float")]
    direction = {
        x.name: rng.uniform(-1, 1, values[x.name].shape)
        for x in floats
        if x.kind != "constant"
    }
    tolerance = 2e-3 if "float32" in repr(program) else 1e-8

    def run_complex_step(perturbation):
        moved = dict(values)
        for x in floats:
            noise = 1 + perturbation * rng.uniform(-1, 1, values[x.name].shape)
            step = 1j * COMPLEX_STEP * direction.get(x.name, 0)
            dtype = np.result_type(x.dtype, 1j)
            moved[x.name] = (values[x.name] * noise + step).astype(dtype)
        results = run_numpy(program, moved, "complex64", "complex128")
        return [*map(np.real, results), compute_cost(np, results).imag / COMPLEX_STEP]

    outputs = run_numpy(program, values, peaks=(peaks := []))
    # In ``x - (y + x)``, a large `x` absorbs `y` whatever the perturbation.
    scale = max((np.abs(x).max(initial=1) for x in outputs), default=1)
    epsilon = np.finfo("float32" if "float32" in repr(program) else "float64").eps
    if max(peaks, default=0) * float(epsilon) > tolerance * scale:
        raise InvalidProgram("a state is much larger than the outputs")
    *_, derivative = run_complex_step(0)
    # An error far above rounding must stay below the tolerance, and flip no branch.
    perturbed = run_complex_step(tolerance / 1000)
    for actual, expected in zip(perturbed, [*outputs, derivative], strict=True):
        if not is_close(actual, expected, tolerance / 10):
            raise InvalidProgram("ill-conditioned")
        if np.abs(expected).max(initial=0) > MAX_MAGNITUDE:
            raise InvalidProgram(f"a magnitude above {MAX_MAGNITUDE}")
    # Reverse mode also differentiates with respect to states that depend on no input. At an
    # unstable fixed point that derivative overflows, and 0 times it is NaN.
    unmoved = {x.name: values[x.name] + 0j for x in floats}
    run_numpy(program, values | unmoved, "complex64", "complex128", None, STATE_STEP)
    return Expected(
        outputs, compute_cost(np, outputs), direction, derivative, tolerance
    )
