"""Give a static length to the one-row buffer of a state whose initial value is broadcast.

Upstream truncates such a buffer by a slice. Its length is then unknown, so the state does not
become untraced, and each update of it would be analyzed as a copy.
"""

from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, dfs_rewriter, node_rewriter
from pytensor.scan.op import Scan
from pytensor.scan.structure import ScanStructure
from pytensor.tensor.basic import AllocEmpty, alloc
from pytensor.tensor.rewriting.runtime_lengths import (
    get_literal_index,
    get_node_indices,
)
from pytensor.tensor.subtensor import IncSubtensor, Subtensor


def _selects_first_row(x: Variable, op_type: type) -> bool:
    if not isinstance(x.owner_op, op_type):
        return False
    return [*map(get_literal_index, get_node_indices(x.owner))] == [slice(1)]


@node_rewriter([Scan])
def scan_allocate_uniform_states(
    fgraph: FunctionGraph, node: Apply
) -> dict[Variable, Variable] | None:
    """``empty(n, *shape)[:1].set(x)[:1] -> alloc(x, 1, *shape)``, as a sit-sot's buffer."""
    replacements = {}
    for state in ScanStructure.from_node(node).sit_sots:
        row = state.outer_input
        if not _selects_first_row(row, Subtensor):
            continue
        if not _selects_first_row(buffer := row.owner.inputs[0], IncSubtensor):
            continue
        empty, value = buffer.owner.inputs[:2]
        if (
            isinstance(empty.owner_op, AllocEmpty)
            and buffer.owner.op.set_instead_of_inc
        ):
            uniform = alloc(value.astype(row.type.dtype), 1, *empty.owner.inputs[1:])
            replacements[row] = copy_stack_trace(row, uniform)
    return replacements or None


# Between `scan_reduce_trace_no_prealloc` and `scan_sit_sot_to_untraced`.
optdb.register(
    "jax_scan_allocate_uniform_states",
    dfs_rewriter(scan_allocate_uniform_states, ignore_newtrees=True),
    "jax",
    position=1.615,
)
