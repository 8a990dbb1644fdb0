"""Remove whole-array work from Scans whose iterations access only a slice."""

from typing import Any

from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import (
    copy_stack_trace,
    dfs_rewriter,
    graph_rewriter,
    node_rewriter,
)
from pytensor.scan.last_row import extract_last_row
from pytensor.scan.op import Scan
from pytensor.scan.rewriting.ragged import is_ragged, is_sliced_by
from pytensor.scan.structure import ScanInput, ScanState, ScanStructure
from pytensor.tensor.basic import (
    Alloc,
    AllocEmpty,
    as_tensor_variable,
    expand_dims,
    zeros,
)
from pytensor.tensor.rewriting.dynamic_subtensor_simplify import is_zeros
from pytensor.tensor.rewriting.runtime_lengths import (
    RuntimeLengths,
    get_literal_index,
    get_node_indices,
)
from pytensor.tensor.subtensor import Subtensor


def _extract_initial_cotangent(state: ScanState[Any]) -> Variable | None:
    """Return row 0 of a mit-mot's buffer, if `state` is the gradient of a final state."""
    if (state.input_taps, state.output_taps) != ((0, 1), (1,)):
        return None
    buffer = state.outer_input
    is_reversed = is_sliced_by(buffer, slice(None, None, -1))
    if not (is_reversed or is_zeros(buffer)):
        return None
    trace = buffer.owner.inputs[0] if is_reversed else buffer
    return extract_last_row(trace, zeros(tuple(trace.shape)[1:], trace.dtype))


@node_rewriter([Scan])
def scan_last_state_gradient_to_sit_sot(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """Carry the gradient of ``scan(...)[-1]`` as a sit-sot instead of a mit-mot.

    A gradient Scan reads two rows of a buffer that holds the cotangent of every
    iteration, and adds the second to its result. If only the final state was used, that
    row is always zero, and neither the addition nor the buffer is needed.
    """
    op = node.op
    # A truncated gradient has fewer iterations than its buffer has rows.
    if not op.info.n_mit_mot or op.truncate_gradient != -1 or not is_ragged(op):
        return None
    scan: ScanStructure[Any] = ScanStructure.from_node(node)
    for state in scan.mit_mots:
        if (initial := _extract_initial_cotangent(state)) is not None:
            break
    else:
        return None

    original_outputs, buffer = scan.outputs, state.outer_input
    scan.renew_inner_inputs()
    cotangent, zero_row = state.inner_inputs
    scan.bind_inner_outputs(op, {zero_row: cotangent.zeros_like()})
    empty: Any = AllocEmpty(buffer.type.dtype)(*buffer.shape)
    state.outer_input = empty[:1].set(expand_dims(initial, 0))
    state.inner_inputs, state.input_taps, state.output_taps = [cotangent], (-1,), (0,)
    scan.mit_mots.remove(state)
    scan.sit_sots.insert(0, state)
    scan.make_node(like=op)
    return copy_stack_trace(node.outputs[0], [x.outer_output for x in original_outputs])


@node_rewriter([Subtensor])
def local_last_step_read_forwards(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """``trace[:-2:-1] -> trace[-1:]``, for which a ragged Scan needs only one buffer row."""
    [out], trace = node.outputs, node.inputs[0]
    indices = get_node_indices(node)
    if not indices or get_literal_index(indices[0]) != slice(None, -2, -1):
        return None
    if not (isinstance(trace.owner_op, Scan) and is_ragged(trace.owner.op)):
        return None
    return [copy_stack_trace(out, as_tensor_variable(trace)[-1:, *indices[1:]])]


@graph_rewriter
def scan_expose_one_slot_buffers(fgraph: FunctionGraph) -> None:
    """``buffer[:1] -> buffer[0][None]`` for the states of Scans with run-time lengths.

    A buffer always has at least one row, and a state becomes untraced only if the static
    length of its buffer is 1.
    """
    scans = [node for node in fgraph.toposort() if isinstance(node.op, Scan)]
    if not scans:
        return
    runtime_lengths = RuntimeLengths(fgraph, fgraph.inputs)
    for node in scans:
        if node.inputs[0] not in runtime_lengths.values and not is_ragged(node.op):
            continue
        for state in ScanStructure.from_node(node).sit_sots:
            buffer = state.outer_input
            if buffer.type.shape[0] is None and is_sliced_by(buffer, slice(None, 1)):
                row = expand_dims(buffer.owner.inputs[0][0], 0)
                inputs = [row if x is buffer else x for x in node.inputs]
                new_node = node.op.make_node(*inputs)
                copy_stack_trace(node.outputs[0], new_node.outputs)
                fgraph.replace_all(
                    zip(node.outputs, new_node.outputs, strict=True),
                    reason="scan_expose_one_slot_buffers",
                )
                node = new_node


@node_rewriter([Scan])
def scan_inline_invariant_zeros(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """Move the arrays of zeros that were pushed out of a ragged body back into it.

    There, ``total + zeros[a:b].inc(g)`` simplifies to an update of ``total``. With the
    zeros as an opaque input, every iteration would add a whole array.
    """
    scan = ScanStructure.from_node(node)
    inlined = [
        x
        for x in scan.non_sequences
        if isinstance(x.outer_input.owner_op, Alloc) and is_zeros(x.outer_input)
    ]
    if not inlined or not is_ragged(node.op):
        return None

    inner_inputs: dict[Variable, Variable] = {}

    def get_inner_input(outer: Variable) -> Variable:
        return inner_inputs.setdefault(outer, outer.type())

    scan.renew_inner_inputs()
    replacements = {}
    value: Variable
    for non_sequence in scan.non_sequences:
        outer, inner = non_sequence.outer_input, non_sequence.inner_input
        if non_sequence in inlined:
            lengths = outer.owner.inputs[1:]
            shape = [
                n if isinstance(n, Constant) else get_inner_input(n) for n in lengths
            ]
            value = zeros(shape, dtype=outer.type.dtype)
        else:
            value = get_inner_input(outer)
        replacements[inner] = inner.type.filter_variable(value)
    scan.bind_inner_outputs(node.op, replacements)
    scan.non_sequences = [ScanInput(*pair) for pair in inner_inputs.items()]
    return copy_stack_trace(node.outputs[0], scan.make_node(like=node.op).outputs)


for rewrite, position in (
    # Before constant folding turns the buffer into a dense array.
    (scan_last_state_gradient_to_sit_sot, 0.04),
    # Before the traces are truncated at 1.612.
    (local_last_step_read_forwards, 1.61),
    # After the push-outs, and once the zeros are canonicalized.
    (scan_inline_invariant_zeros, 3.5),
):
    optdb.register(
        f"jax_{rewrite.__name__}", dfs_rewriter(rewrite), "jax", position=position
    )

# After the traces are truncated, and before one-row states become untraced at 1.62.
optdb.register(
    "jax_scan_expose_one_slot_buffers",
    scan_expose_one_slot_buffers,
    "jax",
    position=1.615,
)
