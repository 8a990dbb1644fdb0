"""Tracing of a graph for one call, which gives a `CompiledProgram`."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr

from pytensor.bounds import Size, is_host_computable
from pytensor.bounds.compiling import compile_guarded_function
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.arrays import Array, PyTree
from pytensor.link.jax.core.errors import format_location
from pytensor.link.jax.core.packed_list import PackedList
from pytensor.link.jax.core.padded import Padded, Value, resize_array
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.core.settings import call_with_caller_settings, use_rule_settings
from pytensor.link.jax.core.sparse_matrix import SparseMatrix
from pytensor.link.jax.core.speculation import Site
from pytensor.link.jax.core.subtraces import replay_jaxpr, trace_jaxpr
from pytensor.link.jax.core.trace_info import TraceInfo
from pytensor.link.jax.cost_model import runtime as thresholds
from pytensor.link.jax.cost_model.loops import MIN_ORDERED_ARRAY_SIZE
from pytensor.link.jax.interpreter.graph_walk import Interpreter, coerce_value
from pytensor.link.jax.jaxpr_passes.access_ordering import order_accesses
from pytensor.link.jax.jaxpr_passes.dataflow import filter_variables, walk_equations
from pytensor.link.jax.lowering.exact_shape import call_at_exact_shape
from pytensor.link.jax.lowering.host_callback.callback import is_foreign_callback
from pytensor.link.jax.lowering.host_callback.evaluations import UNRECORDED
from pytensor.link.jax.runtime import donation, guards
from pytensor.link.jax.runtime.arguments import CallState, InputHandler
from pytensor.link.jax.runtime.donation import ArrayFunction, Compiler, Executable
from pytensor.link.jax.runtime.guards import CallPlanner, TraceOptions, make_evaluator
from pytensor.link.jax.runtime.memory import get_memory_limit
from pytensor.link.jax.runtime.placement import get_local_device, get_partitioning
from pytensor.link.jax.runtime.program import CompiledProgram, OutputSpec
from pytensor.link.jax.runtime.recompilation_policy import (
    ProgramCost,
    RecompilationPolicy,
)
from pytensor.link.jax.standalone.function import JAXGraph
from pytensor.tensor.random.type import RandomType


class FunctionSpec(NamedTuple):
    """The graph and metadata from which every program of a function is traced.

    Attributes
    ----------
    converted
        The result of the linker's `fgraph_convert`.
    compiler
        The linker's `jit_compile`, if a subclass overrides it.
    updates
        Maps the output index of each update to its input index.
    device_updates
        The `updates` that stay on the device.
    donatable_updates
        The `device_updates` whose input's buffer is not also passed as another input.
    """

    fgraph: FunctionGraph
    converted: ArrayFunction
    compiler: Compiler | None
    handlers: Sequence[InputHandler]
    updates: dict[int, int]
    device_updates: dict[int, int]
    donatable_updates: dict[int, int]


def trace_program(
    spec: FunctionSpec, call: CallState, options: TraceOptions
) -> CompiledProgram:
    """Return the program of `spec` for the calls that pass the same guards as `call`."""
    for may_speculate in (True, False):
        planner = _make_planner(call, options, may_speculate)
        tracer = _GraphTracer(spec, call, planner)
        jaxpr, shapes = tracer.build_jaxpr()
        equations = list(walk_equations(jaxpr.eqns))
        has_foreign_callbacks = any(map(is_foreign_callback, equations))
        # A failed speculation would pass wrong values to such callbacks, and then repeat them.
        if not (has_foreign_callbacks and planner.speculated_sites):
            break
    if exact_axes := planner.exact_axes.items():
        raise guards.ExactAxesRequired(
            {a: f"{format_location(p)} needs its exact shape" for a, p in exact_axes}
        )

    # XLA names the module after this function.
    def jax_funcified_fgraph(*arguments: PyTree) -> list[PyTree]:
        ordered = order_accesses(jaxpr, MIN_ORDERED_ARRAY_SIZE)
        return replay_jaxpr(ordered, shapes, *arguments)

    executable = tracer.make_executable(jaxpr, shapes, jax_funcified_fgraph)
    capacities = tuple(capacity for _, capacity in planner.padded_lengths.values())
    scalars = [symbol.as_expr() for symbol in planner.specializable_inputs]
    padded = {s: n for s, n in planner.padded_sites.items() if s in tracer.sites and n}
    lengths = *capacities, *map(make_evaluator(call.values), scalars), *padded.values()
    cost = _estimate_cost(jaxpr, planner, call, lengths)
    min_calls = thresholds.MIN_CALLS_BEFORE_RECOMPILE
    site_policy = RecompilationPolicy(cost, tuple(padded.values()), min_calls)
    host_sizes = [*tracer.host_sizes, *planner.padded_lengths, *scalars]
    return CompiledProgram(
        jaxpr=jaxpr,
        replay=jax_funcified_fgraph,
        executable=executable,
        check_guards=compile_guarded_function(planner.guards, host_sizes),
        guards=planner.guards,
        assumptions=planner.assumptions,
        sites=tracer.sites,
        speculated_lengths=planner.speculated_lengths,
        site_bounds=planner.site_bounds,
        checks=planner.checks,
        output_specs=tracer.output_specs,
        has_plain_outputs=not any(
            output.size_indices or isinstance(spec.fgraph.outputs[k].type, RandomType)
            for k, output in enumerate(tracer.output_specs)
            if k not in spec.updates
        ),
        can_fail=tracer.can_fail,
        trace_info=tracer.trace_info,
        cost=cost,
        host_capacities=dict(planner.padded_lengths.values()),
        specializable_inputs={s.read for s in planner.specializable_inputs if s.read},
        host_size_count=len(tracer.host_sizes),
        policy=RecompilationPolicy(cost, capacities) if capacities or scalars else None,
        padded_sites=list(padded),
        site_policy=site_policy if padded else None,
        footprint=_estimate_footprint(jaxpr, len(equations)),
        takes_call_id=tracer.takes_call_id,
        has_foreign_callbacks=has_foreign_callbacks,
    )


def _make_planner(
    call: CallState, options: TraceOptions, may_speculate: bool
) -> CallPlanner:
    device = get_local_device(call.placement)
    shardings = filter(None, map(get_partitioning, jax.tree.leaves(call.arguments)))
    with jax.default_device(device):
        return CallPlanner(
            call.values,
            options,
            call.axis_groups,
            memory_limit=get_memory_limit(device),
            shard_count=max((x.num_devices for x in shardings), default=1),
            may_speculate=may_speculate,
        )


def _estimate_cost(
    jaxpr: Jaxpr, planner: CallPlanner, call: CallState, lengths: Sequence[int]
) -> ProgramCost:
    """Estimate the cost, with the largest of `lengths` or of the axes as any unknown trip count."""
    costs = planner.target.costs
    trip_count = max([1, *lengths, *planner.axis_capacities.values()])
    cost = ProgramCost.from_jaxpr(jaxpr, trip_count, costs)
    # Padding an input takes a pass over it, however little of it the program reads.
    padded_inputs = {axis.input_index for axis in call.axis_groups}
    padding_work = sum(call.values[k].data.size for k in padded_inputs)
    return cost._replace(
        run_seconds=cost.run_seconds + padding_work / costs.work_per_second,
        benefits_from_specialization=planner.benefits_from_specialization,
    )


def _estimate_footprint(jaxpr: Jaxpr, equation_count: int) -> int:
    """Estimate the bytes that `jaxpr` occupies once it is compiled."""
    constant_bytes = sum(getattr(value, "nbytes", 0) for value in jaxpr.consts)
    code_bytes = thresholds.PROGRAM_BYTES + equation_count * thresholds.EQUATION_BYTES
    return code_bytes + thresholds.CONSTANT_COPIES * constant_bytes


class _GraphTracer:
    """Traces the graph of `spec` once, and records what the runtime needs about its outputs."""

    # `build_jaxpr` sets these, and `CompiledProgram` describes them.
    trace_info: TraceInfo
    sites: list[Site]
    can_fail: bool
    takes_call_id: bool

    def __init__(self, spec: FunctionSpec, call: CallState, planner: CallPlanner):
        self._spec, self._call, self._planner = spec, call, planner
        self._arguments = [*call.arguments[: len(spec.handlers)], UNRECORDED]
        self.output_specs: list[OutputSpec] = []
        #: The output lengths that the host computes, and those in the status vector.
        self.host_sizes: list[Size] = []
        self._device_sizes: list[Array | int] = []
        #: The updates that may reuse their input's buffer; see `build_executable`.
        self._aliases: dict[int, int] = {}

    def build_jaxpr(self) -> tuple[Jaxpr, list[PyTree]]:
        """Return the jaxpr and the shapes of its results. An unused call ID is removed."""
        settings = self._call.settings
        axes = settings.mesh.explicit_axes if settings.mesh is not None else ()
        with use_rule_settings(axes, runs_lowerings_eagerly=settings.disable_jit):
            jaxpr, shapes = trace_jaxpr(self._trace_graph, *self._arguments)
        operands = filter_variables(v for e in jaxpr.eqns for v in e.invars)
        self.takes_call_id = jaxpr.invars[-1] in operands
        if not self.takes_call_id:
            self._arguments.pop()
            jaxpr = jaxpr.replace(invars=jaxpr.invars[:-1])
        return jaxpr, shapes

    def make_executable(
        self, jaxpr: Jaxpr, shapes: list[PyTree], replay: ArrayFunction
    ) -> Executable:
        if (compiler := self._spec.compiler) is not None:
            takes_id = self.takes_call_id
            return donation.build_custom_executable(compiler, replay, shapes, takes_id)
        may_donate = self._spec.updates and not self._call.settings.checks_values
        aliases = self._aliases if may_donate else None
        args, limit = self._arguments, self._planner.memory_limit
        return donation.build_executable(jaxpr, replay, shapes, args, aliases, limit)

    def _trace_graph(self, *arguments: PyTree) -> list[PyTree]:
        """Return the graph's outputs as arrays, followed by the status vector or None."""
        fgraph, converted = self._spec.fgraph, self._spec.converted
        is_interpreted = isinstance(converted, JAXGraph) and converted.fgraph is fgraph
        interpreter = converted.interpreter if is_interpreted else Interpreter()  # type: ignore[attr-defined]
        scope = Scope(interpreter, self._planner)
        scope.call_id = arguments[-1]
        values: dict[Variable, Value] = {}
        for handler, argument in zip(self._spec.handlers, arguments[:-1], strict=True):
            values |= handler.bind_variables(scope, self._call, argument)
        inputs = [values[variable] for variable in fgraph.inputs]

        def compute_outputs() -> list[Value]:
            if is_interpreted:
                outputs = interpreter.compute_outputs(scope, fgraph, values)
            else:
                function = partial(call_with_caller_settings, converted)
                outputs = call_at_exact_shape(scope, function, inputs)
            for k in self._spec.device_updates:
                outputs[k] = coerce_value(scope, fgraph.outputs[k], outputs[k])
            return outputs

        outputs = scope.try_trace(compute_outputs)
        if scope.error is not None and not scope.status_builder.required_capacities:
            raise scope.error
        status = scope.status_builder.build_status()
        status = status.apply_speculation_failures(self._planner.speculated_sites)
        self.trace_info, self.sites = scope.trace_info, list(status.required_capacities)
        self.can_fail = bool(jax.tree.leaves(status))

        # If tracing failed under an assumption, there are no outputs, and the status vector
        # tells whether the assumption was wrong.
        arrays = [
            self._flatten_output(scope, k, value, inputs)
            for k, value in enumerate(outputs or ())
        ]
        if not (self.can_fail or self._device_sizes):
            return [*arrays, None]
        code = 0 if status.code is None else status.code
        vector = [code, *status.required_capacities.values(), *self._device_sizes]
        return [*arrays, jnp.stack(vector).astype(int)]

    def _flatten_output(
        self, scope: Scope, k: int, value: Value, inputs: list[Value]
    ) -> PyTree:
        """Return the arrays for the `value` of output `k`, and record its `OutputSpec`."""

        def add_size(size: Size) -> int:
            """Return the index of `size` for `OutputSpec.size_indices`."""
            if is_host_computable(size):
                self.host_sizes.append(size)
                return len(self.host_sizes) - 1
            self._device_sizes.insert(0, scope.value(size))
            return -len(self._device_sizes)

        input_index = self._spec.device_updates.get(k)
        old = None if input_index is None else inputs[input_index]
        data, output = value, OutputSpec(None, {})
        if isinstance(value, Padded):
            # A length that an update changes is padded, or each would compile a program.
            changed_axes = [
                axis
                for axis, n in enumerate(value.lengths)
                if old and n != old.lengths[axis] and not (isinstance(n, int) and n < 2)
            ]
            capacities = list(value.capacities)
            for axis in changed_axes:
                length, n = value.lengths[axis], capacities[axis]
                capacities[axis] = self._planner.choose_stored_capacity(length, n)
            data = resize_array(value.data, capacities)
            axes = sorted({*value.padded_axes, *changed_axes})
            indices = {axis: add_size(value.lengths[axis]) for axis in axes}
            output = OutputSpec(data.shape, indices)
        elif isinstance(value, PackedList):
            indices, layout = {0: add_size(value.length)}, value.layout
            output = OutputSpec(None, indices, layout, _is_packed_like(value, old))
            data = [value.flat, *(column.data for column in value.columns)]
        elif isinstance(value, SparseMatrix):
            sizes = *value.data.lengths, *value.lengths
            format = self._spec.fgraph.outputs[k].type.format
            output = OutputSpec(None, dict(enumerate(map(add_size, sizes))), format)
            data = value.arrays
        self.output_specs.append(output)

        # Each output gets its own buffer, so that no later call donates a returned array.
        data = jax.tree.map(jnp.copy, data)
        if input_index is not None and _can_reuse_buffer(old, value):
            if k in self._spec.donatable_updates:
                self._aliases[k] = input_index
            if sharding := get_partitioning(self._call.arguments[input_index]):
                data = lax.with_sharding_constraint(data, sharding)
        return data


def _is_packed_like(new: PackedList, old: PackedList | None) -> bool:
    return old is not None and (
        (old.layout, old.flat.shape, old.offsets.capacities)
        == (new.layout, new.flat.shape, new.offsets.capacities)
    )


def _can_reuse_buffer(old: Value, new: Value) -> bool:
    return (
        isinstance(old, Padded)
        and isinstance(new, Padded)
        and not (old.padded_axes or new.padded_axes)
        and (old.capacities, old.dtype) == (new.capacities, new.dtype)
    )
