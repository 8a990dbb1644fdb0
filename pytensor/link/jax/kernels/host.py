"""Running a kernel on the CPU, as a handler of XLA's foreign function interface.

XLA cannot unregister a handler, so there is only one. It finds the kernel in a table, by two
attributes of the call: a slot, and a digest of the IR. These do not depend on an address, so a
program from the persistent cache finds the kernel that its lowering has just compiled.
"""

import ctypes
import hashlib
import threading
from functools import cache
from typing import Any
from weakref import WeakValueDictionary, finalize

import jax
import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from pytensor.link.jax.kernels.builder import (
    BYTE,
    I32,
    I64,
    POINTER,
    ZERO,
    Builder,
    Value,
)
from pytensor.link.jax.kernels.emitter import Kernel, optimize_module


TARGET_NAME = "pytensor_loop_kernel"

#: The byte offset of each field that is used, in the structures of `xla/ffi/api/c_api.h`.
OFFSETS = {
    "XLA_FFI_CallFrame.extension_start": 8,
    "XLA_FFI_CallFrame.api": 16,
    "XLA_FFI_CallFrame.args.args": 72,
    "XLA_FFI_CallFrame.rets.rets": 112,
    "XLA_FFI_CallFrame.attrs.attrs": 160,
    "XLA_FFI_Buffer.data": 24,
    "XLA_FFI_Scalar.value": 8,
    "XLA_FFI_Api.XLA_FFI_Error_Create": 48,
    "XLA_FFI_Error_Create_Args.message": 16,
    "XLA_FFI_Error_Create_Args.errc": 24,
    "XLA_FFI_InternalExtension.type": 8,
    "XLA_FFI_Metadata_Extension.metadata": 24,
    "XLA_FFI_Metadata.api_version.major_version": 24,
    "XLA_FFI_Metadata.api_version.minor_version": 28,
    "XLA_FFI_Metadata.traits": 32,
}
_API_VERSION = 0, 1
_METADATA_EXTENSION, _NOT_FOUND = 1, 5
_HANDLER = ir.FunctionType(POINTER, [POINTER])
_NOT_FOUND_MESSAGE = ctypes.create_string_buffer(
    b"This program calls a loop kernel that another process compiled. To serialize "
    b"a compiled program, trace it with pytensor.config.jax__loop_kernels = False."
)

_SLOT_COUNT = 1 << 14
#: For each slot, the digest of its kernel and the address of its entry point.
_table = np.zeros((_SLOT_COUNT, 2), "uint64")
_kernels: WeakValueDictionary[int, "HostKernel"] = WeakValueDictionary()
#: The kernels of programs that the persistent cache may hold.
_persistent_kernels: set["HostKernel"] = set()
_lock = threading.Lock()


class HostKernel:
    """Compiled code, which is freed with this object."""

    def __init__(self, source: str, digest: int, slot: int) -> None:
        self.digest, self.slot = digest, slot
        self.engine, address = compile_function(source, "run_kernel")
        _table[slot] = digest, address
        finalize(self, _clear_slot, slot, address, self.engine).atexit = False

    def __call__(self) -> None:
        """Do nothing. An executable owns only those Python objects that are callbacks."""


def _clear_slot(slot: int, address: int, engine: llvm.ExecutionEngine) -> None:
    """Clear `slot`, unless another kernel has taken it. The code of `engine` is still allocated."""
    if _table[slot, 1] == address:
        _table[slot, 0] = 0


def compile_function(source: str, name: str) -> tuple[llvm.ExecutionEngine, int]:
    """Return an engine that owns the code of `source`, and the address of the function `name`."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    features = llvm.get_host_cpu_features().flatten()
    machine = target.create_target_machine(llvm.get_host_cpu_name(), features, jit=True)
    module = llvm.parse_assembly(source, llvm.create_context())
    optimize_module(module, machine)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine, engine.get_function_address(name)


def _get_field(builder: Builder, structure: Value, name: str) -> Value:
    return builder.gep(structure, [I64(OFFSETS[f"XLA_FFI_{name}"])], source_etype=BYTE)


def _load_field(builder: Builder, structure: Value, name: str) -> Value:
    return builder.load(_get_field(builder, structure, name), typ=POINTER)


def _load_item(builder: Builder, array: Value, index: int) -> Value:
    item = builder.gep(array, [I64(index)], source_etype=POINTER)
    return builder.load(item, typ=POINTER)


def _call_pointer(builder: Builder, function: Value, argument: Value) -> Value:
    # llvmlite takes the signature from the pointer's type.
    function.type = _HANDLER.as_pointer()
    return builder.call(function, [argument])


def _emit_dispatcher() -> str:
    function = ir.Function(ir.Module(), _HANDLER, "dispatch")
    b, [frame] = Builder(function, "cpu"), function.args
    extension = _load_field(b, frame, "CallFrame.extension_start")
    with b.if_then(b.icmp_unsigned("!=", extension, POINTER(None))):
        kind = b.load(_get_field(b, extension, "InternalExtension.type"), typ=I32)
        with b.if_then(b.icmp_unsigned("==", kind, I32(_METADATA_EXTENSION))):
            metadata = _load_field(b, extension, "Metadata_Extension.metadata")
            fields = "api_version.major_version", "api_version.minor_version", "traits"
            for name, value in zip(fields, (*_API_VERSION, 0), strict=True):
                b.store(I32(value), _get_field(b, metadata, f"Metadata.{name}"))
            b.ret(POINTER(None))

    # XLA sorts the attributes by name.
    attributes = _load_field(b, frame, "CallFrame.attrs.attrs")
    digest, slot = (
        b.load(_load_field(b, _load_item(b, attributes, k), "Scalar.value"), typ=I64)
        for k in range(2)
    )
    table = b.inttoptr(I64(_table.ctypes.data), POINTER)
    row = b.gep(
        table, [b.urem(slot, I64(_SLOT_COUNT))], source_etype=ir.ArrayType(I64, 2)
    )
    with b.if_then(b.icmp_unsigned("==", b.load(row, typ=I64), digest)):
        b.ret(_call_pointer(b, _load_item(b, row, 1), frame))

    error = b.allocate_buffer((4,), np.dtype("int64"))
    for k, value in enumerate([32, 0, 0, 0]):
        error.write_element([I64(k)], I64(value))
    message = I64(ctypes.addressof(_NOT_FOUND_MESSAGE))
    b.store(message, _get_field(b, error.pointer, "Error_Create_Args.message"))
    b.store(I32(_NOT_FOUND), _get_field(b, error.pointer, "Error_Create_Args.errc"))
    api = _load_field(b, frame, "CallFrame.api")
    b.ret(
        _call_pointer(b, _load_field(b, api, "Api.XLA_FFI_Error_Create"), error.pointer)
    )
    return str(function.module)


@cache
def _register_dispatcher() -> llvm.ExecutionEngine:
    engine, address = compile_function(_emit_dispatcher(), "dispatch")
    capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(address))
    jax.ffi.register_ffi_target(TARGET_NAME, capsule, platform="cpu")
    return engine


def emit_entry_point(kernel: Kernel, operand_count: int) -> str:
    """Return the IR of `kernel`, with a handler that runs its instances in turn."""
    function = ir.Function(kernel.function.module, _HANDLER, "run_kernel")
    b, [frame] = Builder(function, "cpu"), function.args
    operands = _load_field(b, frame, "CallFrame.args.args")
    results = _load_field(b, frame, "CallFrame.rets.rets")
    buffers = [_load_item(b, operands, k) for k in range(operand_count)]
    buffers += [
        _load_item(b, results, k) for k in range(kernel.buffer_count - operand_count)
    ]
    pointers = [_load_field(b, buffer, "Buffer.data") for buffer in buffers]
    with b.loop_range(ZERO, I64(kernel.instance_count), 1) as instance:
        b.call(kernel.function, [instance, *pointers])
    b.ret(POINTER(None))
    return str(function.module)


def _load_kernel(source: str) -> HostKernel:
    """Return the live kernel for `source`, or compile it."""
    digest = int.from_bytes(hashlib.sha256(source.encode()).digest()[:7]) | 1 << 56
    with _lock:
        _register_dispatcher()
        for offset in range(_SLOT_COUNT):
            slot = (digest + offset) % _SLOT_COUNT
            if (kernel := _kernels.get(slot)) is None:
                kernel = _kernels[slot] = HostKernel(source, digest, slot)
            if kernel.digest == digest:
                return kernel
    raise MemoryError(f"A process can hold at most {_SLOT_COUNT} loop kernels")


def prepare_call(
    kernel: Kernel, operand_count: int, module_context: Any
) -> tuple[str, dict[str, Any], int]:
    """Return the name of the custom call, its attributes and the size of its scratch buffer."""
    compiled = _load_kernel(emit_entry_point(kernel, operand_count))
    if jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir:
        # JAX does not cache a program that has a callback.
        _persistent_kernels.add(compiled)
    else:
        # Unlike a keepalive, a callback lives until the executable and its last run have ended.
        module_context.add_host_callback(compiled)
    attributes = {
        "digest": np.uint64(compiled.digest),
        "slot": np.uint64(compiled.slot),
    }
    return TARGET_NAME, attributes, kernel.scratch_bytes
