"""A list that is updated in place, since each of its items has a slot of the same shape."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from pytensor.bounds import Size, compute_range, equal, less_equal
from pytensor.link.jax.arrays import Array
from pytensor.link.jax.core.abstract_values import ensure_symbolic_value
from pytensor.link.jax.core.packed_list import (
    ListLayout,
    PackedList,
    StaticShape,
    gather_padded_shapes,
)
from pytensor.link.jax.core.padded import (
    Padded,
    align_to_axis,
    make_progression,
    resize_array,
)
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.speculation import Site


#: For each axis, the length that all items have, or None if they may differ.
type FixedLengths = tuple[int | None, ...]


class FlatList(NamedTuple):
    """A list as plain arrays, which JAX's control flow can carry."""

    #: A row for each slot.
    slots: Array
    #: For each axis of the items, a vector with the length of the item in each slot.
    sizes: tuple[Array, ...]
    length: Array

    def resize_slots(self, capacities: Sequence[int]) -> "FlatList":
        sizes = tuple(resize_array(x, capacities[:1]) for x in self.sizes)
        return FlatList(resize_array(self.slots, capacities), sizes, self.length)


def unify_fixed_lengths(*candidates: FixedLengths) -> FixedLengths:
    columns = zip(*candidates, strict=True)
    return tuple(lengths[0] if len(set(lengths)) == 1 else None for lengths in columns)


@dataclass(eq=False, kw_only=True)
class SlottedList(PackedList):
    """A packed list with one size class, whose item `k` is in row `k` of `arrays.slots`."""

    arrays: FlatList
    #: The axes of the slots whose capacities a loop has speculated. A write that does not fit
    #: along one reports an overflow at its site. Along any other, it enlarges the slots.
    sites: Mapping[int, Site] = field(default_factory=dict)
    #: For a loop's next state, the change of its length in one iteration, if that is constant.
    stride: int | None = None

    @classmethod
    def from_slots(
        cls,
        scope: Scope,
        arrays: FlatList,
        length: Size,
        fixed_lengths: FixedLengths,
        sites: Mapping[int, Site] = {},
    ) -> Self:
        """Return the list of the first `length` items of `arrays`."""
        count, *shape = arrays.slots.shape

        def make_progression_column(step: int) -> Padded:
            function = make_progression(0, step)
            return Padded(np.arange(count) * step, (length,), index_function=function)

        sizes = []
        for data, capacity in zip(arrays.sizes, shape, strict=True):
            column = Padded(data, (length,), symbolic_range=(0, capacity))
            sizes.append(ensure_symbolic_value(scope, column, "<length of an item>"))
        return cls(
            ListLayout((tuple(shape),), fixed_lengths),
            arrays.slots.ravel(),
            make_progression_column(prod(shape)),
            make_progression_column(0),
            sizes,
            arrays=arrays._replace(length=jnp.asarray(scope.value(length), int)),
            sites=sites,
        )

    @classmethod
    def from_list(cls, scope: Scope, items: PackedList) -> Self:
        """Return `items`, copied into slots unless they already are."""
        if isinstance(items, cls):
            return items
        count, layout = len(items.offsets.data), items.layout
        capacities = count, *layout.capacities
        if len(items.flat):
            shapes, ndim = gather_padded_shapes(items), len(capacities)
            indices: Array | int = 0
            for axis in range(1, ndim):
                iota = align_to_axis(jnp.arange(capacities[axis]), axis, ndim)
                indices = indices * align_to_axis(shapes[:, axis - 1], 0, ndim) + iota
            indices += align_to_axis(items.offsets.data, 0, ndim)
            slots = jnp.take(items.flat, indices, mode="clip")
        else:
            slots = jnp.zeros(capacities, items.flat.dtype)
        sizes = tuple(jnp.asarray(column.data, int) for column in items.sizes)
        arrays = FlatList(slots, sizes, jnp.zeros((), int))
        # The trace of a loop depends on whether its first iteration finds an empty list.
        is_empty = not any(capacities[1:]) and scope.guard_or_false(
            equal(items.length, 0)
        )
        length = 0 if is_empty else items.length
        return cls.from_slots(scope, arrays, length, layout.fixed_lengths)

    @classmethod
    def from_branches(
        cls, scope: Scope, arrays: FlatList, branches: Sequence[PackedList]
    ) -> Self:
        """Return the list in `arrays`, which a conditional selected from `branches`."""
        lengths = {items.length for items in branches}
        if len(lengths) == 1 and scope.is_in_scope(*lengths):
            [length] = lengths
        else:
            ranges = [compute_range(n) for n in lengths]
            low, high = min(r.low for r in ranges), max(r.high for r in ranges)
            high = min(high, len(arrays.slots))
            length = scope.symbol(
                "<length of a list>", arrays.length, min(low, high), high
            )
        nonempty = [items for items in branches if items.length != 0] or branches
        fixed_lengths = unify_fixed_lengths(*(x.layout.fixed_lengths for x in nonempty))
        slotted = [items for items in branches if isinstance(items, cls)]
        sites = {axis: site for items in slotted for axis, site in items.sites.items()}
        result = cls.from_slots(scope, arrays, length, fixed_lengths, sites)
        if len(strides := {getattr(items, "stride", None) for items in branches}) == 1:
            [result.stride] = strides
        return result

    @property
    def capacities(self) -> StaticShape:
        """The number of slots, followed by the shape of each."""
        return self.arrays.slots.shape

    def get_item(self, scope: Scope, index: Size) -> Padded:
        return scope.trace_cached((self, index), lambda: self._read_slot(scope, index))

    def _read_slot(self, scope: Scope, index: Size) -> Padded:
        def read_row(array: Array) -> Array:
            if not len(array):
                return jnp.zeros(array.shape[1:], array.dtype)
            row = lax.dynamic_index_in_dim(
                array, scope.value(index), keepdims=False, allow_negative_indices=False
            )
            # If XLA fused this read into a kernel after a write, it would copy `array`.
            return lax.optimization_barrier(row)

        slots, sizes, _ = self.arrays
        lengths = [
            scope.symbol("<length of an item>", read_row(column), 0, capacity)
            if fixed is None
            else fixed
            for column, capacity, fixed in zip(
                sizes, slots.shape[1:], self.layout.fixed_lengths, strict=True
            )
        ]
        return Padded(read_row(slots), tuple(lengths))

    def replace_flat(self, flat: Array) -> Self:
        arrays = self.arrays._replace(slots=flat.reshape(self.capacities))
        return replace(self, flat=flat, arrays=arrays)

    def reserve_slots(
        self, scope: Scope, lengths: Sequence[Size], capacities: Sequence[int]
    ) -> StaticShape:
        """Return `capacities` of slots that hold `lengths`, which are at most `capacities`."""
        result = list(self.capacities)
        for axis, (length, capacity) in enumerate(
            zip(lengths, capacities, strict=True)
        ):
            if axis in self.sites:
                is_sufficient = less_equal(length, result[axis])
                scope.report_capacity(self.sites[axis], length, is_sufficient)
            else:
                bound = min(capacity, compute_range(length).high)
                result[axis] = max(result[axis], bound)
        return tuple(result)

    def truncate_list(self, scope: Scope, length: Size) -> Self:
        """Return the first `length` items."""
        fixed_lengths = self.layout.fixed_lengths
        return self.from_slots(scope, self.arrays, length, fixed_lengths, self.sites)

    def write_item(self, scope: Scope, index: Size, x: Padded, length: Size) -> Self:
        """Return the list of `length` items that has `x` at `index`, in time linear in `x`."""
        bounds = self.capacities[0] + (length != self.length), *x.capacities
        capacities = self.reserve_slots(scope, (length, *x.lengths), bounds)
        slots, sizes, _ = arrays = self.arrays.resize_slots(capacities)
        if len(slots):
            row = jnp.asarray(scope.value(index), int)

            def write_row(array: Array, value: Array | int) -> Array:
                starts = [row, *[jnp.zeros_like(row)] * (array.ndim - 1)]
                block = jnp.asarray(value, array.dtype)[None]
                return lax.dynamic_update_slice(
                    array, block, starts, allow_negative_indices=False
                )

            data = resize_array(x.data, [*map(min, x.capacities, capacities[1:])])
            sizes = tuple(map(write_row, sizes, map(scope.value, x.lengths)))
            arrays = arrays._replace(slots=write_row(slots, data), sizes=sizes)
        fixed_lengths = tuple(n if isinstance(n, int) else None for n in x.lengths)
        if self.length != 0:
            fixed_lengths = unify_fixed_lengths(
                fixed_lengths, self.layout.fixed_lengths
            )
        return self.from_slots(scope, arrays, length, fixed_lengths, self.sites)

    def assign_list(self, scope: Scope, items: PackedList) -> Self:
        """Return `items` as the state that follows this one in a loop."""
        new = self.from_list(scope, items)
        lengths = [new.length, *new.capacities[1:]]
        for axis, site in self.sites.items():
            # Each write to a list that shares the site has reported its own length.
            if axis and new.sites.get(axis) == site:
                lengths[axis] = 0
            elif axis:
                longest = scope.fill(new.sizes[axis - 1], 0).max(initial=0)
                lengths[axis] = scope.symbol(
                    "<longest item>", longest, 0, new.capacities[axis]
                )
        arrays = new.arrays.resize_slots(
            self.reserve_slots(scope, lengths, new.capacities)
        )
        fixed_lengths = new.layout.fixed_lengths
        result = self.from_slots(scope, arrays, new.length, fixed_lengths, self.sites)
        if isinstance(change := new.length - self.length, int):
            result.stride = change
        return result
