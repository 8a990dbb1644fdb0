"""Raise where a Scan would otherwise assume that a state keeps its shape.

A body is compiled for the static shapes of its inputs. A traced state is also copied into a
row of its buffer, and that assignment would broadcast a length of 1.
"""

from typing import Any

from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.basic import eq
from pytensor.scan.op import Scan
from pytensor.scan.rewriting.nesting import replace_body
from pytensor.scan.state_lengths import find_free_axes
from pytensor.scan.structure import ScanStructure
from pytensor.tensor.basic import as_tensor_variable, scalar_from_tensor
from pytensor.tensor.type import TensorType


def _check_shape(
    state_input: Variable, state_output: Variable, is_traced: bool
) -> Variable:
    """Return `state_output`, checked for the lengths that it must share with `state_input`."""
    if not isinstance(state_input.type, TensorType):
        return state_output
    free_axes = find_free_axes(state_input, state_output) if is_traced else ()
    tensors = [*map(as_tensor_variable, (state_input, state_output))]
    conditions: list[Any] = [
        eq(*(scalar_from_tensor(x.shape[axis]) for x in tensors))
        for axis, length in enumerate(state_input.type.shape)
        if axis in free_axes or length not in (None, state_output.type.shape[axis])
    ]
    message = (
        f"An output of the Scan has changed shape, from {state_input.type.shape}. "
        "A state may do so only in JAX or Numba mode, if only its last value is used, "
        "and if the step function accepts a state without a static shape."
    )
    if not conditions:
        return state_output
    return CheckAndRaise(ValueError, message).make_node(state_output, *conditions).out


def _check_states(node: Apply, *, has_buffers: bool) -> list[Variable] | None:
    """Return the outputs of the Scan `node` with shape checks, or None if it needs none.

    `has_buffers` is whether the back end copies traced states into buffer rows.
    """
    body, indices = node.op.fgraph.unfreeze(), ScanStructure.from_info(node.op.info)
    for state in [*indices.mit_sots, *indices.sit_sots, *indices.untraced]:
        output = body.outputs[state.inner_output]
        is_traced = has_buffers and state not in indices.untraced
        checked = _check_shape(body.inputs[state.inner_input], output, is_traced)
        if checked is not output:
            client, _ = body.get_output_client(state.inner_output)
            body.change_node_input(client, 0, checked)
    return replace_body(node, body)


@node_rewriter([Scan])
def scan_check_state_shapes(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """Check each state's static lengths, and the other lengths of a traced state."""
    return _check_states(node, has_buffers=True)


@node_rewriter([Scan])
def jax_scan_check_state_shapes(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """Check static lengths only: the JAX lowering checks the rows of a trace itself."""
    return _check_states(node, has_buffers=False)


# After the states of which only the last value is used have become untraced.
for name, rewrite, tags in (
    (
        "scan_check_state_shapes",
        scan_check_state_shapes,
        ["fast_run", "fast_compile", "minimum_compile"],
    ),
    ("jax_scan_check_state_shapes", jax_scan_check_state_shapes, ["jax"]),
):
    optdb.register(
        name, dfs_rewriter(rewrite, ignore_newtrees=True), *tags, position=1.63
    )
