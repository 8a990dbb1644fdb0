"""Extract a Scan, with its buffers and the reads of its traces, as a graph of its own.

Rewrites can then truncate a trace to the rows that the region returns.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.scalar.basic import ScalarOp
from pytensor.scan.structure import ScanStructure
from pytensor.tensor import basic
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import add
from pytensor.tensor.rewriting.dynamic_subtensor_simplify import is_zeros
from pytensor.tensor.rewriting.runtime_lengths import (
    Index,
    get_literal_index,
    get_node_indices,
    get_slice_bounds,
)
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import IncSubtensor, Subtensor
from pytensor.tensor.type import discrete_dtypes


#: The Ops that compute trip counts and counters. A region has its own copy of those.
_INDEX_OPS = (
    *(Elemwise, ScalarOp, DimShuffle, Shape, Shape_i, Subtensor),
    *(basic.ARange, basic.MakeVector, basic.ScalarFromTensor, basic.TensorFromScalar),
)


class TraceRead(NamedTuple):
    """A Scan's output after constant `indices` on its leading axis, or the shape of that."""

    output_index: int
    indices: tuple[int | slice, ...] = ()
    is_shape: bool = False

    def apply_to(self, outputs: Sequence[Variable]) -> Any:
        """Return this read of the Scan's `outputs`."""
        value: Any = outputs[self.output_index]
        for index in self.indices:
            value = value[index]
        return value.shape if self.is_shape else value

    def append_index(self, indices: Sequence[Index]) -> "TraceRead | None":
        """Return the read followed by ``indices[0]``, or None unless that is a constant index of rows."""
        if not indices or not all(isinstance(x, slice) for x in self.indices):
            return None
        leading = indices[0]
        parts = get_slice_bounds([leading]) if isinstance(leading, slice) else [leading]
        if not all(isinstance(part, Constant) for part in parts):
            return None
        return self._replace(indices=(*self.indices, get_literal_index(leading)))


def _get_remaining_indices(indices: Sequence[Index]) -> tuple[Index, ...]:
    """Return the indices that give ``x[indices]`` when they are applied to ``x[indices[0]]``."""
    leading, *trailing = indices
    if trailing and isinstance(leading, slice):
        return slice(None), *trailing
    return tuple(trailing)


def split_cotangent(
    outputs: Sequence[Variable], read: TraceRead, cotangent: Any
) -> Iterator[tuple[TraceRead, Variable]]:
    """Yield the reads for which `cotangent` may be nonzero, each with its part of `cotangent`.

    `cotangent` is that of ``read.apply_to(outputs)``.
    """
    if is_zeros(cotangent):
        return
    node, value = cotangent.owner, read.apply_to(outputs)
    pattern = value.type.broadcastable
    if cotangent.type.broadcastable != pattern:
        yield read, basic.second(value, cotangent)
        return
    if isinstance(cotangent.owner_op, IncSubtensor) and not node.op.set_instead_of_inc:
        indices, (base, increment) = get_node_indices(node), node.inputs[:2]
        if (part := read.append_index(indices)) is not None:
            if remaining := _get_remaining_indices(indices):
                zeros = part.apply_to(outputs).zeros_like(cotangent.dtype)
                increment = zeros[remaining].inc(increment)
            yield from split_cotangent(outputs, read, base)
            yield from split_cotangent(outputs, part, increment)
            return
    if cotangent.owner_op == add:
        for term in node.inputs:
            yield from split_cotangent(outputs, read, term)
        return
    yield read, cotangent


class TraceUse(NamedTuple):
    """Says that `variable` is the result of `read`, indexed by `remaining_indices`."""

    variable: Variable
    read: TraceRead
    remaining_indices: tuple[Index, ...] = ()


def find_trace_uses(
    fgraph: FunctionGraph, variable: Variable, read: TraceRead
) -> Iterator[TraceUse]:
    """Yield the smallest reads that give the clients of `variable`, the result of `read`.

    A variable is yielded after those that are computed from it.
    """
    is_used_whole = False
    for client, input_index in list(fgraph.clients.get(variable, ())):
        is_read = isinstance(client.op, Subtensor) and input_index == 0
        indices = get_node_indices(client) if is_read else ()
        if isinstance(client.op, Shape):
            yield TraceUse(client.out, read._replace(is_shape=True))
        elif (part := read.append_index(indices)) is None:
            is_used_whole = True
        elif remaining := _get_remaining_indices(indices):
            yield TraceUse(client.out, part, remaining)
        else:
            yield from find_trace_uses(fgraph, client.out, part)
    if is_used_whole:
        yield TraceUse(variable, read)


def find_initial_rows(node: Apply) -> dict[int, Variable]:
    """Return the initial rows of each buffer that `scan` built for `node`, by input index."""
    initial_rows = {}
    for state in ScanStructure.from_info(node.op.info).traced_states:
        update = node.inputs[state.outer_input].owner
        if update is None or not isinstance(update.op, IncSubtensor):
            continue
        empty, rows = update.inputs[:2]
        is_prefix = update.op.idx_list == (slice(None, 0),)
        if is_prefix and isinstance(empty.owner_op, basic.AllocEmpty):
            if update.op.set_instead_of_inc and rows.type.ndim == empty.type.ndim:
                initial_rows[state.outer_input] = rows
    return initial_rows


def extract_region(
    node: Apply, input_indices: Sequence[int], reads: Sequence[TraceRead]
) -> tuple[FunctionGraph, list[Variable]]:
    """Return a graph that computes `reads` of the Scan `node`, and its outer inputs.

    Its first inputs are those of `node` at `input_indices`, or a buffer's initial rows.
    """
    initial_rows = find_initial_rows(node)
    operands = [initial_rows.get(k, x) for k, x in enumerate(node.inputs)]
    outer_inputs = [operands[k] for k in input_indices]
    differentiated = {k: operands[k].type() for k in input_indices}
    inner_inputs = list(differentiated.values())

    def copy_node(original: Apply, inputs: Sequence[Variable]) -> list[Variable]:
        outputs = [output.clone() for output in original.outputs]
        return list(Apply(original.op, inputs, outputs).outputs)

    def add_input(outer: Variable) -> Variable:
        outer_inputs.append(outer)
        inner_inputs.append(outer.type())
        return inner_inputs[-1]

    # No gradient passes through an integer, so these may share the differentiated inputs.
    copies = dict(zip(outer_inputs, inner_inputs, strict=True))

    def copy_index(x: Variable) -> Variable:
        if x not in copies:
            if isinstance(x, Constant):
                copies[x] = x
            elif isinstance(x.owner_op, _INDEX_OPS) and x.type.dtype in discrete_dtypes:
                inputs = [*map(copy_index, x.owner.inputs)]
                copies[x] = copy_node(x.owner, inputs)[x.owner.outputs.index(x)]
            else:
                copies[x] = add_input(x)
        return copies[x]

    def copy_operand(k: int) -> Variable:
        if k in differentiated:
            return differentiated[k]
        is_differentiated = copies.get(operands[k]) in differentiated.values()
        return add_input(operands[k]) if is_differentiated else copy_index(operands[k])

    scan_inputs = [copy_operand(k) for k in range(len(operands))]
    for k in initial_rows:
        update = node.inputs[k].owner
        empty, _, stop = update.inputs
        [empty] = copy_node(empty.owner, [*map(copy_index, empty.owner.inputs)])
        [scan_inputs[k]] = copy_node(update, [empty, scan_inputs[k], copy_index(stop)])
    outputs = copy_node(node, scan_inputs)
    results = [read.apply_to(outputs) for read in reads]
    return FunctionGraph(inner_inputs, results, clone=False), outer_inputs
