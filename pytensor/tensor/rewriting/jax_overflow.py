"""Barriers against merging integer arithmetic, where that changes overflow or graph size."""

import numpy as np

from pytensor.compile import optdb
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import (
    copy_stack_trace,
    dfs_rewriter,
    graph_rewriter,
    node_rewriter,
)
from pytensor.tensor.dynamic_subtensor import SymbolicShape
from pytensor.tensor.math import add, mul, neg, sub


NARROW_DTYPES = ("int8", "int16", "uint8", "uint16", "uint32")
MAX_SHARED_TERMS = 8


class Wrapped(TypeCastingOp):
    """The identity, through which rewrites do not merge arithmetic."""

    __props__ = ()

    def make_node(self, *inputs: Variable) -> Apply:
        [x] = inputs
        return Apply(self, [x], [x.type()])

    def infer_shape(
        self, node: Apply, shapes: list[SymbolicShape]
    ) -> list[SymbolicShape]:
        return shapes


def _may_overflow(variable: Variable) -> bool:
    if variable.type.dtype == "bool":
        return variable.owner_op == add
    is_narrow = variable.type.dtype in NARROW_DTYPES
    return is_narrow and variable.owner_op in (add, sub, mul, neg)


@node_rewriter([add, sub, mul])
def local_keep_narrow_operands(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """``(a + b) + wide -> wrapped(a + b) + wide``, for narrow integers `a` and `b`.

    Otherwise the sums are merged into one of the wider dtype, which does not overflow.
    """
    dtype = np.dtype(node.outputs[0].type.dtype)
    inputs = [
        Wrapped()(x) if x.type.dtype != dtype and _may_overflow(x) else x
        for x in node.inputs
    ]
    if inputs == node.inputs:
        return None
    return [copy_stack_trace(node.outputs[0], node.op(*inputs))]


@graph_rewriter
def keep_running_sums(fgraph: FunctionGraph) -> None:
    """``total + x -> wrapped(total) + x``, for a long integer sum that has other clients.

    Otherwise each of n running sums is fully expanded, and the graph grows quadratically.
    """
    term_counts: dict[Variable, int] = {}
    for node in fgraph.toposort():
        if node.op not in (add, sub) or "int" not in node.outputs[0].type.dtype:
            continue
        [total] = node.outputs
        term_counts[total] = sum(term_counts.get(x, 1) for x in node.inputs)
        clients = list(fgraph.clients[total])
        if term_counts[total] > MAX_SHARED_TERMS and len(clients) > 1:
            wrapped = copy_stack_trace(total, Wrapped()(total))
            for client, k in clients:
                fgraph.change_node_input(client, k, wrapped, reason="keep_running_sums")


for name, rewriter in (
    ("jax_keep_narrow_operands", dfs_rewriter(local_keep_narrow_operands)),
    ("jax_keep_running_sums", keep_running_sums),
):
    optdb.register(name, rewriter, "jax", position=-0.003)
