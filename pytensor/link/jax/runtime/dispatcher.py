"""The thunk that a JAX-mode `Function` calls, which handles settings and shared values."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import cast

import jax
import numpy as np

from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.link import ownership
from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.dispatch.basic import jax_typify
from pytensor.link.jax.interpreter.graph_walk import is_tensor
from pytensor.link.jax.lowering.host_callback.evaluations import EvaluationLog
from pytensor.link.jax.runtime import arguments
from pytensor.link.jax.runtime.arguments import CallState, InputHandler
from pytensor.link.jax.runtime.donation import ArrayFunction, Compiler
from pytensor.link.jax.runtime.execution import DryRunResult, ProgramRunner
from pytensor.link.jax.runtime.fast_path import generate_fast_path, supports_fast_path
from pytensor.link.jax.runtime.host_slices import enable_host_slicing
from pytensor.link.jax.runtime.outputs import OutputHandler
from pytensor.link.jax.runtime.placement import get_explicit_mesh, restore_mesh
from pytensor.link.jax.runtime.program import CompiledProgram, FastPath
from pytensor.link.jax.runtime.settings import (
    Settings,
    apply_transfer_guard,
    get_settings,
    is_tracing,
    override_settings,
)
from pytensor.link.jax.runtime.shapes import ShapeHistory
from pytensor.link.jax.runtime.tensor_arguments import TensorHandler
from pytensor.link.jax.runtime.tracing import FunctionSpec
from pytensor.link.jax.runtime.values import InputValue
from pytensor.link.locks import Lock
from pytensor.link.ownership import begin_write, call_with_locks, call_with_snapshot
from pytensor.link.residency import Cell, copy_to_host
from pytensor.sparse.type import SparseTensorType
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type import DenseTensorType
from pytensor.tensor.type_other import SliceType
from pytensor.typed_list.type import TypedListType


class Runtime:
    """Runs `fgraph` on the values in the cells `inputs`, and stores its updates in them.

    `FunctionSpec` describes `converted` and `compiler`.

    Attributes
    ----------
    cells_lock
        Held by a caller that passes arguments through `inputs`.
    fast_path
        Runs the last call's program on new arguments, or returns None if they do not fit it.
    """

    lazy = False
    need_update_inputs = False
    takes_device_values = True

    jit_fn: ArrayFunction

    def __init__(
        self,
        fgraph: FunctionGraph,
        inputs: list[Cell],
        outputs: list[Cell],
        converted: ArrayFunction,
        compiler: Compiler | None,
    ):
        self.fgraph, self.inputs, self.outputs = fgraph, inputs, outputs
        self.cells_lock = Lock()
        self.fast_path: FastPath | None = None

        # Upstream annotates this with variables, but it maps output to input indices.
        updates = cast(dict[int, int], fgraph.update_mapping or {})
        updated_ids = {id(inputs[index]) for index in updates.values()}
        handlers = [
            _get_handler_type(x)(x, k, is_updated=id(inputs[k]) in updated_ids)
            for k, x in enumerate(fgraph.inputs)
        ]
        owners = {
            k: ownership.get_owner(cell, is_used_by_jax=True)
            for k, (handler, cell) in enumerate(zip(handlers, inputs, strict=True))
            if handler.is_shared or handler.is_updated or cell[0] is not None
        }
        self._owners, self._owners_by_input = list(owners.values()), owners
        updated_owners = [owners[i] for i in updates.values()]
        self._updated_owners = ownership.sort_owners(updated_owners)
        self._explicit_inputs = [k for k in range(len(inputs)) if k not in owners]
        #: The index of each input in the arguments followed by the owners' values.
        order = np.argsort([*self._explicit_inputs, *owners]).tolist()
        self._input_order = None if order == sorted(order) else order

        on_device = {
            k: i
            for k, i in updates.items()
            if handlers[i].is_shared and type(handlers[i]) is not InputHandler
        }
        uses = Counter(map(id, inputs))
        donatable = {k: i for k, i in on_device.items() if uses[id(inputs[i])] == 1}
        handlers = enable_host_slicing(fgraph, handlers)
        self._spec = FunctionSpec(
            fgraph, converted, compiler, handlers, updates, on_device, donatable
        )
        self._output_handler = OutputHandler(self._spec, owners)
        # Another library's compiler or conversion expects inputs without padding.
        self.shape_history = ShapeHistory(handlers if compiler is None else ())
        self._runner = ProgramRunner(self._spec, self.shape_history)
        self.program_caches = self._runner.caches
        self._allows_fast_path = (
            compiler is None
            and len(donatable) == len(updates)
            and all(handlers[k].is_shared for k in owners)
        )

    def has_leading_arguments(self, count: int) -> bool:
        """Return whether `run_graph` takes the values of exactly the first `count` inputs."""
        return self._explicit_inputs == list(range(count))

    def __call__(self) -> None:
        """Run the graph, and write its outputs to the cells that `Function` and `Scan` read."""
        outputs = self.run_graph(self._read_arguments())
        for k, cell in enumerate(self.outputs):
            if k not in self._spec.device_updates:
                cell[0] = outputs[k]

    def _read_arguments(self) -> list[InputValue]:
        return [self.inputs[k][0] for k in self._explicit_inputs]

    def run_graph(self, args: Sequence[InputValue]) -> list[PyTree]:
        """Return the graph's outputs, given the values `args` of the inputs without an owner."""
        if is_tracing():
            leaves = jax.tree.leaves(list(args))
            is_traced = any(isinstance(x, jax.core.Tracer) for x in leaves)
            # Under `jax.jit`, even an operation on constants is traced. The caller's program
            # would then run many times, and the updates once.
            if self._updated_owners:
                is_traced |= isinstance(jax.lax.add(0, 0), jax.core.Tracer)
            if is_traced or jax.sharding.get_abstract_mesh().manual_axes:
                return self._run_in_caller_trace(args)
            with jax.core.eval_context():
                return self.run_graph(args)
        settings = get_settings()
        if not settings.needs_overrides:
            return self._run_with_locks(args, settings)
        if settings.has_transfer_guard:
            apply_transfer_guard(args)
        with override_settings(settings):
            return self._run_with_locks(args, settings)

    def _run_with_locks(
        self, args: Sequence[InputValue], settings: Settings
    ) -> list[PyTree]:
        log, run = EvaluationLog(), self._run_on_snapshot
        try:
            if updated := self._updated_owners:
                return call_with_locks(updated, self._run_update, args, settings, log)
            if self._owners:
                return call_with_snapshot(self._owners, run, args, settings, log, None)
            return run([], args, settings, log, None)
        finally:
            log.close()

    def _run_in_caller_trace(self, args: Sequence[InputValue]) -> list[PyTree]:
        """Inline the standalone lowering into the caller's trace."""
        if self._updated_owners:
            raise TypeError(
                "A function with updates cannot take traced arguments, or run while JAX "
                "traces a program. `pytensor.link.jax.functional.as_jax_function` "
                "returns a function that takes the shared values and returns the new ones."
            )

        def copy_inputs(snapshot: list[InputValue]) -> list[InputValue]:
            copies = [jax_typify(copy_to_host(x)) for x in snapshot]
            return self._merge_inputs(args, copies)

        return list(self.jit_fn(*call_with_snapshot(self._owners, copy_inputs)))

    def _run_update(
        self, args: Sequence[InputValue], settings: Settings, log: EvaluationLog
    ) -> list[PyTree]:
        """Run the graph and store its updates. The caller holds the locks of their owners."""
        owners, run = self._owners, self._run_on_snapshot
        while True:
            version = begin_write(self._output_handler.owners)
            outputs = call_with_snapshot(owners, run, args, settings, log, version)
            # A signal handler may have written meanwhile, which this call must not overwrite.
            if outputs is not None:
                return outputs
            log.require_equal_inputs()

    def _merge_inputs(
        self, args: Sequence[InputValue], snapshot: list[InputValue]
    ) -> list[InputValue]:
        """Return the values in `args` and `snapshot`, in the order of the graph's inputs."""
        values, order = [*args, *snapshot], self._input_order
        return values if order is None else [values[k] for k in order]

    def _run_on_snapshot(
        self,
        snapshot: list[InputValue],
        args: Sequence[InputValue],
        settings: Settings,
        log: EvaluationLog,
        version: ownership.Version | None,
    ) -> PyTree:
        """Return the list of outputs, or None if the `version` of the updates is stale."""
        runner, handler = self._runner, self._output_handler
        cache, must_finish = None, version is not None
        if runner.was_exact:
            call = CallState(self._merge_inputs(args, snapshot), settings, log)
            cache = runner.caches.get(runner.prepare_call(call))
        if cache is not None:
            result = runner.run_program(call, cache, must_finish)
        else:
            values = self._merge_inputs(args, snapshot)
            call, result = runner.call_with_padding(
                values, settings, log, runner.run_program, must_finish
            )

        if settings.debug_nans or settings.debug_infs:
            handler.check_finite(call, result)
        if version is not None:
            if not handler.store_updates(call, result, snapshot, version):
                return None
        program, outputs, _ = result
        self.fast_path = program.fast_path or self._add_fast_path(call, program)
        if not program.has_plain_outputs:
            handler.convert_outputs(call, result)
        if call.placement is not None:
            meshes = [settings.mesh, *map(get_explicit_mesh, args)]
            if mesh := next((m for m in meshes if m and m.explicit_axes), None):
                return [restore_mesh(output, mesh) for output in outputs]
        return outputs

    def _add_fast_path(
        self, call: CallState, program: CompiledProgram
    ) -> FastPath | None:
        """Set and return `program.fast_path`, if calls like `call` can have one."""
        inputs = self._spec.handlers
        if not (self._allows_fast_path and supports_fast_path(call, program, inputs)):
            return None
        owners, handler = self._owners_by_input, self._output_handler
        if not (updated := self._updated_owners):
            program.fast_path = generate_fast_path(call, program, owners)
        elif commit := handler.make_fast_commit(program, call):
            unlocked = generate_fast_path(call, program, owners, commit)
            run = handler.run_without_readers
            program.fast_path = partial(call_with_locks, updated, run, unlocked)
        return program.fast_path

    def dry_run(self) -> DryRunResult:
        """Select the program for the values in `inputs`, without updating a shared variable.

        Return it with the call, and with the run-time lengths that the host computes or that
        a run reports.
        """
        settings, runner = get_settings(), self._runner

        def resolve_program(snapshot: list[InputValue]) -> DryRunResult:
            values = self._merge_inputs(self._read_arguments(), snapshot)
            log, resolve = EvaluationLog(), runner.resolve_program
            return runner.call_with_padding(values, settings, log, resolve)[1]

        with override_settings(settings):
            return call_with_snapshot(self._owners, resolve_program)


def _get_handler_type(variable: Variable) -> type[InputHandler]:
    if is_tensor(variable):
        return TensorHandler
    match variable.type:
        case RandomType():
            return arguments.GeneratorHandler
        case SparseTensorType():
            return arguments.SparseHandler
        case SliceType():
            return arguments.SliceHandler
        case TypedListType(ttype=DenseTensorType()):
            return arguments.ListHandler
        case TypedListType():
            raise NotImplementedError(
                f"JAX mode takes lists of tensors only, not {variable.type}"
            )
    return InputHandler
