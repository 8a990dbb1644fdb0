"""A matrix product with a large slice, whose whole block is multiplied without a mask.

Zeros in the padding of the small operand cancel any finite elements around the slice. The
block must be masked too only if it has others; see `finite_speculation`.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pytensor.bounds import Size
from pytensor.link.jax.arrays import Array
from pytensor.link.jax.core.padded import Padded, replace_item, resize_array
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.cost_model.rules import (
    MAX_BLOCK_DEPTH_RATIO,
    MIN_BLOCK_SIZE_RATIO,
    UNMASKED_OUTSIDE_LOOP_FACTOR,
)
from pytensor.link.jax.lowering.finite_speculation import (
    add_masked_fallback,
    multiply_speculatively,
)
from pytensor.link.jax.lowering.indexing import offset_views
from pytensor.link.jax.lowering.indexing.blocks import make_range_mask


def should_multiply_block(
    scope: Scope, large: Padded, axis: int, small: Padded, depth: int
) -> bool:
    """Return whether `multiply_block` is faster than masking `large`, which copies it.

    `axis` of `large` is contracted with `small`, at a capacity of `depth`.
    """
    view, size = offset_views.get_offset_view(large), large.data.size
    is_oversized = large.capacities[axis] > MAX_BLOCK_DEPTH_RATIO * depth
    if not view.is_read or large.dtype != small.dtype or is_oversized:
        return False
    if scope.is_batched:
        # The mask differs between batch elements, so each would get a copy of `large`.
        return view.has_static_start and size > small.data.size
    # Outside a loop, the call would wait for the status vector because of one product.
    factor = 1 if scope.loop_depth else UNMASKED_OUTSIDE_LOOP_FACTOR
    min_size = scope.target.costs.min_unmasked_operand * factor
    is_large = size >= max(min_size, MIN_BLOCK_SIZE_RATIO * small.data.size)
    return is_large and scope.target.can_speculate_finite


def multiply_block(
    scope: Scope, large: Padded, axis: int, small: Padded, length: Size
) -> Padded:
    """Contract `axis` of `large`, which has this `length`, with the matrix `small`."""
    view = offset_views.get_offset_view(large)
    offsets, lengths, shape = view.offsets, large.lengths, view.block.shape
    # XLA is fastest on the block in its memory layout.
    stored = view.block if view.transposed is None else view.transposed
    stored_axis = axis if view.transposed is None else 1 - axis
    weights = _align_weights(scope, small, 1 - axis, length, offsets[axis], shape[axis])
    row_mask, column_mask = (
        make_range_mask([shape[k]], 0, scope.value(offsets[k]), scope.value(lengths[k]))
        for k in (axis, 1 - axis)
    )
    # The result is ``weights @ get_rows(stored)``.
    get_rows = lambda block: block.T if stored_axis else block

    def multiply_unmasked(block: Array = stored, weights: Array = weights) -> Array:
        if len(weights) > 1:
            return weights @ get_rows(block)
        # With the vector first, a batch of vectors is the first axis of the product.
        if stored_axis and scope.target.can_speculate_finite and not scope.is_batched:
            return (block @ weights[0])[None]
        return (weights[0] @ get_rows(block))[None]

    def multiply_masked() -> Array:
        # As a sum of products, so that XLA never materializes the masked block.
        rows = jnp.where(row_mask[:, None] & column_mask, get_rows(stored), 0)
        return (weights[:, :, None] * rows).sum(1)

    def multiply_row_by_row() -> Array:
        # XLA reserves memory even for a branch that is rarely taken, so this needs little.
        @jax.checkpoint
        def add_row(total: Array, inputs: Sequence[Array]) -> tuple[Array, None]:
            row, row_weights, is_valid = inputs
            row = jnp.where(is_valid & column_mask, row, 0)
            return total + jnp.outer(row_weights, row), None

        zeros = jnp.zeros((len(weights), len(column_mask)), stored.dtype)
        return lax.scan(add_row, zeros, (get_rows(stored), weights.T, row_mask))[0]

    if not scope.target.can_speculate_finite:
        fallback = jax.checkpoint(multiply_row_by_row)
        data = add_masked_fallback(multiply_unmasked, fallback, stored, weights)
    elif isinstance(lengths[axis], int):
        data = multiply_unmasked()
    else:
        data = multiply_speculatively(scope, stored, multiply_unmasked, multiply_masked)
    data = data.T if axis else data
    lengths = replace_item(lengths, axis, small.lengths[axis])
    return offset_views.wrap_block(scope, data, replace_item(offsets, axis, 0), lengths)


def multiply_transpose(
    scope: Scope, a: Padded, b: Padded, length: Size, depth: int
) -> Padded | None:
    """Return ``a @ b`` without transposing, if `a` is a padded transpose and `b` one column.

    The contracted axis has this `length`, at a capacity of `depth`. On a CPU, XLA would copy
    the transpose to mask it.
    """
    stored = offset_views.get_offset_view(a).transposed
    if stored is None or isinstance(length, int) or not scope.target.costs.is_cpu:
        return None
    is_column = b.lengths[1] == 1 and a.capacities[0] > 1 and a.dtype == b.dtype
    if not is_column or offset_views.has_offset(a) or offset_views.has_offset(b):
        return None
    rows = Padded(
        resize_array(stored, (depth, stored.shape[1])), (length, a.lengths[0])
    )
    weights = Padded(resize_array(b.data[:, 0], (depth,)), (length,))
    data = jnp.matmul(scope.fill(weights, 0), scope.fill(rows, 0))
    return Padded(data[:, None], (a.lengths[0], 1))


def _align_weights(
    scope: Scope, small: Padded, axis: int, length: Size, offset: Size, depth: int
) -> Array:
    """Return the operand `small`, aligned with the slice in the other operand's block.

    Its contracted `axis` comes last and has a capacity of `depth`. Along it, `length`
    elements start at `offset`, and the others are zeros.
    """
    layout = offset_views.get_offset_view(small).offsets, small.capacities[axis]
    is_aligned = layout == (replace_item((0, 0), axis, offset), depth)
    if not is_aligned:
        small = Padded(small.data, replace_item(small.lengths, axis, length))
    # In a gradient, the other axis is contracted too.
    axes = None if scope.target.may_differentiate else [axis]
    data = offset_views.fill_block(scope, small, 0, axes)
    data = resize_array(data if axis else data.T, (data.shape[1 - axis], depth))
    return data if is_aligned else offset_views.shift_axes(scope, data, (0, offset))
