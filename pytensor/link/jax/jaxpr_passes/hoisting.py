"""Splitting the jaxpr of an iteration into a part that runs before the loop, and the rest."""

from collections.abc import Sequence

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from pytensor.link.jax.jaxpr_passes import dataflow


def hoist_results(
    jaxpr: Jaxpr, results: Sequence[Var], input_index: int
) -> tuple[Jaxpr, Jaxpr]:
    """Return a jaxpr that computes `results`, and one that computes the rest of `jaxpr`.

    The first has the inputs of `jaxpr`. The second also takes `results`, at `input_index`.
    """
    hoisted = dataflow.find_required_equations(jaxpr.eqns, results)
    others = [e for e in jaxpr.eqns if set(e.outvars).isdisjoint(results)]
    remaining = dataflow.find_required_equations(others, jaxpr.outvars)
    inputs = [*jaxpr.invars[:input_index], *results, *jaxpr.invars[input_index:]]
    first = jaxpr.replace(eqns=[*map(_use_highest_precision, hoisted)], outvars=results)
    return first, jaxpr.replace(eqns=remaining, invars=inputs)


def _use_highest_precision(equation: JaxprEqn) -> JaxprEqn:
    """A GPU would round the operands of a batch of products, but not those of a single one."""
    if "precision" not in equation.params:
        return equation
    highest = (jax.lax.Precision.HIGHEST,) * 2
    return equation.replace(params={**equation.params, "precision": highest})
