"""Liveness of abstract values: they are dead where no length or index depends on them."""

from collections.abc import Sequence

from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Apply, Variable
from pytensor.link.jax.cost_model.tracing import MAX_TRACKED_DEPTH
from pytensor.scalar import basic as ps
from pytensor.tensor.basic import Join, MakeVector, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor


# These do not count toward `MAX_TRACKED_DEPTH`.
_ZERO_COST_OPS = (
    *(ps.Add, ps.Sub, ps.Cast, DimShuffle, Join, MakeVector),
    *(TypeCastingOp, ScalarFromTensor, TensorFromScalar),
)


def find_untracked_nodes(toposort: Sequence[Apply]) -> set[Apply]:
    """Return the nodes further than `MAX_TRACKED_DEPTH` from every use of an abstract value."""
    remaining_depths: dict[Variable, int] = {}
    untracked = set()
    for node in reversed(toposort):
        depth = max((remaining_depths.get(v, 0) for v in node.outputs), default=0)
        if not depth:
            untracked.add(node)
        op = node.op.scalar_op if isinstance(node.op, Elemwise) else node.op
        input_depths = [MAX_TRACKED_DEPTH] * len(node.inputs)
        if isinstance(op, _ZERO_COST_OPS):
            input_depths = [depth] * len(node.inputs)
        elif isinstance(op, Subtensor | AdvancedSubtensor | ps.Pow):
            input_depths[0] = depth
        elif isinstance(op, ps.ScalarOp | CAReduce):
            input_depths = [depth - 1] * len(node.inputs)
        for x, input_depth in zip(node.inputs, input_depths, strict=True):
            remaining_depths[x] = max(remaining_depths.get(x, 0), input_depth)
    return untracked
