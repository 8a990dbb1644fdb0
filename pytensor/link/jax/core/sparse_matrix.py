"""The representation of a CSR or CSC matrix while a graph is traced."""

from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO, BCSR
from scipy.sparse import spmatrix

from pytensor.bounds import Size, minimum
from pytensor.link.jax.core import abstract_values
from pytensor.link.jax.core.abstract_values import ensure_symbolic_value
from pytensor.link.jax.core.padded import Array, Padded, apply_mask, resize_array
from pytensor.link.jax.core.scope import Scope


def get_storage_format(format: str) -> str:
    """Return the format in which the device stores a matrix of SciPy's `format`."""
    return "csc" if format == "csc" else "csr"


def extract_sparse_arrays(matrix: spmatrix, format: str) -> tuple[np.ndarray, ...]:
    """Return the `SparseMatrix.arrays` for the SciPy `matrix`, converted to `format`."""
    matrix = matrix.asformat(get_storage_format(format))
    indptr = matrix.indptr.view()
    major = np.repeat(np.arange(len(indptr) - 1, dtype=indptr.dtype), np.diff(indptr))
    return matrix.data[: len(major)], matrix.indices[: len(major)], indptr, major


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """A matrix in SciPy's compressed layout. The *major* axis is 0 for CSR and 1 for CSC.

    Attributes
    ----------
    lengths, capacities
        Those of the two axes of the matrix.
    major_indices
        The major index of each stored element, so that products need not search `indptr`.
    """

    format: str
    lengths: tuple[Size, ...]
    capacities: tuple[int, ...]
    data: Padded
    indices: Padded
    indptr: Padded
    major_indices: Padded

    @classmethod
    def from_matrix(cls, matrix: spmatrix | BCOO | BCSR, format: str) -> Self:
        """Convert a SciPy or JAX `matrix` to `format`."""
        is_jax, format = isinstance(matrix, BCOO | BCSR), get_storage_format(format)
        arrays = (_compress_matrix if is_jax else extract_sparse_arrays)(matrix, format)
        return cls(format, matrix.shape, matrix.shape, *map(Padded.from_array, arrays))

    @classmethod
    def from_csm_properties(
        cls,
        scope: Scope,
        format: str,
        data: Padded,
        indices: Padded,
        indptr: Padded,
        shape: Padded,
    ) -> Self:
        """Invert `get_csm_properties`. As in SciPy, elements from ``indptr[-1]`` on are dropped."""
        shape = ensure_symbolic_value(scope, shape, "<shape>")
        lengths, capacities = scope.choose_capacities(abstract_values.get_exprs(shape))
        nonempty = resize_array(indptr.data, [max(len(indptr.data), 1)])
        indptr = ensure_symbolic_value(scope, indptr.with_data(nonempty), "<indptr>")
        end = abstract_values.get_element_expr(indptr, lengths[format == "csc"])
        nnz = minimum(end, data.lengths[0])
        capacity = nnz if isinstance(nnz, int) else data.capacities[0]
        data, indices, major_indices = (
            Padded(resize_array(x, [capacity]), (nnz,))
            for x in (data.data, indices.data, expand_indptr(scope, indptr, capacity))
        )
        return cls(format, lengths, capacities, data, indices, indptr, major_indices)

    def get_csm_properties(self, scope: Scope) -> list[Padded]:
        """Return the outputs of `pytensor.sparse.csm_properties`."""
        shape = abstract_values.materialize_exprs(scope, self.lengths)
        return [self.data, self.indices, self.indptr, shape]

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.lengths

    @property
    def arrays(self) -> list[Array]:
        vectors = self.data, self.indices, self.indptr, self.major_indices
        return [x.data for x in vectors]

    @property
    def major_axis(self) -> int:
        return int(self.format == "csc")

    def get_coordinates(self, scope: Scope) -> tuple[Array, ...]:
        """Return the row and the column of each stored element, out of bounds for padding."""
        indices = (self.major_indices, self.indices)[:: -1 if self.major_axis else 1]
        mask, pairs = scope.mask(self.data), zip(indices, self.capacities, strict=True)
        return tuple(apply_mask(x.data, mask, capacity) for x, capacity in pairs)

    def to_bcoo(self, scope: Scope) -> BCOO:
        """Return the matrix as `jax_funcify` lowerings expect it, of shape `capacities`."""
        indices = jnp.stack(self.get_coordinates(scope), axis=1)
        data = jnp.asarray(scope.fill(self.data, 0))
        return BCOO((data, indices), shape=self.capacities)


def expand_indptr(scope: Scope, indptr: Padded, capacity: int) -> Array:
    """Return the major index that `indptr` gives each of `capacity` stored elements."""
    if indptr.is_known:
        return np.searchsorted(indptr.data[1:], np.arange(capacity), "right")
    ends = scope.fill(indptr, capacity)[1:]
    end_counts = jnp.zeros(capacity, "int32").at[ends].add(1, mode="drop")
    return end_counts.cumsum(dtype="int32")


def _compress_matrix(matrix: BCOO | BCSR, format: str) -> tuple[Array, ...]:
    """Like `extract_sparse_arrays`, for a JAX `matrix`."""
    matrix = matrix.to_bcoo() if isinstance(matrix, BCSR) else matrix
    matrix = matrix.update_layout(n_batch=0, n_dense=0)
    # JAX marks padding by an out-of-bounds index. Here it becomes a stored 0.
    is_valid = (matrix.indices < np.array(matrix.shape)).all(axis=1)
    coordinates = jnp.where(is_valid[:, None], matrix.indices, 0)
    axis = int(format == "csc")
    order = jnp.argsort(coordinates[:, axis], stable=True)
    major, minor = coordinates[order, axis], coordinates[order, 1 - axis]
    indptr = jnp.searchsorted(major, jnp.arange(matrix.shape[axis] + 1))
    return apply_mask(matrix.data, is_valid)[order], minor, indptr, major
