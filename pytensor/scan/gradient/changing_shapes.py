"""The gradient of a `Scan` whose states change shape between iterations.

A gradient Scan reads each state from its trace, whose rows all have one shape. So the Scan
that is differentiated pads the state to its largest shape, and carries its lengths::

    v = f(v)    ->    v = f(padded[:n])
                      padded, n = zeros(capacity)[: len(v)].set(v), len(v)
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import explicit_graph_inputs
from pytensor.scan.last_row import LastRowOf, extract_last_row
from pytensor.scan.state_lengths import find_changing_axes
from pytensor.scan.structure import NitSot, ScanState, ScanStructure
from pytensor.scan.utils import expand_empty
from pytensor.tensor.type import TensorType
from pytensor.tensor.variable import TensorVariable


if TYPE_CHECKING:
    from pytensor.scan.op import Scan

#: The output index of a sit-sot, and an axis of that state.
type StateAxis = tuple[int, int]


def _make_slices(lengths: Mapping[int, Variable], ndim: int) -> tuple[slice, ...]:
    """Return the index that truncates each axis in `lengths` to its length."""
    return tuple(slice(lengths.get(axis)) for axis in range(ndim))


def _make_enclosing_slices(x: TensorVariable, axes: Sequence[int]) -> tuple[slice, ...]:
    """Return the index of the elements of `x` in an array that is padded along `axes`."""
    return _make_slices({axis: x.shape[axis] for axis in axes}, x.ndim)


def _unfreeze_scan(
    op: Scan, inputs: Sequence[Variable], outputs: Sequence[Variable]
) -> tuple[ScanStructure[Any], dict[int, ScanState[Any]]]:
    """Return the structure of `op` with an unfrozen body, and its sit-sots by output index."""
    body = op.fgraph.unfreeze()
    scan = ScanStructure.from_lists(op.info, inputs, body.inputs, body.outputs, outputs)
    return scan, {scan.outputs.index(state): state for state in scan.sit_sots}


def _compute_capacities(
    op: Scan,
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    axes: Sequence[StateAxis],
) -> dict[StateAxis, Variable]:
    """Return the maximum length along each of `axes`, from a Scan that outputs the lengths."""
    # The rewrites import Scan.
    from pytensor.tensor.rewriting.shape import ShapeFeature

    (scan, states), shapes = _unfreeze_scan(op, inputs, outputs), ShapeFeature()
    initial_lengths = [states[k].outer_input.shape[axis + 1] for k, axis in axes]
    lengths = [shapes.shape_tuple(states[k].inner_output)[axis] for k, axis in axes]
    stateless = ScanStructure(
        scan.n_steps,
        scan.sequences,
        non_sequences=scan.non_sequences,
        condition=scan.condition,
    )
    dependencies = explicit_graph_inputs([*lengths, *stateless.inner_outputs])
    if set(stateless.inner_inputs).issuperset(dependencies):
        # As in a chain of matrix products, the states themselves need not be computed.
        scan = stateless
    else:
        lengths = [states[k].inner_output.shape[axis] for k, axis in axes]
    traces = [NitSot(scan.n_steps, length) for length in lengths]
    scan.nit_sots += traces
    scan.make_node(like=op)
    return {
        key: pt.concatenate([[initial], trace.outer_output]).max()
        for key, initial, trace in zip(axes, initial_lengths, traces, strict=True)
    }


def pullback_with_padding(
    op: Scan,
    inputs: Sequence[Variable],
    outputs: Sequence[TensorVariable],
    cotangents: Sequence[TensorVariable],
) -> list[Variable] | None:
    """Return the gradients for `inputs`, or None if no state of `op` needs padding."""
    changing_axes, last_rows = (
        find_changing_axes(op, inputs),
        dict[int, TensorVariable](),
    )
    for k in list(changing_axes):
        if not isinstance(cotangents[k].type, DisconnectedType):
            zero_row = outputs[k][-1].zeros_like(cotangents[k].dtype)
            if (row := extract_last_row(cotangents[k], zero_row)) is not None:
                last_rows[k] = row
            else:
                # The whole trace is used, so its rows must have one shape.
                del changing_axes[k]
    if not changing_axes:
        return None

    state_axes = [(k, axis) for k, axes in changing_axes.items() for axis in axes]
    capacities = _compute_capacities(op, inputs, outputs, state_axes)
    scan, states = _unfreeze_scan(op, inputs, outputs)
    output_cotangents: dict[object, Variable] = dict(
        zip(scan.outputs, cotangents, strict=True)
    )
    replacements, length_states, initial_slices = {}, {}, {}
    for k, axes in changing_axes.items():
        state = states[k]
        buffer, current, updated = (
            state.outer_input,
            state.inner_input,
            state.inner_output,
        )
        padded, lengths = current.type(), {axis: pt.lscalar() for axis in axes}
        replacements[current] = padded[_make_slices(lengths, current.ndim)]
        for axis, length in lengths.items():
            length_buffer = expand_empty(buffer.shape[axis + 1][None], scan.n_steps)
            length_states[k, axis] = ScanState(
                length_buffer, [length], [updated.shape[axis]]
            )
        slices = _make_enclosing_slices(updated, axes)
        state.inner_inputs = [padded]
        state.inner_outputs = [padded.zeros_like()[slices].set(updated)]

        initial = buffer[0]
        shape = [capacities.get((k, axis), n) for axis, n in enumerate(initial.shape)]
        initial_slices[k] = _make_enclosing_slices(initial, axes)
        initial = pt.zeros(shape, initial.dtype)[initial_slices[k]].set(initial)
        state.outer_input = expand_empty(initial[None], scan.n_steps)
    scan.sit_sots += length_states.values()
    scan.set_inner_outputs(clone_replace(scan.inner_outputs, replacements))
    node = scan.make_node(like=op)

    for k, row in last_rows.items():
        trace = states[k].outer_output
        lengths = {a: length_states[k, a].outer_output[-1] for a in changing_axes[k]}
        slices = _make_slices(lengths, row.ndim)
        final_state: Any = LastRowOf()(trace[-1][slices], outputs[k])
        cotangent = extract_last_row(cotangents[k], final_state.zeros_like(row.dtype))
        padded_row = trace[-1].zeros_like(row.dtype)[slices].set(cotangent)
        output_cotangents[states[k]] = trace.zeros_like(padded_row.dtype)[-1].inc(
            padded_row
        )
    output_cotangents |= {x: disconnected_type() for x in length_states.values()}
    gradients = node.op.pullback(
        node.inputs, node.outputs, [output_cotangents[x] for x in scan.outputs]
    )

    sit_sots = ScanStructure.from_info(node.op.info).sit_sots
    input_indices = {state.outer_output: state.outer_input for state in sit_sots}
    for k, slices in initial_slices.items():
        index = input_indices[k]
        if isinstance((gradient := gradients[index]).type, TensorType):
            zeros = pt.zeros_like(inputs[index], gradient.dtype)
            gradients[index] = zeros[0].set(gradient[0][slices])
    length_indices = {state.outer_input for state in sit_sots[len(states) :]}
    return [x for index, x in enumerate(gradients) if index not in length_indices]
