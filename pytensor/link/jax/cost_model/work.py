"""The work of each kind of operation, which all estimates share, and that of a jaxpr."""

from collections.abc import Iterable
from math import prod

from jax.extend.core import JaxprEqn, jaxprs_in_params

from pytensor.link.jax.cost_model.costs import Costs
from pytensor.link.jax.cost_model.linalg import DECOMPOSITION_WORK
from pytensor.link.jax.jaxpr_passes.dataflow import count_atom_elements, get_atom_shape


#: The work per element of a slice, where an elementwise operation costs 1.
SLICE_WORK = 0.5
#: The work per element of a gather.
GATHER_WORK = 4
#: The work per element of a scatter.
SCATTER_WORK = 16
#: The work per multiply-add of a matrix product.
MATRIX_PRODUCT_WORK = 0.1
#: The work per multiply-add of any other contraction.
VECTOR_PRODUCT_WORK = 0.5

#: The work per element of a sort.
SORT_WORK = 32

#: XLA fuses these into their consumers.
_FUSED_PRIMITIVES = {
    "broadcast_in_dim",
    "iota",
    "reshape",
    "squeeze",
    "convert_element_type",
}


def estimate_work(
    equations: Iterable[JaxprEqn], trip_count: int, costs: Costs
) -> tuple[float, float]:
    """Return the work of `equations` outside loops, and their work inside loops.

    A while loop is assumed to run `trip_count` iterations.
    """
    straight_line_work = loop_work = 0.0
    for equation in equations:
        name, params = equation.primitive.name, equation.params
        inner = [
            estimate_work(j.eqns, trip_count, costs) for j in jaxprs_in_params(params)
        ]
        if name in ("scan", "while"):
            iteration_work = sum(map(sum, inner)) + costs.kernel_launch_work
            loop_work += iteration_work * params.get("length", trip_count)
        elif inner and not name.startswith("scatter"):
            median_branch = sorted(inner, key=sum)[len(inner) // 2]
            straight_line_work += median_branch[0]
            loop_work += median_branch[1]
        else:
            straight_line_work += _estimate_equation_work(equation)
    return straight_line_work, loop_work


def _estimate_equation_work(equation: JaxprEqn) -> float:
    name, sizes = equation.primitive.name, [*map(count_atom_elements, equation.invars)]
    written = sum(map(count_atom_elements, equation.outvars))
    match name:
        case "slice" | "dynamic_slice":
            return SLICE_WORK * written
        case "dynamic_update_slice":
            return SLICE_WORK * sizes[1]
        case "gather":
            return GATHER_WORK * written
        case "scatter" | "scatter-add":
            return SCATTER_WORK * sizes[2]
        case "sort":
            return SORT_WORK * written
        case "svd" | "eigh" | "qr":
            order = min(get_atom_shape(equation.invars[0])[-2:])
            return DECOMPOSITION_WORK[name] * sizes[0] * order
        case "dot_general":
            (axes, _), _ = equation.params["dimension_numbers"]
            depth = prod(get_atom_shape(equation.invars[0])[k] for k in axes)
            operand_work = VECTOR_PRODUCT_WORK * max(sizes)
            return max(MATRIX_PRODUCT_WORK * written * depth, operand_work)
    return 0 if name in _FUSED_PRIMITIVES else max([written, *sizes])
