"""Checkpointing: a loop with too many residuals saves only its carry, once for each chunk.

The reverse pass recomputes one chunk at a time::

    for t in range(10_000):             for chunk in range(100):
        x = f(x)                ->          x = checkpoint(run_100_iterations)(x)
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import ceil
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.cost_model import reverse as thresholds
from pytensor.link.jax.jaxpr_passes import dataflow
from pytensor.link.jax.loops.codegen.reverse import structure
from pytensor.link.jax.loops.codegen.reverse.structure import count_bytes


#: The derivatives of these primitives depend only on their integer and boolean operands.
_LINEAR_PRIMITIVES = frozenset(
    """add add_any broadcast_in_dim concatenate convert_element_type copy cumsum
    dynamic_slice dynamic_update_slice gather neg optimization_barrier pad reduce_sum reshape
    rev scatter scatter-add select_n slice split squeeze stack stop_gradient sub transpose
    unstack""".split()
)
#: The derivatives of these need only their operands, and none if the other is a literal.
_PRODUCTS = frozenset({"mul", "dot_general", "conv_general_dilated"})


class Checkpoints(NamedTuple):
    """The `chunk_sizes` of a loop from the outermost level, and its residuals in bytes."""

    chunk_sizes: tuple[int, ...]
    saved_bytes: int
    unchunked_bytes: int

    def __str__(self) -> str:
        sizes = " and ".join(map(str, self.chunk_sizes))
        return (
            f"the gradient recomputes chunks of {sizes} iterations, to save about "
            f"{self.saved_bytes >> 20} MiB instead of {self.unchunked_bytes >> 20} MiB "
            f"(budget: {thresholds.MAX_RESIDUAL_BYTES >> 20} MiB)"
        )


def plan_checkpoints(scan: JaxprEqn) -> Checkpoints:
    """Return the fewest levels of chunks that meet the budget, or else the most allowed."""
    body, length = scan.params["jaxpr"], scan.params["length"]
    constant_count, _ = structure.count_scan_operands(scan)
    residuals = _estimate_residuals(body, set(body.invars[constant_count:]))
    carry = max(count_bytes(structure.get_carries(scan)), 1)
    best = Checkpoints((), length * residuals, length * residuals)
    if scan.params["reverse"] or body.effects:
        return best
    for levels in range(1, thresholds.MAX_CHECKPOINT_LEVELS + 1):
        if best.saved_bytes <= thresholds.MAX_RESIDUAL_BYTES:
            break
        # Memory is least if each level's carries take as much as a chunk's residuals.
        width = (length * residuals / carry) ** (1 / (levels + 1))
        width = min(width, length ** (1 / levels))
        sizes = [length]
        for _ in range(levels):
            sizes.append(_choose_chunk_size(sizes[-1], sizes[-1] / width))
        carry_count = sum(ceil(a / b) for a, b in pairwise(sizes))
        saved = carry_count * carry + sizes[-1] * residuals
        if thresholds.MIN_CHECKPOINT_GAIN * saved <= best.saved_bytes:
            best = Checkpoints(tuple(sizes[1:]), saved, best.unchunked_bytes)
    return best


def _choose_chunk_size(length: int, optimum: float) -> int:
    """Return a size near `optimum`, which divides `length` if one does."""
    optimum, factor = min(max(optimum, 1), length), thresholds.MAX_CHUNK_SIZE_DEVIATION
    sizes = range(ceil(optimum / factor), min(int(optimum * factor), length) + 1)
    return min(sizes, key=lambda size: (length % size > 0, abs(size - optimum)))


def _estimate_residuals(jaxpr: Jaxpr, inputs: set[Var]) -> int:
    """Return the bytes that `jax.grad` saves of `jaxpr`, among those that depend on `inputs`."""
    varying = dataflow.find_dependents(jaxpr.eqns, inputs)
    saved: set[Var] = set()
    total = 0
    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, equation.invars
        variables = dataflow.filter_variables(operands)
        if varying.isdisjoint(variables) or not any(map(_is_float, equation.outvars)):
            continue
        if name == "scan":
            total += plan_checkpoints(equation).saved_bytes
        elif bodies := structure.get_bodies(equation):
            inner = sum(
                _estimate_residuals(b, structure.map_to_inputs(equation, b, varying))
                for b in bodies
            )
            if structure.is_checkpoint(equation) and not equation.params["policy"]:
                inner = min(inner, count_bytes(variables & varying))
            total += inner
        elif name in _LINEAR_PRIMITIVES:
            saved |= {x for x in variables if not _is_float(x)}
        elif name in _PRODUCTS:
            saved |= variables if all(isinstance(x, Var) for x in operands) else set()
        elif any(map(_is_float, variables)):
            saved |= variables | set(equation.outvars)
    return total + count_bytes(saved & varying)


def _is_float(variable: Any) -> bool:
    return jnp.issubdtype(variable.aval.dtype, jnp.inexact)


def scan_in_chunks(
    step: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    carry: PyTree,
    rows: PyTree,
    length: int,
    chunk_sizes: Sequence[int],
) -> tuple[PyTree, PyTree]:
    """Like `lax.scan`, with a checkpoint for each chunk of the nested `chunk_sizes`."""
    if not chunk_sizes:
        return lax.scan(step, carry, rows, length)
    size, *inner_sizes = chunk_sizes
    count, remainder = divmod(length, size)
    if not count:
        return scan_in_chunks(step, carry, rows, length, inner_sizes)

    def make_chunk(size: int) -> Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]:
        run_chunk = lambda *x: scan_in_chunks(step, *x, size, inner_sizes)
        return jax.checkpoint(run_chunk, prevent_cse=False, policy=_calls_host)

    split_rows = lambda x: x[: count * size].reshape(count, size, *x.shape[1:])
    carry, stacks = lax.scan(
        make_chunk(size), carry, jax.tree.map(split_rows, rows), count
    )
    stacks = jax.tree.map(lambda x: lax.collapse(x, 0, 2), stacks)
    if remainder:
        # The reverse pass starts with these iterations, so they need no checkpoint.
        last_rows = jax.tree.map(lambda x: x[count * size :], rows)
        carry, last = scan_in_chunks(step, carry, last_rows, remainder, inner_sizes)
        stacks = jax.tree.map(lambda *x: jnp.concatenate(x), stacks, last)
    return carry, stacks


def _calls_host(primitive: object, *operands: object, **params: Any) -> bool:
    """The policy that saves the results of a host Op, so that it runs only once."""
    bodies = jaxprs_in_params(params)
    return "callback" in params or any(map(dataflow.has_callback, bodies))


def extend_policy(policy: Any, body: Jaxpr, mutable: set[Var]) -> Any:
    """Return a checkpoint's `policy`, which also saves reads if they are less than the state."""
    state_bytes = count_bytes(filter(structure.is_large, mutable))
    if _count_read_bytes(body, mutable) >= state_bytes:
        return policy

    def is_saved(primitive: Any, *operands: Any, **params: Any) -> bool:
        # Each read of a mutable array passes through a barrier.
        is_read = primitive.name == "optimization_barrier"
        return is_read or bool(policy and policy(primitive, *operands, **params))

    return is_saved


def _count_read_bytes(jaxpr: Jaxpr, inputs: set[Var]) -> int:
    """Return the size of all partial reads in `jaxpr` of arrays that depend on `inputs`."""
    mutable, total = dataflow.find_dependents(jaxpr.eqns, inputs), 0
    for equation in jaxpr.eqns:
        if structure.is_partial_read(equation) and equation.invars[0] in mutable:
            total += count_bytes(equation.outvars)
        for body in structure.get_bodies(equation):
            inner = structure.map_to_inputs(equation, body, mutable)
            total += equation.params.get("length", 1) * _count_read_bytes(body, inner)
    return total
