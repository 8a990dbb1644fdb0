"""Arrays, loops and memory on top of llvmlite's IR builder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from llvmlite import ir

from pytensor.link.jax.cost_model import kernels as thresholds
from pytensor.link.jax.kernels.program import Shape


type DType = np.dtype[Any]
type Value = Any
type Index = Sequence[Value]

BIT, BYTE, I32, I64 = map(ir.IntType, (1, 8, 32, 64))
POINTER = ir.PointerType()
ZERO, ONE = I64(0), I64(1)
BOOL, INT64 = np.dtype(bool), np.dtype("int64")
_ALIGNMENT = 64


def get_register_type(dtype: DType) -> ir.Type:
    if dtype.kind == "f":
        return ir.DoubleType() if dtype.itemsize == 8 else ir.FloatType()
    return BIT if dtype.kind == "b" else ir.IntType(8 * dtype.itemsize)


def get_memory_type(dtype: DType) -> ir.Type:
    return BYTE if dtype.kind == "b" else get_register_type(dtype)


def make_constant(value: Any, dtype: DType) -> Value:
    number = np.asarray(value).astype(dtype).item()
    return get_register_type(dtype)(number if dtype.kind == "f" else int(number))


@dataclass(eq=False)
class Tensor:
    """An array whose element at an index is computed where `read` is called.

    Attributes
    ----------
    allocations
        The allocations that `read` loads from.
    depth
        The length of the longest chain of fused computations. A view or a scalar has 0.
    """

    shape: Shape
    dtype: DType
    read: Callable[[Index], Value]
    allocations: frozenset[object] = frozenset()
    depth: int = 0

    @property
    def size(self) -> int:
        return prod(self.shape)

    def read_first(self) -> Value:
        return self.read([ZERO] * len(self.shape))

    def make_view(self, shape: Shape, map_index: Callable[[Index], Index]) -> "Tensor":
        read = lambda index: self.read(map_index(index))
        return Tensor(shape, self.dtype, read, self.allocations, self.depth)


def make_uniform(value: Value, shape: Shape, dtype: DType) -> Tensor:
    return Tensor(shape, dtype, lambda index: value)


class Buffer(Tensor):
    """A row-major array at `pointer`, inside `allocation`."""

    def __init__(
        self,
        builder: "Builder",
        pointer: Value,
        shape: Shape,
        dtype: DType,
        allocation: object = None,
    ) -> None:
        self.builder, self.pointer = builder, pointer
        self.allocation = allocation or object()
        super().__init__(shape, dtype, self._load_element, frozenset([self.allocation]))

    def get_address(self, index: Index) -> Value:
        """Return the address of the element or subarray at `index`."""
        builder, offset = self.builder, ZERO
        builder.record_access(index)
        for axis, i in enumerate(index):
            if i is not ZERO:
                stride = prod(self.shape[axis + 1 :])
                term = i if stride == 1 else builder.mul(i, I64(stride), flags=["nsw"])
                offset = builder.add_indices(offset, term)
        if offset is ZERO:
            return self.pointer
        element = get_memory_type(self.dtype)
        return builder.gep(self.pointer, [offset], inbounds=True, source_etype=element)

    def _load_element(self, index: Index) -> Value:
        builder = self.builder
        builder.count_operations(thresholds.MEMORY_ACCESS_COST)
        value = builder.load(self.get_address(index), typ=get_memory_type(self.dtype))
        is_bool = self.dtype.kind == "b"
        return builder.icmp_unsigned("!=", value, BYTE(0)) if is_bool else value

    def write_element(self, index: Index, value: Value) -> None:
        builder = self.builder
        builder.count_operations(thresholds.MEMORY_ACCESS_COST)
        value = builder.zext(value, BYTE) if self.dtype.kind == "b" else value
        builder.store(value, self.get_address(index))

    def assign_tensor(self, source: Tensor) -> None:
        """Store `source`, which must not read from this buffer."""
        with self.builder.loop_over(self.shape) as index:
            self.write_element(index, source.read(index))

    def reshape(self, shape: Shape) -> "Buffer":
        return Buffer(self.builder, self.pointer, shape, self.dtype, self.allocation)

    def get_subarray(self, index: Index) -> "Buffer":
        pointer, shape = self.get_address(index), self.shape[len(index) :]
        return Buffer(self.builder, pointer, shape, self.dtype, self.allocation)


class Builder(ir.IRBuilder):
    """Emits the body of `function`, whose last argument is the scratch memory.

    Attributes
    ----------
    operation_count
        An estimate of the scalar operations that one call of `function` executes.
    """

    def __init__(self, function: ir.Function, platform: str) -> None:
        entry, start = function.append_basic_block(), function.append_basic_block()
        super().__init__(start)
        self._entry = ir.IRBuilder(entry)
        self._entry.position_before(self._entry.branch(start))
        self.platform = platform
        self.stack_bytes = self.scratch_bytes = 0
        self.operation_count = 0.0
        self._frequency = 1.0
        #: The index of the current loop, while LLVM is expected to vectorize it.
        self._vector_index: Value = None

    def count_operations(self, count: float) -> None:
        self.operation_count += count * self._frequency

    def mark_scalar_loop(self) -> None:
        """Count the current loop as one that LLVM does not vectorize."""
        self._vector_index = None

    def record_access(self, index: Index) -> None:
        """Count the current loop as scalar, unless `index` is invariant or consecutive in it."""
        if index and self._vector_index is not None:
            *leading, last = index
            while getattr(last, "opname", None) in ("add", "sub"):
                last, other = sorted(last.operands, key=self._is_varying, reverse=True)
                leading.append(other)
            leading += [] if last is self._vector_index else [last]
            if any(map(self._is_varying, leading)):
                self.mark_scalar_loop()

    def _is_varying(self, value: Value) -> bool:
        """Return whether `value` depends on the index of the current loop."""
        stack, visited = [value], set()
        while stack:
            if (value := stack.pop()) is self._vector_index:
                return True
            if (
                getattr(value, "parent", None) is self.block
                and id(value) not in visited
            ):
                visited.add(id(value))
                stack += value.operands
        return False

    @contextmanager
    def scale_frequency(self, factor: float) -> Iterator[None]:
        """Count the operations of the block `factor` times."""
        frequency, self._frequency = self._frequency, self._frequency * factor
        yield
        self._frequency = frequency

    def allocate_buffer(self, shape: Shape, dtype: DType) -> Buffer:
        """Return an uninitialized buffer. Every iteration of a loop gets the same one."""
        size = max(prod(shape), 1)
        nbytes = size * dtype.itemsize
        limit = thresholds.PLATFORM_COSTS[self.platform].max_stack_bytes
        if size == 1 or self.stack_bytes + nbytes <= limit:
            self.stack_bytes += nbytes * (size > 1)
            array = self._entry.alloca(ir.ArrayType(get_memory_type(dtype), size))
            array.type = POINTER
            return Buffer(self, array, shape, dtype)
        offset = [I64(self.scratch_bytes)]
        self.scratch_bytes += -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        pointer = self._entry.gep(self.function.args[-1], offset, source_etype=BYTE)
        return Buffer(self, pointer, shape, dtype)

    def make_variable(self, value: Value, dtype: DType) -> Buffer:
        """Return a mutable scalar that holds `value`."""
        variable = self.allocate_buffer((), dtype)
        variable.write_element((), value)
        return variable

    def copy_tensor(self, tensor: Tensor) -> Buffer:
        buffer = self.allocate_buffer(tensor.shape, tensor.dtype)
        buffer.assign_tensor(tensor)
        return buffer

    def materialize_tensor(self, tensor: Tensor) -> Buffer:
        return tensor if isinstance(tensor, Buffer) else self.copy_tensor(tensor)

    def evaluate_once(self, tensor: Tensor) -> Tensor:
        """Return `tensor` in a form whose elements are cheap to read repeatedly."""
        if tensor.size == 1:
            return make_uniform(tensor.read_first(), tensor.shape, tensor.dtype)
        return self.copy_tensor(tensor) if tensor.depth else tensor

    def add_indices(self, a: Value, b: Value) -> Value:
        return b if a is ZERO else a if b is ZERO else self.add(a, b, flags=["nsw"])

    @contextmanager
    def loop_range(self, start: Value, stop: Value, estimate: float) -> Iterator[Value]:
        """Emit the block once for each index in ``start..stop - 1``, about `estimate` times."""
        before = self.block
        head, body, end = (self.append_basic_block() for _ in range(3))
        self.branch(head)
        self.position_at_end(head)
        index = self.phi(I64)
        index.add_incoming(start, before)
        self.cbranch(self.icmp_signed("<", index, stop), body, end)
        self.position_at_end(body)
        block_count, earlier_count = len(self.function.blocks), self.operation_count
        is_static = all(isinstance(x, ir.Constant) for x in (start, stop))
        is_long = is_static and estimate >= thresholds.MIN_VECTORIZED_LENGTH
        self._vector_index = index if is_long and self.platform == "cpu" else None
        with self.scale_frequency(estimate):
            yield index
        if self._vector_index is index and len(self.function.blocks) == block_count:
            count = (
                self.operation_count - earlier_count
            ) / thresholds.VECTORIZATION_GAIN
            self.operation_count = earlier_count + count
        self.mark_scalar_loop()
        index.add_incoming(self.add_indices(index, ONE), self.block)
        latch = self.branch(head)
        if not is_static:
            # Such a loop is short, as in a triangular solve.
            self._add_loop_hints(latch, "unroll.disable", "isvectorized")
        elif len(self.function.blocks) > block_count:
            # Once the inner loops are unrolled, LLVM would vectorize this one with gathers.
            self._add_loop_hints(latch, "isvectorized")
        self.position_at_end(end)

    def _add_loop_hints(self, latch: ir.Instruction, *names: str) -> None:
        values = {"isvectorized": [I32(1)]}
        hints = [
            self.module.add_metadata([f"llvm.loop.{x}", *values.get(x, [])])
            for x in names
        ]
        node = ir.MDValue(self.module, [], str(len(self.module.metadata)))
        # LLVM identifies a loop by a node that refers to itself.
        node.operands = node, *hints
        latch.set_metadata("llvm.loop", node)

    @contextmanager
    def loop_over(self, shape: Sequence[int]) -> Iterator[list[Value]]:
        """Emit the block once for each index of `shape`, in row-major order."""
        with ExitStack() as stack:
            yield [
                ZERO
                if n == 1
                else stack.enter_context(self.loop_range(ZERO, I64(n), n))
                for n in shape
            ]

    def call_function(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        """Call the external function or intrinsic `name`, which has no side effect."""
        if (function := self.module.globals.get(name)) is None:
            signature = ir.FunctionType(result, [x.type for x in arguments])
            function = ir.Function(self.module, signature, name)
            function.attributes.add("readnone")
            function.attributes.add("nounwind")
        return self.call(function, arguments)

    def call_intrinsic(self, name: str, *arguments: Value) -> Value:
        """Call an intrinsic that is overloaded on the type of its first argument."""
        result = arguments[0].type
        if isinstance(result, ir.VectorType):
            suffix = f"v{result.count}{result.element.intrinsic_name}"
        else:
            suffix = result.intrinsic_name
        return self.call_function(f"llvm.{name}.{suffix}", result, *arguments)

    def call_math(self, name: str, *arguments: Value) -> Value:
        """Call the function of the platform's math library that C calls `name`."""
        result = arguments[0].type
        factor = thresholds.MATH_CALL_FACTORS.get(name, 1)
        self.count_operations(factor * thresholds.MATH_CALL_COST)
        self.mark_scalar_loop()
        prefix = "__nv_" if self.platform == "cuda" else ""
        suffix = "f" if isinstance(result, ir.FloatType) else ""
        return self.call_function(prefix + name + suffix, result, *arguments)
