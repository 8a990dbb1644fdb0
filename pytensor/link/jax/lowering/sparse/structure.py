"""Rules that build a sparse matrix, return its arrays, or index its major axis."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from pytensor.bounds import Size, clip, less_equal
from pytensor.graph.basic import Apply
from pytensor.link.jax.core.abstract_values import (
    ensure_symbolic_value,
    get_element_expr,
)
from pytensor.link.jax.core.errors import make_bounds_error
from pytensor.link.jax.core.padded import Padded, Value, cast_array, replace_item
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.sparse_matrix import SparseMatrix, expand_indptr
from pytensor.link.jax.lowering import indexing
from pytensor.sparse import basic as sparse


@rule(sparse.CSM, always=True)
def lower_csm(scope: Scope, node: Apply, *inputs: Padded) -> SparseMatrix:
    """Build a matrix, with upstream's and SciPy's checks and messages."""
    data, indices, indptr, shape = inputs
    error = ValueError(f"Shape should have length 2, not {shape.lengths[0]}")
    scope.require_equal(shape.lengths[0], 2, error)
    sizes = f"{data.lengths[0]} and {indices.lengths[0]}"
    error = ValueError(
        f"Data must have the same number of elements as indices: {sizes}"
    )
    scope.require_equal(data.lengths[0], indices.lengths[0], error)
    shape = ensure_symbolic_value(scope, replace(shape, lengths=(2,)), "<shape>")
    x = SparseMatrix.from_csm_properties(
        scope, node.op.format, data, indices, indptr, shape
    )
    major_length = x.lengths[x.major_axis]
    first, last = (get_element_expr(x.indptr, k) for k in (0, major_length))
    error = ValueError(
        f"index pointer size {indptr.lengths[0]} should be {major_length + 1}"
    )
    scope.require_equal(indptr.lengths[0], major_length + 1, error)
    scope.require_equal(first, 0, ValueError("index pointer should start with 0"))
    text = "Last value of index pointer should be less than the size of index and data"
    scope.require(less_equal(last, data.lengths[0]), ValueError(text))
    return x


@rule(sparse.CSMProperties, always=True)
def lower_csm_properties(scope: Scope, node: Apply, x: SparseMatrix) -> list[Padded]:
    return x.get_csm_properties(scope)


@rule(sparse.Transpose, always=True)
def lower_sparse_transpose(scope: Scope, node: Apply, x: SparseMatrix) -> SparseMatrix:
    return transpose_matrix(x)


def transpose_matrix(x: SparseMatrix) -> SparseMatrix:
    lengths, capacities = x.lengths[::-1], x.capacities[::-1]
    new_format = "csr" if x.major_axis else "csc"
    return replace(x, format=new_format, lengths=lengths, capacities=capacities)


@rule(sparse.Cast, always=True)
def lower_sparse_cast(scope: Scope, node: Apply, x: SparseMatrix) -> SparseMatrix:
    data = cast_array(x.data.data, node.op.out_type)
    return replace(x, data=Padded(data, x.data.lengths))


@rule(sparse.GetItem2d, always=True)
def lower_get_item_2d(
    scope: Scope, node: Apply, x: SparseMatrix, *bounds: Value
) -> Value:
    """Slice the major axis, at the cost of the selected elements, which are contiguous."""
    axis = x.major_axis
    major_slice, minor_slice = (bounds[:3], bounds[3:])[:: -1 if axis else 1]
    if any(bound is not None for bound in (major_slice[2], *minor_slice)):
        return NotImplemented
    start, _, length = indexing.resolve_slice(scope, x.lengths[axis], major_slice)
    length, capacity, _ = scope.room(length, x.capacities[axis])

    indptr = ensure_symbolic_value(scope, x.indptr, "<indptr>")
    max_nnz = x.data.capacities[0]
    offset = clip(get_element_expr(indptr, start), 0, max_nnz)
    if indptr.is_known:
        ends = indptr.data
        max_nnz = int((ends[capacity:] - ends[: len(ends) - capacity]).max())
    nnz = clip(get_element_expr(indptr, start + length) - offset, 0, max_nnz)
    index = indexing.SliceIndex(offset, 1, *scope.room(nnz)[:2])
    data, indices, major_indices = (
        indexing.read_subtensor(scope, v, [index])
        for v in (x.data, x.indices, x.major_indices)
    )
    indptr_index = indexing.SliceIndex(start, 1, length + 1, capacity + 1)
    indptr = indexing.read_subtensor(scope, indptr, [indptr_index])
    indptr = _subtract_offset(scope, indptr, offset)
    major_indices = _subtract_offset(scope, major_indices, start)
    lengths = replace_item(x.lengths, axis, length)
    capacities = replace_item(x.capacities, axis, capacity)
    csm_arrays = data, indices, indptr, major_indices
    return SparseMatrix(x.format, lengths, capacities, *csm_arrays)


def _subtract_offset(scope: Scope, x: Padded, offset: Size) -> Padded:
    return Padded((x.data - scope.value(offset)).astype(x.dtype), x.lengths)


@rule(sparse.GetItemList, always=True)
def lower_get_item_list(
    scope: Scope, node: Apply, x: SparseMatrix, rows: Padded
) -> Value:
    """Gather the `rows` of a CSR matrix, at the cost of their stored elements."""
    if x.major_axis or not x.data.data.size:
        return NotImplemented
    row_count, index = scope.value(x.lengths[0]), jnp.asarray(scope.fill(rows, 0), int)
    in_bounds = Padded((-row_count <= index) & (index < row_count), rows.lengths)
    error = make_bounds_error(f"index out of range for {x.lengths[0]} rows")
    scope.require(jnp.all(scope.fill(in_bounds, True)), error)
    index = jnp.where(index < 0, index + row_count, index)
    starts, stops = (jnp.take(x.indptr.data, index + k, mode="clip") for k in (0, 1))
    counts = scope.fill(Padded(stops - starts, rows.lengths), 0)
    ends = jnp.cumulative_sum(counts, include_initial=True)

    max_row_nnz = x.data.capacities[0]
    if x.indptr.is_known:
        max_row_nnz = int(np.diff(x.indptr.data).max(initial=0))
    nnz = scope.symbol("<stored entries>", ends[-1], 0, max_row_nnz * len(index))
    nnz, capacity, _ = scope.room(nnz)
    indptr = Padded(ends, (rows.lengths[0] + 1,))
    new_rows = expand_indptr(scope, indptr, capacity)
    source = jnp.arange(capacity)
    if capacity:
        source += jnp.take(starts - ends[:-1], new_rows, mode="clip")
    arrays = [jnp.take(v.data, source, mode="clip") for v in (x.data, x.indices)]
    data, indices, major_indices = (Padded(v, (nnz,)) for v in (*arrays, new_rows))
    lengths = rows.lengths[0], x.lengths[1]
    capacities = rows.capacities[0], x.capacities[1]
    csm_arrays = data, indices, indptr, major_indices
    return SparseMatrix(x.format, lengths, capacities, *csm_arrays)
