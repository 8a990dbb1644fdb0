"""Ops that separate a computation from its errors, so that it can run speculatively."""

from collections.abc import Sequence
from typing import Any

from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op


class DeferErrors(OpFromGraph):
    """Evaluate the inner graph, whose last output is the constant 0.

    In JAX mode it never raises, and that output is the code of the first error.
    """

    is_internal = True


class RaiseDeferred(Op):
    """Return the first input, or raise the error whose nonzero code is the second."""

    is_internal = True
    __props__ = ()
    view_map = {0: [0]}

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [inputs[0].type()])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: Any) -> None:
        outputs[0][0] = inputs[0]
