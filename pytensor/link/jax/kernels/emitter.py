"""Translating a block to an LLVM function that computes one instance of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from pytensor.link.jax.cost_model.kernels import MAX_REGISTER_CARRY_SIZE
from pytensor.link.jax.kernels import rules  # noqa: F401
from pytensor.link.jax.kernels.builder import I64, POINTER, Buffer, Builder, Value
from pytensor.link.jax.kernels.frame import RULES, Frame, assign_simultaneously
from pytensor.link.jax.kernels.instances import BatchAxis
from pytensor.link.jax.kernels.program import Block, UnsupportedError, Variable


@dataclass(frozen=True, eq=False)
class Kernel:
    """The IR of a loop, without an entry point.

    Attributes
    ----------
    function
        Takes the index of an instance, and pointers to the block's inputs, to `constants`,
        to the block's outputs, and to `scratch_bytes` of memory for this instance.
    aliases
        For each input that is updated in place, the output that shares its buffer.
    operation_count
        An estimate of the scalar operations of one instance.
    """

    platform: str
    function: ir.Function
    constants: list[Any]
    aliases: dict[int, int]
    instance_count: int
    scratch_bytes: int
    operation_count: float

    @property
    def buffer_count(self) -> int:
        return len(self.function.args) - 1


def check_primitives(block: Block) -> None:
    """Raise `UnsupportedError` if `block` has a primitive without a rule."""
    if missing := {node.name for node in block.walk_nodes()} - RULES.keys():
        names = ", ".join(sorted(missing))
        raise UnsupportedError(f"kernels do not support the primitive {names}")


def emit_kernel(block: Block, axes: Sequence[BatchAxis], platform: str) -> Kernel:
    """Return the kernel that maps `block` over `axes`."""
    check_primitives(block)
    constants = block.find_array_constants()
    variables = [*block.inputs, *constants, *block.outputs]
    signature = ir.FunctionType(ir.VoidType(), [I64, *[POINTER] * (len(variables) + 1)])
    function = ir.Function(ir.Module(), signature, "run_instance")
    function.linkage = "internal"
    instance, *pointers = function.args
    for pointer in pointers:
        pointer.add_attribute("noalias")
    builder = Builder(function, platform)

    indices: list[Value] = []
    for axis in reversed(axes):
        indices.insert(0, builder.urem(instance, I64(axis.size)))
        instance = builder.udiv(instance, I64(axis.size))

    def make_buffer(pointer: Value, v: Variable, mask: Sequence[bool] = ()) -> Buffer:
        mapped = [k for k, is_mapped in enumerate(mask) if is_mapped]
        shape = (*(axes[k].size for k in mapped), *v.shape)
        buffer = Buffer(builder, pointer, shape, v.dtype)
        return buffer.get_subarray([indices[k] for k in mapped])

    remaining = iter(pointers)
    input_masks = [[axis.inputs[k] for axis in axes] for k in range(len(block.inputs))]
    output_masks = [
        [axis.outputs[k] for axis in axes] for k in range(len(block.outputs))
    ]
    inputs = [make_buffer(next(remaining), *x) for x in zip(block.inputs, input_masks)]
    tables = {v: make_buffer(next(remaining), v) for v in constants}
    outputs = [
        make_buffer(next(remaining), *x) for x in zip(block.outputs, output_masks)
    ]

    # Several instances store the same value in any other output, so it holds no temporary.
    private = {v: k for k, v in enumerate(block.outputs) if all(output_masks[k])}
    aliases = {
        k: private.pop(output)
        for k, output in _find_updated_inputs(block).items()
        if output in private and all(input_masks[k])
    }
    for k, output_index in aliases.items():
        inputs[k] = outputs[output_index]
    destinations = {
        v: outputs[k] for v, k in private.items() if not _is_small_carry(block, v)
    }
    writable = [inputs[k] for k in aliases]
    frame = Frame(builder, tables, block, inputs, writable, destinations)
    assign_simultaneously(builder, outputs, frame.emit_nodes())
    builder.ret_void()
    return Kernel(
        platform,
        function,
        [np.asarray(v.value, v.dtype) for v in constants],
        aliases,
        prod(axis.size for axis in axes),
        builder.scratch_bytes,
        builder.operation_count,
    )


def _is_small_carry(block: Block, variable: Variable) -> bool:
    """Return whether `variable` is a carry that is small enough for registers."""
    carries = (v for node in block.nodes for v in node.outputs[: len(node.carries)])
    return variable.size <= MAX_REGISTER_CARRY_SIZE and variable in carries


def _find_updated_inputs(block: Block) -> dict[int, Variable]:
    """Return the final value of each input that is a large carry, by the input's index."""
    return {
        block.inputs.index(node.inputs[k]): output
        for node in block.nodes
        for k, output in zip(node.carries, node.outputs)
        if node.inputs[k] in block.inputs and output.size > MAX_REGISTER_CARRY_SIZE
    }


def optimize_module(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = True
    options.loop_interleaving = False
    with llvm.create_pass_builder(machine, options) as passes:
        passes.getModulePassManager().run(module, passes)
