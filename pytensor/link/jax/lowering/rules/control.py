"""Conditionals."""

from functools import partial

from pytensor.bounds import Size, equal
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import IfElse, LazyIfElse
from pytensor.graph.basic import Apply
from pytensor.link.jax.core.abstract_values import get_expr, is_discrete
from pytensor.link.jax.core.padded import Padded, Value
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.subtraces import lower_branches


def _get_branch_index(scope: Scope, condition: Padded) -> Size:
    """Return 0 if `condition` is true, and 1 if it is false."""
    if is_discrete(condition):
        return equal(get_expr(condition), 0)
    if condition.is_known:
        return int(condition.data == 0)
    return scope.symbol("<condition>", condition.data == 0, 0, 1)


@rule(IfElse, always=True)
def lower_ifelse(
    scope: Scope, node: Apply, condition: Padded, *values: Value
) -> list[Value]:
    branches = [lambda _: values[: node.op.n_outs], lambda _: values[node.op.n_outs :]]
    return lower_branches(scope, _get_branch_index(scope, condition), branches)


@rule(LazyIfElse, always=True)
def lower_lazy_ifelse(
    scope: Scope, node: Apply, condition: Padded, *inputs: Value
) -> list[Value]:
    def run_branch(op: OpFromGraph, scope: Scope) -> list[Value]:
        return scope.interpreter.run_graph(scope, op.fgraph, inputs)

    ops = node.op.true_branch, node.op.false_branch
    branches = [partial(run_branch, op) for op in ops]
    return lower_branches(scope, _get_branch_index(scope, condition), branches)
