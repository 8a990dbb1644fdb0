"""Matrix products, to which the padding of the contracted axis must not contribute."""

import jax
import jax.numpy as jnp

from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array, get_jax_dtype
from pytensor.link.jax.core.broadcasting import unify_axes
from pytensor.link.jax.core.padded import LazyConcat, Padded, replace_item, resize_array
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.cost_model.gradients import MAX_EXPANDED_DOT_SIZE
from pytensor.link.jax.cost_model.rules import MIN_SPLIT_DOT_LENGTH
from pytensor.link.jax.lowering import split_reduction
from pytensor.link.jax.lowering.indexing import offset_views
from pytensor.link.jax.lowering.rules import block_product
from pytensor.link.jax.lowering.rules.lazy_concat import materialize_concat, split_like
from pytensor.tensor.blas import BatchedDot
from pytensor.tensor.math import Dot
from pytensor.tensor.rewriting.dynamic_subtensor_simplify import is_dynamic_slice


@rule(Dot, BatchedDot, always=True)
def lower_dot(scope: Scope, node: Apply, a: Padded, b: Padded) -> Padded:
    with jax.default_matmul_precision(_choose_precision(scope, node, a, b)):
        return _multiply_padded(scope, node, a, b)


def _choose_precision(scope: Scope, node: Apply, a: Padded, b: Padded) -> str | None:
    """Return the value of `jax.default_matmul_precision` under which to trace `node`."""
    dtype, setting = node.outputs[0].type.dtype, jax.default_matmul_precision.value
    if dtype != "float32":
        # On a CPU, "highest" makes a product with a vector far slower.
        return None if dtype == "float64" else setting
    # A rewrite or a plan may have made this product from a sum, which no GPU would round.
    if 1 in (a.lengths[-2], b.lengths[-1]) and any(map(is_dynamic_slice, node.inputs)):
        return setting or ("F32_F32_F32" if scope.target.costs.is_cpu else "highest")
    return setting


def _multiply_padded(scope: Scope, node: Apply, a: Padded, b: Padded) -> Padded:
    """Return ``a @ b`` with zeros in the contracted padding, unless a view is cheaper."""
    text = f"shapes {a.lengths} and {b.lengths} not aligned"
    batch_axes = range(a.ndim - 2)
    batch = [unify_axes(scope, [(a, k), (b, k)], TypeError(text)) for k in batch_axes]
    length, depth = unify_axes(scope, [(a, -1), (b, -2)], ValueError(text))
    lengths, capacities = tuple(n for n, _ in batch), tuple(c for _, c in batch)
    dtype = get_jax_dtype(node.outputs[0].type.dtype)

    if not batch and dtype.kind == "f":
        larger = int(b.data.size > a.data.size)
        if isinstance(view := (a, b)[larger].view, LazyConcat):
            return _multiply_concat(scope, node, view, larger, (b, a)[larger])
        for large, axis, small in (a, 1, b), (b, 0, a):
            if block_product.should_multiply_block(scope, large, axis, small, depth):
                return block_product.multiply_block(scope, large, axis, small, length)
        if product := block_product.multiply_transpose(scope, a, b, length, depth):
            return product

    a_offsets, b_offsets = (offset_views.get_offset_view(x).offsets for x in (a, b))
    is_aligned = not batch and a_offsets[1] == b_offsets[0]
    is_aligned = is_aligned and a.capacities[1] == b.capacities[0]

    def fill_operand(x: Padded, axis: int) -> Array:
        if not is_aligned:
            shape = *capacities, *replace_item(x.capacities[-2:], axis, depth)
            core_lengths = replace_item(x.lengths[-2:], axis, length)
            x = Padded(resize_array(x.data, shape), (*lengths, *core_lengths))
        # In a gradient, the other axes are contracted too.
        axes = None if scope.target.may_differentiate else [len(batch) + axis]
        return offset_views.fill_block(scope, x, 0, axes).astype(dtype)

    data = _multiply_arrays(scope, fill_operand(a, 1), fill_operand(b, 0))
    offsets = (a_offsets[0], b_offsets[1]) if is_aligned else (0,) * a.ndim
    result_lengths = *lengths, a.lengths[-2], b.lengths[-1]
    return offset_views.wrap_block(scope, data, offsets, result_lengths)


def _multiply_arrays(scope: Scope, a: Array, b: Array) -> Array:
    is_long_dot = a.shape[-2] == b.shape[-1] == 1 and a.size >= MIN_SPLIT_DOT_LENGTH
    if is_long_dot and split_reduction.should_split_reduction(scope, a, is_sum=True):
        sum_rows = lambda x: x.sum(-1, x.dtype, keepdims=True)
        return split_reduction.reduce_split(a * b.mT, jnp.add, sum_rows)
    is_in_gradient_loop = scope.target.limits_residuals and scope.loop_depth
    is_small = a.size * b.shape[-1] <= MAX_EXPANDED_DOT_SIZE
    if is_in_gradient_loop and is_small and scope.target.costs.is_cpu:
        return (a[..., None] * b[..., None, :, :]).sum(-2, a.dtype)
    return jnp.matmul(a, b)


def _multiply_concat(
    scope: Scope, node: Apply, concat: LazyConcat, side: int, other: Padded
) -> Padded:
    """Multiply each part of `concat`, which is input `side` of `node`, by `other`."""
    is_contracted = concat.axis != side
    others = split_like(scope, other, concat, side) if is_contracted else (other, other)
    first, second = (
        lower_dot(scope, node, *((y, x) if side else (x, y)))
        for x, y in zip(concat[1:], others, strict=True)
    )
    if not is_contracted:
        return materialize_concat(scope, LazyConcat(side, first, second))
    if aligned := offset_views.align_operands(scope, (first, second), first.capacities):
        offsets, (x, y) = aligned
    else:
        offsets, x, y = (0, 0), first.data, resize_array(second.data, first.capacities)
    return offset_views.wrap_block(scope, x + y, offsets, first.lengths)
