"""Predication: states that the body only filters are not compacted, but carry a mask.

It requires that the states whose lengths vary are all filtered by the same masks::

    z = f(z, c[left])                       z = f(z, where(mask, c[left], 0))
    keep = abs(z) < 2             ->        mask &= abs(z) < 2
    z, left = z[keep], left[keep]

Compaction costs several times an iteration's own work. So it is done only for an Op that needs
it, and when the capacity changes. This module rewrites the body, and `resizing` emits the loops.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import MergeOptimizer
from pytensor.link.jax.core.padded import Padded
from pytensor.link.jax.core.registry import has_foreign_lowering, rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.loops.codegen.body import clone_node
from pytensor.link.jax.loops.codegen.traced_body import TracedBody
from pytensor.link.jax.loops.polyhedral.ops import TracedOp
from pytensor.link.jax.lowering import indexing
from pytensor.link.jax.lowering.indexing.axes import make_index_error
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Nonzero
from pytensor.tensor.dynamic_subtensor import DynamicSubtensor
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import All, Dot, Sum
from pytensor.tensor.math import Any as AnyTrue
from pytensor.tensor.rewriting.jax_traces import get_user_trace
from pytensor.tensor.rewriting.runtime_lengths import get_node_indices, is_mask
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor, Subtensor
from pytensor.tensor.totality import is_total
from pytensor.tensor.type_other import NoneConst
from pytensor.tensor.variable import TensorVariable


class FilteredTensor(NamedTuple):
    """The elements of `dense` at which the vector `mask` is true along `axis`."""

    dense: TensorVariable
    axis: int
    mask: TensorVariable

    def fill_inactive(self, value: int) -> TensorVariable:
        """Return `dense`, with `value` where `mask` is false."""
        order = [0 if k == self.axis else "x" for k in range(self.dense.ndim)]
        otherwise = np.array(value, self.dense.dtype)
        return pt.switch(self.mask.dimshuffle(order), self.dense, otherwise)


type Operand = TensorVariable | FilteredTensor


def _get_dense_value(x: Operand) -> TensorVariable:
    return x.dense if isinstance(x, FilteredTensor) else x


def _compact_operand(x: Operand) -> TensorVariable:
    if isinstance(x, FilteredTensor):
        return x.dense[(slice(None),) * x.axis + (x.mask,)]
    return x


class UpdateWhere(TracedOp):
    """``x[indices[mask]] = y[mask]``, or the same for an increment."""

    __props__ = ("adds", "accumulates")

    def __init__(self, adds: bool, accumulates: bool):
        self.adds, self.accumulates = adds, accumulates


@rule(UpdateWhere, always=True)
def lower_update_where(
    scope: Scope, node: Apply, x: Padded, y: Padded, indices: Padded, mask: Padded
) -> Padded:
    k, size = jnp.asarray(indices.data, int), scope.value(x.lengths[0])
    in_bounds = (-size <= k) & (k < size)
    scope.require(jnp.all(in_bounds | ~mask.data), make_index_error(0, x.lengths[0]))
    # A scatter drops the updates at negative indices.
    k = jnp.where(mask.data, jnp.where(k < 0, k + size, k), -1)
    index = indexing.make_axis_index(x, 0, indexing.ArrayIndex(Padded.from_array(k)))
    options = {"adds": node.op.adds, "accumulates": node.op.accumulates}
    return indexing.write_subtensor(scope, x, index, y, **options)


def predicate_body(scope: Scope, full_body: TracedBody) -> FunctionGraph | None:
    """Return the inner graph with the mask as its last input and output.

    Return None unless the body only filters the states whose lengths vary.
    """
    body, axes, lengths = full_body.body, {}, set()
    for state, spec in zip(body.structure.states, full_body.carries, strict=True):
        if len(spec.varying_axes) > 1:
            return None
        for axis in spec.varying_axes:
            axes[state.inner_input, state.inner_output] = axis
            lengths.add(spec.initial.lengths[axis])
    if len(lengths) != 1:
        return None
    build_graph = lambda: _build_predicated_graph(body.fgraph.unfreeze(), axes)
    return scope.interpreter.get_or_compute((body.node.op, *axes.items()), build_graph)


def _build_predicated_graph(
    fgraph: FunctionGraph, axes: Mapping[tuple[int, int], int]
) -> FunctionGraph | None:
    """Predicate `fgraph`. `axes` maps a state's input and output index to its filtered axis."""
    mask, rewriter = pt.vector(dtype="bool"), _PredicationRewriter()
    values: dict[Variable, Any] = {}
    for (k, _), axis in axes.items():
        x: Any = fgraph.inputs[k]
        values[x] = FilteredTensor(x, axis, mask)
    for node in fgraph.toposort():
        outputs = rewriter.rewrite_node(node, [values.get(v, v) for v in node.inputs])
        for old, new in zip(node.outputs, outputs, strict=True):
            values[old] = new
            _get_dense_value(new).tag.user_trace = get_user_trace(old)

    results, next_masks = [values.get(v, v) for v in fgraph.outputs], set()
    for (_, k), axis in axes.items():
        if not isinstance(results[k], FilteredTensor) or results[k].axis != axis:
            return None
        next_masks.add(results[k].mask)
        results[k] = results[k].dense
    if len(next_masks) > 1:
        return None
    results = [*map(_compact_operand, results), *next_masks]
    predicated = FunctionGraph([*fgraph.inputs, mask], results)
    MergeOptimizer().rewrite(predicated)
    return predicated


class _PredicationRewriter:
    """Applies nodes to operands of which some are filtered."""

    def __init__(self) -> None:
        self._intersect_masks = cache(pt.and_)
        #: The operand of each `Nonzero`, by its result.
        self._nonzero_operands: dict[Operand, Operand] = {}

    def rewrite_node(self, node: Apply, inputs: Sequence[Operand]) -> list[Operand]:
        """Return the outputs of `node` on `inputs`, which are compacted if `node` needs that."""
        filtered = [x for x in inputs if isinstance(x, FilteredTensor)]
        is_known = len(node.outputs) == 1 and not has_foreign_lowering(node.op)
        if is_known and len({x.mask for x in filtered}) == 1:
            if (result := self._predicate_node(node, inputs, filtered[0])) is not None:
                return [result]
        outputs = clone_node(node, *map(_compact_operand, inputs))
        if filtered and is_known and isinstance(node.op, Nonzero):
            self._nonzero_operands[outputs[0]] = filtered[0]
        return outputs

    def _predicate_node(
        self, node: Apply, inputs: Sequence[Operand], x: FilteredTensor
    ) -> Operand | None:
        """Return the output of `node` without compaction, or None. `x` is the first filtered input."""
        op, (_, axis, mask) = node.op, x
        others = [y for y in inputs if not isinstance(y, FilteredTensor)]
        is_first = x is inputs[0] and len(others) == len(inputs) - 1

        def apply_to_dense_inputs(axis: int) -> FilteredTensor:
            [out] = clone_node(node, *map(_get_dense_value, inputs))
            return FilteredTensor(out, axis, mask)

        match op:
            case Elemwise() if is_total(node):
                if all(getattr(y, "axis", axis) == axis for y in inputs):
                    if all(y.type.broadcastable[axis] for y in others):
                        return apply_to_dense_inputs(axis)
            case DimShuffle() if axis in op.new_order:
                return apply_to_dense_inputs(op.new_order.index(axis))
            case CheckAndRaise() if is_first:
                return apply_to_dense_inputs(axis)
            case SpecifyShape() if is_first and NoneConst.equals(inputs[1 + axis]):
                return apply_to_dense_inputs(axis)
            case Shape() | Shape_i():
                sizes = [Shape_i(k)(x.dense) for k in range(x.dense.ndim)]
                sizes[axis] = mask.sum(dtype="int64")
                return sizes[op.i] if isinstance(op, Shape_i) else pt.stack(sizes)
            case CAReduce() if is_total(node) and axis not in (op.axis or [axis]):
                return apply_to_dense_inputs(axis - sum(k < axis for k in op.axis))
            case Sum() | AnyTrue() | All():
                return clone_node(node, x.fill_inactive(isinstance(op, All)))[0]
            case Dot() if is_total(node) and len(others) == 1 and inputs[axis] is x:
                return apply_to_dense_inputs(axis)
            case Subtensor() | DynamicSubtensor() if is_first:
                indices = get_node_indices(node)
                if all(index == slice(None) for index in indices[axis : axis + 1]):
                    dropped = sum(not isinstance(i, slice) for i in indices[:axis])
                    return apply_to_dense_inputs(axis - dropped)
            case AdvancedSubtensor():
                if (k := _find_vector_indexed_axis(node)) is not None:
                    return self._predicate_read(node, k, *inputs)
            case AdvancedIncSubtensor() if op.idx_list == (0,):
                return _predicate_update(node, *inputs)
        return None

    def _predicate_read(
        self, node: Apply, axis: int, x: Operand, index: Operand
    ) -> FilteredTensor | None:
        """Return `x` indexed by the vector `index` along `axis`, or None if that needs compaction."""
        if not isinstance(x, FilteredTensor):
            assert isinstance(index, FilteredTensor)
            if is_mask(index.dense):
                return None
            # The switch discards an index that is out of bounds.
            read = FilteredTensor(clone_node(node, x, index.dense)[0], axis, index.mask)
            return read._replace(dense=read.fill_inactive(0))
        keep = self._nonzero_operands.get(index, index)
        if isinstance(keep, FilteredTensor) and is_mask(keep.dense):
            if (x.axis, x.mask) == (axis, keep.mask):
                return x._replace(mask=self._intersect_masks(x.mask, keep.dense))
        return None


def _find_vector_indexed_axis(node: Apply) -> int | None:
    """Return the axis that `node` indexes by a vector, if it leaves the other axes whole."""
    indexed = [(k, i) for k, i in enumerate(get_node_indices(node)) if i != slice(None)]
    return indexed[0][0] if len(indexed) == 1 and indexed[0][1].type.ndim == 1 else None


def _predicate_update(node: Apply, x: Operand, y: Operand, index: Operand) -> Any:
    """Return `x` updated by `y` at the filtered `index`, or None if that needs compaction."""
    if isinstance(x, FilteredTensor) or not isinstance(index, FilteredTensor):
        return None
    if is_mask(index.dense) or index.dense.ndim != 1:
        return None
    if isinstance(y, FilteredTensor):
        is_aligned = (y.axis, y.dense.ndim) == (0, x.ndim)
    else:
        is_aligned = y.ndim < x.ndim or y.type.broadcastable[0]
    op = UpdateWhere(not node.op.set_instead_of_inc, not node.op.ignore_duplicates)
    return op(x, _get_dense_value(y), index.dense, index.mask) if is_aligned else None
