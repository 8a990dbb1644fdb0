"""Evaluate a function of selected elements on all elements, so that nothing is compacted.

::

    z[m].set(f(z[m], c[m]))    ->    where(m, f(z, c), z)
    f(z[m], c[m]).sum()        ->    where(m, f(z, c), 0).sum()
    c[m][f(z[m]).argmax()]     ->    c[where(m, f(z), -inf).argmax()]

`f` must be total, and must treat each selected element or row separately.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pytensor.compile import optdb
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, dfs_rewriter, node_rewriter
from pytensor.graph.traversal import walk
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import basic as ps
from pytensor.tensor.basic import (
    Alloc,
    Nonzero,
    ScalarFromTensor,
    alloc,
    arange,
    as_tensor_variable,
    constant,
    switch,
)
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.masked_ops import MaskedBroadcast, MaskedRead, MaskedWrite
from pytensor.tensor.math import Argmax, Sum, eq, isnan, neq
from pytensor.tensor.rewriting.jax_traces import get_user_trace
from pytensor.tensor.rewriting.runtime_lengths import get_node_indices
from pytensor.tensor.shape import Shape_i
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor, Subtensor
from pytensor.tensor.totality import is_total
from pytensor.tensor.variable import TensorVariable


#: A variable, and the axis along which it has one item for each selected element.
type _Item = tuple[Any, int]


class _Selection(NamedTuple):
    """An index that equals `basic_indices`, followed by `mask` on the axes from `axis` on."""

    basic_indices: tuple[Any, ...]
    mask: Any
    axis: int
    is_boolean_index: bool

    def index_array(self, x: Any) -> Any:
        """Return ``x[basic_indices]``."""
        is_whole = all(index == slice(None) for index in self.basic_indices)
        return x if is_whole else x[self.basic_indices]


def _match_selection(node: Apply) -> _Selection | None:
    """Match an index by one mask or by all outputs of `nonzero`, beside slices and integers."""
    indices: list[Any] = list(get_node_indices(node))
    advanced = [k for k, index in enumerate(indices) if not isinstance(index, slice)]
    positions = [k for k in advanced if indices[k].type.ndim]
    if not positions or any(
        indices[k].type.dtype == "bool" for k in {*advanced} - {*positions}
    ):
        return None
    first, arrays = positions[0], [indices[k] for k in positions]
    if is_boolean_index := len(arrays) == 1 and arrays[0].type.dtype == "bool":
        [mask] = arrays
    elif isinstance(arrays[0].owner_op, Nonzero) and arrays[0].owner.outputs == arrays:
        [mask] = arrays[0].owner.inputs
    else:
        return None
    axis = sum(isinstance(index, slice) for index in indices[:first])
    # NumPy moves the selection to the front if a slice separates the other indices.
    is_moved = axis and advanced[-1] - advanced[0] >= len(advanced)
    if (
        is_moved
        or positions[-1] - first >= len(positions)
        or isinstance(mask, Constant)
    ):
        return None
    indices[first : positions[-1] + 1] = [slice(None)] * mask.type.ndim
    return _Selection(tuple(indices), mask, axis, is_boolean_index)


def _get_mask_key(mask: Variable) -> Hashable:
    """Return a key that is equal for ``a < b`` and ``b > a``, and else is `mask`."""
    op = getattr(mask.owner_op, "scalar_op", None)
    if isinstance(op, ps.LT | ps.LE):
        return isinstance(op, ps.LT), *mask.owner.inputs
    if isinstance(op, ps.GT | ps.GE):
        return isinstance(op, ps.GT), *mask.owner.inputs[::-1]
    return mask


def _is_sparse_row_mask(selection: _Selection, x: Variable) -> bool:
    """Return whether the mask of `selection` is like ``labels == k``, and selects rows of `x`.

    An equality is seldom true, so gathering its rows costs less than passing over all of them.
    """
    is_equality = isinstance(getattr(selection.mask.owner_op, "scalar_op", None), ps.EQ)
    return is_equality and _count_axes(x) > selection.mask.type.ndim


def _count_axes(x: Variable) -> int:
    return x.type.broadcastable.count(False)


class _NotExpandableError(Exception):
    """A variable is not a total function of each selected element."""


class _Expander:
    """Rebuilds functions of the elements that `mask` selects, on all its elements.

    Parameters
    ----------
    mask
        If None, it is that of the first selection found.
    max_axis_count
        An Op may broadcast its operands to this many axes. A larger result could cost far more
        for all elements than for the selected ones.
    """

    def __init__(self, mask: Variable | None, max_axis_count: int):
        self.mask: Any = mask
        self._max_axis_count = max_axis_count
        #: The selections that have been replaced.
        self.selections: list[Variable] = []

    def expand_variable(self, x: Variable, axis: int) -> TensorVariable:
        """Return `x` with the axes of the mask in place of `axis`."""
        order: list[_Item] = []
        operands: dict[_Item, list[_Item]] = {}
        stack: list[tuple[_Item, bool]] = [((x, axis), False)]
        while stack:
            item, is_visited = stack.pop()
            if is_visited:
                order.append(item)
            elif item not in operands:
                operands[item] = self._find_operands(*item)
                stack += [(item, True), *((other, False) for other in operands[item])]
        if self.mask is None:
            raise _NotExpandableError
        results: dict[_Item, TensorVariable] = {}
        for item in order:
            result = self._rebuild_item(*item, [results[x] for x in operands[item]])
            results[item] = copy_stack_trace(item[0], result)
            result.tag.user_trace = get_user_trace(item[0])
        return results[x, axis]

    def _is_same_mask(self, mask: Variable) -> bool:
        self.mask = mask if self.mask is None else self.mask
        return _get_mask_key(mask) == _get_mask_key(self.mask)

    def _is_selected_count(self, length: Variable) -> bool:
        """Return whether `length` is the number of selected elements."""
        op, [x, *_] = length.owner_op, length.owner.inputs if length.owner else [length]
        if isinstance(op, Sum):
            return x.type.dtype == "bool" and self._is_same_mask(x)
        is_nonzero = isinstance(op, Shape_i) and isinstance(x.owner_op, Nonzero)
        return is_nonzero and self._is_same_mask(x.owner.inputs[0])

    def _find_operands(self, x: Any, axis: int) -> list[_Item]:
        """Return the items from which `x` is rebuilt, or raise `_NotExpandableError`."""
        node, op = x.owner, x.owner_op
        if axis < 0 or x.type.broadcastable[axis]:
            return []
        if isinstance(op, AdvancedSubtensor):
            selection = _match_selection(node)
            if selection and selection.axis == axis:
                if self._is_same_mask(selection.mask):
                    return []
        elif isinstance(op, DimShuffle):
            return [(node.inputs[0], int(op.new_order[axis]))]
        elif isinstance(op, Alloc) and x.type.ndim == 1:
            value, length = node.inputs
            if all(value.type.broadcastable) and self._is_selected_count(length):
                return [(value, value.type.ndim - 1)]
        elif isinstance(op, Elemwise) and is_total(node):
            counts = [_count_axes(v) for v in node.inputs if not v.broadcastable[axis]]
            if _count_axes(x) <= max([self._max_axis_count, *counts]):
                return [(v, axis) for v in node.inputs]
        elif isinstance(op, CAReduce) and is_total(node):
            [operand] = node.inputs
            kept = [k for k in range(operand.type.ndim) if k not in op.axis]
            return [(operand, kept[axis])]
        raise _NotExpandableError

    def _rebuild_item(self, x: Any, axis: int, operands: Sequence[Any]) -> Any:
        mask, op = self.mask, x.owner_op

        def map_axes(axes: Sequence[Any], old_axis: int) -> list[Any]:
            """Renumber `axes`, for an operand whose `old_axis` became the axes of the mask."""
            extra = mask.type.ndim - 1
            return [
                new
                for k in axes
                for new in (
                    range(k, k + extra + 1)
                    if k == old_axis
                    else [k if k == "x" or k < old_axis else k + extra]
                )
            ]

        if axis < 0 or x.type.broadcastable[axis]:
            axes, axis = list(range(x.type.ndim)), max(axis, 0)
            order = [*axes[:axis], *["x"] * mask.type.ndim, *axes[axis + 1 :]]
            if isinstance(x, Constant):
                shape = [1 if k == "x" else x.data.shape[k] for k in order]
                return constant(x.data.reshape(shape), dtype=x.type.dtype)
            # The derivative by `x` must not include terms of the other elements.
            return MaskedBroadcast(axis, True)(x.dimshuffle(order), mask)
        if isinstance(op, AdvancedSubtensor):
            selection = _match_selection(x.owner)
            assert selection is not None
            self.selections.append(x)
            source = selection.index_array(x.owner.inputs[0])
            copy_stack_trace(x, source)
            return MaskedRead(axis, selection.is_boolean_index)(source, mask)
        if isinstance(op, DimShuffle):
            return operands[0].dimshuffle(
                map_axes(op.new_order, int(op.new_order[axis]))
            )
        if isinstance(op, Alloc):
            return MaskedBroadcast(0, True)(operands[0], mask)
        if isinstance(op, CAReduce):
            [(_, old_axis)] = self._find_operands(x, axis)
            return op.clone(axis=map_axes(op.axis, old_axis))(*operands)
        return op.make_node(*operands).outputs[x.index]


@node_rewriter([AdvancedIncSubtensor])
def local_masked_update_to_select(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """``x[m].set(f(a[m], b[m])) -> where(m, f(a, b), x)``, and likewise for an increment."""
    if (selection := _match_selection(node)) is None:
        return None
    x, y = map(as_tensor_variable, node.inputs[:2])
    mask, axis, target = selection.mask, selection.axis, selection.index_array(x)
    ndim = target.type.ndim - mask.type.ndim + 1
    if y.type.ndim > ndim or not np.can_cast(y.type.dtype, x.type.dtype, "same_kind"):
        return None
    if x.type.dtype == "bool" and not node.op.set_instead_of_inc:
        return None
    if _is_sparse_row_mask(selection, target):
        return None
    if y.type.ndim < ndim:
        y = y.dimshuffle(*["x"] * (ndim - y.type.ndim), *range(y.type.ndim))
    try:
        expanded = _Expander(mask, ndim).expand_variable(y, axis)
    except _NotExpandableError:
        return None
    write = MaskedWrite(axis, selection.is_boolean_index)
    if node.op.set_instead_of_inc:
        written = write(target, expanded, mask)
        result = written if target is x else target.set(written)
    else:
        # A loop's iterations can run as a batch if they only add to `x`.
        written = write(_make_additive_identity(target, x.type.dtype), expanded, mask)
        result = x + written if target is x else target.inc(written)
    new_variables = [v for v in (target, written, result) if v is not x]
    copy_stack_trace(node.outputs[0], new_variables)
    return [as_tensor_variable(result)]


def _make_additive_identity(x: Any, dtype: str) -> Variable:
    """Return zeros of the shape of `x`. They are negative, so that a sum keeps a -0.0."""
    zero = np.array(complex(-0.0, -0.0) if "complex" in dtype else -0.0).astype(dtype)
    shape = [Shape_i(k)(x) if n is None else n for k, n in enumerate(x.type.shape)]
    return as_tensor_variable(alloc(constant(zero, dtype=zero.dtype), *shape))


def _reaches_output(fgraph: FunctionGraph, selections: Sequence[Variable]) -> bool:
    """Return whether an output of `fgraph` is an elementwise function of `selections`."""
    get_results = lambda x: [
        y
        for node, _ in fgraph.clients[x]
        if isinstance(node.op, Elemwise)
        for y in node.outputs
    ]
    return not set(fgraph.outputs).isdisjoint(walk(selections, get_results))


@node_rewriter([Sum])
def local_masked_sum_to_select(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """``f(a[m], b[m]).sum() -> where(m, f(a, b), 0).sum()``, for one value per element."""
    x = as_tensor_variable(node.inputs[0])
    # Rows may be wide and few, so that gathering them is cheaper.
    if x.type.ndim != 1 or node.outputs[0].type.ndim:
        return None
    expander = _Expander(None, 1)
    try:
        expanded = expander.expand_variable(x, 0)
    except _NotExpandableError:
        return None
    # A loop that filters its state by this mask is predicated as a whole instead.
    if _reaches_output(fgraph, expander.selections):
        return None
    zeros = _make_additive_identity(expander.mask, x.type.dtype)
    masked = MaskedWrite(0, True)(zeros, expanded, expander.mask)
    result = Sum(dtype=node.op.dtype, acc_dtype=node.op.acc_dtype)(masked)
    copy_stack_trace(node.outputs[0], [masked, result])
    return [as_tensor_variable(result)]


_check_nonempty = CheckAndRaise(
    ValueError, "attempt to get argmax of an empty sequence"
)


@node_rewriter([Subtensor])
def local_masked_argmax_to_select(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """``c[m][f(a[m]).argmax()]``, or the same with ``nonzero(m)`` for ``c[m]``, on all elements."""
    items: Any
    items, index = node.inputs[0], node.inputs[-1]
    if node.op.idx_list != (0,) or items.type.ndim != 1:
        return None
    if not isinstance(index.owner_op, ScalarFromTensor):
        return None
    [argmax] = index.owner.inputs
    if not isinstance(argmax.owner_op, Argmax):
        return None
    [keys] = argmax.owner.inputs
    if keys.type.ndim != 1 or np.dtype(keys.type.dtype).kind not in "iuf":
        return None
    is_index = isinstance(items.owner_op, Nonzero)
    expander = _Expander(items.owner.inputs[0] if is_index else None, 1)
    try:
        keys = expander.expand_variable(keys, 0)
        key_selections = list(expander.selections)
        items = None if is_index else expander.expand_variable(items, 0)
    except _NotExpandableError:
        return None
    # Without a selection of its own, an operand has one element, which is not broadcast.
    has_selections = key_selections and (
        is_index or expander.selections != key_selections
    )
    if keys.type.ndim != 1 or not has_selections:
        return None
    position = _find_masked_argmax(keys, neq(expander.mask, 0))
    result = position if items is None else items[position]
    return [copy_stack_trace(argmax, result)]


def _find_masked_argmax(keys: Any, mask: Any) -> Any:
    """Return the first index at which `keys` is NaN or greatest, among those in `mask`.

    A maximum and a minimum also compile to faster code on a CPU than one `Argmax` does.
    """
    dtype, length = np.dtype(keys.type.dtype), Shape_i(0)(mask)
    least = np.array(-np.inf if dtype.kind == "f" else np.iinfo(dtype).min, dtype)
    greatest = switch(mask, keys, constant(least, dtype=dtype)).max()
    is_greatest = mask & (eq(keys, greatest) | isnan(keys))
    index = switch(is_greatest, arange(length), length).min()
    return _check_nonempty(index, index < length)


# After the rewrites of `jax_masks`, whose plain `switch` the loop analyses understand.
optdb.register(
    "jax_masked_selection_to_select",
    dfs_rewriter(
        local_masked_update_to_select,
        local_masked_sum_to_select,
        local_masked_argmax_to_select,
    ),
    "jax",
    position=100.05,
)
