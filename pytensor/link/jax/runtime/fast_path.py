"""A function generated for one program, which repeats a call with minimal Python overhead.

Most calls pass the same guards as the previous one. For a function of an integer and a shared
array, the generated code is in outline::

    def fast_path(args):
        if <a setting of JAX has changed>: return None
        v0, = args
        v1 = <the DeviceTensor of the shared array>
        if v1.shape != (60000, 784) or <a guard fails>: return None
        return compute(v0, v1.data)

After None, the dispatcher handles the call, and raises any error that the program has not
reported. A program with callbacks must not run twice, so once it has started, the generated
code raises any error itself.

The fast path takes no snapshot of the shared values. If an update on another thread has
donated one of their buffers, JAX refuses to start the program, and the result is None too.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter

import jax
import numpy as np
from jax.extend.core import find_top_trace

from pytensor.bounds.interval import INT64
from pytensor.link.jax.arrays import PyTree
from pytensor.link.jax.cost_model import runtime as thresholds
from pytensor.link.jax.lowering.host_callback.evaluations import UNRECORDED
from pytensor.link.jax.primitives.x64_call import NOT_TRACING
from pytensor.link.jax.runtime.arguments import CallState, InputHandler
from pytensor.link.jax.runtime.donation import ArrayFunction
from pytensor.link.jax.runtime.host_slices import SlicedTensorHandler
from pytensor.link.jax.runtime.jax_internals import trace_context
from pytensor.link.jax.runtime.memory import is_out_of_memory
from pytensor.link.jax.runtime.outputs import CommitFunction
from pytensor.link.jax.runtime.placement import device_put_like
from pytensor.link.jax.runtime.program import CompiledProgram, FastPath
from pytensor.link.jax.runtime.settings import DEBUG_OPTIONS, GUARD_OPTIONS
from pytensor.link.jax.runtime.tensor_arguments import TensorHandler
from pytensor.link.jax.runtime.values import DeviceTensor, InputValue
from pytensor.link.ownership import Owner, pending_updates


#: The globals of the generated code.
type _Namespace = dict[str, object]

_GLOBALS: _Namespace = {
    "DeviceTensor": DeviceTensor,
    "JaxRuntimeError": jax.errors.JaxRuntimeError,
    "NOT_TRACING": NOT_TRACING,
    "asarray": np.asarray,
    "block_until_ready": jax.block_until_ready,
    "device_put_like": device_put_like,
    "find_top_trace": find_top_trace,
    "get_content": itemgetter(0),
    "is_out_of_memory": is_out_of_memory,
    "ndarray": np.ndarray,
    "pending_updates": pending_updates,
    "trace_context": trace_context,
}
_RAISE_XLA_ERROR = (
    "except JaxRuntimeError as error:",
    "    if is_out_of_memory(error): raise MemoryError(str(error)) from None",
    "    raise",
)


def supports_fast_path(
    call: CallState, program: CompiledProgram, handlers: Sequence[InputHandler]
) -> bool:
    """Return whether a fast path can do all that `program` needs for calls like `call`."""
    specs, settings = program.output_specs, call.settings
    # A callback may use the shared values, which then need a snapshot.
    has_shared = any(handler.is_shared for handler in handlers)
    is_slow = program.cost.run_seconds > thresholds.MAX_PADDED_FAST_PATH_SECONDS
    return (
        all(spec.capacities is not None for spec in specs)
        and all(index >= 0 for spec in specs for index in spec.size_indices.values())
        and not program.sites
        and not (
            program.executable.is_external and (has_shared or program.jaxpr.effects)
        )
        and not (program.policy and is_slow)
        and call.placement is None
        and not (settings.checks_values or settings.disable_jit)
        and not (settings.has_transfer_guard and _has_internal_transfers(program))
        and all(map(_is_plain_input, handlers, call.values))
    )


def _has_internal_transfers(program: CompiledProgram) -> bool:
    """Return whether a run transfers the runtime's data, which no transfer guard may reject."""
    return program.can_fail or not program.has_plain_outputs


def _is_plain_input(handler: InputHandler, value: InputValue) -> bool:
    if type(handler) not in (TensorHandler, SlicedTensorHandler):
        return False
    if handler.is_shared:
        return type(value) is DeviceTensor and not value.padded_axes
    return type(value) is not DeviceTensor


def generate_fast_path(
    call: CallState,
    program: CompiledProgram,
    owners: Mapping[int, Owner],
    commit: CommitFunction | None = None,
) -> FastPath:
    """Return the fast path of `program` for calls like `call`; see `supports_fast_path`.

    Parameters
    ----------
    owners
        The owner of each shared value, by input index.
    commit
        If given, it runs the program. The fast path then takes the version to pass to it as a
        second parameter.
    """
    run = commit or program.executable.compute
    run = run if call.settings.enable_x64 else partial(_call_with_x64, run)
    namespace = _GLOBALS | {"check_guards": program.check_guards, "run": run}
    lines = [*_emit_settings_checks(call, program, namespace)]
    indices = range(len(call.values))
    lines.append(f"[{_format_variables(k for k in indices if k not in owners)}] = args")
    cells = namespace["cells"] = [owner.cell for owner in owners.values()]
    if len(owners) == 1:
        [namespace["cell"]] = cells
        lines.append(f"{_format_variables(owners)} = cell[0]")
    elif owners:
        # This is atomic, so the values are consistent with each other.
        lines.append(f"[{_format_variables(owners)}] = map(get_content, cells)")

    arguments = []
    for k, value in enumerate(call.values):
        namespace |= {f"owner{k}": owners.get(k), f"shape{k}": value.shape}
        if k in owners:
            lines += _emit_shared_checks(k, value)
            arguments.append(f"v{k}.data")
        elif isinstance(value, jax.Array):
            namespace |= {f"type{k}": type(value), f"aval{k}": value.aval}
            lines.append(f"if type(v{k}) is not type{k} or v{k}.committed: return")
            lines.append(f"if v{k}.aval != aval{k}: return")
            arguments.append(f"v{k}")
        else:
            namespace |= {f"type{k}": value.dtype.type, f"dtype{k}": value.dtype}
            lines += _emit_host_checks(k, value, type(call.arguments[k]))
            method = "copy" if value.nbytes <= thresholds.MAX_COPIED_BYTES else "view"
            arguments.append(f"v{k}.{method}()" if value.ndim else f"v{k}")
    if program.guards or program.policy or not program.has_plain_outputs:
        lines.append(f"sizes = check_guards([{_format_variables(indices)}])")
        lines.append("if sizes is None: return")
    if program.policy:
        namespace["record"] = program.policy.record_call
        lines.append(f"if record(sizes[{program.host_size_count}:], False): return")

    # An error in `lines` falls back to the dispatcher, and one in `tail` is raised.
    argument_list = ", ".join(arguments + [str(UNRECORDED)] * program.takes_call_id)
    if commit:
        # An update that has begun must not be repeated.
        tail = [f"outputs = run(version, [{argument_list}])"]
    else:
        launch = [f"outputs = run({argument_list})", "status = outputs.pop()"]
        launch += _emit_trimming(program)
        launch += ["block_until_ready(outputs)"] * call.must_wait
        tail = []
        if program.can_fail:
            namespace["decode_status"] = program.decode_status
            launch.append("status = asarray(status).tolist()")
            tail = ["if status[0] and decode_status(status).needs_rerun: return"]
        if program.executable.is_external:
            tail = [*_format_try(launch), *_RAISE_XLA_ERROR, *tail]
        else:
            lines += launch
    body = [*_format_try(lines), "except Exception: return", *tail, "return outputs"]
    exec("\n    ".join(["def fast_path(args, version=None):", *body]), namespace)
    return namespace["fast_path"]  # type: ignore[return-value]


def _format_try(lines: Sequence[str]) -> list[str]:
    return ["try:", *(f"    {line}" for line in lines)]


def _format_variables(indices: Iterable[int]) -> str:
    return ", ".join(f"v{k}" for k in indices)


def _call_with_x64(function: ArrayFunction, *arguments: PyTree) -> PyTree:
    with jax.enable_x64():
        return function(*arguments)


def _emit_settings_checks(
    call: CallState, program: CompiledProgram, namespace: _Namespace
) -> Iterator[str]:
    """Yield code that returns if JAX's state has changed or an update is pending."""
    namespace["context"] = call.settings.context
    yield "if trace_context() != context: return"
    options = DEBUG_OPTIONS + GUARD_OPTIONS * _has_internal_transfers(program)
    for k, option in enumerate(options):
        namespace |= {f"option{k}": option, f"expected{k}": option.value}
        yield f"if option{k}.value != expected{k}: return"
    yield "if pending_updates or find_top_trace(()) is not NOT_TRACING: return"


def _emit_trimming(program: CompiledProgram) -> Iterator[str]:
    """Yield code that removes the padding of the outputs."""
    for k, (capacities, indices, *_) in enumerate(program.output_specs):
        if capacities and indices:
            slices = (
                f":sizes[{indices[axis]}]" if axis in indices else ":"
                for axis in range(len(capacities))
            )
            trimmed = f"asarray(outputs[{k}])[{', '.join(slices)}]"
            yield f"outputs[{k}] = device_put_like({trimmed}, outputs[{k}])"


def _emit_shared_checks(k: int, value: DeviceTensor) -> Iterator[str]:
    """Yield code that finds shared input `k` on the device, as `call_with_snapshot` would."""
    v = f"v{k}"
    yield f"if type({v}) is not DeviceTensor:"
    yield f"    if (cached := owner{k}.cached).host is not {v}: return"
    yield f"    {v} = cached.source or cached.copies[None]"
    yield f"if {v}.shape != shape{k} or {v}.padded_axes or {v}.committed: return"
    if value.host is not None:
        # Without a snapshot, a guard must not transfer the value to the host.
        yield f"if {v}.host is None: return"


def _emit_host_checks(k: int, value: np.ndarray, argument_type: type) -> Iterator[str]:
    """Yield code that accepts an input `k` like `value`, and casts a scalar to `argument_type`."""
    v = f"v{k}"
    differs = f"type({v}) is not ndarray or {v}.dtype is not dtype{k} or {v}.shape != shape{k}"
    if value.ndim:
        yield f"if {differs}: return"
        return
    is_number = argument_type in (int, float)
    target = argument_type.__name__ if is_number else f"type{k}"
    yield f"if type({v}) is not {target}:"
    # NumPy rejects an `int` that does not fit.
    convertible = f"type{k}" if is_number or value.dtype.kind not in "iu" else "int"
    yield f"    if type({v}) is not {convertible} and ({differs}): return"
    yield f"    {v} = {target}({v})"
    if argument_type is int:
        yield f"elif not {INT64.low} <= {v} <= {INT64.high}: return"
