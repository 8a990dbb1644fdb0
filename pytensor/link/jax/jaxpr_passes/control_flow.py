"""Queries on the loops and conditionals of a jaxpr."""

from collections.abc import Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Var

from pytensor.link.jax.jaxpr_passes import dataflow
from pytensor.link.jax.jaxpr_passes.dataflow import Equations, JaxprAtom


def is_conditional(equation: JaxprEqn) -> bool:
    """Return whether `equation` branches at run time, and not on the platform."""
    is_cond = equation.primitive.name == "cond"
    return is_cond and not equation.params.get("branches_platforms")


def has_primitive(equations: Equations, *names: str) -> bool:
    return any(e.primitive.name in names for e in dataflow.walk_equations(equations))


def has_loop(equations: Equations) -> bool:
    return has_primitive(equations, "while", "scan")


def has_control_flow(equations: Equations) -> bool:
    """Return whether values decide what `equations` execute, at any depth."""
    return any(
        equation.primitive.name == "while" or is_conditional(equation)
        for equation in dataflow.walk_equations(equations)
    )


def split_scan_operands(equation: JaxprEqn) -> tuple[int, int]:
    """Return the index of the first carry among the operands of a scan, and of the first sequence."""

    def count_unstacked(outer: Sequence[JaxprAtom], inner: Sequence[JaxprAtom]) -> int:
        pairs = zip(outer, inner, strict=True)
        get_shape = dataflow.get_atom_shape
        return sum(get_shape(a) == get_shape(b) for a, b in pairs)

    body = equation.params["jaxpr"]
    stop = count_unstacked(equation.invars, body.invars)
    return stop - count_unstacked(equation.outvars, body.outvars), stop


def find_varying_carries(
    body: Jaxpr, is_varying: Sequence[bool], first: int, stop: int
) -> list[bool]:
    """Return `is_varying`, for each input of a loop's `body`, as it is after any iteration.

    The inputs from `first` up to `stop` are the carry, and so are the first outputs.
    """
    flags, previous = list(is_varying), None
    while flags != previous:
        previous = list(flags)
        inputs = (v for v, flag in zip(body.invars, flags, strict=True) if flag)
        varying = dataflow.find_dependents(body.eqns, inputs)
        for k, output in zip(range(first, stop), body.outvars):
            flags[k] |= isinstance(output, Var) and output in varying
    return flags
