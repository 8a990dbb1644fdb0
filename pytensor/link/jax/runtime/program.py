"""A graph traced for one signature and one set of assumptions, and the status of its runs."""

from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from jax.extend.core import Jaxpr

from pytensor.bounds import Expr, Size
from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.core.packed_list import ListLayout
from pytensor.link.jax.core.planner import Check
from pytensor.link.jax.core.speculation import Assumption, Site
from pytensor.link.jax.core.status import NOT_REPORTED, OVERFLOW
from pytensor.link.jax.core.trace_info import TraceInfo
from pytensor.link.jax.lowering.host_callback import exceptions
from pytensor.link.jax.runtime.donation import Executable
from pytensor.link.jax.runtime.guards import SymbolReader
from pytensor.link.jax.runtime.recompilation_policy import (
    ProgramCost,
    RecompilationPolicy,
)
from pytensor.link.jax.runtime.values import InputValue


#: Takes a function's arguments, and returns its outputs or None; see `fast_path`.
type FastPath = Callable[..., list[PyTree] | None]


class OutputSpec(NamedTuple):
    """How to rebuild an output from the arrays that the program returns for it.

    Attributes
    ----------
    capacities
        The padded shape of a tensor, and None for any other type.
    size_indices
        For each padded axis, the index of its length in the sizes of a run. It is negative
        if the length is in the status vector, and otherwise the host computes it.
    layout
        The layout of a list, or the format of a sparse matrix.
    is_canonical
        Whether a list is packed like the one that it updates.
    """

    capacities: tuple[int, ...] | None
    size_indices: dict[int, int]
    layout: ListLayout | str | None = None
    is_canonical: bool = False


class RunStatus(NamedTuple):
    """A decoded status vector.

    Attributes
    ----------
    needs_rerun
        Whether an assumption failed before any check did.
    feedback
        The required capacity or value at each site that the run reached.
    lengths
        The output lengths that the host cannot compute.
    """

    needs_rerun: bool
    feedback: dict[Site, int]
    lengths: Sequence[int]


@dataclass(eq=False, slots=True)
class CompiledProgram:
    """The result of a trace. Its executable is compiled at the latest by its first run.

    Attributes
    ----------
    replay
        Evaluates `jaxpr` on `CallState.arguments`. It returns the outputs, followed by the
        status vector, or by None if the program has none.
    check_guards
        Takes `CallState.values`, and returns None if a guard fails. Otherwise it returns
        `host_size_count` output lengths, followed by the lengths to record in `policy`.
    guards
        The minimum and maximum of each expression for which the program is valid.
    assumptions
        The assumptions under which the program was traced.
    sites
        The sites that report in the status vector, in its order.
    speculated_lengths
        The site of each length whose capacity is speculated.
    site_bounds
        The upper bound of the length at each site that may be specialized to its value.
    has_plain_outputs
        Whether the returned outputs need no conversion.
    host_capacities
        The capacities of host-computable lengths, by a key that is stable across traces.
    specializable_inputs
        The integer inputs that would allow a better loop plan if they were constants.
    policy, site_policy
        These decide when to tighten `host_capacities` and `padded_sites`. Each is None if
        there is nothing to tighten.
    footprint
        The estimated size in bytes of the compiled code and its constants.
    takes_call_id
        Whether a host callback may have side effects. The ID of the call's `EvaluationLog`
        then follows the arguments.
    has_foreign_callbacks
        Whether a user's lowering calls back into Python, which no log can replay.
    """

    jaxpr: Jaxpr
    replay: Callable[..., list[PyTree]]
    executable: Executable
    check_guards: Callable[[Sequence[InputValue]], tuple[int, ...] | None]
    guards: Mapping[Expr, tuple[int, int]]
    assumptions: Mapping[Site, Assumption]
    sites: Sequence[Site]
    speculated_lengths: Mapping[Size, Site]
    site_bounds: Mapping[Site, int]
    checks: Sequence[Check]
    output_specs: Sequence[OutputSpec]
    has_plain_outputs: bool
    can_fail: bool
    trace_info: TraceInfo
    cost: ProgramCost
    host_capacities: Mapping[Hashable, int]
    specializable_inputs: Set[SymbolReader]
    host_size_count: int
    policy: RecompilationPolicy | None
    padded_sites: Sequence[Site]
    site_policy: RecompilationPolicy | None
    footprint: int
    takes_call_id: bool
    has_foreign_callbacks: bool
    last_use: int = 0
    fast_path: FastPath | None = None

    def decode_status(self, vector: Sequence[int]) -> RunStatus:
        """Decode the status `vector` of a run, or raise the error that its code identifies."""
        code, *values = vector
        if code >= exceptions.FIRST_ERROR_ID:
            raise exceptions.get_exception(code, remove=True)
        if code > 0:
            raise self.checks[code - 1].make_exception()
        feedback = {s: n for s, n in zip(self.sites, values) if n != NOT_REPORTED}
        return RunStatus(code == OVERFLOW, feedback, values[len(self.sites) :])
