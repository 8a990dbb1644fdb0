"""Canonicalize equivalent ways to write a loop, in JAX mode and at any nesting depth."""

from typing import Any

import numpy as np

from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Constant, Variable, equal_computations
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import (
    copy_stack_trace,
    dfs_rewriter,
    graph_rewriter,
    node_rewriter,
)
from pytensor.scan.op import Scan
from pytensor.scan.rewriting.nesting import rewrite_innermost_first
from pytensor.scan.rewriting.ragged import is_sliced_by
from pytensor.scan.structure import ScanInput, ScanState, ScanStructure
from pytensor.tensor.basic import AllocEmpty, Join, arange, cast, infer_static_shape
from pytensor.tensor.math import add, maximum, minimum, sub
from pytensor.tensor.rewriting.runtime_lengths import RuntimeLengths
from pytensor.tensor.subtensor import IncSubtensor
from pytensor.tensor.variable import TensorVariable


#: The maximum static trip count for which a counter is materialized as a sequence.
MAX_RANGE_LENGTH = 1 << 20


def _match_initial_row(buffer: Variable, n_steps: Variable) -> Variable | None:
    """Match a sit-sot's `buffer` with ``empty(n_steps + 1)[:1].set(row)``; return `row`."""
    if not isinstance(buffer.owner_op, IncSubtensor):
        return None
    empty, row = buffer.owner.inputs[:2]
    if not isinstance(empty.owner_op, AllocEmpty) or row.type.shape[:1] != (1,):
        return None
    row_count = empty.owner.inputs[0]
    if row_count.owner_op != add or n_steps not in row_count.owner.inputs:
        return None
    other_terms = [term for term in row_count.owner.inputs if term is not n_steps]
    return row if infer_static_shape(other_terms)[1] == (1,) else None


@node_rewriter([Join])
def local_start_joined_to_trace(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """``concatenate([initial[None], scan(f, ..., initial)]) -> buffer``

    The trace is the Scan's buffer without its first row, which is `initial`.
    """
    [out], tensors = node.outputs, node.inputs
    if node.op.axis != 0 or len(tensors) != 2:
        return None
    head, trace = tensors
    if not is_sliced_by(trace, slice(1, None)):
        return None
    buffer = trace.owner.inputs[0]
    if not isinstance(buffer.owner_op, Scan) or buffer.type.dtype != out.type.dtype:
        return None
    scan = ScanStructure.from_node(buffer.owner)
    for state in scan.sit_sots:
        if state.outer_output is buffer:
            row = _match_initial_row(state.outer_input, scan.n_steps)
            if row is not None and equal_computations([head], [row]):
                return [out.type.filter_variable(buffer)]
    return None


def _match_stride(state: ScanState[Variable]) -> int | None:
    """Return the constant that each iteration adds to `state`, a signed integer scalar."""
    current, updated = state.inner_input, state.inner_output
    if current.type.ndim or not current.type.dtype.startswith("int"):
        return None
    if updated.owner_op not in (add, sub) or updated.type != current.type:
        return None
    match updated.owner.inputs:
        case [x, Constant(data=stride)] if x is current:
            return int(stride) if updated.owner_op == add else -int(stride)
        case [Constant(data=stride), x] if x is current and updated.owner_op == add:
            return int(stride)
    return None


def _get_range_length(
    fgraph: FunctionGraph, scan: ScanStructure[Any]
) -> TensorVariable | None:
    """Return the trip count of `scan`, or None if a range of that length may be too large."""
    trip_count = cast(scan.n_steps, "int64")
    if scan.sequences:
        # The Scan raises if the trip count exceeds the length of a sequence.
        return minimum(trip_count, scan.sequences[0].outer_input.shape[0])
    if RuntimeLengths(fgraph, fgraph.inputs).has_runtime_value([scan.n_steps]):
        return None
    [static_count] = infer_static_shape([maximum(trip_count, 0)])[1]
    return trip_count if (static_count or 0) <= MAX_RANGE_LENGTH else None


@node_rewriter([Scan])
def scan_counter_to_sequence(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """Replace an induction variable by a sequence, which removes a loop-carried dependence.

    ``i = a; for _ in range(n): f(i); i += 2  ->  for i in range(a, a + 2 * n, 2): f(i)``
    """
    if node.op.info.as_while:
        return None
    scan = ScanStructure.from_node(node)
    for state in scan.sit_sots:
        if (stride := _match_stride(state)) is not None:
            initial = _match_initial_row(state.outer_input, scan.n_steps)
            if initial is not None:
                break
    else:
        return None
    if (length := _get_range_length(fgraph, scan)) is None:
        return None

    trace, counter = state.outer_output, state.inner_input.type()
    values = (initial + np.int64(stride) * arange(length + 1)).astype(counter.dtype)
    scan.renew_inner_inputs()
    scan.bind_inner_outputs(node.op, {state.inner_input: counter})
    scan.sequences.insert(0, ScanInput(values[:-1], counter))
    outputs = [
        old.type.filter_variable(values) if old is trace else new
        for old, new in zip(node.outputs, scan.make_node(node.op).outputs, strict=True)
    ]
    return copy_stack_trace(node.outputs[0], outputs)


def _canonicalize_outermost_loops(fgraph: FunctionGraph) -> None:
    for rewrite in local_start_joined_to_trace, scan_counter_to_sequence:
        dfs_rewriter(rewrite).rewrite(fgraph)


@graph_rewriter
def canonicalize_loops(fgraph: FunctionGraph) -> None:
    """Apply both rewrites to the bodies of the Scans in `fgraph`, and then to `fgraph`."""
    rewrite_innermost_first(fgraph, _canonicalize_outermost_loops)


# Before canonicalization changes the buffers that `scan` built.
optdb.register("jax_respell_loops", canonicalize_loops, "jax", position=-0.007)
