"""The nodes that feed a `switch`, and so may compute values that are never selected."""

from collections.abc import Sequence

from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.link.jax.core.scope import Scope
from pytensor.scalar.basic import Switch


def is_switch_operand(scope: Scope) -> bool:
    """Return whether `record_switch_operands` was given a node of ``scope.path``."""
    return not _get_recorded_nodes(scope).isdisjoint(scope.path)


def record_switch_operands(scope: Scope, nodes: set[Apply]) -> None:
    _get_recorded_nodes(scope).update(nodes)


def _get_recorded_nodes(scope: Scope) -> set[Apply]:
    return scope.interpreter.get_or_compute("switch operands", set[Apply])


def find_switch_operands(order: Sequence[Apply]) -> set[Apply]:
    """Return the nodes of the toposort `order` to which a `switch` may send a zero cotangent.

    In ``switch(exp(y) > 1, 2 * sqrt(x), 0)``, those are the product and the square root.
    """
    operands: set[Variable] = set()
    nodes = set()
    for node in reversed(order):
        if not operands.isdisjoint(node.outputs):
            nodes.add(node)
        if node in nodes or _has_select(node):
            operands.update(filter(_is_float, node.inputs))
    return nodes


def _has_select(node: Apply) -> bool:
    """Return whether `node` selects between floats, or its inner graph does.

    An inner graph counts because rewrites may have hoisted the operands of its select.
    """
    op = getattr(node.op, "scalar_op", node.op)
    if isinstance(op, Switch | IfElse):
        return any(map(_is_float, node.outputs))
    inner_nodes = op.fgraph.apply_nodes if isinstance(op, HasInnerGraph) else ()
    return any(map(_has_select, inner_nodes))


def _is_float(variable: Variable) -> bool:
    return str(getattr(variable.type, "dtype", "")).startswith("float")
