"""The pass pipeline of the polyhedral scheduler, and its entry point."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jax.numpy as jnp

from pytensor.bounds import Expr
from pytensor.configdefaults import config
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.core.abstract_values import is_discrete, materialize_exprs
from pytensor.link.jax.core.errors import format_location
from pytensor.link.jax.core.padded import Padded, Value, get_jax_dtype
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.speculation import Site, Speculation
from pytensor.link.jax.core.trace_info import Rejection
from pytensor.link.jax.cost_model.gradients import favor_wavefront
from pytensor.link.jax.loops.polyhedral import printing, profitability, verifier
from pytensor.link.jax.loops.polyhedral.dependences import compute_dependences
from pytensor.link.jax.loops.polyhedral.emission import Emitter
from pytensor.link.jax.loops.polyhedral.lifting import lift_nest
from pytensor.link.jax.loops.polyhedral.ops import ScheduledScan
from pytensor.link.jax.loops.polyhedral.renaming import rename_buffer
from pytensor.link.jax.loops.polyhedral.schedule import Schedule
from pytensor.link.jax.loops.polyhedral.scheduler import NoSchedule, Scheduler
from pytensor.link.jax.loops.polyhedral.signatures import ScanSignature
from pytensor.link.jax.loops.polyhedral.statements import Nest, Unsupported
from pytensor.scan.op import Scan
from pytensor.tensor.rewriting.jax_traces import get_user_trace


_logger = logging.getLogger("pytensor.link.jax")


class Reordering(NamedTuple):
    """A schedule and its graph, which takes the parameters and then some inputs of the Scan."""

    schedule: Schedule
    fgraph: FunctionGraph
    input_indices: Sequence[int]


def _log_ir[T](pass_name: str, format_ir: Callable[[T], str], result: T) -> None:
    if _logger.isEnabledFor(logging.DEBUG):
        _logger.debug("After %s:\n%s", pass_name, format_ir(result))


def run_passes(
    scope: Scope, node: Apply, signature: ScanSignature, site: Site | None
) -> Reordering:
    """Run every pass on the Scan `node`, or raise `Unsupported` with the reason.

    Contractions may speculate at `site`, unless it is None.
    """
    costs, may_speculate = scope.target.costs, site is not None
    parameters, inputs = signature.make_inputs(node)
    # An inlined reduction needs no buffer, and costs nothing if its loop becomes an axis.
    for stores_reductions in False, True:
        nest = Nest(parameters, stores_reductions)
        lift_nest(nest, scope, node.op, inputs)
        _log_ir("lifting", printing.format_nest, nest)
        profitability.check_memory(nest, costs)

        dependences = compute_dependences(nest.statements)
        _log_ir("dependence analysis", printing.format_dependences, dependences)
        verifier.verify_nest(nest, dependences, "lifting")

        schedule = Scheduler(nest, costs, may_speculate).find_schedule(dependences)
        _log_ir("scheduling", printing.format_schedule, schedule)
        verifier.verify_schedule(nest, schedule)
        if not profitability.has_invariant_reduction(nest, schedule):
            break

    is_wavefront = "skewing" in schedule.transformations
    is_favored = is_wavefront and scope.target.may_differentiate
    gain_costs = favor_wavefront(costs, schedule.work) if is_favored else costs
    profitability.check_profitability(node.op, nest, schedule, gain_costs)

    if renamed := rename_buffer(nest, schedule):
        _log_ir("renaming", printing.format_nest, renamed)
        dependences = compute_dependences(renamed.statements)
        verifier.verify_nest(renamed, dependences, "renaming")
        scheduler = Scheduler(renamed, costs, may_speculate)
        with suppress(NoSchedule):
            schedule = scheduler.find_schedule(dependences)
            names = schedule.transformations | {"renaming"}
            nest, schedule = renamed, schedule._replace(transformations=names)
            _log_ir("rescheduling", printing.format_schedule, schedule)
            verifier.verify_schedule(nest, schedule)

    emitter = Emitter(site, scope.target.may_differentiate)
    fgraph, input_indices = emitter.build_graph(nest, schedule)
    _log_ir("emission", lambda graph: str(graph.dprint(file="str")), fgraph)
    verifier.verify_graph(nest, fgraph)
    return Reordering(schedule, fgraph, input_indices)


def _try_reordering(
    scope: Scope, node: Apply, signature: ScanSignature, site: Site | None
) -> Reordering | Rejection:
    """Return the result of `run_passes`, or the reason why it failed."""
    try:
        reordering = run_passes(scope, node, signature, site)
    except Unsupported as error:
        return Rejection("reordering", str(error))
    except verifier.VerificationError as error:
        # As after a failed rewrite, the original loop still gives the correct value.
        if config.on_opt_error == "raise":
            raise
        _logger.exception("Cannot reorder %s", format_location(scope.path))
        return Rejection("reordering", f"internal error: {error}")
    for variable in reordering.fgraph.variables:
        variable.tag.user_trace = get_user_trace(node.outputs[0])
    return reordering


def lower_reordered_nest(
    scope: Scope, node: Apply, inputs: Sequence[Value]
) -> list[Value] | Rejection | None:
    """Return the outputs of the Scan `node`, computed in a better order, or why there is none.

    Return None if `node` is itself a loop of a schedule.
    """
    if isinstance(node.op, ScheduledScan):
        return None
    for k, (x, variable) in enumerate(zip(inputs, node.inputs)):
        if not isinstance(x, Padded):
            return Rejection("reordering", f"input {k} has the type {variable.type}")
        if get_jax_dtype(x.dtype) != get_jax_dtype(dtype := variable.type.dtype):
            return Rejection("reordering", f"input {k} is {x.dtype}, not {dtype}")
    is_nest = any(isinstance(inner.op, Scan) for inner in node.op.fgraph.apply_nodes)
    signature = ScanSignature.from_inputs(scope, node, inputs, is_nest)
    site = scope.make_site(Speculation)
    can_speculate = scope.target.can_speculate_finite
    active_site = (
        site if can_speculate and scope.planner.should_speculate(site) else None
    )
    # Cached, so that the emitted nodes identify the same sites in every trace.
    key: Any = node, signature.inputs, signature.ranges, active_site, scope.target
    reorder = lambda: _try_reordering(scope, node, signature, active_site)
    result = scope.interpreter.get_or_compute(key, reorder)
    sizes = [Expr({atom: 1}, 0) for atom in signature.atoms]
    if is_nest:
        # More can be proved about a nest whose sizes are constants.
        scope.planner.prefer_constants(*sizes)
    if isinstance(result, Rejection):
        return result

    schedule, fgraph, input_indices = result
    parameters = [materialize_exprs(scope, size) for size in sizes]
    operands = [inputs[k] for k in input_indices]
    scope.trace_info.plans.append((scope.path, schedule))
    outputs = scope.interpreter.run_graph(scope, fgraph, [*parameters, *operands])
    if can_speculate and not active_site:
        # Report whether the speculation would hold now, so that it can be enabled again.
        arrays = [x for x in (*operands, *outputs) if not is_discrete(x)]
        sums = [scope.fill(x, 0).sum() for x in arrays]
        scope.status_builder.report_speculation(site, jnp.isfinite(sum(sums)))
    return outputs
