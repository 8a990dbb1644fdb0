"""Elementwise primitives, which are fused into their consumer."""

from collections.abc import Callable, Sequence

from jax import lax
from llvmlite import ir

from pytensor.link.jax.cost_model import kernels as thresholds
from pytensor.link.jax.kernels import scalars
from pytensor.link.jax.kernels.builder import (
    I64,
    ZERO,
    Builder,
    Index,
    Tensor,
    Value,
    get_register_type,
)
from pytensor.link.jax.kernels.frame import register_pure_rule
from pytensor.link.jax.kernels.program import Node, UnsupportedError
from pytensor.link.jax.kernels.vector_math import VECTOR_FUNCTIONS


def _map_elements(
    b: Builder, node: Node, operands: Sequence[Tensor], function: Callable[..., Value]
) -> Tensor:
    """Return `function` of the elements of `operands`, which may have axes of length 1 or none."""
    [output] = node.outputs
    operands = [x if x.size == output.size else b.evaluate_once(x) for x in operands]

    def read_element(index: Index) -> Value:
        b.count_operations(1)
        restrict = lambda shape: [ZERO if n == 1 else i for n, i in zip(shape, index)]
        return function(*(x.read(restrict(x.shape)) for x in operands))

    allocations = frozenset().union(*(x.allocations for x in operands))
    depth = 1 + max(x.depth for x in operands)
    return Tensor(output.shape, output.dtype, read_element, allocations, depth)


@register_pure_rule(*scalars.SCALAR_FUNCTIONS)
def emit_elementwise(b: Builder, node: Node, *operands: Tensor) -> Tensor:
    dtype, function = operands[0].dtype, scalars.SCALAR_FUNCTIONS[node.name]
    for name in ("accuracy", "out_dtype"):
        if node.params.get(name) is not None:
            raise UnsupportedError(f"kernels do not support {node.name} with {name}")
    if b.platform == "cpu" and node.name in VECTOR_FUNCTIONS:
        # The library's `tanh` is slower even for one element.
        if operands[0].size >= thresholds.MIN_VECTOR_MATH_SIZE or node.name == "tanh":
            return _map_vectors(b, operands[0], VECTOR_FUNCTIONS[node.name])
    return _map_elements(b, node, operands, lambda *x: function(b, dtype, *x))


def _map_vectors(b: Builder, x: Tensor, function: Callable[..., Value]) -> Tensor:
    """Return `function` of the floats `x`, computed on vectors of doubles."""
    source, result = (
        b.materialize_tensor(x).reshape((x.size,)),
        b.allocate_buffer((x.size,), x.dtype),
    )

    def emit_vector(start: Value, width: int) -> None:
        b.count_operations(thresholds.MATH_CALL_COST)
        stored, wide = (
            ir.VectorType(t, width)
            for t in (get_register_type(x.dtype), ir.DoubleType())
        )
        values = b.load(source.get_address([start]), align=x.dtype.itemsize, typ=stored)
        values = b.fptrunc(function(b, b.fpext(values, wide)), stored)
        b.store(values, result.get_address([start]), x.dtype.itemsize)

    width = thresholds.VECTOR_MATH_WIDTH
    count, remainder = divmod(x.size, width)
    if count:
        with b.loop_over([count]) as [k]:
            emit_vector(b.mul(k, I64(width)), width)
    if remainder:
        emit_vector(I64(count * width), remainder)
    return result.reshape(x.shape)


@register_pure_rule("convert_element_type")
def emit_conversion(b: Builder, node: Node, x: Tensor) -> Tensor:
    if (dtype := node.outputs[0].dtype) == x.dtype:
        return x
    return _map_elements(
        b, node, [x], lambda v: scalars.convert_scalar(b, x.dtype, v, dtype)
    )


@register_pure_rule("bitcast_convert_type")
def emit_bitcast(b: Builder, node: Node, x: Tensor) -> Tensor:
    if (dtype := node.outputs[0].dtype).itemsize != x.dtype.itemsize:
        raise UnsupportedError(f"kernels do not bitcast {x.dtype} to {dtype}")
    return _map_elements(b, node, [x], lambda v: b.bitcast(v, get_register_type(dtype)))


@register_pure_rule("integer_pow")
def emit_integer_power(b: Builder, node: Node, x: Tensor) -> Tensor:
    function = lambda v: scalars.raise_to_integer(b, x.dtype, v, node.params["y"])
    return _map_elements(b, node, [x], function)


@register_pure_rule("pow")
def emit_power(b: Builder, node: Node, x: Tensor, y: Tensor) -> Tensor:
    function = lambda u, v: b.call_math(
        "pow", u, scalars.convert_scalar(b, y.dtype, v, x.dtype)
    )
    return _map_elements(b, node, [x, y], function)


@register_pure_rule("round")
def emit_rounding(b: Builder, node: Node, x: Tensor) -> Tensor:
    is_even = node.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    name = "roundeven" if is_even else "round"
    return _map_elements(b, node, [x], lambda v: b.call_intrinsic(name, v))
