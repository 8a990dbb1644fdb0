"""Running a kernel on an NVIDIA GPU, as XLA's custom call for PTX, with a thread per instance."""

import hashlib
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from pytensor.link.jax.cost_model.kernels import CUDA_BLOCK_SIZE
from pytensor.link.jax.kernels.builder import BYTE, I32, I64, POINTER, Builder
from pytensor.link.jax.kernels.emitter import Kernel, optimize_module


TARGET_NAME = "__gpu$xla.gpu.ptx"
#: The oldest architecture of CUDA 13. The driver compiles its PTX for any later one.
ARCHITECTURE = "sm_75"
_TRIPLE = "nvptx64-nvidia-cuda"


@cache
def find_libdevice() -> Path:
    """Return the path of NVIDIA's math library, from JAX's CUDA packages or a toolkit."""
    roots = [root for path in sys.path for root in sorted(Path(path).glob("nvidia/*"))]
    roots += [
        Path(os.environ[x]) for x in ("CUDA_ROOT", "CUDA_HOME") if x in os.environ
    ]
    for root in [*roots, Path(sys.prefix), Path("/usr/local/cuda")]:
        if (path := root / "nvvm/libdevice/libdevice.10.bc").is_file():
            return path
    raise FileNotFoundError(
        "libdevice.10.bc was not found: install nvidia-cuda-nvcc, or set CUDA_ROOT"
    )


def _emit_entry_point(kernel: Kernel, name: str) -> str:
    signature = ir.FunctionType(ir.VoidType(), [POINTER] * kernel.buffer_count)
    function = ir.Function(kernel.function.module, signature, name)
    function.calling_convention = "ptx_kernel"
    b, [*pointers, scratch] = Builder(function, "cuda"), function.args
    block, thread = (
        b.zext(b.call_function(f"llvm.nvvm.read.ptx.sreg.{register}.x", I32), I64)
        for register in ("ctaid", "tid")
    )
    instance = b.add(b.mul(block, I64(CUDA_BLOCK_SIZE)), thread)
    with b.if_then(b.icmp_unsigned("<", instance, I64(kernel.instance_count))):
        offset = b.mul(instance, I64(kernel.scratch_bytes))
        scratch = b.gep(scratch, [offset], source_etype=BYTE)
        b.call(kernel.function, [instance, *pointers, scratch])
    b.ret_void()
    return str(function.module)


def compile_ptx(kernel: Kernel) -> tuple[str, str]:
    """Return the name of the entry point of `kernel`, and its PTX."""
    digest = hashlib.sha256(str(kernel.function).encode()).hexdigest()
    name = f"loop_{digest[:16]}_{kernel.instance_count}"
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(_TRIPLE).create_target_machine(cpu=ARCHITECTURE)
    context = llvm.create_context()
    with llvm.parse_assembly(_emit_entry_point(kernel, name), context) as module:
        if any(function.name.startswith("__nv_") for function in module.functions):
            library = llvm.parse_bitcode(find_libdevice().read_bytes(), context)
            module.triple = library.triple = _TRIPLE
            module.data_layout = library.data_layout = str(machine.target_data)
            module.link_in(library)
            for function in module.functions:
                if function.name != name and not function.is_declaration:
                    function.linkage = "internal"
        optimize_module(module, machine)
        return name, machine.emit_assembly(module)


def prepare_call(
    kernel: Kernel, operand_count: int, module_context: Any
) -> tuple[str, dict[str, Any], int]:
    """Return the name of the custom call, its attributes and the size of its scratch buffer."""
    name, ptx = compile_ptx(kernel)
    block_count = -(-kernel.instance_count // CUDA_BLOCK_SIZE)
    sizes = dict.fromkeys(["grid_y", "grid_z", "block_y", "block_z"], 1)
    sizes |= {"grid_x": block_count, "block_x": CUDA_BLOCK_SIZE, "shared_mem_bytes": 0}
    attributes: dict[str, Any] = {key: np.int32(size) for key, size in sizes.items()}
    attributes |= {"name": name, "kernel_type": "ptx", "kernel_data": ptx}
    return TARGET_NAME, attributes, kernel.scratch_bytes * kernel.instance_count
