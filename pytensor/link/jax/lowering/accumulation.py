"""The dtype in which a sum or a product is accumulated.

PyTensor's default accumulator for float32 is float64. XLA's float32 sum is a tree reduction,
as NumPy's is, and is up to three times as fast, so a large sum keeps float32. An explicit
``acc_dtype`` arrives as a cast of the operand; see `pytensor.tensor.accumulator`.
"""

from collections.abc import Callable, Sequence
from math import prod

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array, get_jax_dtype
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.cost_model.lowering import MAX_CONTRACTED_SUM, MAX_SMALL_SUM
from pytensor.link.jax.primitives.x64_call import call_with_x64
from pytensor.scalar.basic import Add, Mul
from pytensor.tensor.accumulator import DEFAULT_WIDE_ACCUMULATORS


#: NumPy's pairwise sum adds this many terms sequentially.
MAX_SEQUENTIAL_TERMS = 16


def get_required_accumulator(node: Apply) -> np.dtype | None:
    """Return the ``acc_dtype`` of a `CAReduce`, if it changes more than the default rounding."""
    op, input_dtype = node.op, node.inputs[0].type.dtype
    output_dtype = np.dtype(node.outputs[0].type.dtype)
    if not isinstance(op.scalar_op, Add | Mul) or output_dtype.kind == "b":
        return None
    accumulator = np.dtype(op.acc_dtype or output_dtype)
    if {accumulator.kind, output_dtype.kind} <= set("iu"):
        # Integer arithmetic wraps, so only a narrower accumulator makes a difference.
        return accumulator if accumulator.itemsize < output_dtype.itemsize else None
    wide_dtype = DEFAULT_WIDE_ACCUMULATORS.get(input_dtype, output_dtype)
    is_default = accumulator in (output_dtype, wide_dtype)
    return None if is_default and input_dtype == output_dtype else accumulator


def reduce_in_dtype(
    reduce: Callable[..., Array], data: Array, accumulator: DTypeLike, dtype: DTypeLike
) -> Array:
    """Return ``reduce(data)`` as `dtype`, computed in `accumulator` even without 64-bit types."""
    data, dtype = jnp.asarray(data), get_jax_dtype(dtype)
    return call_with_x64(lambda: reduce(data.astype(accumulator)).astype(dtype))


def prevent_contraction(
    scope: Scope, node: Apply, data: Array, axes: Sequence[int]
) -> Array:
    """Keep XLA from lowering the `Sum` ``(X * v).sum(-1)`` to an inaccurate ``X @ v``."""
    producer = node.inputs[0].owner
    is_long = data.ndim - 1 in axes and data.shape[-1] > MAX_CONTRACTED_SUM
    if not (is_long and data.dtype == "float32" and scope.target.costs.is_cpu):
        return data
    if producer is None or not isinstance(getattr(producer.op, "scalar_op", None), Mul):
        return data
    patterns = {x.type.broadcastable for x in producer.inputs} - {(True,) * data.ndim}
    if len(patterns) < 2 and not scope.is_batched:
        return data
    return data + lax.optimization_barrier(jnp.zeros((), data.dtype))


def sum_accurately(scope: Scope, data: Array, axes: tuple[int, ...]) -> Array:
    """Return the sum of `data` over `axes`, in double precision where that costs nothing."""
    accumulator = DEFAULT_WIDE_ACCUMULATORS.get(data.dtype.name)
    # A loop repeats the conversion, and so may the caller of a standalone function.
    may_repeat = scope.loop_depth or scope.target.is_portable
    is_cheap = scope.target.costs.is_cpu and data.size <= MAX_SMALL_SUM
    is_long = prod(data.shape[axis] for axis in axes) > MAX_SEQUENTIAL_TERMS
    if accumulator and is_cheap and is_long and not may_repeat:
        return reduce_in_dtype(lambda x: x.sum(axes), data, accumulator, data.dtype)
    return jnp.sum(data, axes)
