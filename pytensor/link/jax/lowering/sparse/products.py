"""Rules that compute a dense result from a sparse matrix, by one gather and one scatter."""

from collections.abc import Callable, Sequence
from math import prod

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import DTypeLike

import pytensor.sparse.math as spm
from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array, PyTree, get_jax_dtype
from pytensor.link.jax.core.padded import Padded, Value, align_to_axis, cast_array
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.sparse_matrix import SparseMatrix, expand_indptr
from pytensor.link.jax.cost_model.lowering import SPARSE_CHUNK_SIZE
from pytensor.link.jax.lowering import accumulation
from pytensor.link.jax.lowering.sparse.structure import transpose_matrix
from pytensor.link.jax.primitives.x64_call import call_with_x64
from pytensor.sparse.basic import DenseFromSparse
from pytensor.tensor.accumulator import DEFAULT_WIDE_ACCUMULATORS


def _take_rows(x: Array, row_indices: Array) -> Array:
    if not len(x):
        return jnp.zeros((len(row_indices), *x.shape[1:]), x.dtype)
    return jnp.asarray(x).at[row_indices].get(mode="clip", wrap_negative_indices=False)


def _scatter_add(total: PyTree, index: PyTree, terms: Array) -> Array:
    terms = terms.astype(total.dtype)
    return total.at[index].add(terms, mode="drop", wrap_negative_indices=False)


def _choose_accumulator(dtype: DTypeLike, index: Array, max_terms: int) -> np.dtype:
    """Return the dtype for a scatter-add at `index`, of up to `max_terms` per element."""
    if isinstance(index, np.ndarray):
        max_terms = int(np.bincount(index).max(initial=0))
    name = np.dtype(dtype).name
    is_long = min(max_terms, len(index)) > accumulation.MAX_SEQUENTIAL_TERMS
    return np.dtype(DEFAULT_WIDE_ACCUMULATORS.get(name, name) if is_long else name)


def _add_in_chunks(
    add: Callable[..., Array], total: Array, arrays: Sequence[Array], chunk_length: int
) -> Array:
    """Return ``add(total, *arrays)``, applied to `chunk_length` elements at a time."""
    chunk_count, remainder = divmod(len(arrays[0]), chunk_length)
    if chunk_count < 2:
        return add(total, *arrays)
    chunks = [x[remainder:].reshape(chunk_count, chunk_length) for x in arrays]
    total = add(total, *(x[:remainder] for x in arrays))
    return lax.scan(lambda total, chunk: (add(total, *chunk), None), total, chunks)[0]


@rule(spm.Dot, spm.StructuredDot, always=True)
def lower_sparse_dot(scope: Scope, node: Apply, x: Value, y: Value) -> Value:
    if isinstance(x, SparseMatrix) and isinstance(y, SparseMatrix):
        return NotImplemented
    error = ValueError(f"dimension mismatch: shapes {x.lengths} and {y.lengths}")
    scope.require_equal(x.lengths[-1], y.lengths[0], error)
    dtype = node.outputs[0].type.dtype
    if isinstance(x, SparseMatrix):
        dense = cast_array(scope.fill(y, 0, range(1, y.ndim)), dtype)
        data = _multiply_dense(scope, x, dense)
    else:
        dense = cast_array(scope.fill(x, 0, range(x.ndim - 1)), dtype)
        data = _multiply_dense(scope, transpose_matrix(y), dense.T).T
    return Padded(data, (*x.lengths[:-1], *y.lengths[1:]))


def _multiply_dense(scope: Scope, x: SparseMatrix, y: Array) -> Array:
    """Return ``x @ y`` in the dtype of `y`."""
    rows, columns = x.get_coordinates(scope)
    values, dtype = cast_array(scope.fill(x.data, 0), y.dtype), y.dtype
    accumulator = _choose_accumulator(dtype, rows, x.capacities[1])
    # Under `jax.grad`, the gather from `y` becomes a scatter-add in the dtype of `y`.
    gather_dtype = dtype
    if scope.target.may_differentiate:
        gather_dtype = _choose_accumulator(dtype, columns, x.capacities[0])
    is_widened = {accumulator, gather_dtype} != {dtype}

    chunk_length, width = len(rows), prod(y.shape[1:])
    if is_widened and width > 1 and scope.target.costs.is_cpu:
        # For each chunk, `jax.grad` adds up a cotangent of the size of `y`.
        min_length = len(y) if scope.target.may_differentiate else 0
        chunk_length = max(SPARSE_CHUNK_SIZE // width, min_length)
    y, *arrays = map(jnp.asarray, (y, rows, columns, values))

    def compute_product() -> Array:
        table = y.astype(gather_dtype)

        def add_terms(total: Array, rows: Array, columns: Array, data: Array) -> Array:
            data = align_to_axis(data, 0, y.ndim)
            terms = data * _take_rows(table, columns).astype(dtype)
            return _scatter_add(total, rows, terms)

        zeros = jnp.zeros((x.capacities[0], *y.shape[1:]), accumulator)
        total = _add_in_chunks(add_terms, zeros, arrays, max(chunk_length, 1))
        return total.astype(dtype)

    return call_with_x64(compute_product) if is_widened else compute_product()


@rule(DenseFromSparse, always=True)
def lower_dense_from_sparse(scope: Scope, node: Apply, x: SparseMatrix) -> Padded:
    zeros = jnp.zeros(x.capacities, get_jax_dtype(x.data.dtype))
    return Padded(_scatter_add(zeros, x.get_coordinates(scope), x.data.data), x.lengths)


@rule(spm.SpSum, always=True)
def lower_sparse_sum(scope: Scope, node: Apply, x: SparseMatrix) -> Value:
    if node.op.axis is None:
        return accumulation.sum_accurately(scope, scope.fill(x.data, 0), (0,))
    axis, dtype = node.op.axis, get_jax_dtype(x.data.dtype)
    index = x.get_coordinates(scope)[1 - axis]
    accumulator = _choose_accumulator(dtype, index, x.capacities[axis])
    index = jnp.asarray(index)

    def add_terms(terms: Array) -> Array:
        zeros = jnp.zeros(x.capacities[1 - axis], accumulator)
        return _scatter_add(zeros, index, terms)

    data = accumulation.reduce_in_dtype(add_terms, x.data.data, accumulator, dtype)
    return Padded(data, (x.lengths[1 - axis],))


@rule(spm.StructuredDotGradCSR, spm.StructuredDotGradCSC, always=True)
def lower_structured_dot_grad(scope: Scope, node: Apply, *inputs: Value) -> Value:
    """Return ``cotangent @ y.T`` at the stored elements that `indices` and `indptr` give."""
    indices, indptr, y, cotangent = inputs
    if isinstance(y, SparseMatrix) or isinstance(cotangent, SparseMatrix):
        return NotImplemented
    rows, columns = expand_indptr(scope, indptr, len(indices.data)), indices.data
    if isinstance(node.op, spm.StructuredDotGradCSC):
        rows, columns = columns, rows
    width = min(y.capacities[1], cotangent.capacities[1])
    left, right = (
        scope.shield(
            _take_rows(scope.fill(x, 0, [1])[:, :width], row_indices),
            scope.make_mask((*indices.lengths, width), (*indices.capacities, width)),
        )
        for x, row_indices in ((cotangent, rows), (y, columns))
    )
    return Padded((left * right).sum(1), indices.lengths)
