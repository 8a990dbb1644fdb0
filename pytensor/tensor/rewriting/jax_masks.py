"""Replace boolean indexing with a `switch` where the result's shape ignores the mask."""

from typing import Any, cast

import numpy as np

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, node_rewriter
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import constant, switch
from pytensor.tensor.math import Sum, eq
from pytensor.tensor.shape import Shape_i
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    indices_from_subtensor,
)
from pytensor.tensor.variable import TensorVariable


check_mask_shape = CheckAndRaise(
    IndexError, "boolean index did not match the shape of the indexed array"
)


def _match_single_mask(node: Apply) -> tuple[TensorVariable, range] | None:
    """Match ``x[:, ..., mask]``; return the mask, aligned with ``x``, and its axes."""
    x, array_count = node.inputs[0], 1 + isinstance(node.op, AdvancedIncSubtensor)
    indices = indices_from_subtensor(node.inputs[array_count:], node.op.idx_list)
    nontrivial = [
        (axis, index) for axis, index in enumerate(indices) if index != slice(None)
    ]
    if len(nontrivial) != 1:
        return None
    mask: Any
    [(first_axis, mask)] = nontrivial
    if isinstance(mask, slice) or mask.type.dtype != "bool":
        return None
    axes = range(first_axis, first_axis + mask.type.ndim)

    conditions = []
    for mask_axis, axis in enumerate(axes):
        sizes = (mask.type.shape[mask_axis], x.type.shape[axis])
        if None in sizes:
            conditions.append(eq(Shape_i(mask_axis)(mask), Shape_i(axis)(x)))
        elif sizes[0] != sizes[1]:
            return None
    if conditions:
        mask = copy_stack_trace(node.outputs[0], check_mask_shape(mask, *conditions))
    order = [axes.index(axis) if axis in axes else "x" for axis in range(x.type.ndim)]
    return (mask if len(axes) == x.type.ndim else mask.dimshuffle(order)), axes


@node_rewriter([Sum])
def boolean_indexing_sum(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """``x[mask].sum() -> switch(mask, x, 0).sum()``"""
    [selected] = node.inputs
    if not isinstance(selected.owner_op, AdvancedSubtensor):
        return None
    if (match := _match_single_mask(selected.owner)) is None:
        return None
    mask, mask_axes = match
    summed_axes = range(selected.type.ndim) if node.op.axis is None else node.op.axis
    if mask_axes.start not in summed_axes:
        return None

    x = selected.owner.inputs[0]
    axes = [
        *(axis for axis in summed_axes if axis < mask_axes.start),
        *mask_axes,
        *(axis + len(mask_axes) - 1 for axis in summed_axes if axis > mask_axes.start),
    ]
    masked = switch(mask, x, constant(np.zeros((1,) * x.type.ndim, x.type.dtype)))
    out = Sum(axes, dtype=node.op.dtype, acc_dtype=node.op.acc_dtype)(masked)
    copy_stack_trace(node.outputs[0], [masked, out])
    return [cast(Variable, out)]


@node_rewriter([AdvancedIncSubtensor])
def boolean_indexing_set_or_inc(
    fgraph: FunctionGraph, node: Apply
) -> list[Variable] | None:
    """``x[mask].set(y) -> switch(mask, y, x)``, and likewise for an increment."""
    x, y = cast(list[TensorVariable], node.inputs[:2])
    if not all(y.type.broadcastable) or (match := _match_single_mask(node)) is None:
        return None
    if not np.can_cast(y.type.dtype, x.type.dtype, "same_kind"):
        if not node.op.set_instead_of_inc:
            return None
    mask, mask_axes = match
    if y.type.ndim > x.type.ndim - len(mask_axes) + 1:
        return None
    y = y.squeeze() if y.type.ndim else y
    updated = y if node.op.set_instead_of_inc else x + y
    out = switch(mask, updated.astype(x.type.dtype), x)
    return [copy_stack_trace(node.outputs[0], out)]
