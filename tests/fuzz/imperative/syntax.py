"""The abstract syntax of a program. Fields with a default select among equivalent spellings."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class Expression:
    """Source text that is valid with either NumPy or `pytensor.tensor` as ``xp``."""

    template: str
    operands: tuple["Expression", ...]
    #: Two expressions with equal `axes` have the same shape.
    axes: tuple

    def __str__(self):
        return self.template.format(*self.operands)


@dataclass(frozen=True)
class Assign:
    name: str
    value: Expression


@dataclass(frozen=True)
class Update:
    """``name[index] = value``, or ``+=`` if `method` is ``"inc"``."""

    name: str
    index: str
    method: Literal["set", "inc"]
    value: Expression


@dataclass(frozen=True)
class If:
    condition: Expression
    then: tuple
    otherwise: tuple
    function: Literal["ifelse", "switch"] = "ifelse"


@dataclass(frozen=True)
class Row:
    """Binds `name` to ``array[counter + offset]`` at each step."""

    name: str
    array: str
    offset: int
    spelling: Literal["index", "sequence", "tap"] = "index"


@dataclass(frozen=True)
class Lag:
    """Binds `name` to the value of `state` one step earlier, or at the start."""

    name: str
    state: str
    uses_taps: bool = False


@dataclass(frozen=True)
class Loop:
    """``for counter in range(start, stop)``, which ends after a step in which `until` holds.

    Each of `traces` stacks its value at the end of every step.
    """

    counter: str
    start: str
    stop: str
    is_reversed: bool
    may_be_empty: bool
    rows: tuple[Row, ...]
    lags: tuple[Lag, ...]
    body: tuple
    traces: tuple[Assign, ...]
    until: Expression | None
    counter_spelling: Literal["range", "go_backwards", "state"] = "range"
    uses_non_sequences: bool = False


@dataclass(frozen=True)
class Input:
    """An array. An integer one holds indices into its first dimension."""

    name: str
    dimensions: tuple[str, ...]
    dtype: str
    kind: Literal["argument", "shared", "constant"] = "argument"
    has_static_shape: bool = False


@dataclass(frozen=True)
class Size:
    name: str
    value: int
    spelling: Literal["literal", "shape", "argument"] = "literal"


@dataclass(frozen=True)
class Program:
    """`thresholds` names the forced cost model, or is None for the default one."""

    data_seed: int
    thresholds: str | None
    sizes: tuple[Size, ...]
    inputs: tuple[Input, ...]
    body: tuple
    outputs: tuple[str, ...]

    def draw_inputs(self):
        """Return the value of each size and input by name."""
        values = {size.name: size.value for size in self.sizes}
        for x in self.inputs:
            rng = np.random.default_rng([self.data_seed, *x.name.encode()])
            shape = [values[dimension] for dimension in x.dimensions]
            if x.dtype.startswith("int"):
                values[x.name] = rng.integers(0, shape[0], shape, x.dtype)
            else:
                values[x.name] = rng.uniform(-1, 1, shape).astype(x.dtype)
        return values


def find_names(*items):
    """Return the identifiers in `items`, and the words of their representations."""
    return set(re.findall(r"[A-Za-z_]\w*", repr(items)))


def find_assigned_names(statements):
    """Return the names that `statements` assign or update, in order."""
    names = []
    for statement in statements:
        match statement:
            case If():
                names += find_assigned_names(statement.then + statement.otherwise)
            case Loop():
                names += find_assigned_names(statement.body + statement.traces)
            case _:
                names.append(statement.name)
    return list(dict.fromkeys(names))


def indent_lines(lines):
    return [f"    {line}" for line in lines or ["pass"]]
