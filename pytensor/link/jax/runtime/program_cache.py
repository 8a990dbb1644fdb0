"""The programs compiled for one signature, and the selection of one for each call."""

from collections.abc import Callable, Hashable
from itertools import count
from math import inf
from operator import attrgetter

from pytensor.link.jax.core import speculation
from pytensor.link.jax.core.speculation import Assumption, Site, SpeculatedCapacity
from pytensor.link.jax.cost_model import runtime as thresholds
from pytensor.link.jax.runtime.arguments import CallState
from pytensor.link.jax.runtime.guards import TraceOptions
from pytensor.link.jax.runtime.program import CompiledProgram, RunStatus
from pytensor.link.jax.runtime.recompilation_policy import Lengths, Tightening
from pytensor.link.locks import Lock


#: A program, with the result of its `check_guards` for the current call.
type ProgramChoice = tuple[CompiledProgram, tuple[int, ...]]
type TraceFunction = Callable[[CallState, TraceOptions], CompiledProgram]
type Assumptions = dict[Site, Assumption]
#: A padded program, and the lengths at which an exact program replaces it.
type _ExactKey = tuple[CompiledProgram, Lengths]

_use_counter = count()


class ProgramCache:
    """The programs of one signature.

    Attributes
    ----------
    assumptions
        The feedback of earlier runs on values that only the device can compute. It starts
        with the capacities of the cache `previous`.
    """

    def __init__(self, previous: "ProgramCache | None") -> None:
        self.programs: list[CompiledProgram] = []
        self.assumptions: Assumptions = {
            site: SpeculatedCapacity(speculation.round_capacity(assumption.size))
            for site, assumption in (previous.assumptions.items() if previous else ())
            if isinstance(assumption, SpeculatedCapacity)
        }
        self._exact_keys: dict[CompiledProgram, _ExactKey] = {}
        # These two hold the programs that match `assumptions`. Threads read them without
        # the lock, so they are replaced and never mutated.
        self._candidates: list[CompiledProgram] = []
        self._exact_candidates: dict[_ExactKey, list[CompiledProgram]] = {}
        #: The capacity at which the next trace starts a new speculation.
        self._initial_capacity = 0
        #: Whether memory has run out, so that no program gets extra capacity or batches.
        self._minimizes_memory = False
        self._lock = Lock()

    def select_program(self, call: CallState, trace: TraceFunction) -> ProgramChoice:
        """Return the program for `call`, from the cache or else from `trace`."""
        values = call.values
        for program in self._candidates:
            if (sizes := program.check_guards(values)) is not None:
                break
        else:
            program, sizes = self._handle_miss(call, trace)
        program.last_use = next(_use_counter)
        if program.policy is None:
            if self._candidates[:1] != [program]:
                self._promote_program(program)
            return program, sizes

        lengths = sizes[program.host_size_count :]
        for exact in self._exact_candidates.get((program, lengths), ()):
            if (exact_sizes := exact.check_guards(values)) is not None:
                self._promote_program(exact)
                return exact, exact_sizes
        tightening = program.policy.record_call(lengths)
        if tightening is None:
            return program, sizes
        with self._lock:
            options = TraceOptions(self.assumptions, self._minimizes_memory)
            if tightening is Tightening.ROUNDED:
                return self._add_program(trace(call, options), call)
            inputs = program.specializable_inputs
            exact = trace(call, options._replace(specialized_inputs=inputs))
            self._exact_keys[exact] = program, lengths
            return self._add_program(exact, call)

    def _handle_miss(self, call: CallState, trace: TraceFunction) -> ProgramChoice:
        """Trace a program whose capacities cover earlier calls too, so that few are needed."""
        with self._lock:
            for program in self._candidates:
                if (sizes := program.check_guards(call.values)) is not None:
                    return program, sizes
            initial_capacity, self._initial_capacity = self._initial_capacity, 0
            capacities: dict[Hashable, int] = {}
            options = TraceOptions(self.assumptions, self._minimizes_memory, capacities)
            eager_options = options
            if not self._minimizes_memory:
                for program in self.programs:
                    for key, capacity in program.host_capacities.items():
                        capacities[key] = max(capacity, capacities.get(key, 0))
                eager_options = options._replace(
                    initial_capacity=initial_capacity, starts_at_bound=True
                )
            program = trace(call, eager_options)
            # Each speculated capacity that starts large may save a compilation.
            sites = (
                program.sites
                if initial_capacity
                else program.speculated_lengths.values()
            )
            saved_count = sum(
                _is_grown(program.assumptions[site]) and site not in self.assumptions
                for site in set(sites).intersection(program.sites)
            )
            cost = program.cost
            if saved_count and cost.run_seconds > saved_count * cost.compile_seconds:
                # With such a benefit, an exact program replaces this one before it runs.
                if not cost.benefits_from_specialization:
                    small = trace(call, options)
                    min_gain = thresholds.MIN_SMALL_START_GAIN
                    if min_gain * small.cost.run_seconds <= cost.run_seconds:
                        program = small
            return self._add_program(program, call)

    def _add_program(self, program: CompiledProgram, call: CallState) -> ProgramChoice:
        program.last_use = next(_use_counter)
        self.programs = [program, *self.programs]
        self._update_assumptions(dict(program.assumptions))
        sizes = program.check_guards(call.values)
        assert sizes is not None
        return program, sizes

    def _promote_program(self, program: CompiledProgram) -> None:
        """Make `program` the first candidate, and remove any other exact candidate."""
        old = self._candidates
        others = [p for p in old if p is not program and p not in self._exact_keys]
        if self._candidates is old:
            self._candidates = [program, *others]

    def _update_assumptions(self, changes: Assumptions) -> None:
        """Merge `changes` into `assumptions`, and recompute the candidates."""
        with self._lock:
            current = self.assumptions = self.assumptions | changes
            candidates, exact = [], dict[_ExactKey, list[CompiledProgram]]()
            for program in self.programs:
                if program.assumptions.items() <= current.items():
                    if key := self._exact_keys.get(program):
                        exact.setdefault(key, []).append(program)
                    else:
                        candidates.append(program)
            candidates.sort(key=_rank_program)
            self._candidates, self._exact_candidates = candidates, exact

    def evict_programs(self, evicted: set[CompiledProgram]) -> None:
        """Remove the programs in `evicted`, and the exact ones that are keyed on them."""
        with self._lock:
            keys = self._exact_keys.items()
            evicted = evicted | {p for p, (padded, _) in keys if padded in evicted}
            self.programs = [p for p in self.programs if p not in evicted]
            self._exact_keys = {p: key for p, key in keys if p not in evicted}
            self._update_assumptions({})

    def minimize_memory(self) -> bool:
        """Give up extra capacity and batched loops, and return whether anything changed."""
        with self._lock:
            grown = [site for site, x in self.assumptions.items() if _is_grown(x)]
            padded = {program for program in self.programs if program.host_capacities}
            was_minimized, self._minimizes_memory = self._minimizes_memory, True
            self.evict_programs(padded if was_minimized else set(self.programs))
            self._update_assumptions(dict.fromkeys(grown, SpeculatedCapacity()))
        return bool(grown or padded) or not was_minimized

    def accept_run(
        self, program: CompiledProgram, status: RunStatus, corrections: Assumptions
    ) -> bool:
        """Apply the feedback in `status`, and return whether that run of `program` is valid.

        Parameters
        ----------
        corrections
            The assumptions that this call has corrected so far, which other threads must not
            revert. It is updated in place.
        """
        assumptions = program.assumptions
        changes = {
            site: updated
            for site, value in status.feedback.items()
            if (updated := assumptions[site].apply_feedback(value)) != assumptions[site]
        }
        if status.needs_rerun:
            if not changes:
                sizes = list(status.feedback.values())
                raise ValueError(f"A run-time size is out of range: got {sizes}")
            corrections |= changes
            self._prepare_rerun(program, changes, corrections)
            return False
        if program.site_policy is not None:
            changes |= _tighten_capacities(program, status.feedback)
        if changes:
            self._update_assumptions(changes)
        return True

    def _prepare_rerun(
        self, program: CompiledProgram, changes: Assumptions, corrections: Assumptions
    ) -> None:
        """Apply `corrections`, of which `changes` come from the last run of `program`."""
        with self._lock:
            self._update_assumptions(corrections)
            sizes = [
                x.size for x in changes.values() if isinstance(x, SpeculatedCapacity)
            ]
            if not sizes or self._candidates:
                return
            # A length that one of these capacities bounded may now grow too. Discovering that
            # one overflow at a time would compile a program for each length in a chain.
            self._initial_capacity = max(sizes)
            self.assumptions = {
                site: assumption
                for site, assumption in self.assumptions.items()
                if site in corrections
                or not isinstance(assumption, SpeculatedCapacity)
                or assumption.size < program.site_bounds.get(site, inf)
            }


def _is_grown(x: Assumption) -> bool:
    return isinstance(x, SpeculatedCapacity) and x != SpeculatedCapacity()


def _rank_program(program: CompiledProgram) -> tuple[float, int]:
    """Return a sort key: programs that cannot be tightened first, and then the fastest."""
    if program.policy is None:
        return 0, -program.last_use
    return program.cost.run_seconds, sum(program.policy.capacities)


def _tighten_capacities(
    program: CompiledProgram, feedback: dict[Site, int]
) -> Assumptions:
    """Record a run in `program.site_policy`, and return any tighter capacities that are due."""
    assert program.site_policy is not None
    lengths = {site: max(feedback.get(site, 0), 0) for site in program.padded_sites}
    tightening = program.site_policy.record_call(tuple(lengths.values()))
    if tightening is None:
        return {}
    return {
        site: SpeculatedCapacity(length, is_full=True)
        if tightening is Tightening.EXACT and site in program.site_bounds
        else SpeculatedCapacity(speculation.round_capacity(length))
        for site, length in lengths.items()
        if site in feedback
    }


def enforce_cache_limit(caches: dict[Hashable, ProgramCache]) -> None:
    """Evict the least recently used programs beyond `MAX_CACHE_BYTES`, but keep at least one."""
    programs = [p for cache in list(caches.values()) for p in cache.programs]
    programs.sort(key=attrgetter("last_use"), reverse=True)
    total_bytes, evicted = 0, set()
    for k, program in enumerate(programs):
        total_bytes += program.footprint
        if total_bytes > thresholds.MAX_CACHE_BYTES and k:
            evicted.add(program)
    for cache in list(caches.values()):
        if not evicted.isdisjoint(cache.programs):
            cache.evict_programs(evicted)
