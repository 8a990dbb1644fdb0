"""Lowering of ``x[index] = y`` and ``x[index] += y``."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import jax.numpy as jnp
from jax import lax

from pytensor.bounds import Size
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import walk
from pytensor.link.jax.arrays import Array, get_jax_dtype
from pytensor.link.jax.core.broadcasting import apply_numpy_broadcast, format_shape
from pytensor.link.jax.core.padded import Padded
from pytensor.link.jax.core.scope import PaddedShape, Scope
from pytensor.link.jax.cost_model.rules import (
    MIN_STENCIL_FRACTION,
    MIN_STENCIL_ROW_LENGTH,
    MIN_STENCIL_SIZE,
)
from pytensor.link.jax.lowering.indexing.axes import AxisIndex, ScalarIndex, SliceIndex
from pytensor.link.jax.lowering.indexing.blocks import (
    SliceBlock,
    is_contiguous_access,
    split_strides,
)
from pytensor.link.jax.lowering.indexing.gather import GatherIndices, JaxIndex
from pytensor.link.jax.lowering.indexing.offset_views import (
    align_to_block,
    get_offset_view,
    has_offset,
    make_block_mask,
    rebase_to_block,
    shift_axes,
    wrap_block,
)
from pytensor.scan.op import Scan
from pytensor.tensor.dynamic_subtensor import DynamicSubtensor
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.subtensor import Subtensor


def write_subtensor(
    scope: Scope,
    x: Padded,
    axes: Sequence[AxisIndex],
    y: Padded,
    *,
    adds: bool,
    accumulates: bool = True,
) -> Padded:
    """Return `x` after ``x[axes] += y`` if `adds`, and otherwise after ``x[axes] = y``.

    An element that is selected twice keeps the last value written. It receives both
    increments if the update `accumulates`.
    """
    view, axes = split_strides(x, axes)
    if not is_contiguous_access(scope, view, axes):
        gather = GatherIndices(scope, view, axes, is_write=True)
        data = _scatter_update(scope, view, gather, y, adds, accumulates)
    elif has_offset(view):
        data = _write_block(scope, *rebase_to_block(x, axes), y, adds)
        return wrap_block(scope, data, get_offset_view(x).offsets, x.lengths)
    else:
        data = _write_block(scope, view, axes, y, adds)
    if view is not x:
        # Fused with the reshape, the update would copy the whole array.
        data = lax.optimization_barrier(data)
    is_element = all(isinstance(index, ScalarIndex) for index in axes)
    max_nonzero = x.bound_nonzero_after_write(1) if is_element else None
    return Padded(data.reshape(x.capacities), x.lengths, max_nonzero=max_nonzero)


def broadcast_update(scope: Scope, x: Padded, y: Padded, shape: PaddedShape) -> Array:
    """Return `y` in the dtype of `x`, broadcastable to the `shape` that is written."""
    error = make_broadcast_error(y.lengths, shape[0])
    data = jnp.asarray(apply_numpy_broadcast(scope, y, shape, error))
    return data.astype(get_jax_dtype(x.dtype))


def make_broadcast_error(source: Sequence[Size], target: Sequence[Size]) -> ValueError:
    shapes = f"from shape {format_shape(source)} into shape {format_shape(target)}"
    return ValueError(f"could not broadcast input array {shapes}")


def align_update(
    scope: Scope,
    x: Padded,
    y: Padded,
    lengths: tuple[Size, ...],
    offsets: Sequence[Size],
    shape: tuple[int, ...],
) -> Array:
    """Return the update `y` of a slice of `x` of `lengths`, at `offsets` in `shape`."""
    if y.lengths == lengths and any(offset != 0 for offset in offsets):
        return align_to_block(scope, y, offsets, shape).astype(get_jax_dtype(x.dtype))
    return shift_axes(scope, broadcast_update(scope, x, y, (lengths, shape)), offsets)


def scatter_add(data: Array, index: JaxIndex, values: Array) -> Array:
    """Add `values` to ``data[index]``, dropping negative and out-of-bounds indices."""
    target = jnp.asarray(data).at[index]
    return target.add(values, mode="drop", wrap_negative_indices=False)


def _write_block(
    scope: Scope, x: Padded, axes: Sequence[AxisIndex], y: Padded, adds: bool
) -> Array:
    """Write or add `y` by one dynamic update that keeps the rest of the block."""
    block = SliceBlock(x.capacities, axes)
    new = align_update(scope, x, y, block.lengths, block.offsets, block.shape)
    pairs = zip(axes, x.lengths, strict=True)
    is_full = [s.is_full_axis(n) for s, n in pairs if isinstance(s, SliceIndex)]
    masked = [k for k in range(len(is_full)) if not is_full[k]]
    mask = make_block_mask(scope, block.offsets, block.lengths, block.shape, masked)
    is_select = _should_select_update(scope, x, block)
    has_gradient = scope.target.may_differentiate and x.dtype.kind in "fc"
    if adds and has_gradient and not is_select:
        # The gradient of a read of the block would accumulate a whole array.
        increment = new if mask is None else jnp.where(mask, new, -0.0)
        return block.add_to(scope, x.data, increment)
    if adds or mask is not None:
        old = block.read_from(scope, x.data)
        new = old + new if adds else new
        new = new if mask is None else jnp.where(mask, new, old)
    if is_select:
        return block.select_into(x.data, new)
    return block.write_to(scope, x.data, new)


def _should_select_update(scope: Scope, x: Padded, block: SliceBlock) -> bool:
    """Return whether the current node writes most of `x` on a CPU, and is faster as a select.

    Around a stencil's in-place update in a loop, XLA would copy each shifted slice. For a
    vectorized statement, it would copy `x` and then update it on one thread.
    """
    size, node = x.data.size, scope.path[-1]
    is_static = all(isinstance(start, int) for start in block.starts)
    is_dense = MIN_STENCIL_FRACTION * size <= prod(block.shape) < size
    if not (is_static and is_dense and size >= MIN_STENCIL_SIZE):
        return False
    if x.capacities[-1] < MIN_STENCIL_ROW_LENGTH:
        return False
    if not scope.target.costs.is_cpu:
        return False
    if not scope.loop_depth:
        # Inside a Scan but in no loop, so this is a statement of a reordered nest.
        return any(isinstance(outer.op, Scan) for outer in scope.path[-2:-1])

    def get_operands(v: Variable) -> Sequence[Variable]:
        return v.owner.inputs if isinstance(v.owner_op, Elemwise) else ()

    terms: Iterable[Any] = walk(node.inputs[1:2], get_operands)
    reads = [v for v in terms if isinstance(v.owner_op, Subtensor | DynamicSubtensor)]
    return len({v.owner.inputs[0] for v in reads}) < len(reads)


def _scatter_update(
    scope: Scope,
    x: Padded,
    gather: GatherIndices,
    y: Padded,
    adds: bool,
    accumulates: bool,
) -> Array:
    """Write or add `y` at any index. The padding of the index is made out of bounds."""
    values = broadcast_update(scope, x, y, (gather.lengths, gather.capacities))
    if x.data.size == 0 or prod(gather.capacities) == 0:
        return x.data
    if adds and accumulates:
        index = gather.mask_index(gather.valid_mask)
        return scatter_add(x.data, index, gather.arrange_updates(values))
    if adds:
        values = gather.gather_from(x.data) + values

    def set_where(mask: Array | None) -> Array:
        target = jnp.asarray(x.data).at[gather.mask_index(mask)]
        updates = gather.arrange_updates(values)
        return target.set(updates, mode="drop", wrap_negative_indices=False)

    if not gather.may_repeat:
        return set_where(gather.valid_mask)
    # Only a CPU scatters in order, so that the last update of an element remains.
    return scope.target.dispatch_platform(
        cpu=lambda: set_where(gather.valid_mask),
        other=lambda: set_where(gather.mask_last_writes()),
    )
