"""Comparison of a schedule with the original order, in estimated work and memory."""

from math import prod

from pytensor.link.jax.cost_model.costs import Costs
from pytensor.link.jax.loops.polyhedral import statements as ir
from pytensor.link.jax.loops.polyhedral import vectorization
from pytensor.link.jax.loops.polyhedral.estimates import estimate_cost
from pytensor.link.jax.loops.polyhedral.schedule import Schedule
from pytensor.scan.op import Scan
from pytensor.scan.rewriting.ragged import is_ragged


def check_memory(nest: ir.Nest, costs: Costs) -> None:
    """Raise `Unsupported` if the buffers that privatize values per iteration are too large.

    The original loop needs none of them, so only their excess over its operands counts.
    """
    context, excess = vectorization.LoopContext.from_nest(nest), 0
    for x in {a.buffer for s in nest.statements for a, _ in ir.iter_accesses(s)}:
        size = prod(context.estimate_values(x.shape))
        excess += size if x.source is None and x not in nest.outputs else -size
    if excess > (limit := costs.max_local_elements):
        reason = f"private copies for the iterations need {excess} more elements"
        raise ir.Unsupported(f"{reason} than the operands, over the limit of {limit}")


def has_invariant_reduction(nest: ir.Nest, schedule: Schedule) -> bool:
    """Return whether a loop of `schedule` computes the same reduction in each iteration."""
    for step, _ in schedule.iter_statements():
        loop_count = len(set(step.statement.counters) - set(step.axes))
        for x, _ in ir.iter_reductions(step.statement.term):
            if len(x.symbols.difference(step.bounds, nest.parameters)) < loop_count:
                return True
    return False


def _estimate_original_work(nest: ir.Nest, costs: Costs) -> float:
    total = 0.0
    for statement in nest.statements:
        context, trip_count = vectorization.LoopContext.from_nest(nest), 1
        times: vectorization.LoopTimes = ()
        for counter in statement.counters:
            time = ir.make_dimension(counter.name)
            times += ((time, counter.as_expr()),)
            domain = vectorization.bind_times(statement, times)
            bounds = context.compute_bounds(time, domain)
            trip_count *= context.estimate_extent(bounds)
            context = context.enter_loop(time, bounds)
        step = vectorization.vectorize_statement(statement, times, {}, context)
        cost = estimate_cost(step, costs, may_speculate=False, is_original=True)
        total += trip_count * cost.work
    return total


def check_profitability(
    op: Scan, nest: ir.Nest, schedule: Schedule, costs: Costs
) -> None:
    """Raise `Unsupported` unless `schedule` is sufficiently faster than running `op` as it is."""
    min_gain = costs.min_reordering_gain
    if not schedule.transformations:
        raise ir.Unsupported(f"the best schedule is the original order: {schedule}")
    is_plain_map = nest.depth == 1 and "contraction" not in schedule.transformations
    if is_plain_map and is_ragged(op) and min_gain:
        raise ir.Unsupported("one ragged loop needs less padding without reordering")
    work = _estimate_original_work(nest, costs)
    reason = f"the estimated work is {work:.0f}, and {schedule.work:.0f} if reordered"
    if work < costs.min_loop_work:
        raise ir.Unsupported(f"{reason}; the minimum work is {costs.min_loop_work}")
    if work < schedule.work * min_gain:
        raise ir.Unsupported(f"{reason}; the minimum speedup is {min_gain}")
