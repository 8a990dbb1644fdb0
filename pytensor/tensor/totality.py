"""Which nodes may be evaluated speculatively, on elements that the program does not use.

Padding, masked iterations and hoisting all do that. It is safe only for a *total* node, which
terminates for any values, raises for none, and has no side effect.
"""

import numpy as np

from pytensor.compile.side_effects import is_built_in_op
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.scalar import basic as ps
from pytensor.scalar.loop import ScalarLoop
from pytensor.scalar.math import Hyp2F1
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot


def is_total(node: Apply) -> bool:
    """Return whether `node` returns a result for any input values, with no side effect.

    Errors that depend only on shapes do not count. An Op is total only if it is known to be, so
    checks, `Print`, indexing, loops and every Op of another library are not.
    """
    op = node.op
    if not is_built_in_op(op):
        return False
    if isinstance(op, Elemwise | CAReduce):
        op = op.scalar_op
    if isinstance(op, ps.Composite):
        return all(map(is_total, op.fgraph.apply_nodes))
    if not is_built_in_op(op) or isinstance(op, ScalarLoop | Hyp2F1):
        return False
    if isinstance(op, ps.Pow) and "int" in node.outputs[0].type.dtype:
        return _is_nonnegative(node.inputs[-1])
    return isinstance(op, ps.ScalarOp | DimShuffle | Dot)


def _is_nonnegative(x: Variable) -> bool:
    while isinstance(x.owner_op, DimShuffle):
        x = x.owner.inputs[0]
    if isinstance(x, Constant):
        return bool(np.all(x.data >= 0))
    return np.dtype(x.type.dtype).kind in "bu"
