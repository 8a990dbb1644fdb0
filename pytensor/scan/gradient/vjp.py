"""The Op that records which Scan a gradient differentiates."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import _vectorize_node
from pytensor.scan.last_row import Opaque
from pytensor.tensor.type import DenseTensorType


if TYPE_CHECKING:
    from pytensor.scan.op import Scan

#: Whether a gradient Scan is being built. The Scans in its body then get no `ScanVJP`.
_is_expanding = ContextVar("is_expanding", default=False)


class ScanVJP(Opaque):
    """Return the first input, which is declared to be a vector-Jacobian product of `scan_op`.

    The other inputs are the outputs of the Scan node at `output_indices`, and then their
    cotangents. The product is with respect to the node's input at `input_index`.

    JAX mode may compute the product from those, and discard the first input. Every other
    back end discards this node.
    """

    __props__ = ("scan_op", "input_index", "output_indices")  # type: ignore[assignment]

    def __init__(self, scan_op: Scan, input_index: int, output_indices: Sequence[int]):
        self.scan_op, self.input_index = scan_op, input_index
        self.output_indices = tuple(output_indices)

    def __str__(self) -> str:
        return f"ScanVJP{{input_index={self.input_index}}}"

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [shapes[0]]

    def pushforward(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        tangents: Sequence[Variable],
    ) -> list[Variable]:
        return [tangents[0]]

    def get_cotangents(self, node: Apply) -> dict[int, Variable]:
        """Return the cotangent of each connected output of the Scan, by output index."""
        cotangents = node.inputs[-len(self.output_indices) :]
        return dict(zip(self.output_indices, cotangents, strict=True))

    def find_scan_node(self, node: Apply) -> Apply | None:
        """Return the differentiated Scan node, or None if it has been replaced in the graph."""
        outputs = node.inputs[1 : -len(self.output_indices)]
        scan_node: Apply | None = outputs[0].owner
        if scan_node is None or scan_node.op != self.scan_op:
            return None
        expected = [scan_node.outputs[index] for index in self.output_indices]
        return scan_node if expected == list(outputs) else None


@_vectorize_node.register(ScanVJP)
def vectorize_scan_vjp(op: ScanVJP, node: Apply, *inputs: Variable) -> list[Variable]:
    """Return the batched gradient alone, since `op` describes one element of the batch."""
    return [inputs[0]]


def pullback_with_vjp(
    op: Scan,
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    cotangents: Sequence[Variable],
) -> list[Variable]:
    """Return the gradients of `Scan.expand_pullback`, each wrapped in a `ScanVJP`."""
    is_nested, token = _is_expanding.get(), _is_expanding.set(True)
    try:
        gradients: list[Variable] = op.expand_pullback(inputs, outputs, cotangents)
    finally:
        _is_expanding.reset(token)
    connected = {
        index: cotangent
        for index, cotangent in enumerate(cotangents)
        if not isinstance(cotangent.type, DisconnectedType)
    }
    operands = [*(outputs[index] for index in connected), *connected.values()]
    if is_nested or not connected or not all(map(_is_dense, [*inputs, *operands])):
        return gradients
    return [
        ScanVJP(op, index, list(connected)).make_node(gradient, *operands).out
        if _is_dense(gradient)
        else gradient
        for index, gradient in enumerate(gradients)
    ]


def _is_dense(variable: Variable) -> bool:
    return isinstance(variable.type, DenseTensorType)
