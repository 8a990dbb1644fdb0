"""The estimated cost of a vectorized statement, in the work units of `Costs`."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from math import prod

from pytensor.bounds.expr import Atom, get_term_atoms
from pytensor.link.jax.cost_model import work
from pytensor.link.jax.cost_model.costs import Costs
from pytensor.link.jax.loops.polyhedral import contractions
from pytensor.link.jax.loops.polyhedral import statements as ir
from pytensor.link.jax.loops.polyhedral.vectorization import VectorizedStatement


@dataclass
class StatementCost:
    work: float = 0.0
    kernel_count: int = 1
    #: The number of elements in the largest intermediate array.
    max_temporary_size: int = 1
    #: The number of elements in the largest buffer that the statement accesses.
    max_buffer_size: int = 1
    has_matrix_product: bool = False


def estimate_cost(
    step: VectorizedStatement,
    costs: Costs,
    may_speculate: bool,
    is_original: bool = False,
) -> StatementCost:
    """Return the cost of `step`. If `is_original`, only a `Dot` counts as a contraction."""
    cost = StatementCost()

    def add_array(symbols: Iterable[Atom], element_work: float = 1) -> None:
        size = step.estimate_size(symbols)
        cost.work += element_work * size
        cost.max_temporary_size = max(cost.max_temporary_size, size)

    def add_access(access: ir.BufferAccess, element_work: float) -> None:
        if all(step.find_sliceable(access.indices)):
            element_work = work.SLICE_WORK
        add_array(get_term_atoms(*access.indices), element_work)
        size = prod(step.context.estimate_values(access.buffer.shape))
        cost.max_buffer_size = max(cost.max_buffer_size, size)

    @cache
    def add_term(x: ir.Term) -> None:
        if isinstance(x, ir.Load):
            add_access(x, work.GATHER_WORK)
        elif isinstance(x, ir.Reduce):
            add_reduction(contractions.Reduction.from_term(step, x), x.is_dot)
        else:
            add_array(x.symbols)
            for operand in x.operands:
                add_term(operand)

    def add_reduction(x: contractions.Reduction, is_dot: bool = False) -> None:
        cost.kernel_count += 1
        contraction = x.match_contraction(may_speculate)
        if contraction and (is_dot or not is_original):
            add_contraction(contraction)
        else:
            add_array([*x.body.symbols, *x.axes, *get_term_atoms(*x.masks)])
            add_term(x.body)

    def add_contraction(x: contractions.Contraction | ir.Term) -> None:
        """Add the work of each product in `x`, and of building its operands."""
        if isinstance(x, ir.Term):
            add_term(x)
        elif isinstance(x, contractions.Epilogue):
            for part in x.parts:
                add_contraction(part)
        else:
            weight = work.VECTOR_PRODUCT_WORK
            if x.is_matrix_product:
                cost.has_matrix_product, weight = True, work.MATRIX_PRODUCT_WORK
            cost.work += weight * step.estimate_size(x.left.axes | x.right.axes)
            add_array(x.left.axes ^ x.right.axes)
            for operand in x:
                add_array(operand.axes, len(operand.factors) + len(operand.masks) - 1)
                for factor in operand.factors:
                    add_term(factor)

    if reduction := contractions.split_reduction(step)[0]:
        add_reduction(reduction)
    else:
        add_term(step.statement.term)
    add_access(step.statement, work.SCATTER_WORK)
    overhead = costs.kernel_launch_work if step.bounds else costs.scalar_iteration_work
    cost.work += cost.kernel_count * overhead
    return cost
