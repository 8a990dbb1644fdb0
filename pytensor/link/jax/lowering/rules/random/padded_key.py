"""A PRNG key whose padding rows repeat the bits of the first row.

`jax.random.binomial` loops until every element has been accepted, and keeps each element's
last accepted value. Its result thus depends on the slowest element, which must not be in
the padding. A row with the parameters and the bits of the first is never slower than it.
"""

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl
from jax.typing import ArrayLike

from pytensor.link.jax.arrays import Array
from pytensor.link.jax.core.padded import align_to_axis


def repeat_first_row(rows: Array, row_count: ArrayLike) -> jax.Array:
    """Return `rows`, with each row from index `row_count` on replaced by the first."""
    is_valid = align_to_axis(jnp.arange(len(rows)) < row_count, 0, rows.ndim)
    return jnp.where(is_valid, rows, rows[:1])


def make_padded_key(key: Array, row_count: ArrayLike) -> jax.Array:
    """Return a key whose first `row_count` rows of bits are those of `key`."""
    return jax.random.wrap_key_data(_append_count(key, row_count), impl=_PADDED_PRNG)


def _append_count(keys: Array, row_count: ArrayLike) -> jax.Array:
    counts = jnp.full((*keys.shape[:-1], 1), row_count, keys.dtype)
    return jnp.concatenate([keys, counts], -1)


_PADDED_PRNG = define_prng_impl(
    name="padded",
    key_shape=(3,),
    seed=lambda seed: _append_count(jax.random.PRNGKey(seed), 0),
    split=lambda key, shape: _append_count(jax.random.split(key[:2], shape), key[2]),
    fold_in=lambda key, data: _append_count(jax.random.fold_in(key[:2], data), key[2]),
    random_bits=lambda key, width, shape: repeat_first_row(
        jax.random.bits(key[:2], shape, f"uint{width}"), key[2]
    ),
)
