"""Keep a quotient exact in JAX mode where its last bit determines an integer.

::

    floor(n / 49)  ->  floor(exact_div(n, 49))

Otherwise upstream's canonical form, and XLA too, make it ``n * (1 / 49)``, which is just
below 2 at 98. Other clients of the same quotient keep the ordinary division.
"""

from collections.abc import Collection
from math import frexp
from typing import Any

from pytensor.compile import optdb
from pytensor.compile.builders import FinalizedOpFromGraph, OpFromGraph, SymbolicOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, graph_rewriter
from pytensor.scalar import basic as ps
from pytensor.scalar.exact_division import exact_div
from pytensor.scan.op import Scan
from pytensor.tensor.basic import (
    Alloc,
    ARange,
    Join,
    MakeVector,
    get_underlying_scalar_constant_value,
)
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import BaseSubtensor


_ROUNDING_OPS = (
    *(ps.Floor, ps.Ceil, ps.Trunc, ps.RoundHalfToEven, ps.RoundHalfAwayFromZero),
    *(ps.IntDiv, ps.Mod, ARange),
)
# These map integer values to integer values, so they propagate a requirement to their inputs.
_PROPAGATING_OPS = (
    *(ps.Add, ps.Sub, ps.Mul, ps.TrueDiv, ps.Neg, ps.Abs, ps.Sqr, ps.Sqrt, ps.Cast),
    *(ps.Minimum, ps.Maximum, ps.Clip, ps.Switch, ps.Second, ps.Identity),
    *(DimShuffle, Reshape, SpecifyShape, BaseSubtensor, Alloc, Join, MakeVector),
    *(CAReduce, CumOp),
)
# Exactness levels, which select the divisions that must be exact. A comparison requires it
# only of those that can produce a tie. Level 0 selects none.
EXACT_TIES, EXACT_ALL = 1, 2


def _get_core_op(node: Apply) -> Any:
    return node.op.scalar_op if isinstance(node.op, Elemwise) else node.op


def _is_float(x: Variable) -> bool:
    return getattr(x.type, "dtype", "").startswith("float")


def _can_tie(x: Variable, y: Variable) -> bool:
    """Return whether ``x / y`` can produce a tie in a comparison.

    A constant `y` must not be a power of two. Otherwise `x` or `y` must be an integer.
    """
    divisor: Any = get_underlying_scalar_constant_value(y, raise_not_constant=False)
    if isinstance(divisor, Variable):
        return not (_is_float(x) and _is_float(y))
    return frexp(abs(divisor))[0] != 0.5


def _get_required_level(node: Apply) -> int:
    """Return the exactness level that `node` requires of its inputs."""
    op = _get_core_op(node)
    if isinstance(op, _ROUNDING_OPS):
        return EXACT_ALL
    if isinstance(op, ps.Cast) and "int" in node.outputs[0].type.dtype:
        return EXACT_ALL
    return EXACT_TIES if isinstance(op, ps.LogicalComparison) else 0


def _has_rewritable_body(op: Any) -> bool:
    return isinstance(op, Scan | OpFromGraph) and not isinstance(
        op, SymbolicOp | FinalizedOpFromGraph
    )


def _rewrite_inner_graph(node: Apply, levels: dict[Variable, int]) -> Apply:
    """Return `node` with exact divisions in its body, and add its inputs to `levels`."""
    op, body = node.op, node.op.fgraph.unfreeze()
    outer_inputs = outer_outputs = {
        k: k for k in range(len(node.inputs + node.outputs))
    }
    if isinstance(op, Scan):
        mappings = op.get_oinp_iinp_iout_oout_mappings()
        outer_inputs = mappings["outer_inp_from_inner_inp"]
        outer_outputs = mappings["outer_out_from_inner_out"]
    rounded_outputs = [
        k
        for k in range(len(body.outputs))
        if k in outer_outputs
        and levels.get(node.outputs[outer_outputs[k]]) == EXACT_ALL
    ]
    is_changed, inner_levels = make_divisions_exact(body, rounded_outputs)
    for k, variable in enumerate(body.inputs):
        outer = node.inputs[outer_inputs[k]]
        levels[outer] = max(levels.get(outer, 0), inner_levels.get(variable, 0))
    if not is_changed:
        return node
    outputs = [output.type() for output in node.outputs]
    return Apply(op.clone_with_inner_graph(body), node.inputs, outputs)


def make_divisions_exact(
    fgraph: FunctionGraph, rounded_outputs: Collection[int] = ()
) -> tuple[bool, dict[Variable, int]]:
    """Rewrite `fgraph`, whose outputs at the indices `rounded_outputs` are rounded later.

    Return whether it changed, and the exactness level of each variable.
    """
    order, reason = fgraph.toposort(), "make_divisions_exact"
    levels = {fgraph.outputs[k]: EXACT_ALL for k in rounded_outputs}
    consumers: list[Apply] = []
    is_changed = False
    for node in reversed(order):
        level = _get_required_level(node)
        if _has_rewritable_body(node.op):
            new = _rewrite_inner_graph(node, levels)
            if new is not node:
                copy_stack_trace(node.outputs[0], new.outputs)
                fgraph.replace_all(zip(node.outputs, new.outputs), reason=reason)
                is_changed = True
            consumers.append(new)
        elif level:
            consumers.append(node)
        elif isinstance(_get_core_op(node), _PROPAGATING_OPS):
            level = levels.get(node.outputs[0], 0)
        for x in filter(_is_float, node.inputs if level else ()):
            levels[x] = max(levels.get(x, 0), level)

    exact: dict[Variable, Variable] = {}
    for node in order:
        level = levels.get(node.outputs[0], 0) if node.outputs else 0
        if not (level and isinstance(_get_core_op(node), _PROPAGATING_OPS)):
            continue
        [old], inputs = node.outputs, [exact.get(x, x) for x in node.inputs]
        is_division = isinstance(_get_core_op(node), ps.TrueDiv)
        if is_division and (level == EXACT_ALL or _can_tie(*inputs)):
            exact[old] = copy_stack_trace(old, Elemwise(exact_div)(*inputs))
        elif inputs != node.inputs:
            exact[old] = Apply(node.op, inputs, [old.type()]).outputs[0]
            copy_stack_trace(old, exact[old])

    uses = [(node, k) for node in consumers for k in range(len(node.inputs))]
    uses += [(fgraph.get_output_client(k)[0], 0) for k in rounded_outputs]
    for node, k in uses:
        if node.inputs[k] in exact:
            fgraph.change_node_input(node, k, exact[node.inputs[k]], reason=reason)
            is_changed = True
    return is_changed, levels


@graph_rewriter
def rewrite_exact_divisions(fgraph: FunctionGraph) -> None:
    make_divisions_exact(fgraph)


optdb.register("jax_exact_divisions", rewrite_exact_divisions, "jax", position=-0.006)
