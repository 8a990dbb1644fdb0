"""A random graph, written as Python source and executed one statement at a time."""

import random
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from textwrap import dedent

import numpy as np

import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import ifelse
from pytensor.gradient import NullTypeGradError, disconnected_grad
from pytensor.graph.basic import Variable
from pytensor.raise_op import Assert, CheckAndRaise
from pytensor.scan import until
from pytensor.tensor.signal import convolve1d
from pytensor.typed_list import TypedListType, length, make_list


CALL_COUNT = 3
SIGNED_DTYPES = ("int64", "int64", "int32", "int16", "int8")
INTEGER_DTYPES = (*SIGNED_DTYPES, "uint8", "uint16", "uint32", "uint64")

NAMESPACE = dict(
    np=np,
    pt=pt,
    Assert=Assert,
    CheckAndRaise=CheckAndRaise,
    OpFromGraph=OpFromGraph,
    SharedVariable=SharedVariable,
    TypedListType=TypedListType,
    convolve1d=convolve1d,
    disconnected_grad=disconnected_grad,
    ifelse=ifelse,
    length=length,
    make_list=make_list,
    scan=partial(pytensor.scan, return_updates=False),
    shared=pytensor.shared,
    until=until,
)


@dataclass(frozen=True)
class NamedVariable:
    """A variable that formats as its `name`.

    If `is_exact`, its value has no rounding error, so it may be compared, sorted or
    cast to an integer without the result depending on the back end.
    """

    name: str
    variable: Variable
    is_exact: bool

    def __str__(self):
        return self.name

    @property
    def ndim(self):
        return self.variable.type.ndim

    @property
    def dtype(self):
        return self.variable.type.dtype

    @property
    def is_float(self):
        return self.dtype.startswith("float")


def format_subscript(axis, index):
    """Return the subscript that applies `index` to `axis`."""
    return f"[{':, ' * axis}{index}]"


class RandomGraph:
    """The source, inputs and outputs of one graph, with the values of each call."""

    def __init__(self, seed, prefers_narrow=False):
        self.random = random.Random(seed)
        self.rng = np.random.default_rng(seed)
        self.prefers_narrow = prefers_narrow
        self.floatX = pytensor.config.floatX
        self.namespace = dict(NAMESPACE)
        self.lines = []
        self.arguments = {}
        self.shared = {}
        self.givens = {}
        self.parameters = []
        self.outputs = []

    def draw_choice(self, *options):
        return self.random.choice(options)

    def draw_bool(self, probability):
        return self.random.random() < probability

    def draw_int(self, low, high):
        return self.random.randint(low, high)

    def draw_axis(self, x):
        return self.random.randrange(x.ndim)

    def draw_per_call(self, draw_value):
        return [draw_value() for _ in range(CALL_COUNT)]

    def make_name(self, prefix):
        return f"{prefix}{len(self.lines)}"

    def execute_source(self, source):
        source = dedent(source).strip()
        self.lines.append(source)
        exec(source, self.namespace)

    def add_value(self, expression, is_exact=False, name=None):
        name = name or self.make_name("v")
        self.execute_source(f"{name} = {expression}")
        variable = self.namespace[name]
        is_integer = str(getattr(variable, "dtype", "")).startswith(
            ("int", "uint", "bool")
        )
        return NamedVariable(name, variable, is_exact or is_integer)

    def add_input(self, values, origin=None):
        """Add an argument, shared variable or constant, with one of `values` per call."""
        values = [np.asarray(v) for v in values]
        first, name = values[0], self.make_name("x")
        origin = origin or self.draw_choice("argument", "argument", "shared")
        if origin == "argument":
            is_static = all(v.shape == first.shape for v in values) and self.draw_bool(
                0.4
            )
            shape = tuple(n if is_static and n != 1 else None for n in first.shape)
            source = f"pt.tensor({name!r}, dtype='{first.dtype}', shape={shape})"
        else:
            self.namespace[f"{name}_value"] = first
            constructor = "shared" if origin == "shared" else "pt.constant"
            source = f"{constructor}({name}_value, name={name!r})"
        value = self.add_value(source, is_exact=True, name=name)
        if origin == "constant":
            self.lines[-1] += f"  # {first.tolist()}, {first.dtype}"
        else:
            (self.shared if origin == "shared" else self.arguments)[value] = values
        return value

    def draw_array(self, shape, dtype):
        if dtype == "bool":
            return self.rng.random(shape) < 0.5
        if dtype.startswith("float"):
            # Exact in float32, and never equal to a result of `draw_threshold`.
            return np.asarray(self.rng.integers(-128, 129, shape) / 64, dtype)
        low = 0 if dtype.startswith("u") else -6
        high = 128 if self.prefers_narrow and self.draw_bool(0.5) else 7
        return np.asarray(self.rng.integers(low, high, shape), dtype)

    def add_parameter(self, values, origin=None):
        """Add an input with respect to which gradients may be taken."""
        value = self.add_input(values, origin)
        if value.is_float:
            self.parameters.append(value)
        return value

    def add_array(self, *shape, dtype=None):
        return self.add_parameter(
            self.draw_per_call(lambda: self.draw_array(shape, dtype or self.floatX))
        )

    def add_int_array(self, low, high, *shape):
        """Add an integer array of `shape`, with elements from `low` to `high` inclusive."""
        dtype = self.draw_dtype([low, high], SIGNED_DTYPES)
        values = self.draw_per_call(
            lambda: self.rng.integers(low, high + 1, shape).astype(dtype)
        )
        return self.add_input(
            values, self.draw_choice("argument", "shared", "constant")
        )

    def draw_dtype(self, values, dtypes):
        low, high = min(values), max(values)
        return self.draw_choice(
            *(d for d in dtypes if np.iinfo(d).min <= low and high <= np.iinfo(d).max)
        )

    def add_int(self, low, high, dtypes=SIGNED_DTYPES):
        return self.add_int_from(
            self.draw_per_call(lambda: self.draw_int(low, high)), dtypes
        )

    def add_int_from(self, values, dtypes=SIGNED_DTYPES):
        """Add a run-time scalar with `values`: an input, a count or a cast float."""
        dtype = self.draw_dtype(values, dtypes)
        low, high = min(values), max(values)
        if max(-low, high) > 1000 or self.draw_bool(0.65):
            return self.add_input([np.array(v, dtype) for v in values])
        if self.draw_bool(0.7):
            indices = np.arange(high - low + 2)
            signs = [
                np.where(self.rng.permutation(indices) < v - low, 1, -1) for v in values
            ]
            data = self.add_input([s.astype(self.floatX) for s in signs])
            return self.add_value(f"(({data} > 0).sum() + {low}).astype('{dtype}')")
        data = self.add_input([np.array(v + 0.5, self.floatX) for v in values])
        return self.add_value(f"pt.floor({data}).astype('{dtype}')")

    def draw_threshold(self):
        return (self.draw_int(-48, 48) + 0.5) / 64

    def add_gradients(self):
        """Differentiate the last output, where the Ops define a gradient."""
        out = self.outputs[-1]
        if not (out.is_float and self.parameters):
            return
        cost = self.add_value(f"pt.tanh({out} / 4).sum()")
        for wrt in self.random.sample(self.parameters, min(2, len(self.parameters))):
            grad = f"pt.grad({cost}, {wrt}, disconnected_inputs='ignore')"
            # Upstream raises the TypeError for a gradient through some integer Ops.
            with suppress(NullTypeGradError, NotImplementedError, TypeError):
                self.outputs.append(self.add_value(grad))

    def __str__(self):
        lines = [*self.lines, f"outputs = [{', '.join(map(str, self.outputs))}]"]
        for call in range(CALL_COUNT):
            lines.append(f"# call {call}")
            for value, values in (self.arguments | self.shared).items():
                lines.append(f"{value} <- {values[call]!r}")
        return "\n".join(lines)
