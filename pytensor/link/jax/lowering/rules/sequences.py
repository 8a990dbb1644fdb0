"""Cumulative sums and products, repetition, and window functions."""

from math import prod

import jax.numpy as jnp
import numpy as np

from pytensor.bounds import Size, compute_range, maximum
from pytensor.bounds.interval import INT64
from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import get_jax_dtype
from pytensor.link.jax.core import abstract_values
from pytensor.link.jax.core.broadcasting import apply_numpy_broadcast
from pytensor.link.jax.core.padded import Padded, replace_item
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.lowering.constant_folding import is_foldable_size
from pytensor.tensor.extra_ops import Bartlett, CumOp, Repeat


@rule(CumOp, always=True)
def lower_cum_op(scope: Scope, node: Apply, x: Padded) -> Padded:
    exprs = abstract_values.get_symbolic_values(x)
    if exprs is not None and node.op.mode == "add" and x.dtype == "int64":
        # Cumulative sums of lengths are offsets, as in the gradient of `block_diag`.
        sums = np.cumsum(exprs, node.op.axis)
        limits = abstract_values.get_dtype_range(x.dtype)
        if all(compute_range(total).is_within(limits) for total in sums.flat):
            return abstract_values.materialize_exprs(scope, sums)
    # No element depends on the padding, but the derivative of a product multiplies by it.
    data = x.data if node.op.mode == "add" else scope.fill(x, 1)
    if x.dtype.kind in "biu":
        # A node that PyTensor 3.4.1 pickled has a narrow input, and must not wrap silently.
        data = data.astype(get_jax_dtype("uint64" if x.dtype.kind == "u" else "int64"))
    return Padded(scope.stock(node, data), x.lengths)


@rule(Repeat, always=True)
def lower_repeat(scope: Scope, node: Apply, x: Padded, repeats: Padded) -> Padded:
    """Repeat the padding of `x` 0 times, so that the sum of `repeats` is the length."""
    axis, count_range = node.op.axis, abstract_values.get_value_range(repeats)
    shape = (x.lengths[axis],), (x.capacities[axis],)
    shapes = f"{shape[0]} {repeats.lengths}"
    error = ValueError(f"operands could not be broadcast together with shape {shapes}")
    xp = np if repeats.is_known and axis not in x.padded_axes else jnp
    counts = apply_numpy_broadcast(scope, repeats, shape, error)
    counts = xp.broadcast_to(counts, shape[1]).astype(int)
    counts = scope.fill(Padded(counts, shape[0]), 0)
    if count_range.low < 0:
        error = ValueError("repeats may not contain negative values.")
        scope.require(xp.all(counts >= 0), error)

    exprs = abstract_values.get_symbolic_values(repeats)
    if xp is np:
        total: Size = int(counts.sum())
    elif exprs is not None and repeats.lengths == shape[0]:
        total = maximum(sum(exprs), 0)
    else:
        high = min(max(count_range.high, 0) * len(counts), INT64.high)
        total = scope.symbol("<sum of repeats>", jnp.maximum(counts, 0).sum(), 0, high)
    length, capacity, _ = scope.room(total)
    capacities = replace_item(x.capacities, axis, capacity)
    scope.planner.check_size(prod(capacities))

    if xp is np and x.is_known and is_foldable_size(prod(capacities), x.dtype):
        return Padded.from_array(np.repeat(x.data, counts, axis))
    if len(counts) == 0:
        data = jnp.zeros(capacities, x.data.dtype)
    else:
        data = jnp.repeat(x.data, counts, axis, total_repeat_length=capacity)
    return x.wrap_rearranged(data, replace_item(x.lengths, axis, length))


@rule(Bartlett, always=True)
def lower_bartlett(scope: Scope, node: Apply, size: Padded) -> Padded:
    length, capacity, _ = scope.room(maximum(abstract_values.get_expr(size), 0))
    scope.planner.check_size(capacity)
    last = scope.value(length - 1)
    distance = jnp.abs(2 * jnp.arange(capacity, dtype=float) - last)
    return Padded(1 - distance / jnp.maximum(last, 1), (length,))
