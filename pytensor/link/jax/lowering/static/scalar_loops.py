"""`ScalarLoop`, and the derivatives that are written as one."""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.scipy import special

from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.arrays import Array, PyTree, get_jax_dtype
from pytensor.link.jax.core.broadcasting import resize_for_broadcast, unify_shapes
from pytensor.link.jax.core.padded import Padded, apply_mask
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.dispatch.basic import jax_funcify
from pytensor.scalar.basic import get_scalar_type
from pytensor.scalar.loop import ScalarLoop
from pytensor.scalar.math import BetaInc, betainc_grad


type Lowering = Callable[..., PyTree]


@jax_funcify.register(ScalarLoop)
def jax_funcify_ScalarLoop(op: ScalarLoop, **kwargs: Any) -> Lowering:
    """Run all elements in one loop, until the last of them has terminated."""
    body, state_count = jax_funcify(op.fgraph), op.nout - op.is_while

    def run_loop(limit: Array, *operands: Array) -> PyTree:
        def run_iteration(state: PyTree) -> PyTree:
            counter, values = state
            return counter + 1, body(*values[:state_count], *operands[state_count:])

        def should_continue(state: PyTree) -> Array:
            counter, values = state
            return (counter < limit) & ~(values[-1] if op.is_while else np.False_)

        starts = [*operands[:state_count], False][: op.nout]
        dtypes = (get_jax_dtype(output_type.dtype) for output_type in op.outputs_type)
        values = tuple(map(jnp.asarray, starts, dtypes))
        state = jnp.zeros_like(limit), values
        _, values = lax.while_loop(should_continue, run_iteration, state)
        return values if op.nout > 1 else values[0]

    return jnp.vectorize(run_loop)


@rule(ScalarLoop, always=True)
def lower_scalar_loop(scope: Scope, node: Apply, *inputs: Padded) -> list[Padded]:
    """Give padding a trip count of 0, since its loop might never terminate."""
    op = getattr(node.op, "scalar_op", node.op)
    patterns = [getattr(v.type, "broadcastable", ()) for v in node.inputs]
    lengths, capacities = unify_shapes(scope, inputs, patterns)
    limits, *operands = (
        resize_for_broadcast(x, pattern, capacities)
        for x, pattern in zip(inputs, patterns, strict=True)
    )
    limits = apply_mask(limits, scope.make_mask(lengths, capacities))
    if not op.is_while:
        error = ValueError("ScalarLoop does not have a termination condition.")
        scope.require(jnp.all(limits >= 0), error)
    funcify = lambda: jax_funcify(op, node=node)
    loop = scope.interpreter.get_or_compute((op, "loop"), funcify)
    results = loop(limits, *operands)
    return [Padded(x, lengths) for x in (results if op.nout > 1 else [results])]


@jax_funcify.register(BetaInc)
def jax_funcify_BetaInc(op: BetaInc, **kwargs: Any) -> Lowering:
    """Add the derivatives in `a` and `b`. JAX has only that in `x`."""
    return _compute_betainc


@jax.custom_jvp
def _compute_betainc(a: Array, b: Array, x: Array) -> Array:
    return special.betainc(a, b, x)


@cache
def _make_shape_derivative(is_first: bool, dtype: str) -> Lowering:
    """Return the derivative of `betainc` in `a` if `is_first`, and otherwise in `b`."""
    a, b, x = (get_scalar_type(dtype)() for _ in range(3))
    function = jax_funcify(FunctionGraph([a, b, x], [betainc_grad(a, b, x, is_first)]))
    return jnp.vectorize(lambda *values: function(*values)[0].astype(dtype))


def _differentiate_betainc(
    operands: Sequence[Array], tangents: PyTree
) -> tuple[Array, Array]:
    (a, b, x), result = operands, _compute_betainc(*operands)
    terms = [
        tangent * _make_shape_derivative(k == 0, result.dtype.name)(a, b, x)
        for k, tangent in enumerate(tangents[:2])
        if not isinstance(tangent, SymbolicZero)
    ]
    if not isinstance(tangents[2], SymbolicZero):
        terms.append(jax.jvp(lambda x: special.betainc(a, b, x), [x], [tangents[2]])[1])
    return result, reduce(jnp.add, terms)


_compute_betainc.defjvp(_differentiate_betainc, symbolic_zeros=True)
