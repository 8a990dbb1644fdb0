"""Masked reads and writes that are selects, with the checks of the index that they replace."""

from collections.abc import Sequence

import jax.numpy as jnp

from pytensor.bounds import Size, less_equal
from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array
from pytensor.link.jax.core.padded import Padded, align_to_axis, resize_array
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.lowering.indexing.axes import make_index_error
from pytensor.link.jax.lowering.indexing.masks import require_mask_length
from pytensor.link.jax.lowering.indexing.write import broadcast_update
from pytensor.tensor.masked_ops import (
    MaskedBroadcast,
    MaskedOp,
    MaskedRead,
    MaskedWrite,
)


def _check_index(scope: Scope, op: MaskedOp, x: Padded, mask: Padded) -> None:
    """Make the call raise unless `mask` is a valid index of `x`."""
    sizes: Sequence[Size] = x.lengths[op.axis :][: mask.ndim]
    for axis, (length, size) in enumerate(zip(mask.lengths, sizes, strict=True)):
        if op.is_boolean_index:
            require_mask_length(scope, op.axis + axis, length, size)
        elif not scope.guard_or_false(less_equal(length, size)):
            positions = align_to_axis(
                jnp.arange(mask.capacities[axis]), axis, mask.ndim
            )
            is_outside = (scope.fill(mask, 0) != 0) & (positions >= scope.value(size))
            scope.require(~is_outside.any(), make_index_error(op.axis + axis, size))


def _align_mask(scope: Scope, op: MaskedOp, mask: Padded, ndim: int) -> Array:
    """Return where `mask` is true, on its axes of an array of rank `ndim`."""
    shape = op.replace_lengths((1,) * ndim, mask.capacities)
    return (jnp.asarray(scope.fill(mask, 0)) != 0).reshape(shape)


@rule(MaskedRead, MaskedBroadcast, always=True)
def lower_masked_read(scope: Scope, node: Apply, x: Padded, mask: Padded) -> Padded:
    op = node.op
    capacities = op.replace_lengths(x.capacities, mask.capacities)
    if isinstance(op, MaskedBroadcast):
        data: Array = jnp.broadcast_to(x.data, capacities)
    else:
        _check_index(scope, op, x, mask)
        data = resize_array(x.data, capacities)
    if scope.target.may_differentiate:
        data = scope.shield(data, _align_mask(scope, op, mask, x.ndim))
    return Padded(data, op.replace_lengths(x.lengths, mask.lengths))


@rule(MaskedWrite, always=True)
def lower_masked_write(
    scope: Scope, node: Apply, x: Padded, y: Padded, mask: Padded
) -> Padded:
    op = node.op
    _check_index(scope, op, x, mask)
    lengths = op.replace_lengths(x.lengths, mask.lengths)
    capacities = op.replace_lengths(x.capacities, mask.capacities)
    update = broadcast_update(scope, x, y, (lengths, capacities))
    update = resize_array(jnp.broadcast_to(update, capacities), x.capacities)
    is_selected = _align_mask(scope, op, mask, x.ndim)
    is_selected = resize_array(jnp.broadcast_to(is_selected, capacities), x.capacities)
    data = jnp.where(is_selected, update, x.data)
    return Padded(data, x.lengths)
