"""Replace the trace that a gradient Scan reads by an undo log.

A loop that writes one row of a matrix in each iteration has a trace of as many matrices.
The overwritten rows are enough to reconstruct each of them from the final state.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import copy_stack_trace, dfs_rewriter, node_rewriter
from pytensor.graph.traversal import graph_inputs
from pytensor.scan.op import Scan
from pytensor.scan.rewriting.ragged import is_ragged, is_sliced_by
from pytensor.scan.structure import NitSot, ScanInput, ScanState, ScanStructure
from pytensor.scan.utils import expand_empty
from pytensor.tensor.basic import as_tensor_variable, expand_dims, zeros
from pytensor.tensor.dynamic_subtensor import DynamicIncSubtensor, DynamicSubtensor
from pytensor.tensor.rewriting.dynamic_subtensor import (
    dynamic_set_subtensor,
    dynamic_subtensor,
)
from pytensor.tensor.rewriting.runtime_lengths import get_node_indices
from pytensor.tensor.subtensor import IncSubtensor, Subtensor, unflatten_index_variables


REVERSED, ALL_BUT_LAST = slice(None, None, -1), slice(None, -1)


def _match_reversed_trace(sequence: Variable) -> tuple[Variable, bool] | None:
    """Match `sequence` with ``trace[:-1][::-1][:n]`` or ``trace[::-1][:-1][:n]``.

    Return `trace`, and whether the rows are the state's values before each iteration,
    as in the first pattern.
    """
    if not isinstance(sequence.owner_op, Subtensor | DynamicSubtensor):
        return None
    if sequence.owner.op.idx_list != (slice(None, 0),):
        return None
    rows = sequence.owner.inputs[0]
    for last, first in ((REVERSED, ALL_BUT_LAST), (ALL_BUT_LAST, REVERSED)):
        if is_sliced_by(rows, last) and is_sliced_by(rows.owner.inputs[0], first):
            return rows.owner.inputs[0].owner.inputs[0], last is REVERSED
    return None


def _find_row_updates(state: ScanState[Variable]) -> list[Apply] | None:
    """Return the subtensor updates that compute the next value of `state`, last first.

    Return None if another Op is involved, or if an update has no scalar index.
    """
    updates, x = [], state.inner_output
    while isinstance(x.owner_op, IncSubtensor | DynamicIncSubtensor):
        if all(isinstance(index, slice) for index in x.owner.op.idx_list):
            return None
        updates.append(x.owner)
        x = x.owner.inputs[0]
    return updates if x is state.inner_input else None


def has_undo_log(node: Apply) -> bool:
    """Return whether the gradient Scan of `node` reconstructs a state from an undo log."""
    states = ScanStructure.from_node(node).sit_sots
    return any(map(_find_row_updates, states)) and is_ragged(node.op)


def _filter_slices(indices: Iterable[Variable | slice]) -> list[slice]:
    return [index for index in indices if isinstance(index, slice)]


def _read_overwritten_row(update: Apply) -> Variable:
    """Return the elements that `update` overwrites, zero-padded to a loop-invariant shape."""
    x, indices = as_tensor_variable(update.inputs[0]), get_node_indices(update)
    row, slices = dynamic_subtensor(x, indices), _filter_slices(indices)
    if all(index == slice(None) for index in slices):
        return row
    shape = [
        x.shape[axis]
        for axis in range(x.type.ndim)
        if axis >= len(indices) or isinstance(indices[axis], slice)
    ]
    return dynamic_set_subtensor(zeros(shape, x.type.dtype), row, slices)


class _UndoLog(NamedTuple):
    """The parts of a backward Scan that reconstruct a state of the forward Scan.

    Attributes
    ----------
    updated_state
        A new inner input: the state after a forward iteration.
    restored_state
        The state before that iteration, computed from `updated_state` and the inner
        inputs of `sequences` and `non_sequences`.
    final_state
        The state after the last forward iteration.
    forward_outputs
        The original outputs, from a forward Scan that also writes the log.
    """

    updated_state: Variable
    restored_state: Variable
    final_state: Variable
    sequences: list[ScanInput[Variable]]
    non_sequences: list[ScanInput[Variable]]
    forward_outputs: list[Variable]


def _make_undo_log(trace: Variable) -> _UndoLog | None:
    """Return the undo log for `trace`, if it is a ragged Scan's sit-sot with row updates."""
    op = trace.owner_op
    if not isinstance(op, Scan) or not is_ragged(op):
        return None
    body = op.fgraph.unfreeze()
    scan: ScanStructure[Any] = ScanStructure.from_node(trace.owner, body)
    state = next((x for x in scan.sit_sots if x.outer_output is trace), None)
    if state is None or not (updates := _find_row_updates(state)):
        return None

    operands = [*scan.sequences, *scan.non_sequences]
    copies = {x.inner_input: x.inner_input.type() for x in operands}
    # A recomputed index keeps its value range, which a logged one loses.
    indices = dict.fromkeys(x for update in updates for x in update.inputs[2:])
    recomputed = {
        index: graph_replace(index, copies, strict=False)
        for index in indices
        if all(isinstance(x, Constant) or x in copies for x in graph_inputs([index]))
    }
    rows = [_read_overwritten_row(update) for update in updates]
    logged = [*rows, *(index for index in indices if index not in recomputed)]
    logs = {x: NitSot(scan.n_steps, as_tensor_variable(x)) for x in logged}
    original_outputs = scan.outputs
    scan.nit_sots += logs.values()
    scan.make_node(like=op)

    log_inputs = {x: log.inner_output.type() for x, log in logs.items()}
    backward_values = recomputed | log_inputs
    updated = restored = updates[0].outputs[0].type()
    for update, row in zip(updates, rows, strict=True):
        index = unflatten_index_variables(
            [backward_values[x] for x in update.inputs[2:]], update.op.idx_list
        )
        elements = dynamic_subtensor(log_inputs[row], _filter_slices(index))
        restored = dynamic_set_subtensor(restored, elements, index)

    trip_count = logs[rows[0]].outer_output.shape[0]
    sequences = [ScanInput(logs[x].outer_output[::-1], log_inputs[x]) for x in logs]
    sequences += [
        ScanInput(x.outer_input[:trip_count][::-1], copies[x.inner_input])
        for x in scan.sequences
    ]
    return _UndoLog(
        updated,
        restored,
        state.outer_output[-1],
        sequences,
        [ScanInput(x.outer_input, copies[x.inner_input]) for x in scan.non_sequences],
        [output.outer_output for output in original_outputs],
    )


def _replace_trace_by_log(
    node: Apply, log: _UndoLog, reads: dict[int, bool]
) -> list[Variable]:
    """Return the outputs of a Scan like `node` that carries the state of `log`.

    `reads` maps the index of each sequence that reads the trace to whether it reads the
    state before the forward iteration. Those sequences are removed.
    """
    scan = ScanStructure.from_node(node)
    scan.renew_inner_inputs()
    replacements = {}
    for k, is_before in reads.items():
        row = scan.sequences[k].inner_input
        state = log.restored_state if is_before else log.updated_state
        replacements[row] = row.type.filter_variable(state)
    scan.bind_inner_outputs(node.op, replacements)

    original_outputs = scan.outputs
    buffer = expand_empty(expand_dims(log.final_state, 0), scan.n_steps)
    scan.sit_sots.append(ScanState(buffer, [log.updated_state], [log.restored_state]))
    remaining = [x for k, x in enumerate(scan.sequences) if k not in reads]
    scan.sequences = [*log.sequences, *remaining]
    scan.non_sequences += log.non_sequences
    scan.make_node(like=node.op)
    return [output.outer_output for output in original_outputs]


@node_rewriter([Scan])
def scan_undo_in_place_of_trace(
    fgraph: FunctionGraph, node: Apply
) -> dict[Variable, Variable] | None:
    """Reconstruct from an undo log a state whose trace `node` reads in reverse."""
    trace_reads: dict[Variable, dict[int, bool]] = defaultdict(dict)
    for k, sequence in enumerate(ScanStructure.from_node(node).sequences):
        if match := _match_reversed_trace(sequence.outer_input):
            trace, is_before = match
            trace_reads[trace][k] = is_before
    for trace, reads in trace_reads.items():
        if log := _make_undo_log(trace):
            old = [*node.outputs, *trace.owner.outputs]
            new = [*_replace_trace_by_log(node, log, reads), *log.forward_outputs]
            return {x: copy_stack_trace(x, y) for x, y in zip(old, new, strict=True)}
    return None


# Before canonicalization changes the sequences that `Scan.pullback` built.
optdb.register(
    "jax_scan_undo_in_place_of_trace",
    dfs_rewriter(scan_undo_in_place_of_trace),
    "jax",
    position=0.03,
)
