"""Run-time checks of values: assertions, and Ops that give NaN where `perform` does not."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from pytensor.bounds import all_of, clip, compute_range, less_equal
from pytensor.graph.basic import Apply
from pytensor.link.jax.core.abstract_values import (
    get_expr,
    get_value_range,
    materialize_exprs,
)
from pytensor.link.jax.core.broadcasting import resize_for_broadcast
from pytensor.link.jax.core.padded import Padded, Value
from pytensor.link.jax.core.registry import has_foreign_dispatch, rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.lowering.rules.elemwise import lower_elemwise
from pytensor.link.jax.lowering.static.decompositions import get_expm_limits
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.math import Hyp2F1
from pytensor.tensor.linalg.products import Expm
from pytensor.tensor.specify import SpecifyRange


@rule(CheckAndRaise, always=True)
def lower_check_and_raise(
    scope: Scope, node: Apply, x: Value, *conditions: Padded
) -> list[Value]:
    # PyMC's samplers register a lowering that skips its checks. Do so if nothing can raise.
    if scope.target.can_raise or not has_foreign_dispatch(type(node.op)):
        scope.require(all_of(*map(get_expr, conditions)), node.op.exc_type(node.op.msg))
    return [x]


@rule(SpecifyRange, always=True)
def lower_specify_range(scope: Scope, node: Apply, x: Padded, *ends: Padded) -> Padded:
    """Check that `x` is within `ends`, and return it with that value range."""
    low, high = map(get_expr, ends)
    error = ValueError(f"specify_range: a value is outside [{low}, {high}]")
    min_value = max(compute_range(low).low, get_value_range(x).low)
    max_value = min(compute_range(high).high, get_value_range(x).high)
    if min_value > max_value and x.ndim == 0:
        raise error

    if x.ndim == 0 and x.dtype != "uint64":
        value = get_expr(x)
        scope.require(all_of(less_equal(low, value), less_equal(value, high)), error)
        return materialize_exprs(scope, clip(value, min_value, max_value), x.dtype)

    xp = np if x.is_known and all(end.is_known for end in ends) else jnp
    in_range = (ends[0].data <= x.data) & (x.data <= ends[1].data)
    scope.require(xp.all(scope.fill(Padded(in_range, x.lengths), True)), error)
    if x.is_known or min_value > max_value:
        return x
    x = replace(x, symbolic_values=None, index_function=None)
    return x.with_abstract_value(symbolic_range=(min_value, max_value))


@rule(Hyp2F1, always=True)
def lower_hyp2f1(scope: Scope, node: Apply, *inputs: Padded) -> list[Padded]:
    """Raise if the result is NaN where no input is, which marks a loss of precision."""
    outputs = lower_elemwise(scope, node, *inputs)
    if scope.target.can_raise:
        (result,) = outputs
        has_failed = jnp.isnan(scope.fill(result, 0))
        for variable, x in zip(node.inputs, inputs, strict=True):
            pattern = getattr(variable.type, "broadcastable", ())
            data = resize_for_broadcast(x, pattern, result.capacities)
            has_failed &= ~jnp.isnan(data)
        message = (
            "JAX mode cannot compute hyp2f1 precisely at these arguments. "
            "Use float64 and smaller parameters, or another back end."
        )
        scope.require(~has_failed.any(), FloatingPointError(message))
    return outputs


@rule(Expm, always=True)
def lower_expm(scope: Scope, node: Apply, a: Padded) -> Value:
    """Check the 1-norm of `a`, and then run at the exact shape."""
    _, limit = get_expm_limits(node)
    norm = jnp.abs(scope.fill(a, 0)).sum(0).max(initial=0)
    message = (
        f"JAX mode cannot compute expm precisely at a 1-norm above {limit:.0e}. "
        "Use float64 and a smaller matrix norm, or another back end."
    )
    scope.require(~(jnp.isfinite(norm) & (norm > limit)), FloatingPointError(message))
    return NotImplemented
