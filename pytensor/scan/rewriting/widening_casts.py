"""Widen a sequence of small integers one row at a time, which undoes upstream's hoisting.

The hoisted cast stores an array several times the size of the sequence, and is free in the body::

    for x in data.astype("int64"): f(x)     ->     for x in data: f(x.astype("int64"))
"""

import numpy as np

from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, dfs_rewriter, node_rewriter
from pytensor.scalar.basic import Cast
from pytensor.scan.op import Scan
from pytensor.scan.structure import ScanInput, ScanStructure


def _is_widened_integer(fgraph: FunctionGraph, x: Variable) -> bool:
    """Return whether `x` is a cast of narrower integers that has one client."""
    if not isinstance(getattr(x.owner_op, "scalar_op", None), Cast):
        return False
    source, target = (np.dtype(v.type.dtype) for v in (x.owner.inputs[0], x))
    is_wider = source.kind in "biu" and source.itemsize < target.itemsize
    return is_wider and len(fgraph.clients[x]) == 1


@node_rewriter([Scan])
def scan_sink_widening_casts(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """Move each cast that widens a sequence of integers into the body."""
    if not any(_is_widened_integer(fgraph, x) for x in node.op.outer_seqs(node.inputs)):
        return None
    body = node.op.fgraph.unfreeze()
    scan = ScanStructure.from_node(node, body)
    for k, sequence in enumerate(scan.sequences):
        wide, row = sequence.outer_input, sequence.inner_input
        if _is_widened_integer(fgraph, wide):
            [narrow] = wide.owner.inputs
            narrow_row = row.type.clone(dtype=narrow.type.dtype)()
            body.replace(row, wide.owner.op(narrow_row), import_missing=True)
            scan.sequences[k] = ScanInput(narrow, narrow_row)
    scan.set_inner_outputs(body.outputs)
    return copy_stack_trace(node.outputs[0], scan.make_replacement(node).outputs)


# After upstream's hoisting, and before the bodies are rewritten at 99.9.
optdb.register(
    "jax_scan_sink_widening_casts",
    dfs_rewriter(scan_sink_widening_casts, ignore_newtrees=True),
    "jax",
    position=99.81,
)
