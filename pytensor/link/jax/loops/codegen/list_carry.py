"""How a list is represented in the carry of a JAX loop."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from math import prod
from typing import Self

from pytensor.bounds import Size, Symbol, compute_range, maximum, minimum, multiply
from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.core.padded import Value
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.slotted_list import (
    FixedLengths,
    SlottedList,
    unify_fixed_lengths,
)
from pytensor.link.jax.core.speculation import Site, SpeculatedCapacity
from pytensor.link.jax.cost_model.lists import MAX_INITIAL_SLOT_ELEMENTS
from pytensor.link.jax.cost_model.loops import OVERFLOW_GROWTH_FACTOR
from pytensor.link.jax.loops.codegen.body import LoopBody
from pytensor.link.jax.loops.codegen.carry import CarrySpec


def make_carry_specs(scope: Scope, body: LoopBody, capacity: int) -> list[CarrySpec]:
    """Return the specs of the initial states of `body`, for up to `capacity` iterations."""
    return [
        ListCarrySpec(
            state,
            body=body,
            max_trip_count=capacity,
            shape=state.capacities,
            fixed_lengths=state.layout.fixed_lengths,
            sites=state.sites,
        )
        if isinstance(state, SlottedList)
        else CarrySpec.from_value(scope, state)
        for state in body.states
    ]


@dataclass(frozen=True)
class ListCarrySpec(CarrySpec):
    """The abstract type of a list in a loop's carry. Transformations do not resize it."""

    _: KW_ONLY
    body: LoopBody
    max_trip_count: int
    #: The `SlottedList.capacities`.
    shape: tuple[int, ...]
    fixed_lengths: FixedLengths
    #: The `SlottedList.sites`, which include those of enclosing loops.
    sites: Mapping[int, Site]
    #: The number of items that each iteration adds, or None if it varies.
    length_stride: int | None = 0

    def pack_state(self, flat: PyTree) -> PyTree:
        return flat.resize_slots(self.shape)

    def unpack_state(
        self, scope: Scope, carried: PyTree, symbols: Mapping[int, Symbol | None] = {}
    ) -> Value:
        length = scope.symbol("<length of a list>", carried.length, 0, self.shape[0])
        return self._make_list(scope, carried, length)

    def load_state(self, scope: Scope, carried: PyTree, iteration: Size) -> Value:
        if (stride := self.length_stride) is None:
            return self.unpack_state(scope, carried)
        length = self.initial.length + multiply(stride, iteration)
        if 0 not in self.sites:
            # This holds in every iteration that runs, and proves that its items fit.
            length = minimum(length, self.shape[0] - stride)
        return self._make_list(scope, carried, length)

    def load_final_state(self, scope: Scope, carried: PyTree, count: Size) -> Value:
        """Return the list after `count` iterations."""
        length = self.unpack_state(scope, carried).length
        if (stride := self.length_stride) is not None:
            expected = self.initial.length + multiply(stride, count)
            # A length beyond the speculated capacity would invalidate the columns.
            if 0 not in self.sites or compute_range(expected).high <= self.shape[0]:
                length = expected
        fixed_lengths, sites = self.fixed_lengths, self.initial.sites
        return SlottedList.from_slots(scope, carried, length, fixed_lengths, sites)

    def _make_list(self, scope: Scope, carried: PyTree, length: Size) -> SlottedList:
        fixed_lengths, sites = self.fixed_lengths, self.sites
        return SlottedList.from_slots(scope, carried, length, fixed_lengths, sites)

    def report_required_capacities(self, scope: Scope, state: Value) -> None:
        """Do nothing, since `SlottedList.assign_list` has reported them."""

    def widen_to_fit(self, scope: Scope, state: Value) -> Self:
        fixed_lengths = state.layout.fixed_lengths
        if state.length == 0:
            fixed_lengths = self.fixed_lengths
        elif self.initial.length != 0 or self.length_stride != 0:
            fixed_lengths = unify_fixed_lengths(fixed_lengths, self.fixed_lengths)
        shape = tuple(
            old if axis in self.sites else max(old, new)
            for axis, (old, new) in enumerate(zip(self.shape, state.capacities))
        )
        spec = self
        if (shape, fixed_lengths) != (self.shape, self.fixed_lengths):
            spec = replace(self, shape=shape, fixed_lengths=fixed_lengths)
        growth = shape[0] - self.shape[0]
        if self.length_stride not in (None, state.stride):
            if self.length_stride == 0 and (state.stride or 0) > 0:
                return spec._apply_stride(scope, state.stride)
            spec = replace(spec, length_stride=None)
        return spec._speculate_length(scope, growth) if growth > 0 else spec

    @property
    def _max_initial_length(self) -> int:
        return min(compute_range(self.initial.length).high, self.initial.capacities[0])

    def _apply_stride(self, scope: Scope, stride: int) -> Self:
        """Return the spec of a list that gains `stride` items in each iteration."""
        spec = replace(self, length_stride=stride)
        if 0 in self.sites or (self.body.exits_early and scope.target.can_rerun):
            return spec._speculate_length(scope, stride)
        length = self.initial.length + multiply(
            stride, maximum(self.body.trip_count, 0)
        )
        bound = self._max_initial_length + stride * self.max_trip_count
        if min(compute_range(length).high, bound) <= self.shape[0]:
            return spec
        return spec._resize_axis(scope, 0, scope.room(length, bound).capacity)

    def _speculate_length(self, scope: Scope, growth: int) -> Self:
        """Return a spec with a speculated number of slots, for `growth` items per iteration."""
        if 0 in self.sites:
            return self
        estimate = self._max_initial_length + growth * self.max_trip_count
        if scope.target.can_rerun:
            slot_size = max(prod(self.shape[1:]), 1)
            estimate = min(estimate, MAX_INITIAL_SLOT_ELEMENTS // slot_size)
        return self._speculate_axis(scope, 0, estimate)

    def _speculate_axis(self, scope: Scope, axis: int, estimate: int) -> Self:
        site = scope.make_site(SpeculatedCapacity)
        capacity = scope.planner.speculate_capacity(site, estimate)
        spec = replace(self, sites={**self.sites, axis: site})
        if axis or self.body.exits_early:
            # A run that overflows does not measure the final length. See `growth`.
            spec = replace(spec, speculated_axes=(*self.speculated_axes, (axis, site)))
        return spec._resize_axis(scope, axis, capacity)

    def _resize_axis(self, scope: Scope, axis: int, capacity: int) -> Self:
        shape = list(self.shape)
        shape[axis] = max(shape[axis], capacity)
        nbytes = prod(shape) * self.initial.flat.dtype.itemsize
        scope.planner.check_size(nbytes, is_stored=True)
        return replace(self, shape=tuple(shape))

    def extrapolate_growth(self, scope: Scope, wider: Self, trip_count: int) -> Self:
        for axis in range(1, len(self.shape)):
            if (growth := wider.shape[axis] - self.shape[axis]) > 0:
                estimate = self.shape[axis] + growth * trip_count
                if scope.target.can_rerun:
                    # All slots have this capacity, so an estimate that is too high is costly.
                    estimate = min(estimate, OVERFLOW_GROWTH_FACTOR * wider.shape[axis])
                wider = wider._speculate_axis(scope, axis, estimate)
        return wider
