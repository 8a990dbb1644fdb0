"""The gradient of a `Scan` that has typed lists among its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pytensor.gradient import DisconnectedType, disconnected_grad
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace, graph_replace
from pytensor.scan.structure import ScanInput, ScanStructure
from pytensor.tensor.type import TensorType


if TYPE_CHECKING:
    from pytensor.scan.op import Scan


def find_connected_lists(
    op: Scan, inputs: Sequence[Variable], outputs: Sequence[Variable]
) -> list[ScanInput[int]]:
    """Return the indices of the lists in `inputs` that are states, or affect `outputs`."""
    structure = ScanStructure.from_info(op.info)
    states = [ScanInput(x.outer_input, x.inner_input) for x in structure.untraced]
    return [
        indices
        for indices in (*states, *structure.non_sequences)
        if hasattr(inputs[indices.outer_input].type, "ttype")
        and (
            indices in states
            or any(op.connection_pattern(outputs[0].owner)[indices.outer_input])
        )
    ]


def pullback_through_lists(
    op: Scan,
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    cotangents: Sequence[Variable],
    lists: Sequence[ScanInput[int]],
) -> list[Variable]:
    """Return the gradients for `inputs`, by passing each of `lists` to `op` as one vector.

    Scan can accumulate the gradient of a vector over its iterations::

        scan(f(W[k]), W)  ->  scan(f(split_items(W, v)[k]), W, v = join_items(W, W))
    """
    # PyTensor imports typed lists on demand.
    from pytensor.scan.gradient.list_states import pullback_through_list_states
    from pytensor.typed_list.arithmetic import make_unimplemented_gradient
    from pytensor.typed_list.entries import is_tensor_list, join_items, split_items

    body = op.fgraph.unfreeze()
    scan = ScanStructure.from_lists(op.info, inputs, body.inputs, body.outputs, outputs)
    if any(is_tensor_list(state.outer_input) for state in scan.untraced):
        return pullback_through_list_states(op, inputs, outputs, cotangents)
    for state in scan.untraced:
        if hasattr(state.outer_input, "ttype"):
            raise NotImplementedError(
                f"A Scan with a state of type {state.outer_input.type} has no gradient. "
                "The items of a list must be dense tensors."
            )
    replacements, vector_indices = {}, {}
    for indices in lists:
        inner, outer = body.inputs[indices.inner_input], inputs[indices.outer_input]
        if not is_tensor_list(outer):
            replacements[inner] = disconnected_grad(inner)
            continue
        vector_indices[indices.outer_input] = len(scan.outer_inputs)
        vector = join_items(outer, outer)
        scan.non_sequences.append(ScanInput(vector, inner_vector := vector.type()))
        replacements[inner] = split_items(inner, inner_vector)
    scan.set_inner_outputs(clone_replace(body.outputs, replacements))
    node = scan.make_node(like=op)

    gradients = node.op.pullback(node.inputs, node.outputs, cotangents)
    # `node` itself need not run, since its outputs equal `outputs`.
    original_outputs = dict(zip(node.outputs, outputs, strict=True))
    tensors = [x for x in gradients if isinstance(x.type, TensorType)]
    new_tensors = graph_replace(tensors, original_outputs, strict=False)
    replaced = dict(zip(tensors, new_tensors, strict=True))
    gradients = [replaced.get(x, x) for x in gradients]

    pattern = op.connection_pattern(outputs[0].owner)
    for index in (indices.outer_input for indices in lists):
        if not any(
            is_connected and not isinstance(cotangent.type, DisconnectedType)
            for is_connected, cotangent in zip(pattern[index], cotangents, strict=True)
        ):
            continue
        if index not in vector_indices:
            gradients[index] = make_unimplemented_gradient(op, index, inputs[index])
            continue
        gradient = gradients[vector_indices[index]]
        if isinstance(gradient.type, TensorType):
            gradient = split_items(inputs[index], gradient)
        gradients[index] = gradient
    return gradients[: len(inputs)]
