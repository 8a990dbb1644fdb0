"""Deterministic measures of what a JAX function executes."""

from collections import Counter
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr


# XLA folds these into the indexing of their consumers.
VIEWS = (
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "slice", "rev", "iota"),
    *("copy", "stop_gradient", "optimization_barrier", "split", "unstack"),
)


class Counts(NamedTuple):
    """`work` is in array elements, and `steps` in iterations of any loop."""

    work: int
    steps: int


def count_elements(equation):
    """Return the elements that `equation` writes, or reads if it reduces or multiplies."""
    name, shapes = equation.primitive.name, [v.aval.shape for v in equation.invars]
    size = sum(prod(v.aval.shape) for v in equation.outvars)
    if name in VIEWS:
        return 0
    if name == "convert_element_type":
        return size * (equation.invars[0].aval.dtype != equation.outvars[0].aval.dtype)
    if name == "dynamic_update_slice":
        return prod(shapes[1])
    if name.startswith("scatter"):
        # A combining scatter computes each element and then writes it.
        return prod(shapes[2]) * (1 if name == "scatter" else 2)
    if name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        return size * prod(shapes[0][axis] for axis in contracted)
    return prod(shapes[0]) if name.startswith(("reduce", "arg")) else size


def _count_copies(jaxpr):
    """Of several updates of one array, only one can be in place."""
    updates = Counter(
        e.invars[0]
        for e in jaxpr.eqns
        if e.primitive.name.startswith(("scatter", "dynamic_update_slice"))
        and not hasattr(e.invars[0], "val")
    )
    return np.array([sum((n - 1) * prod(v.aval.shape) for v, n in updates.items()), 0])


def _count_statically(equation):
    """Return the work and steps of `equation`, or None if they depend on values."""
    if equation.primitive.name in ("while", "cond"):
        return None
    bodies = list(jaxprs_in_params(equation.params))
    if not bodies or equation.primitive.name.startswith(("scatter", "reduce")):
        return np.array([count_elements(equation), 0])
    inner = [_count_statically(e) for body in bodies for e in body.eqns]
    if any(counts is None for counts in inner):
        return None
    total = sum(inner) + sum(map(_count_copies, bodies))
    if equation.primitive.name != "scan":
        return total
    return (total + _count_iteration(equation)) * equation.params["length"]


def _split_scan(equation):
    """Return the numbers of constants and of carries of a scan."""
    body = equation.params["jaxpr"]
    count_unstacked = lambda outer, inner: sum(
        a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True)
    )
    carry_count = count_unstacked(equation.outvars, body.outvars)
    return count_unstacked(equation.invars, body.invars) - carry_count, carry_count


def _count_iteration(equation):
    """A scan slices its sequences and stacks its outputs, as a `while` does explicitly."""
    body, (constant_count, carry_count) = (
        equation.params["jaxpr"],
        _split_scan(equation),
    )
    rows = *body.invars[constant_count + carry_count :], *body.outvars[carry_count:]
    # XLA inlines a loop of one step.
    is_loop = equation.params["length"] > 1
    return np.array([2 + sum(prod(v.aval.shape) for v in rows), is_loop])


def _evaluate_jaxpr(jaxpr, *arguments):
    """Return the outputs of `jaxpr` and the counts of this evaluation."""
    values = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
    values |= dict(zip(jaxpr.invars, arguments, strict=True))
    read = lambda v: v.val if hasattr(v, "val") else values[v]
    total = jnp.asarray(_count_copies(jaxpr))
    for equation in jaxpr.eqns:
        operands = [*map(read, equation.invars)]
        if (counts := _count_statically(equation)) is None:
            results, counts = _evaluate_control_flow(equation, operands)
        else:
            inputs = [
                *dict.fromkeys(v for v in equation.invars if not hasattr(v, "val"))
            ]
            single = jaxpr.replace(
                eqns=[equation], invars=inputs, outvars=equation.outvars
            )
            results = jaxpr_as_fun(single)(*map(read, inputs))
        values |= zip(equation.outvars, results, strict=True)
        total += counts
    return [jnp.asarray(read(v), v.aval.dtype) for v in jaxpr.outvars], total


def _evaluate_control_flow(equation, operands):
    params, zero = equation.params, jnp.zeros(2, int)
    operands = [
        jnp.asarray(x, v.aval.dtype)
        for x, v in zip(operands, equation.invars, strict=True)
    ]
    if equation.primitive.name == "cond":
        branches = [lambda *x, b=b: _evaluate_jaxpr(b, *x) for b in params["branches"]]
        if platforms := params.get("branches_platforms"):
            return branches[platforms.index(("cpu",))](*operands[1:])
        return lax.switch(operands[0], branches, *operands[1:])
    if equation.primitive.name == "while":
        first = params["cond_nconsts"]
        second = first + params["body_nconsts"]
        test = lambda carry: _evaluate_jaxpr(
            params["cond_jaxpr"], *operands[:first], *carry
        )

        def run_iteration(state):
            body_operands = *operands[first:second], *state[0]
            carry, counts = _evaluate_jaxpr(params["body_jaxpr"], *body_operands)
            return carry, state[1] + counts + test(carry)[1] + np.array([0, 1])

        is_active = lambda state: test(state[0])[0][0].any()
        return lax.while_loop(is_active, run_iteration, (operands[second:], zero))
    if equation.primitive.name == "scan":
        first, carry_count = _split_scan(equation)
        second = first + carry_count

        def run_step(state, rows):
            results, counts = _evaluate_jaxpr(
                params["jaxpr"], *operands[:first], *state[0], *rows
            )
            total = state[1] + counts + _count_iteration(equation)
            return (results[:carry_count], total), results[carry_count:]

        (carry, total), stacks = lax.scan(
            run_step,
            (operands[first:second], zero),
            operands[second:],
            params["length"],
            params["reverse"],
        )
        return [*carry, *stacks], total
    return _evaluate_jaxpr(next(jaxprs_in_params(params)), *operands)


def count_execution(function, arguments):
    """Return the `Counts` of ``function(*arguments)``, without its dead code."""
    jaxpr = jax.make_jaxpr(function)(*arguments)
    jaxpr, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    static = [*map(_count_statically, jaxpr.eqns)]
    if all(counts is not None for counts in static):
        return Counts(*sum(static, _count_copies(jaxpr)).tolist())
    count = jax.jit(lambda *leaves: _evaluate_jaxpr(jaxpr, *leaves)[1])
    return Counts(*count(*jax.tree.leaves(arguments)).tolist())


def measure_memory(jitted, arguments):
    """Return the bytes that the compiled function allocates, its outputs included."""
    usage = jitted.lower(*arguments).compile().memory_analysis()
    return usage.temp_size_in_bytes + usage.output_size_in_bytes
