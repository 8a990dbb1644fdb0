"""Properties of a Scan that decide between `jax.vjp` and its gradient Scan."""

from collections.abc import Iterable, Sequence

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import apply_ancestors, walk
from pytensor.scan.gradient.regions import find_initial_rows
from pytensor.scan.gradient.vjp import ScanVJP
from pytensor.scan.op import Scan
from pytensor.scan.rewriting.ragged import is_ragged
from pytensor.scan.structure import ScanStructure
from pytensor.tensor.basic import second
from pytensor.tensor.rewriting.runtime_lengths import READ_OPS, UPDATE_OPS
from pytensor.tensor.shape import Shape, Shape_i


def is_nest(op: Scan) -> bool:
    return any(isinstance(inner.op, Scan) for inner in op.fgraph.apply_nodes)


def _has_partial_update(op: Scan) -> bool:
    """Return whether the body of `op` updates a subtensor, other than an inner Scan's buffer."""
    nodes = op.fgraph.apply_nodes
    inner_scans = [node for node in nodes if isinstance(node.op, Scan)]
    buffers = {x.inputs[k].owner for x in inner_scans for k in find_initial_rows(x)}
    return any(isinstance(x.op, UPDATE_OPS) and x not in buffers for x in nodes) or any(
        _has_partial_update(x.op) for x in inner_scans
    )


def find_updated_states(node: Apply) -> list[Variable]:
    """Return the initial rows of the states of `node`, if its body updates a subtensor."""
    if not _has_partial_update(node.op):
        return []
    return list(find_initial_rows(node).values())


def find_indexed_operands(node: Apply) -> list[Variable]:
    """Return the non-sequences of the Scan `node` that its body indexes, at any depth."""
    indexed = set()
    for inner in node.op.fgraph.apply_nodes:
        if isinstance(inner.op, Scan):
            indexed.update(find_indexed_operands(inner))
        elif isinstance(inner.op, READ_OPS):
            if not all(isinstance(x, Constant) for x in inner.inputs[1:]):
                indexed.add(inner.inputs[0])
    operands = ScanStructure.from_node(node).non_sequences
    return [x.outer_input for x in operands if x.inner_input in indexed]


def _get_value_inputs(x: Variable) -> Iterable[Variable]:
    """Return the variables on whose values, and not only shapes, `x` directly depends."""
    if x.owner is None or isinstance(x.owner_op, Shape | Shape_i):
        return ()
    if isinstance(x.owner_op, ScanVJP):
        return x.owner.inputs[:1]
    if not isinstance(x.owner_op, Scan):
        return x.owner.inputs[x.owner_op == second :]
    scan = ScanStructure.from_node(x.owner)
    output = scan.outputs[x.owner.outputs.index(x)]
    roots = [y for state in scan.mit_mots for y in state.inner_outputs]
    used = set(walk([*roots, output.inner_output], _get_value_inputs))
    unused = [row for row in scan.sequences if row.inner_input not in used]
    scan.sequences = [row for row in scan.sequences if row not in unused]
    return scan.outer_inputs


def prefers_loop_fusion(
    fgraph: FunctionGraph, node: Apply, vjps: Sequence[Apply]
) -> bool:
    """Return whether `node` gains nothing from a plan, and could share a loop with another Scan.

    That is an independent Scan, or its own gradient Scan if the cost is linear.
    """
    if is_nest(node.op) or is_ragged(node.op) or _has_partial_update(node.op):
        return False
    gradient_sources = walk([vjp.out for vjp in vjps], _get_value_inputs)
    if set(node.outputs).isdisjoint(gradient_sources):
        return True
    earlier = set(apply_ancestors(node.outputs))
    return any(
        isinstance(other.op, Scan)
        and not other.op.info.n_mit_mot
        and other not in earlier
        and node not in apply_ancestors(other.outputs)
        for other in fgraph.apply_nodes
    )
