"""Precompute, for every iteration, the lengths that depend only on constant sequences.

Otherwise JAX mode must allocate the worst-case capacity for a mask or a rounded float::

    for k in range(n):                     for a, b in zip(starts, stops):
        f(x[labels == k])          ->          f(x[indices[a:b]])  # or x[a:b]
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pytensor.compile import optdb
from pytensor.compile.maker import function
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, dfs_rewriter, node_rewriter
from pytensor.graph.traversal import ancestors
from pytensor.scalar.basic import ScalarType
from pytensor.scan.op import Scan
from pytensor.scan.structure import ScanInput, ScanStructure
from pytensor.tensor.basic import Nonzero, arange, constant
from pytensor.tensor.math import Sum, eq
from pytensor.tensor.rewriting.jax_masks import check_mask_shape
from pytensor.tensor.rewriting.runtime_lengths import (
    get_length_inputs,
    get_node_indices,
    is_mask,
)
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    inc_subtensor,
)
from pytensor.tensor.type import TensorType


#: The maximum number of elements to compute at rewrite time, over all iterations.
MAX_WORK = 1 << 31
#: The overhead of evaluating one node, in elements.
NODE_WORK = 1 << 12
#: The maximum number of indices to store for one loop.
MAX_INDICES = 1 << 22
#: A mask that is only summed over is kept if it selects more than this fraction.
MAX_SUMMED_DENSITY = 1 / 4


def _find_foldable(body: FunctionGraph, inputs: Iterable[Variable]) -> set[Variable]:
    """Return the variables of `body` that could be constant-folded given `inputs`."""
    foldable = set(inputs)
    for node in body.toposort():
        if (
            all(isinstance(x, Constant) or x in foldable for x in node.inputs)
            and all(isinstance(x.type, TensorType | ScalarType) for x in node.outputs)
            and not isinstance(node.op, HasInnerGraph)
            and node.op.do_constant_folding(body, node)
        ):
            foldable.update(node.outputs)
    return foldable


def _is_integer(x: Variable, ndim: int) -> bool:
    dtype = getattr(x.type, "dtype", "")
    return (dtype == "bool" or "int" in dtype) and x.type.ndim == ndim


def _is_opaque_integer(x: Variable) -> bool:
    """Return whether `x` is an integer scalar that `pytensor.bounds` cannot bound tightly."""
    if not (x.owner and isinstance(x.type, TensorType) and _is_integer(x, 0)):
        return False
    if isinstance(x.owner.op, Shape_i) or isinstance(x.owner.inputs[0].owner_op, Shape):
        return False
    is_table = lambda v: isinstance(v, Constant) and _is_integer(v, 1)
    return not all(_is_integer(v, 0) or is_table(v) for v in x.owner.inputs)


def _get_mask(node: Apply) -> Variable | None:
    """Return the 1-D mask of `node`, if that is its only index other than slices."""
    if isinstance(node.op, Nonzero):
        return node.inputs[0] if node.inputs[0].type.ndim == 1 else None
    if isinstance(node.op, AdvancedSubtensor | AdvancedIncSubtensor):
        match [i for i in get_node_indices(node) if not isinstance(i, slice)]:
            case [mask] if is_mask(mask) and mask.type.ndim == 1:
                return mask
    return None


class _MaskIndices(NamedTuple):
    """The `indices` at which a mask of `length` is true, as a range if contiguous."""

    length: int
    indices: range | NDArray[np.intp]

    @classmethod
    def from_mask(cls, mask: NDArray[np.generic]) -> "_MaskIndices":
        indices = np.flatnonzero(mask)
        span = range(indices[:1].sum(), (indices[-1:] + 1).sum())
        return cls(len(mask), span if len(span) == len(indices) else indices)


def _evaluate_iterations(
    counts: Sequence[Variable],
    masks: Sequence[Variable],
    sequences: dict[Variable, NDArray[np.generic]],
) -> tuple[dict[Variable, list[ArrayLike]], dict[Variable, list[_MaskIndices]]]:
    """Return the value of each of `counts` and `masks` in every iteration.

    `sequences` maps inner inputs to their outer values. The results are empty if an
    iteration raises, or if `MAX_WORK` or `MAX_INDICES` would be exceeded.
    """
    outputs = [*counts, *masks]
    inputs = [x for x in ancestors(outputs) if x in sequences]
    intermediates = [
        x for x in ancestors(outputs) if x.owner and isinstance(x.type, TensorType)
    ]
    evaluate = function(inputs, [*outputs, *intermediates], Mode("py", "None"))
    trip_count, stored_size = min(map(len, sequences.values())), 0
    count_values: dict[Variable, list[ArrayLike]] = {}
    mask_values: dict[Variable, list[_MaskIndices]] = {}
    for iteration in range(trip_count):
        try:
            with np.errstate(all="ignore"):
                values = evaluate(*(sequences[x][iteration] for x in inputs))
        except Exception:
            # The iteration may never run, and raises the error itself if it does.
            return {}, {}
        for count, value in zip(counts, values, strict=False):
            count_values.setdefault(count, []).append(value)
            stored_size += 1
        for mask, value in zip(masks, values[len(counts) :], strict=False):
            selection = _MaskIndices.from_mask(value)
            mask_values.setdefault(mask, []).append(selection)
            stored_size += getattr(selection.indices, "size", 0)
        work = sum(NODE_WORK + x.size for x in values[len(outputs) :])
        if stored_size > MAX_INDICES or trip_count * work > MAX_WORK:
            return {}, {}
    return count_values, mask_values


class _TableBuilder:
    """Replaces variables of a Scan's `body` by lookups in new constant `sequences`."""

    def __init__(self, body: FunctionGraph):
        self.body = body
        self.sequences: list[ScanInput[Variable]] = []

    def add_sequence(self, values: object, dtype: str = "int64") -> Variable:
        """Add a sequence of the scalars `values`, and return its inner input."""
        element = TensorType(dtype, ())()
        table = constant(np.asarray(values, dtype), dtype=dtype)
        self.sequences.append(ScanInput(table, element))
        return element

    def replace_mask(
        self, nodes: Sequence[Apply], masks: Sequence[_MaskIndices]
    ) -> None:
        """Replace the mask of `nodes`, whose value in each iteration is in `masks`."""
        length, *other_lengths = {mask.length for mask in masks}
        indices = [mask.indices for mask in masks]
        counts = np.array([*map(len, indices)])
        if other_lengths or not counts.any():
            return
        starts = np.array([x.start for x in indices if isinstance(x, range)])
        if len(starts) == len(indices):
            index = slice(self.add_sequence(starts), self.add_sequence(starts + counts))
        elif counts.sum() > MAX_INDICES or (
            counts.mean() > MAX_SUMMED_DENSITY * length
            and all(map(self._is_only_summed, nodes))
        ):
            return
        else:
            stops = counts.cumsum()
            table = constant(np.concatenate(indices).astype("int64"))
            index = table[self.add_sequence(stops - counts) : self.add_sequence(stops)]
        for node in nodes:
            [old] = node.outputs
            new = copy_stack_trace(old, _rebuild_with_index(node, index, length))
            self.body.replace(old, new, import_missing=True)

    def _is_only_summed(self, node: Apply) -> bool:
        """Return whether `node` only feeds sums, and so can become a `switch` instead."""
        clients = self.body.clients[node.outputs[0]]
        return all(isinstance(client.op, Sum) for client, _ in clients)


def _rebuild_with_index(node: Apply, index: Variable | slice, length: int) -> Variable:
    """Return the output of `node` with `index` instead of its mask, which has `length`."""
    if isinstance(node.op, Nonzero):
        return arange(index.start, index.stop) if isinstance(index, slice) else index
    x: Any = node.inputs[0]
    indices = list(get_node_indices(node))
    axis = next(k for k, i in enumerate(indices) if not isinstance(i, slice))
    indices[axis] = index
    if x.type.shape[axis] != length:
        checked = check_mask_shape(x, eq(x.shape[axis], length))
        x = copy_stack_trace(node.outputs[0], checked)
    if isinstance(node.op, AdvancedSubtensor):
        return x[*indices]
    return inc_subtensor(
        x[*indices], node.inputs[1], set_instead_of_inc=node.op.set_instead_of_inc
    )


@node_rewriter([Scan])
def scan_tabulate_fixed_lengths(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """Replace masks and counts that depend only on constant sequences by new sequences."""
    body = node.op.fgraph.unfreeze()
    scan = ScanStructure.from_node(node, body)
    sequences = {
        x.inner_input: outer.data
        for x in scan.sequences
        if isinstance(outer := x.outer_input, Constant)
        and isinstance(outer.type, TensorType)
    }
    foldable, nodes = _find_foldable(body, sequences), body.toposort()
    mask_clients: dict[Variable, list[Apply]] = {}
    for inner in nodes:
        if (mask := _get_mask(inner)) in foldable:
            mask_clients.setdefault(mask, []).append(inner)
    outputs = [x for inner in nodes for x in inner.outputs]
    opaque = [x for x in outputs if x in foldable and _is_opaque_integer(x)]
    lengths = [
        x for inner in nodes for x in get_length_inputs(inner) if x not in mask_clients
    ]
    length_ancestors = set(ancestors(lengths, [*opaque, *mask_clients]))
    counts = [x for x in opaque if x in length_ancestors]
    if not sequences or not (mask_clients or counts):
        return None

    count_values, mask_values = _evaluate_iterations(counts, [*mask_clients], sequences)
    tables = _TableBuilder(body)
    for count, values in count_values.items():
        if count in body.clients:
            element = tables.add_sequence(values, count.type.dtype)
            body.replace(count, element, import_missing=True)
    for mask, masks in mask_values.items():
        clients = [inner for inner in mask_clients[mask] if inner in body.apply_nodes]
        tables.replace_mask(clients, masks)
    if not tables.sequences:
        return None

    scan.sequences += tables.sequences
    scan.set_inner_outputs(body.outputs)
    return copy_stack_trace(node.outputs[0], scan.make_replacement(node).outputs)


# After constant folding, and before the bodies are rewritten at 99.9.
optdb.register(
    "jax_scan_tabulate_fixed_lengths",
    dfs_rewriter(scan_tabulate_fixed_lengths, ignore_newtrees=True),
    "jax",
    position=99.8,
)
