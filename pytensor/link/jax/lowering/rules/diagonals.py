"""Ops that read, write and build diagonals."""

from math import prod

import jax.numpy as jnp
import numpy as np
from jax import lax

from pytensor.bounds import Size, maximum, minimum
from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import get_jax_dtype
from pytensor.link.jax.core.abstract_values import get_expr
from pytensor.link.jax.core.padded import Padded, is_padded, resize_array
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.lowering.indexing.blocks import trace_indices
from pytensor.tensor.basic import ExtractDiag, Eye
from pytensor.tensor.extra_ops import FillDiagonal, FillDiagonalOffset
from pytensor.tensor.linalg.constructors import BlockDiagonal


@rule(ExtractDiag)
def lower_extract_diag(scope: Scope, node: Apply, x: Padded) -> Padded:
    op = node.op
    rows = x.lengths[op.axis1] + min(op.offset, 0)
    columns = x.lengths[op.axis2] - max(op.offset, 0)
    batch = [n for k, n in enumerate(x.lengths) if k not in (op.axis1, op.axis2)]
    # `jnp.diagonal` would put a conditional on the platform into the jaxpr.
    data = jnp.moveaxis(x.data, (op.axis1, op.axis2), (-2, -1))
    data = data[..., max(-op.offset, 0) :, max(op.offset, 0) :]
    indices = np.arange(min(data.shape[-2:]))
    data = data[..., indices, indices]
    return x.wrap_rearranged(data, (*batch, maximum(minimum(rows, columns), 0)))


@rule(Eye, always=True)
def lower_eye(scope: Scope, node: Apply, n: Padded, m: Padded, k: Padded) -> Padded:
    lengths, capacities = scope.choose_capacities([get_expr(n), get_expr(m)])
    scope.planner.check_size(prod(capacities))
    offset, dtype = scope.value(get_expr(k)), get_jax_dtype(node.op.dtype)
    return Padded(jnp.eye(capacities[0], capacities[1], offset, dtype), lengths)


@rule(FillDiagonal, always=True)
def lower_fill_diagonal(scope: Scope, node: Apply, x: Padded, value: Padded) -> Padded:
    if x.ndim > 2:
        message = f"All dimensions of input must be of equal length, got {x.lengths}"
        for length in x.lengths[1:]:
            scope.require_equal(x.lengths[0], length, ValueError(message))
    return Padded(scope.stock(node, x.data, value.data), x.lengths)


@rule(FillDiagonalOffset, always=True)
def lower_fill_diagonal_offset(
    scope: Scope, node: Apply, x: Padded, value: Padded, offset: Padded
) -> Padded:
    rows, columns = x.capacities
    is_diagonal = jnp.eye(rows, columns, scope.value(get_expr(offset)), bool)
    return Padded(jnp.where(is_diagonal, value.data.astype(x.dtype), x.data), x.lengths)


@rule(BlockDiagonal, always=True)
def lower_block_diagonal(scope: Scope, node: Apply, *blocks: Padded) -> Padded:
    """Write each of `blocks` where the previous one ends, over that one's padding."""
    dtype = get_jax_dtype(node.outputs[0].type.dtype)
    arrays = [scope.fill(x, 0).astype(dtype) for x in blocks]
    if not any(map(is_padded, blocks)):
        return Padded.from_array(scope.stock(node, *arrays))

    shape = [sum(x.capacities[axis] for x in blocks) for axis in (0, 1)]
    data = jnp.zeros(shape, dtype)
    corner: list[Size] = [0, 0]
    for x, array in zip(blocks, arrays, strict=True):
        data = lax.dynamic_update_slice(data, array, trace_indices(scope, corner))
        corner = [corner[axis] + x.lengths[axis] for axis in (0, 1)]
    lengths, capacities, _ = zip(*map(scope.room, corner, shape), strict=True)
    return Padded(resize_array(data, capacities), lengths)
