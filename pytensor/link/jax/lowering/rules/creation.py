"""Ops that create an array whose shape depends on input values."""

from math import prod

import jax.numpy as jnp
import numpy as np

from pytensor import bounds
from pytensor.bounds import equal, less, maximum, minimum, multiply, select
from pytensor.bounds.interval import INT64
from pytensor.bounds.reals import compute_image
from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import get_jax_dtype
from pytensor.link.jax.core.abstract_values import (
    get_expr,
    get_float_interval,
    get_symbolic_range,
    get_symbolic_values,
    is_discrete,
    materialize_exprs,
)
from pytensor.link.jax.core.broadcasting import resize_for_broadcast
from pytensor.link.jax.core.padded import Padded, make_progression
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.cost_model.rules import MAX_CONSTANT_ALLOC_SIZE
from pytensor.link.jax.cost_model.tracing import MAX_SYMBOLIC_VALUES
from pytensor.link.jax.lowering.constant_folding import is_foldable_size
from pytensor.link.jax.lowering.indexing import find_nonzero
from pytensor.link.jax.lowering.indexing.write import make_broadcast_error
from pytensor.link.jax.lowering.static.scalar_fixes import divide_exactly
from pytensor.tensor.basic import Alloc, AllocEmpty, ARange, Nonzero


@rule(AllocEmpty, always=True)
def lower_alloc_empty(scope: Scope, node: Apply, *sizes: Padded) -> Padded:
    lengths, capacities = scope.choose_capacities(map(get_expr, sizes))
    scope.planner.check_size(prod(capacities))
    return Padded(jnp.zeros(capacities, get_jax_dtype(node.op.dtype)), lengths)


@rule(Alloc, always=True)
def lower_alloc(scope: Scope, node: Apply, x: Padded, *sizes: Padded) -> Padded:
    """Broadcast `x` to `sizes`. A small integer result stays known, for use as a shape."""
    lengths, capacities = scope.choose_capacities(map(get_expr, sizes))
    scope.planner.check_size(size := prod(capacities))
    pattern, first = node.inputs[0].type.broadcastable, len(lengths) - x.ndim
    for axis, length in enumerate(x.lengths):
        if not pattern[axis]:
            error = ValueError(Alloc._runtime_broadcast_error_msg)
            if length != 1:
                error = make_broadcast_error(x.lengths, lengths)
            scope.require_equal(length, lengths[first + axis], error)

    data = resize_for_broadcast(x, pattern, capacities[first:])
    if not is_discrete(x):
        return x.wrap_rearranged(jnp.broadcast_to(data, capacities), lengths)
    if x.is_known and lengths == capacities and size <= MAX_CONSTANT_ALLOC_SIZE:
        return Padded.from_array(np.broadcast_to(data, capacities))
    is_small = lengths == capacities and size <= MAX_SYMBOLIC_VALUES
    exprs = get_symbolic_values(x)
    if exprs is not None and x.dtype != "uint64" and is_small:
        return materialize_exprs(scope, np.broadcast_to(exprs, capacities), x.dtype)
    data = jnp.broadcast_to(data, capacities)
    return Padded(data, lengths, symbolic_range=get_symbolic_range(x))


@rule(ARange, always=True)
def lower_arange(scope: Scope, node: Apply, *inputs: Padded) -> Padded:
    """Return the range with its abstract value, so that indexing by it needs no check."""
    dtype = np.dtype(node.op.dtype)
    if not all(map(is_discrete, inputs)):
        return _lower_float_arange(scope, dtype, *inputs)

    start, stop, step = map(get_expr, inputs)
    scope.require(1 - equal(step, 0), ZeroDivisionError("division by zero"))
    is_descending = less(step, 0)
    distance = select(is_descending, start - stop, stop - start)
    size = bounds.range_length(distance, select(is_descending, -step, step))
    length, capacity, _ = scope.room(size)
    scope.planner.check_size(capacity)

    is_static = all(isinstance(n, int) for n in (start, step, length))
    xp = np if is_static and is_foldable_size(capacity, dtype) else jnp
    data = scope.value(start) + scope.value(step) * xp.arange(capacity)
    result = Padded(data.astype(dtype if xp is np else get_jax_dtype(dtype)), (length,))
    if not is_discrete(result):
        return result
    last = start + multiply(step, length - 1)
    if isinstance(step, int):
        # An empty range has no element that contradicts this.
        value_range = (start, stop - 1) if step > 0 else (stop + 1, start)
    else:
        value_range = minimum(start, last), maximum(start, last)
    result = result.with_abstract_value(symbolic_range=value_range)
    if dtype == "int64":
        function = make_progression(start, step)
        return result.with_abstract_value(index_function=function, is_distinct=True)
    return result


def _lower_float_arange(scope: Scope, dtype: np.dtype, *inputs: Padded) -> Padded:
    """Return a range of floats, whose length is bounded by the intervals of `inputs`."""
    if all(x.is_known for x in inputs):
        values = np.arange(*(x.data.item() for x in inputs), dtype=dtype)
        return Padded.from_array(values)
    start, stop, step = (jnp.asarray(x.data, float) for x in inputs)
    scope.require(step != 0, ZeroDivisionError("division by zero"))
    count = jnp.ceil(divide_exactly(stop - start, step))
    scope.require(jnp.isfinite(count), ValueError("arange: cannot compute length"))
    starts, stops, steps = (get_float_interval(x).round_to(count.dtype) for x in inputs)
    counts = compute_image(np.divide, compute_image(np.subtract, stops, starts), steps)
    counts = compute_image(np.ceil, counts.add_rounding_error(count.dtype))
    max_length = counts.truncate_to(INT64).high
    size = scope.symbol("<length of arange>", count.clip(0).astype(int), 0, max_length)
    length, capacity, _ = scope.room(size)
    # NumPy steps by the difference of the first two elements, in the result's dtype.
    first, second = (x.astype(get_jax_dtype(dtype)) for x in (start, start + step))
    data = first + (second - first) * jnp.arange(capacity, dtype=first.dtype)
    return Padded(data, (length,))


@rule(Nonzero, always=True)
def lower_nonzero(scope: Scope, node: Apply, x: Padded) -> list[Padded]:
    return find_nonzero(scope, x)
