"""The accesses of a loop body to one array, from which dependences and footprints follow."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from pytensor.graph.basic import Apply, Variable
from pytensor.link.jax.loops.codegen.traced_body import TracedBody
from pytensor.link.jax.lowering.indexing import AxisIndex
from pytensor.scalar.basic import Add
from pytensor.tensor import subtensor
from pytensor.tensor.dynamic_subtensor import DynamicIncSubtensor, DynamicSubtensor
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape, Shape_i


_READS = subtensor.Subtensor, subtensor.AdvancedSubtensor, DynamicSubtensor
_UPDATES = subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor, DynamicIncSubtensor


class AccessKind(Enum):
    #: ``x[index]``
    READ = auto()
    #: ``x[index] = y``
    SET = auto()
    #: ``x[index] += y``, which accumulates at a repeated index.
    INCREMENT = auto()
    #: ``x[index] += y``, which adds only once at a repeated index.
    INCREMENT_ONCE = auto()
    #: ``x + y``
    SUM = auto()


class ArrayAccess(NamedTuple):
    """A `node` that accesses an array, with its index along each axis, if that was recorded."""

    kind: AccessKind
    node: Apply
    axes: Sequence[AxisIndex]


def collect_accesses(
    full_body: TracedBody, array: Variable, next_value: Variable | None = None
) -> list[ArrayAccess]:
    """Return the accesses to the inner input `array` and to its updated versions, in order.

    For a state, `next_value` is its inner output. Return an empty list if the body uses a
    version in any other way (reading its shape aside), or if the versions among the outputs
    are not exactly `next_value`.
    """
    body, versions, accesses = full_body.body, {array}, []
    for node in body.nodes:
        operands = [k for k, variable in enumerate(node.inputs) if variable in versions]
        if not operands or isinstance(node.op, Shape | Shape_i):
            continue
        if (kind := _classify_access(node, operands, array)) is None:
            return []
        accesses.append(ArrayAccess(kind, node, full_body.info.indices.get(node, ())))
        if kind is not AccessKind.READ:
            versions.add(node.outputs[0])
    returned = [variable for variable in body.fgraph.outputs if variable in versions]
    return accesses if returned == ([] if next_value is None else [next_value]) else []


def _classify_access(
    node: Apply, operands: list[int], array: Variable
) -> AccessKind | None:
    """Return how `node` accesses `array`, whose versions are its inputs at `operands`."""
    op = node.op
    if isinstance(op, Elemwise) and isinstance(op.scalar_op, Add):
        is_sum = len(operands) == 1 and node.outputs[0].type == array.type
        return AccessKind.SUM if is_sum else None
    if operands != [0] or not isinstance(op, _READS + _UPDATES):
        return None
    if isinstance(op, _READS):
        return AccessKind.READ
    if op.set_instead_of_inc:
        return AccessKind.SET
    adds_once = getattr(op, "ignore_duplicates", False)
    return AccessKind.INCREMENT_ONCE if adds_once else AccessKind.INCREMENT
