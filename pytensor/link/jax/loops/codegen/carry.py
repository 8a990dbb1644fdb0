"""How a state is represented in the carry of a JAX loop."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax.numpy as jnp

from pytensor.bounds import (
    Interval,
    Size,
    Symbol,
    compute_range,
    equal,
    less_equal,
    multiply,
    wrap,
)
from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.core.abstract_values import get_expr, materialize_exprs
from pytensor.link.jax.core.padded import (
    Padded,
    Value,
    get_jax_dtype,
    replace_item,
    resize_array,
)
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.speculation import Site, SpeculatedCapacity
from pytensor.link.jax.core.subtraces import FlatPadded


STATE_LENGTH_NAME = "<length of a state>"


class GrowthBound(NamedTuple):
    """Says that an iteration adds at most `gain` to the `length` of a state along `axis`.

    The state's capacity then holds it after every iteration, and needs no check.
    """

    axis: int
    gain: int
    #: The length at the start of an iteration, or None once a trace has proven the bound.
    length: Symbol | None
    #: The speculation that replaces the bound if a trace does not prove it.
    site: Site
    speculated_capacity: int

    def is_proven_by(self, next_lengths: tuple[Size, ...]) -> bool:
        if self.length is None:
            return True
        change = next_lengths[self.axis] - self.length.as_expr()
        return compute_range(change).high <= self.gain


@dataclass(frozen=True)
class CarrySpec:
    """The abstract type of one state in a loop's carry."""

    #: The first value. Its lengths hold in every iteration, except along `varying_axes`.
    initial: Value
    capacities: tuple[int, ...] = ()
    #: The axes whose lengths are carried too.
    varying_axes: tuple[int, ...] = ()
    #: The axes that outgrow any capacity, each with the site at which one is speculated.
    speculated_axes: tuple[tuple[int, Site], ...] = ()
    #: For an integer scalar, its range at the start of an iteration, and its constant change.
    interval: Interval | None = None
    stride: int | None = None
    growth_bounds: tuple[GrowthBound, ...] = ()
    #: Bounds the elements that are not zero: the initial count, and its gain per iteration.
    nonzero_growth: tuple[int, int] | None = None

    @classmethod
    def from_value(cls, scope: Scope, initial: Value) -> Self:
        return cls(initial, initial.capacities if isinstance(initial, Padded) else ())

    def pack_state(self, flat: PyTree) -> PyTree:
        """Return the carry for the flattened state `flat`."""
        if not isinstance(flat, FlatPadded):
            return flat
        dtype = get_jax_dtype(self.initial.dtype)
        data = jnp.asarray(resize_array(flat.data, self.capacities).astype(dtype))
        return FlatPadded(data, tuple(flat.lengths[axis] for axis in self.varying_axes))

    def unpack_state(
        self, scope: Scope, carried: PyTree, symbols: Mapping[int, Symbol | None] = {}
    ) -> Value:
        """Return the state that `carried` represents, with a symbol for each varying length.

        `symbols` has those that exist already, by axis.
        """
        if not isinstance(carried, FlatPadded):
            return carried
        lengths = list(self.initial.lengths)
        for axis, length in zip(self.varying_axes, carried.lengths, strict=True):
            if symbol := symbols.get(axis):
                scope.bind_symbol(symbol, length)
            else:
                interval = Interval(0, self.capacities[axis])
                symbol = scope.make_symbol(STATE_LENGTH_NAME, length, interval, None)
            scope.planner.state_lengths.add(symbol)
            lengths[axis] = symbol.as_expr()
        return Padded(carried.data, tuple(lengths))

    def load_state(self, scope: Scope, carried: PyTree, iteration: Size) -> Value:
        """Return the state at the start of `iteration`, with its stride or range applied."""
        if self.stride is not None:
            value = get_expr(self.initial) + multiply(self.stride, iteration)
            dtype = self.initial.dtype
            return materialize_exprs(scope, wrap(value, dtype), dtype)
        symbols = {bound.axis: bound.length for bound in self.growth_bounds}
        state = self.unpack_state(scope, carried, symbols)
        if self.nonzero_growth is not None and isinstance(state, Padded):
            initial, gain = self.nonzero_growth
            count = initial + gain * compute_range(iteration).high
            state = state.with_abstract_value(max_nonzero=count)
        if (bounds := self.interval) is not None:
            return state.with_abstract_value(symbolic_range=(bounds.low, bounds.high))
        return state

    def report_required_capacities(self, scope: Scope, state: Value) -> None:
        """Report the length of `state` along each of the `speculated_axes`."""
        for axis, site in self.speculated_axes:
            length, capacity = state.lengths[axis], self.capacities[axis]
            scope.report_capacity(site, length, less_equal(length, capacity))

    def widen_to_fit(self, scope: Scope, state: Value) -> Self:
        """Return a spec that also holds the next `state`. Return `self` if that does."""
        if not isinstance(state, Padded):
            return self
        for bound in self.growth_bounds:
            if not bound.is_proven_by(state.lengths):
                return self._replace_by_speculation(bound)
        varying, capacities = [], list(self.capacities)
        lengths = zip(self.initial.lengths, state.lengths, strict=True)
        for axis, (old, new) in enumerate(lengths):
            if axis in self.varying_axes or not scope.guard_or_false(equal(old, new)):
                varying.append(axis)
                if axis not in self.extrapolated_axes:
                    capacities[axis] = max(capacities[axis], state.capacities[axis])
        if (tuple(varying), tuple(capacities)) == (self.varying_axes, self.capacities):
            return self
        return replace(self, varying_axes=tuple(varying), capacities=tuple(capacities))

    @property
    def extrapolated_axes(self) -> set[int]:
        """The axes along which the state grew in each trace."""
        return {*dict(self.speculated_axes), *(x.axis for x in self.growth_bounds)}

    def _replace_by_speculation(self, bound: GrowthBound) -> Self:
        return replace(
            self,
            capacities=replace_item(
                self.capacities, bound.axis, bound.speculated_capacity
            ),
            speculated_axes=(*self.speculated_axes, (bound.axis, bound.site)),
            growth_bounds=tuple(x for x in self.growth_bounds if x is not bound),
        )

    def assume_growth_bounds(self) -> Self:
        """Return the spec for a later trace, in which `growth_bounds` need no new proof."""
        proven = (bound._replace(length=None) for bound in self.growth_bounds)
        return replace(self, growth_bounds=tuple(proven))

    def extrapolate_growth(self, scope: Scope, wider: Self, trip_count: int) -> Self:
        """Return a spec that holds a growth by ``wider - self`` in each iteration.

        Each capacity is that bound, or else a speculation if the planner's is smaller.
        """
        capacities, axes = list(wider.capacities), wider.speculated_axes
        growth_bounds = wider.growth_bounds
        for axis, old in enumerate(self.capacities):
            if (new := capacities[axis]) > old and axis not in wider.extrapolated_axes:
                site = scope.make_site(SpeculatedCapacity)
                gain = new - old
                limit = self.initial.capacities[axis] + gain * trip_count
                capacity = max(
                    scope.planner.speculate_capacity(site, max(limit, new)), old
                )
                capacities[axis] = min(capacity, limit)
                if limit <= capacity:
                    interval = Interval(0, limit - gain)
                    length = Symbol(STATE_LENGTH_NAME, interval, scope.depth + 1)
                    growth_bounds += (GrowthBound(axis, gain, length, site, capacity),)
                else:
                    axes += ((axis, site),)
        return replace(
            wider,
            capacities=tuple(capacities),
            speculated_axes=axes,
            growth_bounds=growth_bounds,
        )
