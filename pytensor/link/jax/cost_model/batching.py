"""Thresholds and estimates for batches whose instances take different branches or trip counts."""

from collections.abc import Sequence

from jax.extend.core import Jaxpr

from pytensor.link.jax.cost_model.costs import Costs
from pytensor.link.jax.cost_model.work import SCATTER_WORK, estimate_work
from pytensor.link.jax.jaxpr_passes import control_flow, dataflow


#: The kernels that a step of a batched while loop launches, whatever its work.
KERNELS_PER_BATCHED_STEP = 4
#: Arithmetic on a scalar takes this many times as long as on one element of a vector.
VECTOR_SPEEDUP = 4
#: The work of one of `_MATH_FUNCTIONS` on a scalar, which waits for its whole latency.
SCALAR_FUNCTION_WORK = 48
#: The work of loading, selecting and storing one instance's scalar in a step of a batch.
BATCHED_CARRY_WORK = 2
#: On a CPU, a step must be this much faster in a batch, to repay the inactive instances.
MIN_LOCKSTEP_SPEEDUP = 3
#: The most instances in a batch of a size class whose members are known only at run time.
MAX_CPU_CLASS_BATCH = 256
#: A batched loop's trip count is speculated in multiples of this.
BATCHED_TRIP_COUNT_UNIT = 1 << 13
#: The most equations in all copies of an unrolled body, which bounds the compile time.
MAX_UNROLLED_EQUATIONS = 1024
#: A wider sliding window is gathered, since its own reduction is long enough to vectorize.
MAX_SHIFTED_WINDOW_WIDTH = 63
#: On an accelerator, a conditional takes about as long as this many kernels.
KERNELS_PER_CONDITIONAL = 6

_MATH_FUNCTIONS = {
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "pow", "erf", "erfc"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "atan2", "lgamma", "digamma"),
}
#: XLA runs a kernel or a library call for each of these, and fuses the others into them.
_KERNEL_PREFIXES = ("dot_", "conv_", "reduce_", "arg", "cum", "scatter", "sort", "top_")
#: These take far longer than their sizes suggest.
_EXPENSIVE_PRIMITIVES = (
    *("while", "scan", "cholesky", "lu", "triangular_solve", "tridiagonal_solve"),
    *("qr", "geqrf", "svd", "eig", "eigh", "schur", "fft", "ffi_call"),
)


def _estimate_step_work(body: Jaxpr, costs: Costs) -> tuple[float, float]:
    """Return the work of `body` on a CPU, for one instance alone and for one in a batch."""
    work = max(sum(estimate_work(body.eqns, 1, costs)), 1)
    equations = dataflow.walk_equations(body.eqns)
    operations = [e for e in equations if e.primitive.name != "jit"]
    if dataflow.find_largest_result_size(operations) > 1:
        return work, work
    names = [equation.primitive.name for equation in operations]
    function_count = sum(name in _MATH_FUNCTIONS for name in names)
    update_count = sum(name.startswith(("dynamic_update", "scatter")) for name in names)
    # A loop on scalars is one kernel, which keeps its carry in registers.
    memory_work = BATCHED_CARRY_WORK * len(body.outvars) + SCATTER_WORK * update_count
    alone = work + SCALAR_FUNCTION_WORK * function_count
    return alone, work / VECTOR_SPEEDUP + memory_work


def is_batched_while_faster(body: Jaxpr, costs: Costs) -> bool:
    """Return whether the while loops with this `body` are faster in lockstep than one by one."""
    alone, batched = _estimate_step_work(body, costs)
    return not costs.is_cpu or alone >= MIN_LOCKSTEP_SPEEDUP * batched


def estimate_straggler_count(body: Jaxpr, batch_size: int, costs: Costs) -> int:
    """Return how many instances run `body` one by one in the time of a step of the batch."""
    if not costs.is_cpu:
        return 0
    alone, batched = _estimate_step_work(body, costs)
    launches = KERNELS_PER_BATCHED_STEP * costs.kernel_launch_work
    return int((launches + batch_size * batched) / alone)


def is_select_faster(branches: Sequence[Jaxpr], costs: Costs) -> bool:
    """Return whether running all `branches` takes less time than a conditional."""
    equations = [equation for branch in branches for equation in branch.eqns]
    if costs.is_cpu or control_flow.has_primitive(equations, *_EXPENSIVE_PRIMITIVES):
        return False
    nested = list(dataflow.walk_equations(equations))
    if any(map(control_flow.is_conditional, nested)):
        return False
    kernel_count = sum(e.primitive.name.startswith(_KERNEL_PREFIXES) for e in nested)
    # A select passes over each result, even one that a branch updates in place.
    outputs = (v for branch in branches for v in branch.outvars)
    selected = sum(map(dataflow.count_atom_elements, outputs))
    work = selected + sum(estimate_work(equations, 1, costs))
    return kernel_count <= KERNELS_PER_CONDITIONAL and work <= costs.kernel_launch_work


def can_run_all_branches(branches: Sequence[Jaxpr], costs: Costs) -> bool:
    """Return whether an instance of a batch runs all `branches` in the time of a loop's step."""
    equations = [equation for branch in branches for equation in branch.eqns]
    straight_line_work, loop_work = estimate_work(equations, 1, costs)
    # An accelerator would run each instance's loops in turn.
    work = straight_line_work + loop_work * costs.is_cpu
    return work <= costs.kernel_launch_work


def limit_class_batch(max_size: int, trip_count: int, costs: Costs) -> int:
    """Return the batch size for a size class that has an unknown share of `trip_count` iterations."""
    # On a CPU the inactive part of a class's last batch takes as long as the rest.
    return min(max_size, trip_count, MAX_CPU_CLASS_BATCH if costs.is_cpu else max_size)


def _is_unfused(name: str) -> bool:
    others = *_EXPENSIVE_PRIMITIVES, "cond", "dynamic_update_slice"
    return name.startswith(_KERNEL_PREFIXES) or name in others


def find_unfused_primitive(body: Jaxpr) -> str | None:
    """Return the name of a primitive in `body` that XLA runs as a kernel of its own, if any."""
    names = (e.primitive.name for e in dataflow.walk_equations(body.eqns))
    return next(filter(_is_unfused, names), None)


def has_only_reductions(body: Jaxpr) -> bool:
    """Return whether all that XLA does not fuse in `body` is reductions."""
    names = (e.primitive.name for e in dataflow.walk_equations(body.eqns))
    return all(name.startswith("reduce_") for name in filter(_is_unfused, names))
