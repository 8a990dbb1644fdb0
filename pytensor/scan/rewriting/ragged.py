"""Restrict upstream's push-out rewrites, in JAX mode, for ragged Scans.

Pushing ``t - 3`` out of a loop that reads ``y[t - 3:t]`` leaves two unrelated
sequences, and the width of the window is lost. So in JAX mode, the push-outs that
create sequences skip the Scans in which a length varies between iterations.
"""

from collections.abc import Callable

from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import NodeRewriter, dfs_rewriter, node_rewriter
from pytensor.graph.traversal import apply_ancestors
from pytensor.scan.op import Scan
from pytensor.scan.rewriting.db import scan_seqopt1
from pytensor.scan.rewriting.push_out import (
    scan_push_out_add,
    scan_push_out_dot1,
    scan_push_out_seq,
)
from pytensor.scan.rewriting.scalar_recurrences import has_only_free_push_outs
from pytensor.scan.structure import ScanStructure
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.rewriting.runtime_lengths import (
    RuntimeLengths,
    get_iteration_inputs,
    get_literal_index,
    get_node_indices,
)
from pytensor.tensor.subtensor import Subtensor
from pytensor.tensor.totality import is_total


def is_ragged(op: Scan) -> bool:
    """Return whether a length in the body of `op` depends on a sequence or a state."""
    return RuntimeLengths(op.fgraph, get_iteration_inputs(op)).has_runtime_length


def is_sliced_by(x: Variable, index: slice) -> bool:
    """Return whether `x` is ``y[index]`` for some `y`."""
    if not isinstance(x.owner_op, Subtensor):
        return False
    return [get_literal_index(i) for i in get_node_indices(x.owner)] == [index]


def _would_expand_sequence(op: Scan) -> bool:
    """Return whether a push-out would broadcast a sequence of `op` to a larger one."""
    indices = ScanStructure.from_info(op.info)
    sequences = {op.inner_inputs[x.inner_input] for x in indices.sequences}
    invariants = {op.inner_inputs[x.inner_input] for x in indices.non_sequences}
    expanded = set[Variable]()
    for node in op.fgraph.toposort():
        inputs = {x for x in node.inputs if not isinstance(x, Constant)} - invariants
        if isinstance(node.op, Elemwise | DimShuffle) and inputs <= sequences:
            sequences.update(node.outputs)
            pattern = node.outputs[0].type.broadcastable
            is_broadcast = isinstance(node.op, Elemwise) and all(
                x.type.broadcastable != pattern for x in inputs
            )
            if inputs and (is_broadcast or inputs & expanded):
                expanded.update(node.outputs)
        elif inputs & expanded:
            return True
    return False


def _can_push_out_sequences(op: Scan) -> bool:
    """Return whether `scan_push_out_seq` is safe and profitable for `op`.

    A node that is pushed out of a branch or a while loop runs for every row, so it must
    be total.
    """
    if has_only_free_push_outs(op):
        return False
    branches = [x for x in op.fgraph.apply_nodes if isinstance(x.op, IfElse)]
    branch_values = [value for branch in branches for value in branch.inputs[1:]]
    return not (is_ragged(op) or _would_expand_sequence(op)) and all(
        is_total(node)
        for node in apply_ancestors(
            op.inner_outputs if op.info.as_while else branch_values
        )
        if isinstance(node.op, Elemwise)
    )


def _is_rectangular(op: Scan) -> bool:
    return not is_ragged(op)


def _restrict_rewrite(
    rewrite: NodeRewriter, is_applicable: Callable[[Scan], bool]
) -> NodeRewriter:
    """Return a rewriter that applies `rewrite` to the Scans that satisfy `is_applicable`."""

    @node_rewriter([Scan])
    def push_out_if_applicable(fgraph: FunctionGraph, node: Apply) -> object:
        return rewrite.transform(fgraph, node) if is_applicable(node.op) else None

    return push_out_if_applicable


for push_out, is_applicable, ignore_newtrees, tags in (
    (scan_push_out_seq, _can_push_out_sequences, True, ["scan_pushout_seqs_ops"]),
    (scan_push_out_dot1, _is_rectangular, True, ["scan_pushout_dot1", "more_mem"]),
    (scan_push_out_add, _is_rectangular, False, ["scan_pushout_add", "more_mem"]),
):
    scan_seqopt1.register(
        f"jax_{push_out.__name__}",
        dfs_rewriter(
            _restrict_rewrite(push_out, is_applicable), ignore_newtrees=ignore_newtrees
        ),
        "jax",
        "scan_pushout",
        *tags,
        use_db_name_as_tag=False,
        position=scan_seqopt1.__position__[push_out.__name__],
    )
