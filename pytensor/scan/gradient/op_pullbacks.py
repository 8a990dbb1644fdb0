"""Make `jax.vjp` use an Op's own pullback, where JAX's derivative may differ from it.

The Op itself stays open to rewrites::

    y = op(x)   ->   y = AttachPullback(op, 1)(x, op(StopGradient()(x)))
"""

from collections.abc import Sequence
from typing import Any

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import copy_stack_trace
from pytensor.scan.gradient.eligibility import has_matching_derivative, is_float
from pytensor.scan.op import Scan
from pytensor.scan.rewriting.nesting import rewrite_innermost_first


class _Identity(Op):
    """Return the inputs that follow the first `input_count`."""

    is_internal = True
    input_count = 0

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [x.type() for x in inputs[self.input_count :]])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: Any) -> None:
        for storage, value in zip(outputs, inputs[self.input_count :], strict=True):
            storage[0] = value.copy()

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return list(shapes[self.input_count :])


class StopGradient(_Identity):
    """Return the input, which JAX does not differentiate."""

    __props__ = ()


class AttachPullback(_Identity):
    """Take the `input_count` inputs of `op` and its outputs, and return those outputs.

    JAX differentiates them by the pullback of `op`.
    """

    __props__ = ("op", "input_count")

    def __init__(self, op: Op, input_count: int):
        self.op, self.input_count = op, input_count

    def __str__(self) -> str:
        return f"AttachPullback{{{self.op}}}"


def _select_active_inputs(node: Apply) -> set[Variable]:
    return {x for x in node.inputs if is_float(x) and not isinstance(x, Constant)}


def _needs_pullback(node: Apply) -> bool:
    is_scan = isinstance(node.op, Scan)
    return not (is_scan or has_matching_derivative(node, _select_active_inputs(node)))


def _attach_outermost_pullbacks(fgraph: FunctionGraph) -> None:
    for node in filter(_needs_pullback, fgraph.toposort()):
        stopped = {
            x: StopGradient().make_node(x).out for x in _select_active_inputs(node)
        }
        inputs = [stopped.get(x, x) for x in node.inputs]
        results = node.clone_with_new_inputs(inputs).outputs
        outputs = (
            AttachPullback(node.op, len(inputs))
            .make_node(*node.inputs, *results)
            .outputs
        )
        copy_stack_trace(node.outputs[0], [*results, *outputs])
        fgraph.replace_all(zip(node.outputs, outputs), reason="attach_pullbacks")


def attach_pullbacks(fgraph: FunctionGraph) -> None:
    """Attach its pullback to each node that lacks a matching derivative, at any nesting depth."""
    rewrite_innermost_first(fgraph, _attach_outermost_pullbacks, _needs_pullback)
