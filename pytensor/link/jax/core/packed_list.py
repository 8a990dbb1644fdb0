"""A list of differently shaped tensors, packed into one flat array."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from pytensor.bounds import Size, compute_range
from pytensor.link.jax.arrays import Array, get_jax_dtype
from pytensor.link.jax.core import abstract_values
from pytensor.link.jax.core.abstract_values import get_element_expr, materialize_exprs
from pytensor.link.jax.core.padded import Padded, align_to_axis, resize_array
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.speculation import round_capacity
from pytensor.link.jax.core.trace_info import SizeClasses
from pytensor.link.jax.cost_model.tracing import MAX_MATRIX_AXES, MIN_MATRIX_SIDE
from pytensor.link.residency import make_prefix_index
from pytensor.tensor.type import DenseTensorType, TensorType


type StaticShape = tuple[int, ...]


def _check_item_type(item_type: object) -> None:
    if not isinstance(item_type, DenseTensorType):
        raise NotImplementedError(
            f"JAX mode takes lists of dense tensors only, got items of type {item_type}"
        )


@dataclass(frozen=True)
class ListLayout:
    """The size classes of a packed list. Each item is padded to its own class only.

    Attributes
    ----------
    classes
        The padded shapes.
    fixed_lengths
        For each axis, the length that all items have along it, or None if they differ.
    """

    classes: tuple[StaticShape, ...]
    fixed_lengths: tuple[int | None, ...]

    @classmethod
    def from_shapes(
        cls, shapes: Sequence[StaticShape], ndim: int
    ) -> tuple[Self, np.ndarray, np.ndarray]:
        """Return the layout for items of `shapes`, and their class indices and offsets.

        The last offset is the total size. Lengths that differ are rounded up to powers of
        two, so that one program serves many lists.
        """
        lengths = [set(column) for column in zip(*shapes, strict=True)] or [{0}] * ndim
        fixed_lengths = tuple(min(seen) if len(seen) == 1 else None for seen in lengths)
        is_matrix = fixed_lengths.count(None) <= MAX_MATRIX_AXES
        min_capacity = MIN_MATRIX_SIDE if is_matrix else 1
        padded_shapes = {
            shape: tuple(
                max(round_capacity(n), min_capacity) if fixed is None else fixed
                for n, fixed in zip(shape, fixed_lengths, strict=True)
            )
            for shape in set(shapes)
        }
        classes = sorted(set(padded_shapes.values())) or [(0,) * ndim]
        shape_to_class = {shape: k for k, shape in enumerate(classes)}
        indices = np.array([shape_to_class[padded_shapes[s]] for s in shapes], "int64")
        sizes = np.array(list(map(prod, classes)), "int64")[indices]
        return cls(tuple(classes), fixed_lengths), indices, np.append(0, sizes.cumsum())

    @property
    def capacities(self) -> StaticShape:
        return tuple(map(max, zip(*self.classes, strict=True)))


@dataclass(eq=False)
class PackedList:
    """The traced value of a typed list.

    `offsets`, `class_indices` and `sizes` are its *columns*: vectors with one element per
    item, which give its start in `flat`, its size class and its length along each axis.
    """

    layout: ListLayout
    flat: Array
    offsets: Padded
    class_indices: Padded
    sizes: list[Padded]
    #: The unpacked items, if the graph built the list.
    source_items: list[Padded] | None = None

    @classmethod
    def from_values(
        cls, scope: Scope, items: Sequence[Padded], item_type: TensorType
    ) -> Self:
        """Pack the traced `items`."""
        _check_item_type(item_type)
        ndim, shapes = item_type.ndim, [x.capacities for x in items]
        dtypes = get_jax_dtype(item_type.dtype), *(x.dtype for x in items)
        dtype = jnp.result_type(*dtypes)
        layout, class_indices, offsets = ListLayout.from_shapes(shapes, ndim)
        padded_axes = {axis for x in items for axis in x.padded_axes}
        fixed_lengths = tuple(
            None if k in padded_axes else n for k, n in enumerate(layout.fixed_lengths)
        )
        flat_items = [
            resize_array(x.data, layout.classes[k]).ravel()
            for x, k in zip(items, class_indices, strict=True)
        ]
        sizes = []
        for axis in range(ndim):
            column = materialize_exprs(scope, [x.lengths[axis] for x in items])
            column = abstract_values.ensure_symbolic_value(scope, column, "<sizes>")
            sizes.append(column)
        return cls(
            ListLayout(layout.classes, fixed_lengths),
            jnp.concatenate([jnp.zeros(0, dtype), *flat_items], dtype=dtype),
            Padded.from_array(offsets[:-1]),
            Padded.from_array(class_indices),
            sizes,
            list(items),
        )

    @classmethod
    def from_arrays(cls, items: Sequence[np.ndarray], item_type: TensorType) -> Self:
        """Pack the NumPy arrays `items` on the host."""
        _check_item_type(item_type)
        shapes = [np.shape(item) for item in items]
        layout, class_indices, offsets = ListLayout.from_shapes(shapes, item_type.ndim)
        flat = np.zeros(offsets[-1], item_type.dtype)
        prefixes = {shape: make_prefix_index(shape) for shape in set(shapes)}
        indices, spans = class_indices.tolist(), pairwise(offsets.tolist())
        for item, shape, k, (start, stop) in zip(
            items, shapes, indices, spans, strict=True
        ):
            flat[start:stop].reshape(layout.classes[k])[prefixes[shape]] = item
        sizes = np.array(shapes, "int64").reshape(len(items), item_type.ndim).T
        columns = [Padded.from_array(x) for x in (offsets[:-1], class_indices, *sizes)]
        return cls(layout, flat, columns[0], columns[1], columns[2:])

    @property
    def columns(self) -> list[Padded]:
        return [self.offsets, self.class_indices, *self.sizes]

    @property
    def length(self) -> Size:
        return self.offsets.lengths[0]

    def get_item_shape(self, index: Size) -> tuple[Size, ...]:
        return tuple(
            get_element_expr(column, index) if fixed is None else fixed
            for column, fixed in zip(self.sizes, self.layout.fixed_lengths, strict=True)
        )

    def _resolve_size_class(self, scope: Scope, index: Size) -> StaticShape | None:
        """Return the padded shape of item `index`, if it is known while tracing.

        Otherwise record the size classes, on which an enclosing loop may branch.
        """
        class_index = get_element_expr(self.class_indices, index)
        bounds = compute_range(class_index)
        k = bounds.low if bounds.size == 1 else scope.capacity_limits.get(class_index)
        if k is not None:
            return self.layout.classes[k]
        lengths, limits = self.get_item_shape(index), []
        for k, shape in enumerate(self.layout.classes):
            pairs = zip(lengths, shape, strict=True)
            dynamic = [(n, capacity) for n, capacity in pairs if not isinstance(n, int)]
            limits.append(dict([(class_index, k), *dynamic]))
        scope.trace_info.size_classes.append(SizeClasses(class_index, limits))
        return None

    def _make_indices(self, scope: Scope, index: Size, shape: StaticShape) -> Array:
        """Return the indices in `flat` of the elements of item `index`, padded to `shape`."""
        class_index = scope.value(get_element_expr(self.class_indices, index))
        classes = np.array(self.layout.classes)
        class_shape = jnp.take(classes, class_index, axis=0, mode="clip")
        indices: Array | int = 0
        for axis, capacity in enumerate(shape):
            iota = align_to_axis(jnp.arange(capacity), axis, len(shape))
            indices = indices * class_shape[axis] + iota
        return scope.value(get_element_expr(self.offsets, index)) + indices

    def _slice_item(self, scope: Scope, index: Size, shape: StaticShape) -> Array:
        """Return the data of item `index`, whose size class is `shape`."""
        start = [scope.value(get_element_expr(self.offsets, index))]
        size = [prod(shape)]
        data = lax.dynamic_slice(self.flat, start, size, allow_negative_indices=False)
        return data.reshape(shape)

    def get_item(self, scope: Scope, index: Size) -> Padded:
        """Return the item at `index`, which must be in bounds."""
        if self.source_items is not None and isinstance(index, int):
            return self.source_items[index]
        if (shape := self._resolve_size_class(scope, index)) is not None:
            data = self._slice_item(scope, index, shape)
        else:
            indices = self._make_indices(scope, index, self.layout.capacities)
            data = jnp.take(self.flat, indices, mode="clip")
        return Padded(data, self.get_item_shape(index))

    def add_to_item(self, scope: Scope, index: Size, x: Padded) -> Array:
        """Return `flat`, with `x` added to the item at `index`."""
        data = scope.fill(x, 0)
        if (shape := self._resolve_size_class(scope, index)) is None:
            indices = self._make_indices(scope, index, x.capacities)
            return jnp.asarray(self.flat).at[indices].add(data, mode="drop")
        total = self._slice_item(scope, index, shape) + resize_array(data, shape)
        start = [scope.value(get_element_expr(self.offsets, index))]
        return lax.dynamic_update_slice(
            self.flat, total.ravel(), start, allow_negative_indices=False
        )

    def replace_flat(self, flat: Array) -> Self:
        return replace(self, flat=flat, source_items=None)

    def get_items(self, scope: Scope) -> list[Padded]:
        """Return all items. The length must be concrete."""
        return [self.get_item(scope, k) for k in range(int(scope.value(self.length)))]


def gather_padded_shapes(items: PackedList) -> Array:
    """Return a matrix with a row for the padded shape of each of `items`."""
    classes = np.array(items.layout.classes, int)
    return jnp.take(classes, items.class_indices.data, axis=0, mode="clip")
