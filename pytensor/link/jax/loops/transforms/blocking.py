"""Blocking: a segment's products with the read-only part of a state are hoisted.

It requires that the segment writes at most two thirds of the region that it accesses, all on
one side of a split::

    for j in range(a, b):                     P = L[:, :a] @ L[a:b, :a].T
        c = L[:, :j] @ L[j, :j]       ->      for j in range(a, b):
        L[:, j] = ...                             c = P[:, j - a] + L[:, a:j] @ L[j, a:j]

This module partitions the state into two arrays. `segmentation` plans and emits the segments,
and `hoisting` then finds the products with the read-only array.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp

from pytensor.bounds import clip, less, maximum
from pytensor.link.jax.arrays import Array
from pytensor.link.jax.core.padded import IndexProxy, LazyConcat, Padded, replace_item
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.cost_model.loops import MAX_REGION_TO_READ_ONLY_RATIO
from pytensor.link.jax.loops.analysis.footprints import Footprint
from pytensor.link.jax.loops.plans import Partition, Region
from pytensor.link.jax.lowering.indexing import AxisIndex, ScalarIndex, SliceIndex
from pytensor.link.jax.lowering.indexing.proxies import RegionProxy
from pytensor.link.jax.lowering.rules.lazy_concat import materialize_concat


def find_partition(footprint: Footprint, iterations: range) -> Partition | None:
    """Split the region of `iterations` so that the part with all the writes is smallest.

    Return None if that leaves too little of the region read-only.
    """
    accesses = footprint.accesses
    has_write = any(access.is_write for access in accesses)
    if not (has_write and all(access.allows_partition for access in accesses)):
        return None
    region = footprint.compute_region(iterations)
    written = footprint.compute_region(iterations, only_writes=True)
    candidates = []
    for axis in range(len(footprint.shape)):
        if all(access.slices[axis].step == 1 for access in accesses):
            for side, split in (1, written.start[axis]), (0, written.stop[axis]):
                first = Region(region.start, replace_item(region.stop, axis, split))
                second = Region(replace_item(region.start, axis, split), region.stop)
                if first.size and second.size:
                    candidates.append(Partition(axis, (first, second), side))
    best = min(candidates, key=lambda p: p.regions[p.written].size, default=None)
    read_only = best.regions[1 - best.written].size if best else 0
    return best if MAX_REGION_TO_READ_ONLY_RATIO * read_only >= region.size else None


@dataclass(frozen=True, eq=False)
class PartitionProxy(IndexProxy):
    """A proxy for an array, of which only the two regions of `partition` exist, as `parts`."""

    partition: Partition
    parts: tuple[RegionProxy, ...]

    def get_arrays(self, scope: Scope) -> list[Array]:
        return [part.region.data for part in self.parts]

    def write_subtensor(
        self, scope: Scope, axes: Sequence[AxisIndex], y: Padded, **options: bool
    ) -> "PartitionProxy":
        k = self.partition.written
        part = self.parts[k].write_subtensor(scope, axes, y, **options)
        return replace(self, parts=replace_item(self.parts, k, part))

    def read_subtensor(self, scope: Scope, axes: Sequence[AxisIndex]) -> Padded:
        """Return what `axes` select, from one region or concatenated from both."""
        axis, first, second = self.partition.axis, *self.parts
        index, split = axes[axis], second.origin[axis]
        if isinstance(index, ScalarIndex):
            is_first = less(index.value, split)
            if isinstance(is_first, int):
                return (first if is_first else second).read_subtensor(scope, axes)
            a, b = first.read_subtensor(scope, axes), second.read_subtensor(scope, axes)
            return a.with_data(jnp.where(scope.value(is_first), a.data, b.data))

        assert isinstance(index, SliceIndex)
        first_length = clip(split - index.start, 0, index.length)
        starts = index.start, maximum(index.start, split)
        lengths = first_length, index.length - first_length
        values: list[Padded] = []
        for part, start, length in zip(self.parts, starts, lengths, strict=True):
            if length != 0 or (part is second and not values):
                choice = scope.room(length, part.region.capacities[axis])
                span = SliceIndex(start, 1, choice.length, choice.capacity)
                part_axes = replace_item(axes, axis, span)
                values.append(part.read_subtensor(scope, part_axes))
        if len(values) == 1:
            return values[0]
        result_axis = sum(isinstance(other, SliceIndex) for other in axes[:axis])
        return materialize_concat(scope, LazyConcat(result_axis, *values))
