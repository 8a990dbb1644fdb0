"""The trace-time construction of a callback's header. `CallbackLayout` gives its format."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pytensor.bounds import Size, less_equal, maximum, minimum
from pytensor.bounds.interval import INT64
from pytensor.link.jax.arrays import Array, get_jax_dtype
from pytensor.link.jax.core.padded import Padded
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.speculation import Site, SpeculatedCapacity, Speculation
from pytensor.link.jax.core.status import NOT_REPORTED, Status
from pytensor.link.jax.lowering.host_callback import layout
from pytensor.link.jax.lowering.host_callback.evaluations import UNRECORDED


#: The static length or the header slot of an output's axis, and its capacity.
type OutputAxis = tuple[int | layout.HeaderSlot, int]


class HeaderBuilder:
    """Assigns a header slot to each run-time length of a callback on `operands`."""

    def __init__(self, scope: Scope, operands: Sequence[Padded]):
        self.scope, self.operands = scope, operands
        self._sizes: list[Size] = [0 for _ in layout.FIXED_FIELDS]
        #: The capacity and the speculation site of each unknown length, by slot index.
        self._unknown: dict[int, tuple[int, Site | None]] = {}
        #: The assumed value and the speculation site of each speculated length.
        self._speculated: dict[int, tuple[Size, Site]] = {}

    def add_shape(self, lengths: Sequence[Size]) -> layout.SlotShape:
        """Return `lengths`, with a slot in place of each symbolic one."""
        return tuple(map(self._add_length, lengths))

    def _add_length(self, length: Size) -> int | layout.HeaderSlot:
        if isinstance(length, int):
            return length
        if length not in self._sizes:
            self._sizes.append(length)
        return layout.HeaderSlot(self._sizes.index(length))

    def _add_output_slot(self) -> layout.HeaderSlot:
        self._sizes.append(NOT_REPORTED)
        return layout.HeaderSlot(len(self._sizes) - 1, is_output=True)

    def add_known_axis(self, length: Size) -> OutputAxis:
        """Add an output axis whose `length` the program knows before the callback."""
        for x in self.operands:
            if length in x.lengths:
                return self._add_length(length), x.capacities[x.lengths.index(length)]
        length, capacity, _ = self.scope.room(length)
        return self._add_length(length), capacity

    def add_unknown_axis(self, capacity: int) -> OutputAxis:
        """Add an output axis whose length the host returns.

        If the program can rerun, `capacity` is only the initial value of a speculation.
        """
        scope, slot, site = self.scope, self._add_output_slot(), None
        if scope.target.can_rerun:
            site = scope.make_site(SpeculatedCapacity)
            capacity = scope.planner.speculate_capacity(site, capacity)
        scope.planner.check_size(capacity, is_stored=True)
        self._unknown[slot.position] = capacity, site
        return slot, capacity

    def add_speculated_axis(self, x: Padded, axis: int) -> OutputAxis:
        """Add an unknown axis, speculating that it is as long as `axis` of `x`, as most are."""
        site = self.scope.make_site(Speculation)
        if not self.scope.planner.should_speculate(site):
            return self.add_unknown_axis(x.capacities[axis])
        slot = self._add_output_slot()
        self._speculated[slot.position] = x.lengths[axis], site
        return slot, x.capacities[axis]

    def build_vector(self, has_side_effects: bool) -> Array:
        """Return the header to send. Only a kernel that `has_side_effects` is recorded."""
        scope, skip_code = self.scope, self.scope.status_builder.get_skip_code()
        is_recorded = has_side_effects and scope.call_id is not None
        call_id = scope.call_id if is_recorded else UNRECORDED
        iteration: Array | int = sum(scope.loop_counters if has_side_effects else (), 0)
        fields = [0 if skip_code is None else skip_code, call_id, iteration]
        fields += map(scope.value, self._sizes[len(layout.FIXED_FIELDS) :])
        xp = np if all(isinstance(field, int) for field in fields) else jnp
        return xp.array(fields, get_jax_dtype("int64"))

    def read_vector(self, vector: jax.Array) -> None:
        """Report the error code of the returned header `vector`, and read its output slots."""
        scope, status_builder = self.scope, self.scope.status_builder
        scope.register_error(RuntimeError("any exception that it raises on the host"))
        status_builder.add_status(Status(vector[layout.ERROR_CODE].astype("int32"), {}))
        for index, (length, speculation_site) in self._speculated.items():
            actual = vector[index]
            holds = (actual == NOT_REPORTED) | (actual == scope.value(length))
            status_builder.report_speculation(speculation_site, holds)
            self._sizes[index] = length
        for index, (capacity, site) in self._unknown.items():
            name = "<length on the host>"
            required = scope.symbol(name, vector[index], NOT_REPORTED, INT64.high)
            fits = less_equal(required, capacity)
            if site is None:
                message = f"A sparse matrix has more than {capacity} stored elements"
                scope.require(fits, ValueError(message))
            else:
                scope.report_capacity(site, required, fits)
            self._sizes[index] = minimum(maximum(required, 0), capacity)

    def get_lengths(self, shape: layout.SlotShape) -> tuple[Size, ...]:
        """Return the symbolic lengths of `shape`, once `read_vector` has run."""
        return layout.read_shape(shape, self._sizes)
