"""Conversion of boolean masks to integer indices."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from pytensor.bounds import Size, any_of, equal
from pytensor.link.jax.arrays import Array
from pytensor.link.jax.core.padded import Padded
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.cost_model.capacities import (
    MIN_PACKED_MASK_SIZE,
    MIN_PACKED_MASK_SPARSITY,
)
from pytensor.link.jax.lowering import split_reduction


WORD_BITS = 32


def require_mask_length(scope: Scope, axis: int, length: Size, size: Size) -> None:
    """Make the call raise unless a mask of `length` can index an `axis` of `size`."""
    error = IndexError(
        f"boolean index did not match indexed array along axis {axis}; size of "
        f"axis is {size} but size of corresponding boolean axis is {length}"
    )
    # NumPy accepts an empty mask for an axis of any length.
    scope.require(any_of(equal(length, size), equal(length, 0)), error)


def count_true(scope: Scope, mask: Padded) -> Size:
    """Return the number of nonzero elements of `mask`, as one symbol for all callers."""

    def make_symbol() -> Size:
        count = split_reduction.count_true(scope, scope.fill(mask, 0) != 0)
        size = mask.data.size
        high = size if mask.max_nonzero is None else min(mask.max_nonzero, size)
        return scope.symbol("<count of true elements>", count, 0, high)

    return scope.trace_cached(("count", mask), make_symbol)


def find_nonzero(scope: Scope, mask: Padded) -> list[Padded]:
    """Return the indices of the nonzero elements of `mask`, as `numpy.nonzero` does."""
    if mask.is_known:
        return [Padded.from_array(indices) for indices in np.nonzero(mask.data)]
    return scope.trace_cached(("nonzero", mask), lambda: _trace_nonzero(scope, mask))


def find_flat_nonzero(mask: Array, capacity: int) -> Array:
    """Return the indices where the vector `mask` is true, zero-padded to `capacity`."""
    ranks = jnp.where(mask, jnp.cumsum(mask) - 1, capacity)
    return jnp.zeros(capacity, int).at[ranks].set(jnp.arange(mask.size), mode="drop")


def _find_sparse_nonzero(mask: Array, capacity: int) -> Array:
    """Like `find_flat_nonzero`, with a scatter for each word of 32 elements instead of each one."""
    bits = jnp.pad(mask, (0, -mask.size % WORD_BITS)).reshape(-1, WORD_BITS)
    weights = np.uint32(1) << np.arange(WORD_BITS, dtype="uint32")
    words = jnp.where(bits, weights, np.uint32(0)).sum(1, dtype="uint32")
    count_bits = lambda word: lax.population_count(word).astype(int)
    ends = jnp.cumsum(count_bits(words))
    # The word of result `k` follows all those that end at or before `k`.
    indices = jnp.cumsum(jnp.zeros(capacity, int).at[ends].add(1, mode="drop"))
    word, end = (x.at[indices].get(mode="clip") for x in (words, ends))
    ranks = jnp.arange(capacity)
    # A binary search for the highest bit from which the word has its remaining results.
    bit = jnp.zeros(capacity, "uint32")
    for step in 16, 8, 4, 2, 1:
        bit = jnp.where(
            count_bits(word >> (bit + step)) >= end - ranks, bit + step, bit
        )
    return jnp.where(ranks < ends[-1], indices * WORD_BITS + bit.astype(int), 0)


def _trace_nonzero(scope: Scope, mask: Padded) -> list[Padded]:
    length, capacity, _ = scope.room(count_true(scope, mask))
    min_size = max(MIN_PACKED_MASK_SIZE, MIN_PACKED_MASK_SPARSITY * capacity)
    is_sparse = scope.target.costs.is_cpu and capacity and mask.data.size >= min_size
    find_indices = _find_sparse_nonzero if is_sparse else find_flat_nonzero
    flat = find_indices(scope.fill(mask, 0).ravel() != 0, capacity)
    indices = jnp.unravel_index(flat, mask.capacities) if mask.ndim > 1 else [flat]
    return [
        Padded(index, (length,), symbolic_range=(0, n - 1), is_distinct=mask.ndim == 1)
        for index, n in zip(indices, mask.lengths, strict=True)
    ]
