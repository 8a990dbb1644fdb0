"""Prevent shape inference from equating a state's final and initial shapes.

In JAX and Numba mode a state may change shape, which is known only at run time. So during
shape inference, each read of a final state is wrapped in an Op of unknown shape::

    trace[-1].shape  ->  Opaque(trace[-1]).shape  ->  trace[-1].shape
"""

from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import (
    copy_stack_trace,
    dfs_rewriter,
    graph_rewriter,
    node_rewriter,
)
from pytensor.scan.last_row import LastRowOf, Opaque
from pytensor.scan.op import Scan
from pytensor.scan.rewriting.nesting import rewrite_innermost_first
from pytensor.scan.state_lengths import find_free_axes
from pytensor.scan.structure import ScanStructure
from pytensor.tensor.rewriting.runtime_lengths import (
    get_literal_index,
    get_node_indices,
)
from pytensor.tensor.subtensor import Subtensor


def _find_last_row_reads(fgraph: FunctionGraph, trace: Variable) -> list[Variable]:
    """Return the reads of the last row of `trace`, or of a slice of it."""
    reads = []
    for node, input_index in fgraph.clients[trace]:
        if isinstance(node.op, Subtensor) and input_index == 0 and node.op.idx_list:
            index = get_literal_index(get_node_indices(node)[0])
            if index == -1 or index == slice(-1, None):
                reads += node.outputs
            elif isinstance(index, slice):
                reads += _find_last_row_reads(fgraph, node.outputs[0])
    return reads


@node_rewriter([LastRowOf])
def local_use_known_last_row(
    fgraph: FunctionGraph, node: Apply
) -> dict[Variable, Variable]:
    """``trace[-1] -> row``, given ``LastRowOf(row, trace)``, so that the Scan need not run."""
    row, trace = node.inputs
    reads = [x for x in _find_last_row_reads(fgraph, trace) if x.type == row.type]
    row_reads = [x for x in reads if len(x.owner.op.idx_list) == 1]
    return dict.fromkeys([*node.outputs, *row_reads], row)


@graph_rewriter
def use_known_last_rows(fgraph: FunctionGraph) -> None:
    """Apply `local_use_known_last_row` to `fgraph` and to the bodies of its Scans.

    The nodes of a body may be hoisted before the body itself is rewritten.
    """
    rewrite_innermost_first(fgraph, dfs_rewriter(local_use_known_last_row).rewrite)


@graph_rewriter
def scan_hide_last_shapes(fgraph: FunctionGraph) -> None:
    """``trace[-1] -> Opaque(trace[-1])``, for each sit-sot that may change shape."""
    for node in fgraph.toposort():
        if not isinstance(node.op, Scan):
            continue
        for state in ScanStructure.from_node(node).sit_sots:
            if not find_free_axes(state.inner_input, state.inner_output):
                continue
            for row in _find_last_row_reads(fgraph, state.outer_output):
                hidden = Opaque()(copy_stack_trace(row, row.owner.clone().outputs[0]))
                fgraph.replace(row, copy_stack_trace(row, hidden), "hide_last_shape")


@node_rewriter([Opaque])
def local_remove_opaque(fgraph: FunctionGraph, node: Apply) -> list[Variable]:
    return node.inputs


optdb.register(
    "use_known_last_row",
    use_known_last_rows,
    "fast_run",
    "fast_compile",
    "minimum_compile",
    position=0.02,
)
# Shapes are inferred from position 0.1 to 10.
for name, rewriter, position in (
    ("hide_last_shapes", scan_hide_last_shapes, 0.06),
    ("remove_opaque", dfs_rewriter(local_remove_opaque), 10.5),
):
    optdb.register(name, rewriter, "jax", "numba", position=position)
