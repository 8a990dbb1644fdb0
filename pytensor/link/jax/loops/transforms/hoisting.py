"""Hoisting: products with an invariant matrix are batched ahead of the loop."""

from collections.abc import Collection
from dataclasses import replace

import jax

from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.cost_model import loops as thresholds
from pytensor.link.jax.jaxpr_passes import dataflow, hoisting
from pytensor.link.jax.loops.codegen.emission import EmittedLoop, make_sequential_runner
from pytensor.link.jax.loops.codegen.traced_body import TracedBody
from pytensor.link.jax.loops.plans import Sequential


def apply_hoisting(
    scope: Scope, traced: TracedBody, read_only: Collection[int] = ()
) -> TracedBody:
    """Return `traced`, with the products that are cheaper as a batch in `hoisted`.

    `read_only` has the indices of the flattened carry's arrays that no iteration changes.
    """
    jaxpr, costs = traced.subtrace.jaxpr, scope.target.costs
    input_count = len(jaxpr.invars) - len(jax.tree.leaves(traced.carry_shapes))
    inputs, carry = jaxpr.invars[:input_count], jaxpr.invars[input_count:]
    equations = dataflow.find_live_equations(jaxpr)
    written = (variable for k, variable in enumerate(carry) if k not in read_only)
    carried = dataflow.find_dependents(equations, written)

    ratio, minimum = thresholds.MAX_BATCH_TO_OPERAND_RATIO, costs.min_shared_operand
    results = []
    for equation, operand_size in dataflow.find_shared_products(
        equations, inputs, minimum
    ):
        if equation.outvars[0] not in carried:
            required = dataflow.find_required_equations(equations, equation.outvars)
            size = dataflow.estimate_iteration_size(required, inputs)
            max_size = max(costs.max_batch_work, ratio * operand_size)
            if len(traced.iterations) * size <= max_size:
                results.append(equation.outvars[0])
    if not results:
        return traced
    hoisted, remainder = hoisting.hoist_results(jaxpr, results, input_count)
    return replace(traced.replace_jaxpr(remainder), hoisted=hoisted)


def emit_sequential_loop(scope: Scope, traced: TracedBody, hoists: bool) -> EmittedLoop:
    """Return `traced` as one loop, which is always legal. See `Sequential` for `hoists`."""
    traced = apply_hoisting(scope, traced) if hoists else traced
    return EmittedLoop(Sequential(hoists), [traced], [make_sequential_runner(traced)])
