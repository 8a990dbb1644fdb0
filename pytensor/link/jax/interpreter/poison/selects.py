"""Finding the variables of a graph whose elements a select may discard."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.link.jax.lowering.switch_operands import find_switch_operands
from pytensor.scalar import basic as ps
from pytensor.tensor.basic import get_underlying_scalar_constant_value
from pytensor.tensor.math import Dot


def get_scalar_op(node: Apply) -> Op | None:
    """Return the scalar Op of an `Elemwise`, None for an Op with an axis, and else the Op."""
    return None if hasattr(node.op, "axis") else getattr(node.op, "scalar_op", node.op)


def _is_zero(x: Variable) -> bool:
    value = get_underlying_scalar_constant_value(
        x, elemwise=False, max_recur=3, raise_not_constant=False
    )
    return not isinstance(value, Variable) and value == 0


def is_select(node: Apply, zeroed: set[Variable]) -> bool:
    """Return whether `node` is a `switch`, or a product with one of the `zeroed` variables."""
    op = get_scalar_op(node)
    if isinstance(op, ps.Mul | ps.TrueDiv | Dot):
        return not zeroed.isdisjoint(node.inputs)
    return isinstance(op, ps.Switch)


class SelectAnalysis(NamedTuple):
    """The variables and nodes that the selects of a graph affect.

    Attributes
    ----------
    discardable
        The variables from which a path leads to a select.
    zeroed
        The variables computed from a `switch` that has a constant 0 as a branch. That is
        how a gradient discards an element, so a product with one of them is a select too.
    switch_operands
        The nodes whose derivatives a `switch` may multiply by 0.
    """

    discardable: set[Variable]
    zeroed: set[Variable]
    switch_operands: set[Apply]

    @classmethod
    def from_toposort(cls, toposort: Sequence[Apply]) -> Self:
        zeroed: set[Variable] = set()
        for node in toposort:
            is_switch = isinstance(get_scalar_op(node), ps.Switch)
            if not zeroed.isdisjoint(node.inputs) or (
                is_switch and any(map(_is_zero, node.inputs[1:]))
            ):
                zeroed.update(node.outputs)

        discardable: set[Variable] = set()
        for node in reversed(toposort):
            if is_select(node, zeroed) or not discardable.isdisjoint(node.outputs):
                discardable.update(node.inputs)
        return cls(discardable, zeroed, find_switch_operands(toposort))
