"""Write a program as a user of PyTensor would, and build its graph.

This module also runs under stock PyTensor.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

import pytensor
import pytensor.tensor as pt
from pytensor.conditional.op import ifelse
from pytensor.scan import until
from tests.fuzz.imperative.syntax import (
    Assign,
    If,
    Loop,
    Update,
    find_assigned_names,
    find_names,
    indent_lines,
)


class Graph(NamedTuple):
    """`arguments` and `parameters`, the differentiable inputs, map names to variables."""

    arguments: dict
    parameters: dict
    outputs: list


def _join_items(items):
    return ", ".join(map(str, items))


def format_statements(statements, defined):
    """Return source lines for `statements`, before which the names `defined` exist."""
    lines, defined = [], list(defined)
    for statement in statements:
        match statement:
            case Assign(name, value):
                lines.append(f"{name} = {value}")
            case Update(name, index, method, value):
                lines.append(f"{name} = {name}[{index}].{method}({value})")
            case If():
                lines += _format_if(statement, defined)
            case Loop():
                lines += _format_loop(statement, defined)
        exported = statement.traces if isinstance(statement, Loop) else [statement]
        defined += [x.name for x in exported if isinstance(x, Assign)]
    return lines


def _format_if(statement, defined):
    names = _join_items(x for x in find_assigned_names([statement]) if x in defined)
    lines = []
    for label, branch in ("then", statement.then), ("otherwise", statement.otherwise):
        body = [*format_statements(branch, defined), f"return [{names}]"]
        lines += [f"def {label}({names}):", *indent_lines(body)]
    operands = f"{statement.condition}, then({names}), otherwise({names})"
    return [*lines, f"[{names}] = {statement.function}({operands})"] * bool(names)


def _format_loop(loop, defined):
    """Return the definition of a step function, a call of `scan`, and its unpacking."""
    counter, start, stop = loop.counter, loop.start, loop.stop
    options = {"return_list": True}
    # Each maps the text of some parameters to the argument of `scan` that feeds them.
    sequences, states, prologue, results = {}, {}, [], []

    goes_backwards = loop.is_reversed and loop.counter_spelling == "go_backwards"
    order = "[::-1]" * (loop.is_reversed and not goes_backwards)
    for row in loop.rows:
        tap = row.offset if row.spelling == "tap" and not loop.is_reversed else 0
        first, last = sorted([row.offset, row.offset - tap])
        window = f"{row.array}[{start} + {first} : {stop} + {last}]{order}"
        if row.spelling == "index":
            prologue.append(f"{row.name} = {row.array}[{counter} + {row.offset}]")
        elif tap:
            sequences[f"{row.name}_unused, {row.name}"] = (
                f"dict(input={window}, taps=[0, {tap}])"
            )
        else:
            sequences[row.name] = window

    used = find_names(loop.body, loop.traces, loop.until, prologue)
    if loop.counter_spelling == "state":
        first, stride = (f"{stop} - 1", -1) if loop.is_reversed else (start, 1)
        states[counter] = f"xp.as_tensor({first}).astype('int64')"
        results.append(f"{counter} + {stride}")
        options["n_steps"] = f"{stop} - ({start})"
    elif counter in used or not sequences:
        bounds = f"{stop} - 1, {start} - 1, -1" if order else f"{start}, {stop}"
        sequences[counter] = f"xp.arange({bounds})"
    finals = dict.fromkeys(states, "_")

    lags = {lag.state: lag for lag in loop.lags}
    for name in (x for x in find_assigned_names(loop.body) if x in defined):
        lag, key, initial = lags.pop(name, None), name, name
        if lag and lag.uses_taps:
            key = f"{lag.name}, {name}"
            initial = f"dict(initial=xp.stack([{name}, {name}]), taps=[-2, -1])"
        elif lag:
            states[lag.name], finals[lag.name] = name, "_"
            prologue.append(f"{lag.name}_next = {name}")
            results.append(f"{lag.name}_next")
        states[key], finals[key] = initial, name
        results.append(name)
    prologue += [f"{lag.name} = {lag.state}" for lag in lags.values()]

    used |= find_names(prologue)
    invariants = [x for x in dict.fromkeys(defined) if x in used - {*finals.values()}]
    invariants *= loop.uses_non_sequences
    options |= {
        "sequences": f"[{_join_items(sequences.values())}]",
        "outputs_info": f"[{_join_items([*states.values(), *[None] * len(loop.traces)])}]",
        "non_sequences": f"[{_join_items(invariants)}]",
        "go_backwards": goes_backwards,
    }
    results += [trace.value for trace in loop.traces]
    if not results:
        return []
    local_names = [counter, *(x.name for x in loop.rows + loop.lags)]
    body = [*prologue, *format_statements(loop.body, [*defined, *local_names])]
    body.append(f"return [{_join_items(results)}]")
    body[-1] += f", until({loop.until})" * (loop.until is not None)
    arguments = _join_items(f"{k}={v}" for k, v in options.items() if v and v != "[]")
    lines = [f"def step({_join_items([*sequences, *states, *invariants])}):"]
    lines += [*indent_lines(body), f"traces = scan(step, {arguments})"]
    for k, name in enumerate(finals.values()):
        trace = f"traces[{k}]"
        if loop.may_be_empty:
            trace = f"xp.concatenate([{name}[None], {trace}])"
        lines += [f"{name} = {trace}[-1]"] * (name != "_")
    return lines + [
        f"{trace.name} = traces[{k}]"
        for k, trace in enumerate(loop.traces, len(finals))
    ]


def format_program(program):
    """Return the source that builds the graph of `program` from its inputs."""
    lines = [f"# {item}" for item in (*program.sizes, *program.inputs)]
    lines += format_statements(program.body, [x.name for x in program.inputs])
    return "\n".join([*lines, f"outputs = [{_join_items(program.outputs)}]"])


def _select_elements(function, condition, then, otherwise):
    return [function(condition, *pair) for pair in zip(then, otherwise, strict=True)]


def build_graph(program, *, is_frozen=False):
    """Return the `Graph` of `program`.

    If it `is_frozen`, as for PyMC's samplers, parameters are arguments and all else is constant.
    """
    values, graph = program.draw_inputs(), Graph({}, {}, [])
    namespace = dict(
        xp=pt,
        float32="float32",
        float64="float64",
        constant=lambda value, dtype: pt.constant(np.array(value, dtype)),
        scan=partial(pytensor.scan, return_updates=False),
        until=until,
        ifelse=partial(_select_elements, ifelse),
        switch=partial(_select_elements, pt.switch),
    )
    for x in program.inputs:
        value, kind = values[x.name], x.kind
        shape = value.shape if x.has_static_shape else (None,) * value.ndim
        is_parameter = kind != "constant" and x.dtype.startswith("float")
        if is_frozen:
            kind = "argument" if is_parameter else "constant"
        if kind == "argument":
            variable = pt.tensor(x.name, dtype=x.dtype, shape=shape)
            graph.arguments[x.name] = variable
        elif kind == "shared":
            variable = pytensor.shared(value, x.name, shape=shape)
        else:
            variable = pt.constant(value, x.name)
        namespace[x.name] = variable
        if is_parameter:
            graph.parameters[x.name] = variable
    for size in program.sizes:
        shapes = [
            namespace[x.name].shape[x.dimensions.index(size.name)]
            for x in program.inputs
            if size.name in x.dimensions
        ]
        namespace[size.name] = size.value
        if size.spelling == "shape" and shapes:
            namespace[size.name] = shapes[0]
        elif size.spelling == "argument" and not is_frozen:
            namespace[size.name] = graph.arguments[size.name] = pt.lscalar(size.name)
    exec(format_program(program), namespace)
    return graph._replace(outputs=namespace["outputs"])
