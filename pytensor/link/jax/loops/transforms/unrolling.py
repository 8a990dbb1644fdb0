"""Unrolling: a short inner loop becomes straight-line code, which XLA fuses into one kernel.

It requires a static trip count, and a body of elementwise operations::

    for x in data:                      for x in data:
        for _ in range(3):      ->          y = f(f(f(y, x), x), x)
            y = f(y, x)
"""

from functools import partial

import jax
import jax.numpy as jnp

from pytensor.bounds import Size
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.target import Target
from pytensor.link.jax.core.trace_info import Rejection
from pytensor.link.jax.cost_model import batching as thresholds
from pytensor.link.jax.jaxpr_passes import dataflow
from pytensor.link.jax.loops.analysis.summary import LoopSummary
from pytensor.link.jax.loops.codegen import emission, sequential
from pytensor.link.jax.loops.codegen.sequential import LoopResult, LoopState
from pytensor.link.jax.loops.codegen.traced_body import TracedBody
from pytensor.link.jax.loops.plans import Planned, Unrolled


def plan_unrolling(loop: LoopSummary, target: Target) -> Planned[Unrolled]:
    count = loop.trip_count
    if not (loop.is_inner and isinstance(count, int)) or loop.exits_early:
        return None
    if loop.has_host_callback or not 1 < count <= target.costs.max_unrolled_trip_count:
        return None
    return Unrolled()


def emit_unrolled_loop(
    scope: Scope, full_body: TracedBody, loop: LoopSummary, plan: Unrolled
) -> emission.EmittedLoop | Rejection:
    if name := thresholds.find_unfused_primitive(full_body.subtrace.jaxpr):
        return Rejection(plan.name, f"XLA does not fuse the {name} in the body")
    equations = dataflow.walk_equations(full_body.subtrace.jaxpr.eqns)
    total = len(full_body.iterations) * sum(1 for _ in equations)
    if total > (limit := thresholds.MAX_UNROLLED_EQUATIONS):
        return Rejection(plan.name, f"{total} equations are more than {limit}")
    return emission.EmittedLoop(plan, [full_body], [partial(_run_unrolled, full_body)])


def _run_unrolled(
    traced: TracedBody, scope: Scope, trip_count: Size, state: LoopState
) -> LoopResult:
    rows, results = traced.make_rows(state.carry), []
    for k in traced.iterations:
        row = jax.tree.map(lambda x, k=k: x[k], rows)
        state, recorded = sequential.run_iteration(traced, state, row)
        results.append(recorded)
    return state, jax.tree.map(lambda *items: jnp.stack(items), *results)
