"""Prevent the trace rewrites from treating a while-Scan's `n_steps` as its trip count."""

from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, dfs_rewriter, node_rewriter
from pytensor.scan.op import Scan
from pytensor.tensor.rewriting.dynamic_subtensor import dynamic_subtensor
from pytensor.tensor.rewriting.runtime_lengths import (
    get_literal_index,
    get_node_indices,
)
from pytensor.tensor.subtensor import Subtensor


@node_rewriter([Subtensor])
def local_read_of_while_trace(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """Keep a while-Scan's whole trace unless it is read by a negative index.

    The trace rewrites resolve other indices and slices relative to `n_steps`, which is
    wrong if the loop exits early. They skip a `DynamicSubtensor`, which specialization
    later converts back to a `Subtensor`.
    """
    trace, indices = node.inputs[0], get_node_indices(node)
    if not (
        indices and isinstance(trace.owner_op, Scan) and trace.owner.op.info.as_while
    ):
        return None
    leading = get_literal_index(indices[0])
    if isinstance(leading, int) and leading < 0:
        return None
    return [copy_stack_trace(node.outputs[0], dynamic_subtensor(trace, indices))]


# Just before the traces are truncated at 1.612.
optdb.register(
    "jax_read_of_while_trace",
    dfs_rewriter(local_read_of_while_trace),
    "jax",
    position=1.61,
)
