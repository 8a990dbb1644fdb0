"""Correct the output dtypes in a graph that PyTensor 3.4.1 pickled.

Upstream's JAX mode ignores declared dtypes, so such a graph runs correctly there.
"""

from typing import Any

from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasMultipleInnerGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, graph_rewriter
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.decomposition.lu import LUFactor
from pytensor.tensor.linalg.inverse import TensorInv


#: These Ops wrongly declared the dtype of an integer input for their output.
CORRECTED_OPS = (CumOp, LUFactor, TensorInv)


def _has_stale_dtype(node: Apply) -> bool:
    return isinstance(getattr(node.op, "core_op", node.op), CORRECTED_OPS) and (
        node.op.make_node(*node.inputs).outputs[0].type.dtype
        != node.outputs[0].type.dtype
    )


@graph_rewriter
def redeclare_stale_dtypes(fgraph: FunctionGraph) -> None:
    """Rebuild each node with a stale dtype, and the nodes that depend on it.

    The inputs of an inner graph, an update and the outputs of an inner graph have fixed
    types. They keep the old nodes, whose casts the interpreter checks.
    """
    if not any(map(_has_stale_dtype, fgraph.apply_nodes)):
        return
    rebuilt: dict[Variable, Variable] = {}
    for node in fgraph.toposort():
        inputs = [rebuilt.get(x, x) for x in node.inputs]
        if isinstance(node.op, HasMultipleInnerGraph):
            continue
        if inputs != node.inputs or _has_stale_dtype(node):
            outputs = node.op.make_node(*inputs).outputs
            for old, new in zip(node.outputs, outputs, strict=True):
                copy_stack_trace(old, new)
                if old.type.is_super(new.type):
                    fgraph.replace(old, new, reason="redeclare_stale_dtypes")
                else:
                    rebuilt[old] = new
    # The keys are indices of outputs. An inner graph has no mapping.
    updates: Any = fgraph.update_mapping
    for index, output in enumerate(fgraph.outputs):
        if output in rebuilt and updates is not None and index not in updates:
            client, _ = fgraph.get_output_client(index)
            fgraph.change_node_input(client, 0, rebuilt[output], check=False)


optdb.register("jax_redeclare_stale_dtypes", redeclare_stale_dtypes, "jax", position=-1)
