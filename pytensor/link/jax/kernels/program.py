"""The emitter's form of a jaxpr: no calls, no dead code, and in-place updates scheduled late."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params


type Shape = tuple[int, ...]

#: The name of the primitive that marks a loop. Its parameter `trip_count` is an estimate.
MARKER_NAME = "loop_kernel"
_CALLS = {
    *("jit", "eval_jaxpr", "closed_call", "remat2", "checkpoint", "x64_call"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call", MARKER_NAME),
}
#: The method that computes each of these primitives from others.
_EXPANSIONS = {"linear_map": "impl", "call_hi_primitive": "to_lojax"}
_IDENTITIES = {"copy", "stop_gradient", "optimization_barrier", "pvary", "name"}
_DTYPES = {*map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split())}


class UnsupportedError(Exception):
    """A loop has a primitive or a type that the emitter lacks."""


@dataclass(eq=False)
class Variable:
    shape: Shape
    dtype: np.dtype[Any]
    #: The value of a constant.
    value: Any = None

    @property
    def size(self) -> int:
        return prod(self.shape)


@dataclass(eq=False)
class Node:
    """An equation. The `blocks` are its bodies or branches."""

    name: str
    params: Mapping[str, Any]
    inputs: list[Variable]
    outputs: list[Variable]
    blocks: list["Block"] = field(default_factory=list)
    #: For a loop, the number of iterations, which for a while loop is an estimate.
    trip_count: int = 1

    @property
    def carries(self) -> range:
        """The indices of the inputs that may be updated in place into the first outputs."""
        if self.name == "while":
            return range(len(self.inputs) - len(self.outputs), len(self.inputs))
        if self.name == "scan":
            count_unstacked = lambda outer, inner: sum(
                len(a.shape) == len(b.shape) for a, b in zip(outer, inner, strict=True)
            )
            stop = count_unstacked(self.inputs, self.blocks[0].inputs)
            count = count_unstacked(self.outputs, self.blocks[0].outputs)
            return range(stop - count, stop)
        return range(self.name.startswith(("dynamic_update_slice", "scatter")))


class Block(NamedTuple):
    inputs: list[Variable]
    nodes: list[Node]
    outputs: list[Variable]

    def walk_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for block in node.blocks:
                yield from block.walk_nodes()

    def find_array_constants(self) -> list[Variable]:
        """Return the constants that become operands of the kernel, instead of code."""
        blocks = [self, *(block for node in self.walk_nodes() for block in node.blocks)]
        used = [v for block in blocks for v in block.outputs]
        used += [v for node in self.walk_nodes() for v in node.inputs]
        return [v for v in dict.fromkeys(used) if v.value is not None and v.size != 1]


def convert_jaxpr(jaxpr: Jaxpr, platform: str, trip_count: int) -> Block:
    """Return `jaxpr` for `platform`. Its while loops run about `trip_count` iterations."""
    inputs = [_make_variable(v.aval) for v in jaxpr.invars]
    nodes: list[Node] = []
    outputs = _inline_jaxpr(jaxpr, inputs, nodes, platform, trip_count)
    return Block(inputs, _delay_updates(_remove_dead_nodes(nodes, outputs)), outputs)


def _make_variable(aval: Any, value: Any = None) -> Variable:
    if (dtype := getattr(aval, "dtype", aval)) not in _DTYPES:
        raise UnsupportedError(f"kernels do not support the type {dtype}")
    return Variable(aval.shape, dtype, value)


def _inline_jaxpr(
    jaxpr: Jaxpr,
    inputs: Sequence[Variable],
    nodes: list[Node],
    platform: str,
    trip_count: int,
) -> list[Variable]:
    """Append the equations of `jaxpr` to `nodes`, and return its outputs."""
    variables = dict(zip(jaxpr.invars, inputs, strict=True))
    for v, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
        variables[v] = _make_variable(v.aval, value)

    def read_atom(v: Any) -> Variable:
        return _make_variable(v.aval, v.val) if isinstance(v, Literal) else variables[v]

    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        operands = [*map(read_atom, equation.invars)]
        if name in _IDENTITIES or _is_exact_rounding(equation):
            results = operands
        elif name == "platform_index":
            index = _find_platform_index(params["platforms"], platform)
            results = [_make_variable(equation.outvars[0].aval, index)]
        elif call := _resolve_call(equation, operands, platform):
            inner_count = params["trip_count"] if name == MARKER_NAME else trip_count
            results = _inline_jaxpr(*call, nodes, platform, inner_count)
        else:
            results = [_make_variable(v.aval) for v in equation.outvars]
            node = Node(name, params, operands, results)
            bodies: Sequence[Jaxpr]
            if name == "while":
                bodies = params["cond_jaxpr"], params["body_jaxpr"]
                node.trip_count = trip_count
            else:
                bodies = (
                    (*jaxprs_in_params(params),) if name in ("scan", "cond") else ()
                )
                node.trip_count = params["length"] if name == "scan" else 1
            node.blocks = [convert_jaxpr(x, platform, trip_count) for x in bodies]
            nodes.append(node)
        variables.update(zip(equation.outvars, results, strict=True))
    return [*map(read_atom, jaxpr.outvars)]


def _is_exact_rounding(equation: JaxprEqn) -> bool:
    """Return whether `equation` rounds to its own type, as `jax.checkpoint` does to a residual."""
    if equation.primitive.name != "reduce_precision":
        return False
    info, params = jnp.finfo(equation.outvars[0].aval), equation.params
    return bool(
        params["exponent_bits"] >= info.nexp and params["mantissa_bits"] >= info.nmant
    )


def _resolve_call(
    equation: JaxprEqn, operands: list[Variable], platform: str
) -> tuple[Jaxpr, list[Variable]] | None:
    """Return the jaxpr that `equation` always evaluates, with its arguments."""
    name, params = equation.primitive.name, equation.params
    if name in _CALLS:
        keys = "call_jaxpr", "jaxpr", "call"
        return next(params[key] for key in keys if key in params), operands
    if expansion := _EXPANSIONS.get(name):
        evaluate = partial(getattr(equation.primitive, expansion), **params)
        return jax.make_jaxpr(evaluate)(*(v.aval for v in equation.invars)), operands
    if name == "custom_linear_solve":
        matvec, vecmat, solve, transposed = params["const_lengths"]
        start = matvec + vecmat
        del operands[start + solve : start + solve + transposed]
        return params["jaxprs"].solve, operands[start:]
    if name == "cond" and (choices := params.get("branches_platforms")):
        return params["branches"][_find_platform_index(choices, platform)], operands[1:]
    return None


def _find_platform_index(choices: Sequence[Sequence[str] | None], platform: str) -> int:
    for index, platforms in enumerate(choices):
        if platforms is None or platform in platforms:
            return index
    raise UnsupportedError(f"a conditional has no branch for the platform {platform}")


def _remove_dead_nodes(nodes: list[Node], outputs: list[Variable]) -> list[Node]:
    live, required = set(outputs), []
    for node in reversed(nodes):
        if not live.isdisjoint(node.outputs):
            live.update(node.inputs)
            required.append(node)
    return required[::-1]


def _delay_updates(nodes: list[Node]) -> list[Node]:
    """Order `nodes` so that the reads of an array precede its update, which then needs no copy."""
    levels: dict[Variable, int] = {}
    latest_update = 0
    for node in nodes:
        level = max((levels.get(v, 0) for v in node.inputs), default=0)
        if node.carries or node.blocks:
            level = latest_update = max(level, latest_update) + 1
        levels.update(dict.fromkeys(node.outputs, level))
    return sorted(nodes, key=lambda node: levels[node.outputs[0]])
