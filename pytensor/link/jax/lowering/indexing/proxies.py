"""Proxies for a tensor that a loop's body only indexes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import jax.numpy as jnp

from pytensor.bounds import Size
from pytensor.link.jax.arrays import Array, PyTree
from pytensor.link.jax.core.padded import IndexProxy, Padded
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.lowering.indexing.axes import AxisIndex, ScalarIndex, SliceIndex
from pytensor.link.jax.lowering.indexing.blocks import split_strides, trace_indices
from pytensor.link.jax.lowering.indexing.offset_views import translate_index
from pytensor.link.jax.lowering.indexing.read import read_subtensor
from pytensor.link.jax.lowering.indexing.write import broadcast_update, write_subtensor


@dataclass(frozen=True, eq=False)
class RegionProxy(IndexProxy):
    """The `region` of `base`, starting at `origin`, that is known to hold every access."""

    region: Padded
    origin: tuple[int, ...]

    def get_arrays(self, scope: Scope) -> PyTree:
        return [self.region.data]

    def read_subtensor(self, scope: Scope, axes: Sequence[AxisIndex]) -> Padded:
        return read_subtensor(scope, self.region, self._translate_indices(axes))

    def write_subtensor(
        self, scope: Scope, axes: Sequence[AxisIndex], y: Padded, **options: bool
    ) -> Self:
        axes = self._translate_indices(axes)
        region = write_subtensor(scope, self.region, axes, y, **options)
        return replace(self, region=region)

    def _translate_indices(self, axes: Sequence[AxisIndex]) -> list[AxisIndex]:
        """Convert the indices `axes` of `base` to indices of `region`."""
        return [
            translate_index(i.widen_capacity(n) if isinstance(i, SliceIndex) else i, -k)
            for i, k, n in zip(axes, self.origin, self.region.capacities, strict=True)
        ]


@dataclass(frozen=True, eq=False)
class TileUpdate(IndexProxy):
    """An update of one tile of `base`, deferred so that all iterations make one gather.

    A tile is what scalar indices select, and ``x[i::k]`` is one too. A tile keeps the last
    value written to it, and must not be incremented twice.
    """

    view: Padded | None = None
    indices: dict[int, Size] = field(default_factory=dict)
    values: Array | None = None
    adds: bool = False

    @staticmethod
    def locate_tile(
        x: Padded, axes: Sequence[AxisIndex]
    ) -> tuple[Padded, dict[int, Size]] | None:
        """Return a reshaped `x` and its scalar index by axis, if `axes` select a tile."""
        view, axes = split_strides(x, axes)
        indices = {k: i.value for k, i in enumerate(axes) if isinstance(i, ScalarIndex)}
        is_tile = all(
            isinstance(index, SliceIndex) and index.is_full_axis(view.lengths[k])
            for k, index in enumerate(axes)
            if k not in indices
        )
        return (view, indices) if indices and is_tile and not x.padded_axes else None

    def write_subtensor(
        self, scope: Scope, axes: Sequence[AxisIndex], y: Padded, **options: bool
    ) -> "TileUpdate":
        tile = self.locate_tile(self.base, axes)
        assert tile is not None
        view, indices = tile
        shape = tuple(n for k, n in enumerate(view.capacities) if k not in indices)
        data = jnp.broadcast_to(broadcast_update(scope, view, y, (shape, shape)), shape)
        return TileUpdate(self.base, view, indices, data, options["adds"])

    def get_arrays(self, scope: Scope) -> PyTree:
        return trace_indices(scope, self.indices.values()), self.values

    def apply_batch(self, data: Array, batch: PyTree, active: Array) -> Array:
        """Write to `data` a stacked `batch` of `get_arrays`, for the `active` iterations."""
        assert self.view is not None
        indices, values = batch
        old, axes = data.reshape(self.view.capacities), list(self.indices)
        # The last iteration that writes each tile, or -1.
        writers = jnp.full([old.shape[axis] for axis in axes], -1)
        iterations = jnp.where(active, jnp.arange(len(active)), -1)
        writers = writers.at[tuple(indices)].max(iterations)
        new = jnp.take(values, writers, axis=0, mode="clip")
        new = jnp.moveaxis(new, range(len(axes)), axes)
        tile_axes = [k for k in range(old.ndim) if k not in axes]
        mask = jnp.expand_dims(writers >= 0, tile_axes)
        return jnp.where(mask, old + new if self.adds else new, old).reshape(data.shape)
