"""Execution of one call: padding of inputs, selection of a program, and reruns.

Nothing here stores an update, so a failed attempt can be repeated with another program.
"""

from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np
from jax.sharding import Sharding

from pytensor.bounds import Size, is_host_computable
from pytensor.link.jax.cost_model.runtime import MAX_EMPTY_CACHES
from pytensor.link.jax.lowering.host_callback import evaluations
from pytensor.link.jax.lowering.host_callback.evaluations import EvaluationLog
from pytensor.link.jax.runtime import guards, program_cache
from pytensor.link.jax.runtime.arguments import CallState
from pytensor.link.jax.runtime.guards import TraceOptions
from pytensor.link.jax.runtime.memory import convert_to_memory_error, is_out_of_memory
from pytensor.link.jax.runtime.outputs import RunResult
from pytensor.link.jax.runtime.placement import choose_placement, get_partitioning
from pytensor.link.jax.runtime.program import CompiledProgram
from pytensor.link.jax.runtime.program_cache import Assumptions, ProgramCache
from pytensor.link.jax.runtime.settings import Settings
from pytensor.link.jax.runtime.shapes import InputPadding, ShapeHistory
from pytensor.link.jax.runtime.tracing import FunctionSpec, trace_program
from pytensor.link.jax.runtime.values import DeviceTensor, InputValue, JAXValue


#: The program for a call, the call's state, and the run-time lengths that are known.
type DryRunResult = tuple[CompiledProgram, CallState, dict[Size, int]]


class ProgramRunner:
    """Holds the programs of the function `spec`, and runs the right one for each call.

    Attributes
    ----------
    caches
        The programs of each signature.
    was_exact
        Whether the last call had no dynamic axis, which predicts that the next has none.
    """

    def __init__(self, spec: FunctionSpec, shape_history: ShapeHistory):
        self._spec, self._handlers = spec, spec.handlers
        self._history, self.was_exact = shape_history, False
        self.caches: dict[Hashable, ProgramCache] = {}

    def prepare_call(
        self, call: CallState, padding: InputPadding | None = None
    ) -> Hashable:
        """Set the placement and the arguments of `call`, and return its signature."""
        values, settings = call.values, call.settings
        for value in values:
            if getattr(value, "committed", False) and settings.mesh is None:
                call.placement = choose_placement(_list_committed_arrays(values))
                break
        arguments, signature, placement = [], [settings.program_key], call.placement
        if padding is not None:
            call.axis_groups = padding.groups
            signature.append(padding.key)
            for k, by_axis in padding.by_input.items():
                values[k] = self._handlers[k].pad_value(values[k], by_axis, placement)  # type: ignore[attr-defined]
        for handler in self._handlers:
            argument, key = handler.make_argument(call)
            arguments.append(argument)
            signature.append(key)
        call.arguments = arguments
        if placement is not None and isinstance(placement, Sharding):
            signature += [placement, *map(get_partitioning, jax.tree.leaves(arguments))]
        return tuple(signature)

    def _get_cache(self, signature: Hashable) -> ProgramCache:
        """Return the cache of `signature`, which is created if necessary."""
        if (cache := self.caches.get(signature)) is None:
            for key, other in list(self.caches.items())[:-MAX_EMPTY_CACHES]:
                if not other.programs:
                    self.caches.pop(key, None)
            previous = [None, *self.caches.values()][-1]
            cache = self.caches.setdefault(signature, ProgramCache(previous))
        return cache

    def call_with_padding[T: (RunResult, DryRunResult)](
        self,
        values: list[InputValue],
        settings: Settings,
        log: EvaluationLog,
        function: Callable[..., T],
        *args: object,
    ) -> tuple[CallState, T]:
        """Return a call with the input `values`, and ``function(call, cache, *args)``.

        The inputs are padded as the `ShapeHistory` decides. If that attempt fails, the
        result or error at exact shapes takes precedence.
        """
        history, failure = self._history, None
        lengths = history.get_lengths(values)
        while failure is None and (padding := history.choose_padding(lengths)):
            call = CallState([*values], settings, log)
            try:
                cache = self._get_cache(self.prepare_call(call, padding))
                if padding.policy is None:
                    # The overhead of this one call may already justify an exact program.
                    program, _ = cache.select_program(call, self._trace_program)
                    padding.update_policy(program.cost)
                    continue
                result = function(call, cache, *args)
                padding.update_policy(result[0].cost)
                self.was_exact = False
                return call, result
            except guards.ExactAxesRequired as error:
                history.disable_padding(error.reasons)
            except Exception as error:
                if not log.can_rerun:
                    raise
                reason = f"with padding, {type(error).__name__}: {error}"
                failure = dict.fromkeys(padding.groups, reason)
                is_memory_error = isinstance(error, MemoryError)
                history.discard_padding(padding)

        call = CallState([*values], settings, log)
        if history.is_specialized(lengths):
            for k, value in enumerate(values):
                is_padded = type(value) is DeviceTensor and value.padded_axes
                if is_padded and self._handlers[k].is_updated:
                    call.values[k] = value.remove_padding()
        result = function(call, self._get_cache(self.prepare_call(call)), *args)
        if failure is not None and is_memory_error:
            history.specialize_shapes(lengths)
        elif failure is not None:
            history.disable_padding(failure)
        self.was_exact = True
        return call, result

    def run_program(
        self, call: CallState, cache: ProgramCache, must_finish: bool
    ) -> RunResult:
        """Run the `compute` part of programs of `cache`, until the assumptions of one hold.

        If `must_finish`, wait for the run, so that any error is raised here.
        """
        corrections: Assumptions = {}
        may_retry, log = True, call.evaluations
        while True:
            has_foreign_callbacks = False
            try:
                program, sizes = cache.select_program(call, self._trace_program)
                if (compute := program.executable.compute) is None:
                    return program, [None] * len(program.output_specs), sizes
                if program.takes_call_id or log.call_id:
                    self._start_logged_run(call, program)
                has_foreign_callbacks = program.has_foreign_callbacks
                outputs = compute(*call.arguments)
                vector = outputs.pop()
                if vector is None:
                    if must_finish or call.must_wait:
                        jax.block_until_ready(outputs)
                    return program, outputs, sizes
                status = program.decode_status(np.asarray(vector).tolist())
                if call.must_wait and self._spec.compiler:
                    jax.block_until_ready(outputs)
                if cache.accept_run(program, status, corrections):
                    return program, outputs, (*sizes, *status.lengths)
            except Exception as error:
                has_type = isinstance(error, MemoryError | jax.errors.JaxRuntimeError)
                if not (has_type and is_out_of_memory(error)):
                    log.can_rerun &= not has_foreign_callbacks
                    raise
                # The cause may be capacity that only other calls required.
                if not (cache.minimize_memory() and may_retry and log.can_rerun):
                    raise convert_to_memory_error(error) from error.__cause__
                corrections, may_retry = {}, False

    def _start_logged_run(self, call: CallState, program: CompiledProgram) -> None:
        """Rewind the log of `call`, and append its ID to the arguments if `program` takes it."""
        del call.arguments[len(self._handlers) :]
        if program.takes_call_id:
            call_id = call.evaluations.start_run(
                may_spill=bool(program.sites or self._spec.compiler),
                may_restart=bool(self._spec.updates),
            )
            call.arguments.append(call_id)

    def resolve_program(self, call: CallState, cache: ProgramCache) -> DryRunResult:
        """Find the program whose assumptions hold for `call`, by computing only its status.

        A program that may have side effects is not run, and keeps its current assumptions.
        """
        corrections: Assumptions = {}
        while True:
            program, _ = cache.select_program(call, self._trace_program)
            if program.takes_call_id:
                call.arguments.append(evaluations.UNRECORDED)
            has_effects = program.takes_call_id or program.has_foreign_callbacks
            if has_effects or not program.sites:
                feedback = {}
                break
            compute_status = jax.jit(lambda *a, replay=program.replay: replay(*a)[-1])
            status = program.decode_status(compute_status(*call.arguments).tolist())
            feedback = status.feedback
            if cache.accept_run(program, status, corrections):
                break
        speculated = program.speculated_lengths.items()
        lengths = {n: feedback[site] for n, site in speculated if site in feedback}
        evaluate = guards.make_evaluator(call.values)
        for request in program.trace_info.requests:
            if is_host_computable(request.length):
                lengths[request.length] = evaluate(request.length)
        return program, call, lengths

    def _trace_program(self, call: CallState, options: TraceOptions) -> CompiledProgram:
        program = trace_program(self._spec, call, options)
        program_cache.enforce_cache_limit(self.caches)
        return program


def _list_committed_arrays(values: Sequence[InputValue]) -> list[jax.Array]:
    committed = (x for x in values if getattr(x, "committed", False))
    trees = [x.data if isinstance(x, JAXValue) else x for x in committed]
    return jax.tree.leaves(trees)
