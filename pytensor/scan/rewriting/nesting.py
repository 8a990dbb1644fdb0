"""Rewrite the bodies of Scans before the graphs that contain them."""

from collections.abc import Callable

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace
from pytensor.scan.op import Scan


def replace_body(node: Apply, body: FunctionGraph) -> list[Variable] | None:
    """Return the outputs of the Scan `node` with a new `body`, or None if unchanged."""
    op = node.op.clone_with_inner_graph(body)
    if op == node.op:
        return None
    outputs = Apply(op, node.inputs, [x.type() for x in node.outputs]).outputs
    return copy_stack_trace(node.outputs[0], outputs)


def _is_scan(node: Apply) -> bool:
    return isinstance(node.op, Scan)


def rewrite_innermost_first(
    fgraph: FunctionGraph,
    rewrite: Callable[[FunctionGraph], object],
    is_target: Callable[[Apply], bool] = _is_scan,
) -> None:
    """Apply `rewrite` to each Scan's body that contains a Scan or a target node, and then to `fgraph`."""
    for node in filter(_is_scan, fgraph.toposort()):
        if any(_is_scan(x) or is_target(x) for x in node.op.fgraph.apply_nodes):
            rewrite_innermost_first(
                body := node.op.fgraph.unfreeze(), rewrite, is_target
            )
            if outputs := replace_body(node, body):
                fgraph.replace_all(zip(node.outputs, outputs), reason="innermost_first")
    rewrite(fgraph)
