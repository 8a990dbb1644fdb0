"""Split reduction of a long axis, which is several times faster on a CPU.

XLA materializes the whole operand of a reduction, and then reduces it element by element.
Combining a few chunks of the operand first is elementwise, so it fuses with their producer::

    x.sum()   ->   (x[:100] + x[100:200] + ... + x[700:800]).sum() + x[800:].sum()
"""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax

from pytensor.link.jax.arrays import Array
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.cost_model.lowering import (
    MAX_SINGLE_THREAD_SUM,
    MIN_SPLIT_LENGTH,
    MIN_SPLIT_SIZE,
    SPLIT_FACTOR,
)


def should_split_reduction(
    scope: Scope, data: Array, *, is_sum: bool, is_masked: bool = False
) -> bool:
    """Return whether a reduction over the last axis of `data` should use `reduce_split`.

    The compile time is amortized only in a loop, or if `data` is large and `is_masked`.
    """
    is_large = data.size > MAX_SINGLE_THREAD_SUM
    is_amortized = scope.loop_depth or (is_masked and is_large)
    if not (is_amortized and _is_splittable(scope, data)):
        return False
    if not jnp.issubdtype(data.dtype, jnp.inexact):
        return True
    # The cotangent of each chunk would be padded to the shape of `data`.
    if scope.target.may_differentiate or data.dtype.itemsize < 4:
        return False
    return not is_sum or not (scope.is_batched or (is_large and scope.loop_depth))


def _is_splittable(scope: Scope, data: Array) -> bool:
    if scope.target.is_sharded or not scope.target.costs.is_cpu:
        return False
    return data.size >= MIN_SPLIT_SIZE and data.shape[-1] >= MIN_SPLIT_LENGTH


def reduce_split(
    data: Array, combine: Callable[..., jax.Array], reduce_axes: Callable[..., Array]
) -> Array:
    """Return ``reduce_axes(data)``, a reduction by `combine` that includes the last axis."""
    width, remainder = divmod(data.shape[-1], SPLIT_FACTOR)
    *chunks, tail = lax.split(data, [width] * SPLIT_FACTOR + [remainder], data.ndim - 1)
    # Without the barrier, XLA calls a library kernel that copies each chunk.
    total = reduce_axes(lax.optimization_barrier(reduce(combine, chunks)))
    return combine(total, reduce_axes(tail)) if remainder else total


def _sum_elements(scope: Scope, data: Array) -> Array:
    flat = data.ravel()
    if _is_splittable(scope, flat):
        return reduce_split(flat, jnp.add, lambda x: x.sum(dtype=x.dtype))
    return flat.sum(dtype=flat.dtype)


def count_true(scope: Scope, mask: Array) -> Array:
    """Return the number of true elements of the boolean array `mask`."""
    dtype = "int32" if mask.size < 1 << 31 else int
    return _sum_elements(scope, jnp.asarray(mask, dtype)).astype(int)


def is_finite(scope: Scope, data: Array) -> Array:
    """Return whether all of `data` is finite. The result is also false if its sum overflows."""
    return jnp.isfinite(_sum_elements(scope, data))
