"""Increments of a loop's state, deferred so that a batch of iterations adds them at once.

Each increment has the `arrays` that one iteration computes. Its ``add_batch(data, batch,
active)`` adds to `data` the stacked `batch` of those, for the iterations that are `active`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import prod
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from pytensor.bounds import Size, compute_range
from pytensor.link.jax.arrays import Array, PyTree
from pytensor.link.jax.core.padded import (
    IndexProxy,
    LazyElemwise,
    Padded,
    align_to_axis,
    apply_mask,
)
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.cost_model.rules import MIN_DENSE_INCREMENT_FRACTION
from pytensor.link.jax.lowering.finite_speculation import recompute_if_nonfinite
from pytensor.link.jax.lowering.indexing.axes import AxisIndex, SliceIndex
from pytensor.link.jax.lowering.indexing.gather import GatherIndices
from pytensor.link.jax.lowering.indexing.offset_views import (
    align_to_block,
    make_block_mask,
)
from pytensor.link.jax.lowering.indexing.write import (
    align_update,
    broadcast_update,
    scatter_add,
)
from pytensor.scalar import basic as ps


class ScatterIncrement:
    """The increment ``x[axes] += y`` at any index. A batch is added by one scatter."""

    def __init__(self, scope: Scope, x: Padded, axes: Sequence[AxisIndex], y: Padded):
        gather = self.gather_indices = GatherIndices(scope, x, axes, is_write=True)
        values = broadcast_update(scope, x, y, (gather.lengths, gather.capacities))
        index = gather.mask_index(gather.valid_mask)
        indices = [jnp.broadcast_to(index[k], gather.shape) for k in gather.array_axes]
        self.arrays = indices, gather.arrange_updates(values)

    def add_batch(self, data: Array, batch: PyTree, active: Array) -> Array:
        (indices, values), gather = batch, self.gather_indices
        values = apply_mask(values, align_to_axis(active, 0, values.ndim))
        index = list(gather.index)
        for axis, array in zip(gather.array_axes, indices, strict=True):
            index[axis] = array
        if gather.array_axes:
            values = jnp.moveaxis(values, 0, gather.broadcast_axis)
        else:
            values = values.sum(0, dtype=values.dtype)
        return scatter_add(data, tuple(index), values)


class DenseIncrement:
    """An increment of a slice within a static region of the state that starts at `origin`.

    Each iteration computes an array of the region's shape, with zeros outside its slice.
    Their sum is added to the state once.
    """

    def __init__(self, origin: Sequence[int], arrays: PyTree):
        self.origin, self.arrays = origin, arrays

    def sum_batch(self, batch: PyTree, active: Array) -> Array:
        mask = align_to_axis(active, 0, batch.ndim)
        return apply_mask(batch, mask).sum(0, dtype=batch.dtype)

    def add_batch(self, data: Array, batch: PyTree, active: Array) -> Array:
        total = self.sum_batch(batch, active)
        old = lax.dynamic_slice(data, self.origin, total.shape)
        return lax.dynamic_update_slice(data, old + total, self.origin)


#: A column and a row to multiply, or a list of such terms to add in order.
type OuterProductSum = tuple[Array, Array] | list["OuterProductSum"]


def _evaluate_term(term: OuterProductSum, multiply: Callable[..., Array]) -> Array:
    if isinstance(term, tuple):
        return multiply(*term)
    return reduce(jnp.add, (_evaluate_term(summand, multiply) for summand in term))


class OuterProductIncrement(DenseIncrement):
    """An increment by a sum of outer products, so that a batch is a matrix product.

    ::

        for t: X[t:, t:] += outer(u[t, t:], v[t, t:])  ->  X += masked(u).T @ masked(v)
    """

    def sum_batch(self, batch: PyTree, active: Array) -> Array:
        term, *masks = jax.tree.map(lambda x: x.reshape(len(active), -1), batch)
        row_mask, column_mask = (mask & active[:, None] for mask in masks)

        def multiply_batch(columns: Array, rows: Array) -> Array:
            operands = apply_mask(columns, row_mask).T, apply_mask(rows, column_mask)
            return jnp.matmul(*operands, precision="highest")

        def add_iteration(k: Array, total: Array) -> Array:
            outer = _evaluate_term(term, lambda u, v: u[k, :, None] * v[k])
            return total + apply_mask(outer, row_mask[k, :, None] & column_mask[k])

        def sum_sequentially() -> Array:
            return lax.fori_loop(0, len(active), add_iteration, jnp.zeros_like(product))

        product = _evaluate_term(term, multiply_batch)
        return recompute_if_nonfinite(product, sum_sequentially)


@dataclass(frozen=True, eq=False)
class DeferredIncrements(IndexProxy):
    """A proxy for a state that a loop only adds to. It collects an iteration's increments.

    No iteration then reads the state, so all can run as a batch, which `apply_batch` adds.
    """

    pending: tuple[ScatterIncrement | DenseIncrement, ...] = ()

    @property
    def scatter_size(self) -> int:
        """The number of elements that one iteration adds by a scatter."""
        scatters = (p for p in self.pending if isinstance(p, ScatterIncrement))
        return sum(scatter.arrays[1].size for scatter in scatters)

    @property
    def has_outer_product(self) -> bool:
        return any(isinstance(p, OuterProductIncrement) for p in self.pending)

    def get_arrays(self, scope: Scope) -> PyTree:
        return [increment.arrays for increment in self.pending]

    def write_subtensor(
        self, scope: Scope, axes: Sequence[AxisIndex], y: Padded, **options: bool
    ) -> Self:
        args = scope, self.base, axes, y
        increment = _make_dense_increment(*args) or ScatterIncrement(*args)
        return replace(self, pending=(*self.pending, increment))

    def apply_batch(self, data: Array, batch: PyTree, active: Array) -> Array:
        """Add to `data` a stacked `batch` of `get_arrays`, for the `active` iterations."""
        # Large sums that cancel would absorb the state, unless that is added last.
        has_dense = any(isinstance(p, DenseIncrement) for p in self.pending)
        adds_state_last = has_dense and len(self.pending) > 1
        total: Array = jnp.zeros_like(data) if adds_state_last else data
        for increment, arrays in zip(self.pending, batch, strict=True):
            total = increment.add_batch(total, arrays, active)
        return data + total if adds_state_last else total


def _make_dense_increment(
    scope: Scope, x: Padded, axes: Sequence[AxisIndex], y: Padded
) -> DenseIncrement | None:
    """Return ``x[axes] += y`` as an increment of the region that holds all of its slices.

    Return None unless `axes` are contiguous slices, or if they are so small a part of the
    region that a scatter costs less.
    """
    slices = [s for s in axes if isinstance(s, SliceIndex) and s.step == 1]
    if len(slices) < x.ndim or x.dtype == bool:
        return None
    origin = [max(compute_range(s.start).low, 0) for s in slices]
    shape = tuple(
        max(min(compute_range(s.start + s.length).high, capacity) - start, 0)
        for s, capacity, start in zip(slices, x.capacities, origin, strict=True)
    )
    slice_size = prod(s.capacity for s in slices)
    if not 0 < MIN_DENSE_INCREMENT_FRACTION * prod(shape) <= slice_size:
        return None
    offsets = tuple(s.start - start for s, start in zip(slices, origin, strict=True))
    lengths = tuple(s.length for s in slices)
    make_mask = partial(make_block_mask, scope, offsets, lengths, shape)

    is_matrix = x.ndim == 2 and 1 not in lengths and y.dtype == x.dtype
    if is_matrix and y.lengths == lengths:
        if term := _match_outer_products(scope, y, offsets, shape):
            vector_shapes = (shape[0], 1), (1, shape[1])
            masks = [make_mask([axis]) for axis in (0, 1)]
            term = _scale_term(term, [jnp.ones(s, x.dtype) for s in vector_shapes])
            vectors = (True if mask is None else mask for mask in masks)
            arrays = [term, *map(jnp.broadcast_to, vectors, vector_shapes)]
            return OuterProductIncrement(origin, arrays)
    values = apply_mask(align_update(scope, x, y, lengths, offsets, shape), make_mask())
    return DenseIncrement(origin, jnp.broadcast_to(values, shape))


def _scale_term(term: OuterProductSum, factors: PyTree) -> OuterProductSum:
    """Multiply each column of `term` by ``factors[0]``, and each row by ``factors[1]``."""
    if isinstance(term, list):
        return [_scale_term(summand, factors) for summand in term]
    return term[0] * factors[0], term[1] * factors[1]


def _match_outer_products(
    scope: Scope, y: Padded, offsets: tuple[Size, ...], shape: tuple[int, ...]
) -> OuterProductSum | None:
    """Return `y` as a sum of outer products at `offsets` in `shape`, if it is such a sum."""
    one = jnp.ones((1, 1), y.dtype)

    def match_term(x: Padded) -> OuterProductSum | None:
        if 1 in x.lengths:
            vector = align_to_block(scope, x, offsets, shape).astype(y.dtype)
            return (vector, one) if x.lengths[1] == 1 else (one, vector)
        if not isinstance(x.view, LazyElemwise) or x.dtype != y.dtype:
            return None
        op, _, operands, _ = x.view
        terms = [term for term in map(match_term, operands) if term is not None]
        if len(terms) < len(operands):
            return None
        # Distributing a product over a difference could lose precision.
        if isinstance(op, ps.Mul) and all(isinstance(term, tuple) for term in terms):
            return reduce(_scale_term, terms)
        if isinstance(op, ps.Neg):
            return _scale_term(terms[0], (1, -1))
        if any(1 in operand.lengths for operand in operands):
            return None
        if isinstance(op, ps.Sub):
            return [terms[0], _scale_term(terms[1], (1, -1))]
        return terms if isinstance(op, ps.Add) else None

    return match_term(y)
