"""Concatenation and splitting."""

from itertools import accumulate

import jax.numpy as jnp
import numpy as np
from jax import lax

from pytensor.bounds import Size, all_of, clip, compute_range, equal, less_equal, unwrap
from pytensor.bounds.reals import FloatInterval
from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array, get_jax_dtype
from pytensor.link.jax.core.abstract_values import (
    get_element_expr,
    get_float_interval,
    get_symbolic_values,
    get_value_range,
    is_discrete,
    materialize_exprs,
)
from pytensor.link.jax.core.broadcasting import format_shape, unify_axes
from pytensor.link.jax.core.padded import Padded, replace_item, resize_array
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.lowering.indexing import SliceIndex, read_axis
from pytensor.tensor.basic import Join, Split


@rule(Join, always=True)
def lower_join(scope: Scope, node: Apply, *parts: Padded) -> Padded:
    dtype = np.dtype(node.outputs[0].type.dtype)
    return concatenate_padded(scope, parts, node.op.axis, dtype)


def concatenate_padded(
    scope: Scope, parts: tuple[Padded, ...], axis: int, dtype: np.dtype
) -> Padded:
    """Join `parts` along `axis`, writing each over the padding of the previous one.

    ::

        [a b . .], [c d e .]  ->  [a b c d e . . .]
    """
    axis %= parts[0].ndim
    error = ValueError(
        "all the input array dimensions except for the concatenation axis must match "
        f"exactly, but the shapes are {' '.join(format_shape(x.lengths) for x in parts)}"
    )
    length = sum(x.lengths[axis] for x in parts)
    # No array is long enough for a size such as ``9 - k`` to have overflowed.
    if isinstance(unwrapped := unwrap(length, 32), int) and unwrapped >= 0:
        length = unwrapped
    total_capacity = sum(x.capacities[axis] for x in parts)

    def choose_size(k: int) -> tuple[Size, int]:
        if k == axis:
            return scope.room(length, total_capacity)[:2]
        return unify_axes(scope, [(x, k) for x in parts], error)

    lengths, capacities = zip(*map(choose_size, range(parts[0].ndim)), strict=True)
    exprs = [e for x in parts if (e := get_symbolic_values(x)) is not None]
    if dtype.kind in "bi" and len(exprs) == len(parts):
        return materialize_exprs(scope, np.concatenate(exprs, axis), dtype)

    def resize_other_axes(data: Array, capacity: int) -> Array:
        return resize_array(data, replace_item(capacities, axis, capacity))

    arrays = [
        resize_other_axes(x.data, x.capacities[axis]).astype(get_jax_dtype(dtype))
        for x in parts
    ]
    # Up to and including the first padded part, the offsets are static.
    is_padded = [axis in x.padded_axes for x in parts]
    static_count = [*is_padded, True].index(True) + 1
    data: Array = jnp.concatenate(arrays[:static_count], axis)
    if static_count < len(parts):
        ends = list(accumulate(x.lengths[axis] for x in parts))
        # XLA would clamp an update that overruns the array, and a larger array is a copy.
        stops = [
            compute_range(end).high + x.capacities[axis]
            for end, x in zip(ends, parts[1:])
        ]
        data = resize_other_axes(data, min(total_capacity, max(stops)))
        for k in range(static_count, len(parts)):
            start = scope.value(ends[k - 1])
            data = lax.dynamic_update_slice_in_dim(data, arrays[k], start, axis)

    result = Padded(resize_array(data, capacities), lengths)
    if is_discrete(result):
        ranges = [get_value_range(x) for x in parts]
        value_range = min(r.low for r in ranges), max(r.high for r in ranges)
        return result.with_abstract_value(symbolic_range=value_range)
    if result.dtype.kind == "f":
        values = (end for x in parts for end in get_float_interval(x))
        interval = FloatInterval.from_values(values).round_to(result.dtype)
        return result.with_abstract_value(float_interval=interval)
    return result


@rule(Split, always=True)
def lower_split(scope: Scope, node: Apply, x: Padded, splits: Padded) -> list[Padded]:
    """Check the sizes `splits`, and read each part as a slice of `x`."""
    axis, count = node.op.axis % x.ndim, node.op.len_splits
    text = f"Length of splits is not equal to n_splits: {splits.lengths[0]} vs {count}"
    scope.require_equal(splits.lengths[0], count, ValueError(text))
    sizes = [get_element_expr(splits, k) for k in range(count)]
    length, capacity = x.lengths[axis], x.capacities[axis]
    error = ValueError(f"Split sizes cannot be negative: {sizes}")
    scope.require(all_of(*(less_equal(0, size) for size in sizes)), error)
    scope.require(
        all_of(equal(sum(sizes), length), *(less_equal(n, capacity) for n in sizes)),
        ValueError(f"Split sizes do not sum up to input length along axis: {length}"),
    )
    slices = [
        SliceIndex(clip(start, 0, capacity), 1, *scope.room(size, capacity)[:2])
        for start, size in zip(accumulate([0, *sizes]), sizes, strict=False)
    ]
    return [read_axis(scope, x, axis, s) for s in slices]
