"""Reductions and softmax, which fill the padding with the identity of the reduction."""

from collections.abc import Sequence
from functools import partial, reduce
from math import prod

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pytensor.bounds import Interval, all_of, less, product
from pytensor.bounds.reals import FloatInterval
from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array, get_jax_dtype
from pytensor.link.jax.core import abstract_values
from pytensor.link.jax.core.padded import Padded, apply_mask
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.lowering.accumulation import (
    get_required_accumulator,
    prevent_contraction,
    reduce_in_dtype,
    sum_accurately,
)
from pytensor.link.jax.lowering.indexing import count_true
from pytensor.link.jax.lowering.indexing.offset_views import (
    fill_block,
    get_offset_view,
    make_block_mask,
    wrap_block,
)
from pytensor.link.jax.lowering.indexing.window_sums import sum_without_copy
from pytensor.link.jax.lowering.rules.integer_ops import get_transfer_function
from pytensor.link.jax.lowering.split_reduction import (
    reduce_split,
    should_split_reduction,
)
from pytensor.link.jax.lowering.switch_operands import is_switch_operand
from pytensor.link.jax.primitives.multiply_no_nan import prod_no_nan
from pytensor.scalar import basic as ps
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.math import Argmax, ProdWithoutZeros
from pytensor.tensor.special import LogSoftmax, Softmax


_COMBINERS = {
    ps.Add: jnp.add,
    ps.Maximum: jnp.maximum,
    ps.Minimum: jnp.minimum,
    ps.AND: jnp.bitwise_and,
    ps.OR: jnp.bitwise_or,
}


def get_extreme_value(dtype: np.dtype, *, greatest: bool) -> ArrayLike:
    """Return the maximum of `dtype` if `greatest`, and otherwise its minimum."""
    if dtype.kind not in "biu":
        return np.inf if greatest else -np.inf
    limits = Interval.from_dtype(dtype)
    return dtype.type(limits.high if greatest else limits.low)


def _get_identity(op: CAReduce, dtype: np.dtype) -> ArrayLike:
    """Return the value of `dtype` that leaves the result of `op` unchanged."""
    if isinstance(op, ProdWithoutZeros):
        return 0
    if isinstance(op.scalar_op, ps.Maximum | ps.Minimum):
        return get_extreme_value(dtype, greatest=isinstance(op.scalar_op, ps.Minimum))
    return np.array(op.scalar_op.identity).astype(dtype)


def _get_axes(node: Apply, x: Padded) -> tuple[int, ...]:
    axes = range(x.ndim) if node.op.axis is None else node.op.axis
    return tuple(axis % x.ndim for axis in axes)


def _drop_axes[T](items: Sequence[T], axes: Sequence[int]) -> tuple[T, ...]:
    return tuple(item for axis, item in enumerate(items) if axis not in axes)


def _require_nonempty(scope: Scope, x: Padded, axes: Sequence[int], text: str) -> None:
    scope.require(all_of(*(less(0, x.lengths[k]) for k in axes)), ValueError(text))


def _reduce_block(scope: Scope, node: Apply, x: Padded, axes: Sequence[int]) -> Array:
    """Return the block of `x`, padded with the identity and reduced over `axes`."""
    op, dtype = node.op, np.dtype(node.outputs[0].type.dtype)
    is_sum = isinstance(op.scalar_op, ps.Add)
    data = fill_block(scope, x, _get_identity(op, x.dtype), axes if is_sum else None)
    reducer = partial(scope.stock, node)
    is_float_product = isinstance(op.scalar_op, ps.Mul) and dtype.kind == "f"
    if is_float_product and scope.target.may_differentiate and is_switch_operand(scope):
        reducer = partial(prod_no_nan, axes=axes)
    if axes and (accumulator := get_required_accumulator(node)) is not None:
        return reduce_in_dtype(reducer, data, accumulator, dtype)
    if np.can_cast(x.dtype, dtype) or dtype.kind == "b":
        data = data.astype(get_jax_dtype(dtype))
    if isinstance(op.scalar_op, ps.Maximum | ps.Minimum) and data.size == 0:
        return jnp.full(_drop_axes(x.capacities, axes), _get_identity(op, dtype))
    if not axes:
        return data
    data = jnp.asarray(data)
    if is_sum and dtype.kind in "fc":
        data = prevent_contraction(scope, node, data, axes)
        reducer = partial(sum_accurately, scope, axes=tuple(axes))
    combiner = _COMBINERS.get(type(op.scalar_op))
    if combiner and data.dtype == dtype and data.ndim - 1 in axes:
        is_masked = not set(axes).isdisjoint(x.padded_axes)
        if should_split_reduction(scope, data, is_sum=is_sum, is_masked=is_masked):
            return reduce_split(data, combiner, reducer)
    return reducer(data)


@rule(CAReduce, always=True)
def lower_careduce(scope: Scope, node: Apply, x: Padded) -> Padded:
    """Reduce `x` with the identity in its padding. Symbolic integers stay symbolic."""
    op, axes, dtype = node.op, _get_axes(node, x), np.dtype(node.outputs[0].type.dtype)
    is_sum = isinstance(op.scalar_op, ps.Add)
    has_initial = getattr(op, "initial", False)
    is_extremum = isinstance(op.scalar_op, ps.Maximum | ps.Minimum)
    if is_extremum and not has_initial:
        message = f"zero-size array to reduction operation {op.scalar_op} which has no identity"
        _require_nonempty(scope, x, axes, message)

    has_abstract_value = get_required_accumulator(node) is None
    is_tracked = has_abstract_value and node not in scope.interpreter.untracked_nodes
    if len(axes) == x.ndim and x.data.size and is_tracked:
        exprs = abstract_values.get_symbolic_values(x)
        transfer = get_transfer_function(op.scalar_op, [x.dtype], dtype)
        if exprs is not None and transfer and not isinstance(op, ProdWithoutZeros):
            if dtype.kind != "b" or x.dtype.kind == "b":
                result_expr = reduce(transfer, exprs.flat)
                return abstract_values.materialize_exprs(scope, result_expr, dtype)
        if is_sum and x.dtype == bool and dtype == "int64":
            return abstract_values.materialize_exprs(scope, count_true(scope, x))

    data = sum_without_copy(scope, x, axes) if is_sum and dtype == x.dtype else None
    if data is None:
        data = _reduce_block(scope, node, x, axes)
    data = jnp.asarray(data).astype(get_jax_dtype(dtype))
    offsets = _drop_axes(get_offset_view(x).offsets, axes)
    result = wrap_block(scope, data, offsets, _drop_axes(x.lengths, axes))
    if not has_abstract_value or has_initial or not (is_sum or is_extremum):
        return result

    term_count = prod(x.capacities[axis] for axis in axes)
    if abstract_values.is_discrete(x) and abstract_values.is_discrete(result):
        bounds = abstract_values.get_value_range(x)
        bounds = bounds * Interval(0, term_count) if is_sum else bounds
        return result.with_abstract_value(symbolic_range=(bounds.low, bounds.high))
    if (floats := x.float_interval) and result.dtype.kind == "f":
        floats = floats.bound_sum(term_count, x.dtype) if is_sum else floats
        return result.with_abstract_value(float_interval=floats.round_to(result.dtype))
    return result


@rule(Argmax, always=True)
def lower_argmax(scope: Scope, node: Apply, x: Padded) -> Padded:
    axes = _get_axes(node, x)
    _require_nonempty(scope, x, axes, "attempt to get argmax of an empty sequence")
    data = jnp.asarray(scope.fill(x, get_extreme_value(x.dtype, greatest=False), axes))
    flat = scope.stock(node, data) if x.ndim else jnp.zeros((), int)
    if set(axes[1:]) & set(x.padded_axes):
        # The flat index counts the padding of the later axes; recompute it without that.
        indices, flat = jnp.unravel_index(flat, [x.capacities[k] for k in axes]), 0
        for axis, index in zip(axes, indices, strict=True):
            flat = flat * scope.value(x.lengths[axis]) + index
    size = product(x.lengths[axis] for axis in axes)
    return Padded(flat, _drop_axes(x.lengths, axes), symbolic_range=(0, size - 1))


@rule(Softmax, LogSoftmax, always=True)
def lower_softmax(scope: Scope, node: Apply, x: Padded) -> Padded:
    """Mask the logits once, where the inner graph would apply three masks."""
    block, offsets, *_ = get_offset_view(x)
    make_mask = partial(make_block_mask, scope, offsets, x.lengths, x.capacities)
    dtype = get_jax_dtype(node.outputs[0].type.dtype)
    logits = scope.shield(block.astype(dtype), make_mask())
    logits = apply_mask(logits, make_mask(_get_axes(node, x)), -np.inf)
    result = wrap_block(scope, scope.stock(node, logits), offsets, x.lengths)
    ends = (0, 1) if isinstance(node.op, Softmax) else (-np.inf, 0)
    return result.with_abstract_value(float_interval=FloatInterval(*ends))
