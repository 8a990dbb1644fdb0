"""An arbitrary index, lowered to one gather or scatter."""

from collections.abc import Sequence
from itertools import starmap
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pytensor.link.jax.arrays import Array, PyTree
from pytensor.link.jax.core.broadcasting import (
    apply_numpy_broadcast,
    format_shape,
    infer_numpy_broadcast,
)
from pytensor.link.jax.core.padded import Padded, align_to_axis, replace_item
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.cost_model.rules import (
    MIN_ELEMENTS_PER_INDEX,
    MIN_FLATTENED_GATHER_SIZE,
)
from pytensor.link.jax.lowering.indexing.axes import (
    ArrayIndex,
    AxisIndex,
    ScalarIndex,
    SliceIndex,
)


#: An index that JAX takes, with an item for each axis.
type JaxIndex = tuple[Array | int | slice, ...]


class GatherIndices:
    """The index ``x[axes]``, with an integer array for each axis that is no static slice.

    Attributes
    ----------
    lengths, capacities
        The shape of the selection, with its axes in NumPy's order.
    index
        The index of the data. It gives the selection transposed by `axis_order`.
    array_axes, shape
        The axes of `x` at which `index` has an array, and those arrays' broadcast shape.
    broadcast_axis
        The axis at which `shape` starts in the result of `index`.
    valid_mask
        Where the arrays in `index` are not padding, or None if they have no padding.
    may_repeat
        Whether `index` may select an element more than once.
    """

    def __init__(
        self, scope: Scope, x: Padded, axes: Sequence[AxisIndex], *, is_write: bool
    ):
        self._target = scope.target
        arrays = [index.array for index in axes if isinstance(index, ArrayIndex)]
        shapes = " ".join(format_shape(array.lengths) for array in arrays)
        error = IndexError(
            f"shape mismatch: indexing arrays could not be broadcast together: {shapes}"
        )
        broadcast = infer_numpy_broadcast(scope, arrays) if arrays else ((), ())

        # Each axis of the selection is labeled with the axis of `x` that it slices, or
        # with a negative number if it comes from the broadcast index arrays.
        slices = {k: s for k, s in enumerate(axes) if isinstance(s, SliceIndex)}
        array_labels = list(range(-len(broadcast[0]), 0))
        sizes = {k: (s.length, s.capacity) for k, s in slices.items()}
        sizes |= dict(zip(array_labels, zip(*broadcast, strict=True), strict=True))
        static = {
            k: static_slice
            for k, s in slices.items()
            if (static_slice := s.to_static_slice(x.capacities[k])) is not None
            if not is_write or isinstance(s.length, int) or s.is_full_axis(x.lengths[k])
        }
        labels = array_labels + [k for k in slices if k not in static]

        def lower_index(k: int, index: AxisIndex) -> Array | slice:
            if k in static:
                return static[k]
            if isinstance(index, ScalarIndex):
                return scope.value(index.value)
            if isinstance(index, ArrayIndex):
                data = apply_numpy_broadcast(scope, index.array, broadcast, error)
                return data.reshape(data.shape + (1,) * (len(labels) - data.ndim))
            distances = jnp.arange(index.capacity) * scope.value(index.step)
            data = scope.value(index.start) + distances
            return align_to_axis(data, labels.index(k), len(labels))

        self.index: PyTree = tuple(starmap(lower_index, enumerate(axes)))
        self.shape = tuple(sizes[label][1] for label in labels)
        self.valid_mask = scope.make_mask([sizes[k][0] for k in labels], self.shape)
        self.array_axes = [k for k in range(len(axes)) if k not in static]
        self.broadcast_axis = _get_broadcast_axis(self.array_axes)
        self.may_repeat = bool(arrays) and not any(
            array.lengths == broadcast[0] and _is_distinct(array) for array in arrays
        )

        numpy_labels = _order_labels(len(axes), list(slices), array_labels)
        index_labels = _order_labels(len(axes), list(static), labels)
        self.lengths = tuple(sizes[label][0] for label in numpy_labels)
        self.capacities = tuple(sizes[label][1] for label in numpy_labels)
        self.axis_order = [numpy_labels.index(label) for label in index_labels]

    def gather_from(self, data: Array) -> Array:
        """Return the selection from `data`, with its axes in NumPy's order."""
        if data.size == 0 or prod(self.capacities) == 0:
            return jnp.zeros(self.capacities, data.dtype)
        index = self.index
        if self._should_flatten():
            data, index = self._flatten_index(data)
        data = jnp.asarray(data).at[index].get(mode="clip", wrap_negative_indices=False)
        return data.transpose(np.argsort(self.axis_order))

    def _should_flatten(self) -> bool:
        """Return whether several adjacent index arrays are each read for many elements.

        On a CPU, XLA recomputes the address for each element that it gathers.
        """
        arrays = [self.index[k] for k in self.array_axes]
        return (
            self._target.costs.is_cpu
            and not self._target.is_sharded
            and any(isinstance(array, jax.core.Tracer) for array in arrays)
            and sum(np.size(array) > 1 for array in arrays) > 1
            and _is_consecutive(self.array_axes)
            and prod(self.capacities) >= MIN_FLATTENED_GATHER_SIZE
            and prod(self.capacities) >= MIN_ELEMENTS_PER_INDEX * prod(self.shape)
        )

    def _flatten_index(self, data: Array) -> tuple[Array, JaxIndex]:
        """Turn ``x[:, i, j]`` into ``x.reshape(n, -1)[:, i * m + j]``, storing the index."""
        first, stop = self.array_axes[0], self.array_axes[-1] + 1
        dtype = "int32" if data.size < 1 << 31 else int
        flat: Array | int = 0
        for k in self.array_axes:
            flat = flat * data.shape[k] + jnp.asarray(self.index[k], dtype)
        data = data.reshape(*data.shape[:first], -1, *data.shape[stop:])
        flat = lax.optimization_barrier(flat)
        return data, (*self.index[:first], flat, *self.index[stop:])

    def arrange_updates(self, values: Array) -> Array:
        """Broadcast `values` to the selection, and transpose them for a scatter."""
        return jnp.broadcast_to(values, self.capacities).transpose(self.axis_order)

    def mask_index(self, mask: Array | None) -> PyTree:
        """Return `index`, out of bounds where `mask` is false so that a scatter drops it."""
        if mask is None:
            return self.index
        axis = self.array_axes[0]
        masked = jnp.where(mask, jnp.asarray(self.index[axis], int), -1)
        return replace_item(self.index, axis, masked)

    def mask_last_writes(self) -> Array:
        """Return where `index` is valid and selects an element for the last time."""
        columns = [
            jnp.broadcast_to(self.mask_index(self.valid_mask)[k], self.shape).ravel()
            for k in self.array_axes
        ]
        order = jnp.lexsort(columns)
        differs = jnp.stack([c[order][1:] != c[order][:-1] for c in columns]).any(0)
        is_last = jnp.zeros(len(order), bool).at[order].set(jnp.append(differs, True))
        is_last = is_last.reshape(self.shape)
        return is_last if self.valid_mask is None else is_last & self.valid_mask


def _is_distinct(indices: Padded) -> bool:
    if indices.is_known:
        return len(np.unique(indices.data)) == indices.data.size
    return indices.is_distinct


def _order_labels(ndim: int, sliced: list[int], broadcast: list[int]) -> list[int]:
    """Insert the labels `broadcast` among the `sliced` axes, as NumPy orders a result."""
    axis = _get_broadcast_axis([k for k in range(ndim) if k not in sliced])
    return sliced[:axis] + broadcast + sliced[axis:]


def _get_broadcast_axis(array_axes: list[int]) -> int:
    """Apply NumPy's rule: adjacent array indices keep their axis, and others go first."""
    return array_axes[0] if _is_consecutive(array_axes) else 0


def _is_consecutive(axes: list[int]) -> bool:
    return bool(axes) and axes[-1] - axes[0] == len(axes) - 1
