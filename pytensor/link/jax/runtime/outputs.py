"""Handling of a program's outputs: updates are stored, and the others are returned."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import jax
import numpy as np
from jax.sharding import Sharding
from scipy.sparse import issparse

from pytensor.link import ownership
from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.cost_model.runtime import COPIED_BYTES_PER_SECOND
from pytensor.link.jax.runtime.arguments import CallState
from pytensor.link.jax.runtime.interrupts import defer_signals
from pytensor.link.jax.runtime.program import CompiledProgram, FastPath
from pytensor.link.jax.runtime.tracing import FunctionSpec
from pytensor.link.jax.runtime.values import (
    DeviceGenerator,
    DeviceList,
    DeviceSparse,
    DeviceTensor,
    InputValue,
    JAXValue,
)
from pytensor.link.ownership import Version, snapshot_lock, snapshots, update_in_place
from pytensor.tensor.random.type import RandomType


# JAX dispatches this many first runs of a program in Python, where a signal handler can run.
# The second is the first whose arguments are the program's own results.
_COLD_RUN_COUNT = 2

#: A program that has run, its outputs, and the sizes that `OutputSpec.size_indices` index.
type RunResult = tuple[CompiledProgram, list[PyTree], Sequence[int]]
#: Runs a program on a list of arguments and stores its updates. It returns the outputs, or
#: None if the version is stale.
type CommitFunction = Callable[[Version, list[PyTree]], list[PyTree] | None]


class OutputHandler:
    """Converts and stores the outputs of the function `spec`.

    An update that is not in `spec.device_updates` is stored without conversion.

    Parameters
    ----------
    owners
        The owner of each stored input, by input index.
    """

    def __init__(self, spec: FunctionSpec, owners: dict[int, ownership.Owner]):
        fgraph, updates = spec.fgraph, spec.updates
        self._on_device = list(spec.device_updates)
        self._unconverted = [k for k in updates if k not in spec.device_updates]
        self.owners = [owners[updates[k]] for k in self._on_device + self._unconverted]
        self._returned = [k for k in range(len(fgraph.outputs)) if k not in updates]
        self._snapshot_indices = {index: k for k, index in enumerate(owners)}
        is_generator = [isinstance(v.type, RandomType) for v in fgraph.inputs]
        first_generator = is_generator.index(True) if any(is_generator) else None
        #: For each generator output, the index of the input whose NumPy state it continues.
        self._generators = {
            k: updates.get(k, first_generator)
            for k, v in enumerate(fgraph.outputs)
            if isinstance(v.type, RandomType)
        }

    def _wrap_output(self, call: CallState, result: RunResult, k: int) -> JAXValue:
        """Return output `k` of `result`, with its run-time lengths."""
        program, outputs, sizes = result
        capacities, indices, layout, is_canonical = program.output_specs[k]
        data = outputs[k]
        committed = call.placement is not None and isinstance(call.placement, Sharding)
        if capacities is not None:
            if not indices:
                return DeviceTensor(data, capacities, (), committed)
            shape = tuple(
                sizes[indices[axis]] if axis in indices else n
                for axis, n in enumerate(capacities)
            )
            return DeviceTensor(data, shape, tuple(indices), committed)
        if isinstance(layout, str):
            nnz, *lengths = (sizes[index] for index in indices.values())
            return DeviceSparse(data, layout, (*lengths,), nnz, committed)
        if layout is not None:
            return DeviceList(data, layout, sizes[indices[0]], committed, is_canonical)
        if (index := self._generators[k]) is None:
            return DeviceGenerator(data, np.random.PCG64(0).state, committed)
        return DeviceGenerator(data, call.values[index].template, committed)

    def convert_outputs(self, call: CallState, result: RunResult) -> None:
        """Replace the returned outputs in `result`: trim tensors, and move the rest to the host."""
        program, outputs, _ = result
        for k in self._returned:
            if program.output_specs[k].size_indices or k in self._generators:
                value = self._wrap_output(call, result, k)
                if isinstance(value, DeviceTensor):
                    outputs[k] = value.to_jax_array(call.placement)
                else:
                    outputs[k] = value.to_host()

    def check_finite(self, call: CallState, result: RunResult) -> None:
        """Apply `jax.debug_nans` and `jax.debug_infs` to the outputs, excluding their padding."""
        program, outputs, _ = result
        nans, infs = call.settings.debug_nans, call.settings.debug_infs
        for k, output in enumerate(outputs):
            if program.output_specs[k].size_indices:
                output = self._wrap_output(call, result, k).to_host()
                output = output.data if issparse(output) else output
            for array in map(np.asarray, jax.tree.leaves(output)):
                if (nans and np.isnan(array).any()) or (infs and np.isinf(array).any()):
                    _replay_with_checks(program, call)
                    raise FloatingPointError(f"invalid value in output {k}")

    def store_updates(
        self,
        call: CallState,
        result: RunResult,
        snapshot: list[InputValue],
        version: Version,
    ) -> bool:
        """Run any `commit` part, and store all updates atomically, even if interrupted.

        Return False, without any effect, if `version` is stale.
        """
        program, outputs, _ = result
        compute, commit, committed, donated, run_counts, _ = program.executable
        if commit is None:
            for k in self._on_device:
                if not isinstance(outputs[k], jax.Array):
                    outputs[k] = jax.device_put(outputs[k])
            values = self._collect_updates(call, result)
            return ownership.store_values(self.owners, version, values)

        arguments = call.arguments
        if compute is not None:
            arguments.append(outputs[committed[0]])
        for array in call.pending_arrays:
            array.block_until_ready()
        types = (*map(type, arguments),)
        lock: AbstractContextManager[object] = snapshot_lock
        assert run_counts is not None
        if run_counts[types] < _COLD_RUN_COUNT:
            run_counts[types] += 1
            # Readers block during an in-place update, so compile first.
            commit.lower(*arguments).compile()
            lock = _lock_without_signals()
        with lock:
            if len(snapshots) > 1:
                self._protect_readers(donated, arguments, snapshot)
            collect = partial(self._collect_updates, call, result)
            stored = update_in_place(self.owners, version, commit, arguments, collect)
        if call.must_wait:
            jax.block_until_ready(outputs)
        return stored is not None

    def make_fast_commit(
        self, program: CompiledProgram, call: CallState
    ) -> CommitFunction | None:
        """Specialize `store_updates` for calls like `call`, if one `commit` is all they need."""
        compute, commit, _, _, run_counts, _ = program.executable
        owners, specs = self.owners, program.output_specs
        if compute is not None or call.pending_arrays or not run_counts:
            return None
        # Waiting while holding `snapshot_lock` would block readers.
        if call.must_wait or any(spec.size_indices for spec in specs):
            return None
        if run_counts[*map(type, call.arguments)] < _COLD_RUN_COUNT:
            return None
        shapes = [(k, specs[k].capacities or ()) for k in self._on_device]

        def collect_updates(outputs: list[PyTree]) -> list[DeviceTensor]:
            return [DeviceTensor(outputs[k], shape) for k, shape in shapes]

        return lambda version, arguments: update_in_place(
            owners, version, commit, arguments, collect_updates
        )

    def run_without_readers(
        self, fast_path: FastPath, args: Sequence[InputValue]
    ) -> list[PyTree] | None:
        """Call `fast_path` unless a snapshot exists. The caller holds the locks of `owners`."""
        version = ownership.begin_write(self.owners)
        with snapshot_lock:
            return None if snapshots else fast_path(args, version)

    def _collect_updates(
        self, call: CallState, result: RunResult, committed: Sequence[PyTree] = ()
    ) -> list[InputValue]:
        """Put the `committed` outputs into `result`, and return the new values of `owners`."""
        program, outputs, _ = result
        for k, output in zip(program.executable.committed, committed):
            outputs[k] = output
        values = [self._wrap_output(call, result, k) for k in self._on_device]
        if self._unconverted:
            values += [outputs[k] for k in self._unconverted]
        return values

    def _protect_readers(
        self, donated: Sequence[int], arguments: list[PyTree], snapshot: list[object]
    ) -> None:
        """Wait for the readers of the `donated` arguments, or on timeout donate copies."""
        values = [snapshot[self._snapshot_indices[k]] for k in donated]
        timeout = sum(arguments[k].nbytes for k in donated) / COPIED_BYTES_PER_SECOND
        if not ownership.wait_for_readers(values, snapshot, timeout):
            for k in donated:
                copy = jax.device_put(arguments[k], may_alias=False)
                arguments[k] = copy.block_until_ready()


def _replay_with_checks(program: CompiledProgram, call: CallState) -> None:
    """Evaluate `program` eagerly, so that JAX names the equation with a non-finite result."""
    if program.takes_call_id:
        if not call.evaluations.can_rerun:
            return
        call.evaluations.rewind_records()
    settings = call.settings
    with jax.debug_nans(settings.debug_nans), jax.debug_infs(settings.debug_infs):
        # `program.replay` would turn these options off.
        jaxpr, arguments = program.jaxpr, jax.tree.leaves(call.arguments)
        jax.core.eval_jaxpr(jaxpr, jaxpr.consts, *arguments)


@contextmanager
def _lock_without_signals() -> Iterator[None]:
    with defer_signals(), snapshot_lock:
        yield
