"""Lowerings of `unravel_index` in Fortran order and of `fill_diagonal` at any rank."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp

from pytensor.link.jax.arrays import Array, PyTree
from pytensor.link.jax.dispatch.basic import jax_funcify
from pytensor.tensor.extra_ops import FillDiagonal, UnravelIndex


def sort_major_to_minor[T](items: Sequence[T], order: str) -> Sequence[T]:
    """Return the per-axis `items` from the slowest-varying axis in "C" or "F" `order`.

    This function is its own inverse.
    """
    return items if order == "C" else items[::-1]


@jax_funcify.register(UnravelIndex)
def jax_funcify_UnravelIndex(op: UnravelIndex, **kwargs: Any) -> Callable[..., PyTree]:
    def unravel_index(flat: Array, shape: Sequence[int]) -> PyTree:
        indices = jnp.unravel_index(flat, sort_major_to_minor(shape, op.order))
        return (
            sort_major_to_minor(indices, op.order) if len(indices) > 1 else indices[0]
        )

    return unravel_index


def fill_diagonal(x: Array, value: Array) -> Array:
    first, *others = jnp.indices(x.shape, sparse=True)
    is_diagonal = reduce(jnp.logical_and, (first == other for other in others))
    return jnp.where(is_diagonal, jnp.asarray(value).astype(x.dtype), x)


@jax_funcify.register(FillDiagonal)
def jax_funcify_FillDiagonal(op: FillDiagonal, **kwargs: Any) -> Callable[..., Array]:
    return fill_diagonal
