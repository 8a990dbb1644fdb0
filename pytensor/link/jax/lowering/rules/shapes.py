"""Ops that read, declare or permute shapes, and those that return their input."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from pytensor.bounds import Size
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array, get_jax_dtype
from pytensor.link.jax.core.abstract_values import (
    get_expr,
    get_symbolic_values,
    is_discrete,
    materialize_exprs,
)
from pytensor.link.jax.core.padded import (
    IndexProxy,
    LazyConcat,
    OffsetView,
    Padded,
    Value,
    resize_array,
)
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.dispatch.shape import JAXShapeTuple
from pytensor.tensor.basic import MakeVector, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CpuContiguous
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape


@rule(DeepCopyOp, TypeCastingOp, CpuContiguous, always=True)
@rule(ScalarFromTensor, TensorFromScalar, always=True)
def lower_identity(scope: Scope, node: Apply, x: Value) -> list[Value]:
    return [x]


def _get_lengths(x: Value) -> tuple[Size, ...]:
    return x.lengths if isinstance(x, Padded | IndexProxy) else x.shape


@rule(Shape, always=True)
def lower_shape(scope: Scope, node: Apply, x: Value) -> Padded:
    return materialize_exprs(scope, _get_lengths(x))


@rule(Shape_i, always=True)
def lower_shape_i(scope: Scope, node: Apply, x: Value) -> Padded:
    return materialize_exprs(scope, _get_lengths(x)[node.op.i])


@rule(SpecifyShape, always=True)
def lower_specify_shape(
    scope: Scope, node: Apply, x: Padded, *sizes: Padded | None
) -> Padded:
    expected = tuple(None if size is None else get_expr(size) for size in sizes)
    text = f"SpecifyShape: Got shape {x.lengths}, expected {expected}."
    lengths = []
    for length, size in zip(x.lengths, expected, strict=True):
        if size is not None:
            scope.require_equal(length, size, AssertionError(text))
        lengths.append(size if isinstance(size, int) else length)
    return x if tuple(lengths) == x.lengths else replace(x, lengths=tuple(lengths))


@rule(MakeVector, JAXShapeTuple, always=True)
def lower_make_vector(scope: Scope, node: Apply, *scalars: Padded) -> Padded:
    dtype = np.dtype(node.outputs[0].type.dtype)
    if dtype.kind in "biu" and dtype != "uint64" and all(map(is_discrete, scalars)):
        return materialize_exprs(scope, [get_expr(x) for x in scalars], dtype)
    return Padded.from_array(jnp.array([x.data for x in scalars], get_jax_dtype(dtype)))


@rule(DimShuffle, always=True)
def lower_dimshuffle(scope: Scope, node: Apply, x: Padded) -> Padded:
    """Permute, add and drop axes in the data, the lengths and the view of `x`."""
    op = node.op
    for axis in op.drop:
        message = f"Cannot drop axis {axis}, whose length is {x.lengths[axis]}"
        scope.require_equal(x.lengths[axis], 1, ValueError(message))
    shape = tuple(1 if axis in op.drop else n for axis, n in enumerate(x.capacities))

    def shuffle_items[T](items: Sequence[T], new: T) -> tuple[T, ...]:
        return tuple(new if axis == "x" else items[axis] for axis in op.new_order)

    def shuffle_array(data: Array) -> Array:
        return data.transpose([*op.shuffle, *op.drop]).reshape(shuffle_items(shape, 1))

    data = shuffle_array(resize_array(x.data, shape))
    result = x.wrap_rearranged(data, shuffle_items(x.lengths, 1))
    exprs = get_symbolic_values(x)
    result = result.with_abstract_value(
        symbolic_values=None if exprs is None else shuffle_array(exprs),
        is_distinct=x.is_distinct,
    )
    match x.view:
        case LazyConcat(axis, first, second) if axis in op.new_order:
            parts = (lower_dimshuffle(scope, node, part) for part in (first, second))
            return result.with_view(LazyConcat(op.new_order.index(axis), *parts))
        case OffsetView(block, offsets) as view if shape == block.shape:
            is_transpose = tuple(op.new_order) == (1, 0) and view.transposed is None
            view = view._replace(
                block=shuffle_array(block),
                offsets=shuffle_items(offsets, 0),
                transposed=block if is_transpose else None,
                static_slice=None,
            )
            return result.with_view(view)
        case None if x.padded_axes and x.ndim == 2 and tuple(op.new_order) == (1, 0):
            return result.with_view(OffsetView(data, (0, 0), transposed=x.data))
    return result
