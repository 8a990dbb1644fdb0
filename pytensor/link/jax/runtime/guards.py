"""The planner that reads the input values of a call.

Every fact that a trace takes from them becomes a guard, which a later call must pass to
reuse the program.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from functools import partial
from typing import NamedTuple, cast

from pytensor import bounds
from pytensor.bounds import (
    Expr,
    Interval,
    Size,
    Symbol,
    get_symbols,
    is_host_computable,
)
from pytensor.bounds.substitution import compute_range_given
from pytensor.link.jax.core import speculation
from pytensor.link.jax.core.errors import make_memory_error
from pytensor.link.jax.core.planner import (
    SPECULATED,
    CapacityChoice,
    Planner,
    PlannerScope,
)
from pytensor.link.jax.core.speculation import Assumption, Site, SpeculatedCapacity
from pytensor.link.jax.core.status import NOT_REPORTED
from pytensor.link.jax.core.target import Target
from pytensor.link.jax.cost_model import runtime as thresholds
from pytensor.link.jax.cost_model.tracing import MIN_CAPACITY
from pytensor.link.jax.runtime.values import InputValue


#: Computes the value of a symbol from `CallState.values`.
type SymbolReader = Callable[[Sequence[InputValue]], object]


class InputAxis(NamedTuple):
    input_index: int
    axis: int


class TraceOptions(NamedTuple):
    """The options that determine the capacities of a trace.

    Attributes
    ----------
    assumptions
        The feedback of earlier runs on values that only the device can compute.
    minimizes_memory
        Whether loops must avoid plans that need more memory than the loop as written.
    min_capacities
        For host-computable lengths, with the keys of `CompiledProgram.host_capacities`.
    initial_capacity
        The capacity at which a new speculation starts, or 0 for the default.
    starts_at_bound
        Whether it starts at its bound instead, up to `MAX_INITIAL_CAPACITY`.
    specialized_inputs
        The readers of the integer inputs that become constants. Unless this is None, no
        host-computable length is padded.
    """

    assumptions: Mapping[Site, Assumption]
    minimizes_memory: bool
    min_capacities: Mapping[Hashable, int] = {}
    initial_capacity: int = 0
    starts_at_bound: bool = False
    specialized_inputs: Set[SymbolReader] | None = None


class ExactAxesRequired(Exception):
    """The axes in `reasons` gain nothing from being dynamic."""

    def __init__(self, reasons: dict[InputAxis, str]):
        self.reasons = reasons


class ValueRequired(Exception):
    """Tracing cannot continue until a run has reported the value of a size."""


def make_evaluator(
    values: Sequence[InputValue], overrides: Mapping[Symbol, int] = {}
) -> Callable[[Size], int]:
    """Return a function that evaluates host-computable sizes on the input `values`.

    The symbols in `overrides` take their values from there instead.
    """

    def read_symbol(symbol: Symbol) -> InputValue:
        assert symbol.read is not None
        return overrides[symbol] if symbol in overrides else symbol.read(values)

    evaluate = partial(bounds.evaluate_expr, read=read_symbol, memo={})
    return lambda size: int(evaluate(size))


class CallPlanner(Planner):
    """Plans one program, for calls like the one with the input `values`.

    Parameters
    ----------
    axis_groups
        The group of each dynamic input axis. The axes of a group have equal lengths.
    memory_limit
        The bytes available on one device.
    shard_count
        The largest number of devices over which an input is sharded.
    may_speculate
        Whether `should_speculate` may accept a speculation, whose failure repeats the call.
    """

    def __init__(
        self,
        values: Sequence[InputValue],
        options: TraceOptions,
        axis_groups: Mapping[InputAxis, int],
        *,
        memory_limit: float,
        shard_count: int,
        may_speculate: bool,
    ):
        target = Target.for_runtime(
            is_sharded=shard_count > 1, minimizes_memory=options.minimizes_memory
        )
        super().__init__(target)
        self._values, self._evaluate = values, make_evaluator(values)
        self._options, self._axis_groups = options, axis_groups
        self._may_speculate, self._has_runtime_sizes = may_speculate, False
        self.memory_limit, self._total_memory = memory_limit, memory_limit * shard_count
        self._group_lengths: dict[int, Size] = {}
        self._scalar_inputs: set[Symbol] = set()
        #: The capacity of each dynamic axis, by the symbol of its length.
        self.axis_capacities: dict[Symbol, int] = {}
        #: The integer inputs that would allow a better loop plan if they were constants.
        self.specializable_inputs: dict[Symbol, None] = {}
        #: Whether there is such an input, or a dynamic axis with the same effect.
        self.benefits_from_specialization = False
        #: The dynamic axes whose exact length a node requires, with that node's path.
        self.exact_axes: dict[InputAxis, speculation.Path] = {}
        #: The padded host-computable lengths, each with its key and capacity.
        self.padded_lengths: dict[Expr, tuple[Hashable, int]] = {}
        # `CompiledProgram` describes these.
        self.site_bounds: dict[Site, int] = {}
        self.speculated_lengths: dict[Size, Site] = {}
        self.assumptions: dict[Site, Assumption] = {}
        self.guards: dict[Expr, tuple[int, int]] = {}

    def _record_assumption[T: Assumption](self, site: Site, default: T) -> T:
        """Return the assumption for `site`, and record that the program relies on it."""
        assumption = self._options.assumptions.get(site, default)
        return cast(T, self.assumptions.setdefault(site, assumption))

    def _record_capacity(self, site: Site) -> SpeculatedCapacity:
        size = self._options.initial_capacity or MIN_CAPACITY
        return self._record_assumption(site, SpeculatedCapacity(size))

    def _guard_range(self, size: Expr, low: int, high: int) -> None:
        old_low, old_high = self.guards.get(size, (low, high))
        self.guards[size] = max(low, old_low), min(high, old_high)

    def _guard_value(self, size: Expr) -> int:
        """Return the value of `size` in this call, and guard the program on that value."""
        value = self._evaluate(size)
        self._guard_range(size, value, value)
        return value

    def guard_condition(self, condition: Expr) -> bool | None:
        if not is_host_computable(condition):
            return None
        return bool(self._guard_value(condition))

    def peek_value(self, size: Size) -> int | None:
        return self._evaluate(size) if is_host_computable(size) else None

    def get_guarded_value(self, size: Size) -> int | None:
        limits = self.guards.get(size) if isinstance(size, Expr) else None
        return limits[0] if limits and limits[0] == limits[1] else None

    def choose_capacity(
        self, scope: PlannerScope, length: Expr, bound: int
    ) -> CapacityChoice:
        """Choose by the host's value of `length`, or a small `bound`, or else speculate."""
        self._has_runtime_sizes = True
        if is_host_computable(length):
            choice = self._choose_on_host(scope, length, bound)
        else:
            choice = self._choose_on_device(scope, length, bound)
        self.check_size(min(choice.capacity, bound))
        return choice

    def _choose_on_device(
        self, scope: PlannerScope, length: Expr, bound: int
    ) -> CapacityChoice:
        """Choose a capacity for a `length` that only the device can compute."""
        unknowns = {s for s in get_symbols(length) if s.counters is None}
        reason = "bounded by the graph"
        if (limit := self._bound_by_inputs(scope, length, bound)) < bound:
            bound, reason = limit, "bounded by an integer input"
            unknowns -= self._scalar_inputs
        if bound <= thresholds.MAX_PADDED_BOUND or bounds.is_enumerable(length):
            return CapacityChoice(length, bound, reason)
        if unknowns and unknowns <= self.state_lengths:
            return CapacityChoice(length, bound, "bounded by a state's capacity")
        if self.axis_capacities and unknowns <= self.axis_capacities.keys():
            # At exact shapes it would depend only on counters, and need no speculation.
            return CapacityChoice(length, bound, "bounded by a dynamic axis")
        return self._choose_by_speculation(scope, length, bound)

    def _bound_by_inputs(self, scope: PlannerScope, length: Expr, bound: int) -> int:
        """Return a bound on `length` that guards on integer inputs imply, or else `bound`.

        So ``x[mask][:k]`` gets the capacity of the input `k`, which is specialized like any
        other host-computable length.
        """
        inputs = sorted(get_symbols(length) & self._scalar_inputs, key=hash)
        ranges = {symbol: self._choose_input_range(scope, symbol) for symbol in inputs}
        limit = max(compute_range_given(length, ranges).high, 0) if inputs else bound
        max_limit = bound // thresholds.MAX_BOUND_RATIO
        if limit > min(max_limit, thresholds.MAX_INITIAL_CAPACITY):
            return bound
        for symbol, interval in ranges.items():
            self._guard_range(Expr({symbol: 1}, 0), interval.low, interval.high)
            if interval.size > 1:
                magnitude = Expr({symbol: 1 if interval.high > 0 else -1}, 0)
                capacity = max(interval.high, -interval.low)
                self.padded_lengths[magnitude] = (scope.path, str(symbol)), capacity
                if scope.loop_depth and self._evaluate(magnitude) < capacity:
                    self.prefer_constants(magnitude)
        return limit

    def _choose_input_range(self, scope: PlannerScope, symbol: Symbol) -> Interval:
        """Return the values of the integer input `symbol` that one capacity should serve."""
        value = self._evaluate(symbol.as_expr())
        if self._options.specialized_inputs is not None:
            return Interval(value, value)
        min_capacity = self._options.min_capacities.get((scope.path, str(symbol)), 0)
        high = max(speculation.round_capacity(abs(value)), min_capacity)
        return Interval(-high, -1) if value < 0 else Interval(min(value, 1), high)

    def _choose_by_speculation(
        self, scope: PlannerScope, length: Expr, bound: int
    ) -> CapacityChoice:
        """Speculate on a capacity for `length`, which each run checks and reports."""
        site = scope.make_site(SpeculatedCapacity)
        if self._options.starts_at_bound and bound <= thresholds.MAX_INITIAL_CAPACITY:
            initial = SpeculatedCapacity(speculation.round_capacity(bound))
            self._record_assumption(site, initial)
        capacity = min(self.speculate_capacity(site, MIN_CAPACITY), bound)
        if scope.loop_depth == 0:
            self.site_bounds[site] = bound
        self.speculated_lengths[length] = site
        assumption = self._record_capacity(site)
        if assumption.is_full and (size := assumption.size) <= bound:
            self.padded_sites.pop(site)
            scope.report_capacity(site, length, bounds.equal(length, size))
            return CapacityChoice(size, size, "specialized on recent calls")
        self.padded_sites[site] = capacity
        scope.report_capacity(site, length, bounds.less_equal(length, capacity))
        return CapacityChoice(length, capacity, SPECULATED)

    def _choose_on_host(
        self, scope: PlannerScope, length: Expr, bound: int
    ) -> CapacityChoice:
        """Choose a capacity for this call's `length`, and guard against larger values."""
        value, capacities = max(self._evaluate(length), 0), self.axis_capacities
        axes = {s: capacities[s] for s in get_symbols(length) if s in capacities}
        # An axis that fills its capacity by coincidence should not get its own program.
        has_full_axis = any(self._evaluate(s.as_expr()) == n for s, n in axes.items())
        if value == bound and not has_full_axis:
            self._guard_range(length, bound, bound)
            return CapacityChoice(bound, bound, "at its bound on this call")
        if axes:
            # The bound then grows and shrinks with the capacities of those axes.
            at_capacity = make_evaluator(self._values, axes)(length)
            if at_capacity > value or has_full_axis:
                if bound <= thresholds.MAX_BOUND_RATIO * max(at_capacity, value):
                    return CapacityChoice(length, bound, "bounded by a dynamic axis")
        if self._options.specialized_inputs is not None:
            self._guard_value(length)
            return CapacityChoice(value, value, "specialized on repeated calls")
        key = scope.path, str(length)
        min_capacity = self._options.min_capacities.get(key, 0)
        capacity = min(max(speculation.round_capacity(value), min_capacity), bound)
        self._guard_range(length, bounds.compute_range(length).low, capacity)
        self.padded_lengths[length] = key, capacity
        return CapacityChoice(length, capacity, "computed on the host")

    def choose_stored_capacity(self, length: Size, capacity: int) -> int:
        """Return the capacity at which to store an update of `length`, now at `capacity`.

        It is rounded if the host can compute it, so that later calls see few capacities.
        """
        if not is_host_computable(length):
            return capacity
        size = speculation.round_capacity(self._evaluate(length))
        if isinstance(length, Expr):
            self._guard_range(length, size // 2 + 1 if size > MIN_CAPACITY else 0, size)
        return size

    def bind_axis(self, axis: InputAxis, make_length: Callable[[], Size]) -> Size:
        """Return the length of the padded `axis`. `make_length` is called once per group."""
        group = self._axis_groups.get(axis)
        if group is None:
            return make_length()
        if group not in self._group_lengths:
            length = self._group_lengths[group] = make_length()
            self.axis_capacities |= {s: s.range.high for s in get_symbols(length)}
        return self._group_lengths[group]

    def bind_scalar(self, value: Size) -> Size:
        """Return the integer input `value`, as an `int` if the program is specialized on it."""
        assert isinstance(value, Expr)
        [symbol] = get_symbols(value)
        self._scalar_inputs.add(symbol)
        is_specialized = symbol.read in (self._options.specialized_inputs or ())
        return self._guard_value(value) if is_specialized else value

    def speculate_capacity(self, site: Site, estimate: int) -> int:
        is_new = site not in self._options.assumptions
        estimate = min(estimate, thresholds.MAX_INITIAL_CAPACITY)
        size = self.padded_sites[site] = max(self._record_capacity(site).size, estimate)
        if is_new:
            self.assumptions[site] = SpeculatedCapacity(size)
        return size

    def should_speculate(self, site: Site) -> bool:
        assumption = self._record_assumption(site, speculation.Speculation())
        if assumption.is_valid and self._may_speculate:
            self.speculated_sites.add(site)
        return site in self.speculated_sites

    def prefer_constants(self, *sizes: Size) -> None:
        symbols = get_symbols(*sizes)
        inputs = sorted(symbols & self._scalar_inputs, key=hash)
        if inputs or not symbols.isdisjoint(self.axis_capacities):
            self.benefits_from_specialization = True
        self.specializable_inputs |= dict.fromkeys(inputs)

    def specialize_value(self, scope: PlannerScope, value: Expr) -> int | None:
        """Specialize on `value` with a guard, or with an assumption that a run provides."""
        symbols = get_symbols(value)
        for axis, group in self._axis_groups.items():
            if symbols & get_symbols(self._group_lengths.get(group, 0)):
                self.exact_axes.setdefault(axis, scope.path)
        if is_host_computable(value):
            return self._guard_value(value)
        if 0 < scope.loop_depth <= bounds.get_scope_depth(value):
            return None
        site = scope.make_site(speculation.SpecializedValue)
        # Reported values are merged by their maximum, and so must not be negative.
        offset = max(min(bounds.compute_range(value).low, 0), -(1 << 40))
        assumed = self._record_assumption(site, speculation.SpecializedValue()).value
        expected = NOT_REPORTED if assumed is None else assumed
        is_correct = bounds.equal(value - offset, expected)
        scope.report_capacity(site, value - offset, is_correct)
        if assumed is None:
            raise ValueRequired
        return assumed + offset

    def check_size(self, nbytes: int, *, is_stored: bool = False) -> None:
        super().check_size(nbytes)
        # In a static graph, XLA may never materialize an array that is too large.
        if (is_stored or self._has_runtime_sizes) and nbytes > self._total_memory:
            raise make_memory_error(nbytes, self._total_memory)
