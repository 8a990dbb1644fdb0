"""Selection of the dynamic axes of a function's inputs, and of their capacities.

The first two combinations of shapes get exact programs. From the third on, each axis that
has varied is padded, and its length is passed at run time::

    f(x[5, 3]), f(x[9, 3])       a program for (5, 3), and one for (9, 3)
    f(x[20, 3]), f(x[7, 3]) ...  one program for (n, 3), with capacity 32 for n

A `RecompilationPolicy` decides when a padded shape gets an exact program.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from math import prod
from operator import le
from typing import NamedTuple

from pytensor.link.jax.core.speculation import round_capacity
from pytensor.link.jax.cost_model import runtime as thresholds
from pytensor.link.jax.runtime import recompilation_policy
from pytensor.link.jax.runtime.arguments import CallState, InputHandler
from pytensor.link.jax.runtime.guards import InputAxis
from pytensor.link.jax.runtime.recompilation_policy import Lengths, RecompilationPolicy
from pytensor.link.jax.runtime.tensor_arguments import TensorHandler
from pytensor.link.jax.runtime.values import InputValue, get_input_shape
from pytensor.link.locks import Lock


class InputPadding:
    """The capacities of the dynamic axes of a function's inputs.

    Attributes
    ----------
    groups
        The group of each dynamic axis. The axes of a group have always had equal lengths.
    capacities
        The capacity of each group.
    by_input
        For the index of each input, the capacity of each of its dynamic axes.
    policy
        None until a program has been traced.
    """

    def __init__(self, groups: Mapping[InputAxis, int], capacities: Lengths):
        self.groups, self.capacities = groups, capacities
        self.key = tuple(groups.items())
        self.by_input: dict[int, dict[int, int]] = {}
        for (index, axis), group in groups.items():
            self.by_input.setdefault(index, {})[axis] = capacities[group]
        self.policy: RecompilationPolicy | None = None

    def update_policy(self, cost: recompilation_policy.ProgramCost) -> None:
        """Start a policy for a program of `cost`, unless one for a similar cost exists."""
        policy, factor = self.policy, thresholds.MAX_COST_DRIFT
        if policy is None or cost.run_seconds > factor * policy.cost.run_seconds:
            self.policy = RecompilationPolicy(cost, self.capacities)


class _ShapePattern(NamedTuple):
    """The equalities between lengths that have held in all calls, and paddings that use them.

    Attributes
    ----------
    sources
        For each axis, the index of an equal length in the concatenation of a call's lengths
        and those of the first call.
    representatives
        The index of one axis of each dynamic group.
    paddings
        Sorted by increasing size.
    """

    sources: Sequence[int]
    representatives: Sequence[int]
    groups: Mapping[InputAxis, int]
    paddings: list[InputPadding]


class ShapeHistory:
    """The shapes that the inputs of `handlers` have had.

    Attributes
    ----------
    exact_reasons
        For each axis that varies but is not padded, the reason.
    """

    def __init__(self, handlers: Sequence[InputHandler]):
        self._handlers = {
            handler.index: handler
            for handler in handlers
            if isinstance(handler, TensorHandler)
            and None in getattr(handler.variable.type, "shape", ())
        }
        self._axes = [
            InputAxis(index, axis)
            for index, handler in self._handlers.items()
            for axis in range(handler.variable.type.ndim)
        ]
        self._first: Lengths = ()
        self._second: Lengths = ()
        #: The lengths that last changed the pattern.
        self._latest: Lengths = ()
        #: The lengths that get an exact program, each with the value of `is_specialized`.
        self._exact: dict[Lengths, bool] = {}
        self._pattern: _ShapePattern | None = None
        self.exact_reasons: dict[InputAxis, str] = {}
        self._lock = Lock()

    def get_lengths(self, values: Sequence[InputValue]) -> Lengths:
        """Return the length in `values` of each axis that could be dynamic."""
        lengths: Lengths = ()
        for index in self._handlers:
            lengths += get_input_shape(values[index])
        return lengths

    def is_specialized(self, lengths: Lengths) -> bool:
        """Return whether `lengths` are exact by `specialize_shapes`, not by occurring first."""
        return self._exact.get(lengths, False)

    def choose_padding(self, lengths: Lengths) -> InputPadding | None:
        """Record a call with `lengths`, and return its padding, or None for an exact program."""
        if lengths in self._exact or len(lengths) != len(self._axes):
            return None
        if len(self._exact) < thresholds.INITIAL_EXACT_SHAPES:
            with self._lock:
                self._first, self._second = self._first or lengths, lengths
                self._exact[lengths] = False
            return None
        pattern = self._match_pattern(lengths)
        if not pattern.representatives:
            return None
        required = tuple(map(lengths.__getitem__, pattern.representatives))
        for padding in pattern.paddings:
            if all(map(le, required, padding.capacities)):
                break
        else:
            # Covering earlier calls too keeps the programs for independent lengths few.
            largest = pattern.paddings[-1].capacities if pattern.paddings else required
            return self._add_padding(pattern, tuple(map(max, required, largest)))
        tightening = padding.policy and padding.policy.record_call(required)
        if tightening is None:
            return padding
        if tightening is recompilation_policy.Tightening.ROUNDED:
            return self._add_padding(pattern, required)
        self.specialize_shapes(lengths)
        return None

    def _match_pattern(self, lengths: Lengths) -> _ShapePattern:
        """Return the pattern, after generalizing it if `lengths` do not match it."""
        pattern, both = self._pattern, lengths + self._first
        if pattern and tuple(map(both.__getitem__, pattern.sources)) == lengths:
            return pattern
        with self._lock:
            n = len(lengths)
            sources = self._pattern.sources if self._pattern else range(n, 2 * n)
            for observed in (self._second, lengths):
                sources = list(_refine_sources(sources, self._first, observed))
            self._latest = lengths
            return self._set_pattern(sources)

    def _set_pattern(self, sources: Sequence[int]) -> _ShapePattern:
        pairs = list(zip(self._axes, sources, strict=True))
        exact = {source for axis, source in pairs if axis in self.exact_reasons}
        dynamic = sorted({s for s in sources if s < len(sources)} - exact)
        groups = {axis: dynamic.index(s) for axis, s in pairs if s in dynamic}
        pattern = self._pattern = _ShapePattern(sources, dynamic, groups, [])
        return pattern

    def _add_padding(self, pattern: _ShapePattern, required: Lengths) -> InputPadding:
        """Return the smallest padding for the `required` capacities, and add it to `pattern`."""
        capacities, paddings = tuple(map(round_capacity, required)), pattern.paddings
        with self._lock:
            for padding in paddings:
                if padding.capacities == capacities:
                    return padding
            padding = InputPadding(pattern.groups, capacities)
            paddings[:] = sorted([*paddings, padding], key=lambda p: prod(p.capacities))
        return padding

    def specialize_shapes(self, lengths: Lengths) -> None:
        """Give later calls with `lengths` an exact program."""
        with self._lock:
            for evicted in list(self._exact)[: -thresholds.MAX_EXACT_SHAPES]:
                del self._exact[evicted]
            self._exact[lengths] = True

    def discard_padding(self, padding: InputPadding) -> None:
        """Remove `padding`, unless a program has been traced for it."""
        with self._lock:
            paddings = self._pattern.paddings if self._pattern else []
            if not padding.policy and padding in paddings:
                paddings[:] = [other for other in paddings if other is not padding]

    def disable_padding(self, reasons: Mapping[InputAxis, str]) -> None:
        """Keep the axes in `reasons` exact from now on, with the others of their groups."""
        with self._lock:
            self.exact_reasons |= reasons
            assert self._pattern is not None
            self._set_pattern(self._pattern.sources)

    def describe_axes(self, call: CallState) -> list[list[str]]:
        """Return two lines for each axis that has varied: its state in `call`, and the reason."""
        sources = self._pattern.sources if self._pattern else ()
        descriptions, first_names = [], dict[int, str]()
        for k, (input_axis, source) in enumerate(zip(self._axes, sources)):
            if source >= len(sources):
                continue
            index, axis = input_axis
            name = f"{self._handlers[index].name}.shape[{axis}]"
            first_name = first_names.setdefault(source, name)
            group = [a for a, s in zip(self._axes, sources) if s == source]
            if input_axis in call.axis_groups:
                value, history = call.values[index], (self._first, self._second)
                seen = {value.shape[axis], *(x[k] for x in (*history, self._latest))}
                state = f"dynamic, with capacity {value.data.shape[axis]}"
                reason = f"it has been {', '.join(map(str, sorted(seen)))}"
                if first_name != name:
                    reason = f"it has always equaled {first_name}"
            elif exact_axes := [a for a in group if a in self.exact_reasons]:
                state = "exact, though it varies"
                reason = self.exact_reasons[exact_axes[0]]
            else:
                state = "exact on this call"
                reason = "a program is specialized to these shapes"
            descriptions.append([f"{name} is {state}", f"because {reason}"])
        return descriptions


def _refine_sources(
    sources: Sequence[int], first: Lengths, lengths: Lengths
) -> Iterator[int]:
    """Yield the `_ShapePattern.sources` that hold for `sources` and for a call with `lengths`."""
    axis_count, representatives = len(lengths), dict[Hashable, int]()
    for k, (source, n) in enumerate(zip(sources, lengths, strict=True)):
        if source >= axis_count and n == first[k]:
            yield source
        else:
            history = source if source < axis_count else ("constant", first[k])
            yield representatives.setdefault((history, n), k)
