"""Reshaping, which moves elements wherever there is padding between them."""

import operator
from collections.abc import Sequence
from math import prod

import jax.numpy as jnp

from pytensor import bounds
from pytensor.bounds import (
    Size,
    compute_range,
    equal,
    less,
    less_equal,
    product,
    select,
)
from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array
from pytensor.link.jax.core.abstract_values import get_element_expr, get_symbolic_values
from pytensor.link.jax.core.padded import Padded, align_to_axis, resize_array
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.tensor.shape import Reshape


@rule(Reshape, always=True)
def lower_reshape(scope: Scope, node: Apply, x: Padded, shape: Padded) -> Padded:
    ndim, (length,) = node.op.ndim, shape.lengths
    text = f"Shape argument to Reshape has incorrect length: {length}, should be {ndim}"
    scope.require_equal(length, ndim, ValueError(text))
    return reshape_padded(scope, x, [get_element_expr(shape, k) for k in range(ndim)])


def reshape_padded(scope: Scope, x: Padded, shape: Sequence[Size]) -> Padded:
    """Return ``x.reshape(shape)``.

    Leading and trailing axes that keep their lengths are not moved. The others are
    gathered if there is padding between their elements::

        [[a b .]
         [c d .]]  ->  [a b c d . .]
    """
    sizes = _resolve_shape(scope, product(x.lengths), shape)
    prefix = _count_common_prefix(x.lengths, sizes)
    suffix = _count_common_prefix(x.lengths[prefix:][::-1], sizes[prefix:][::-1])
    old, new = slice(prefix, x.ndim - suffix), slice(prefix, len(sizes) - suffix)
    head, tail = x.capacities[:prefix], x.capacities[old.stop :]

    choices, min_length = [], int(all(compute_range(n).low > 0 for n in x.lengths))
    for k in range(new.start, new.stop):
        others = *sizes[:k], *sizes[k + 1 :]
        divisor = prod(max(compute_range(n).low, min_length) for n in others)
        # If another length may be 0, the array's size does not bound this one.
        max_length = x.data.size // divisor if divisor else None
        choices.append(scope.room(sizes[k], max_length))
    lengths = *x.lengths[:prefix], *(c.length for c in choices), *x.lengths[old.stop :]
    middle = tuple(choice.capacity for choice in choices)
    if x.data.size == 0 or prod(middle) == 0:
        return Padded(jnp.zeros((*head, *middle, *tail), x.data.dtype), lengths)

    data = x.data.reshape((*head, prod(x.capacities[old]), *tail))
    if _is_compact(x.lengths[old]) and _is_compact(lengths[new]):
        data = resize_array(data, (*head, prod(middle), *tail))
        data = data.reshape(*head, *middle, *tail)
    else:
        indices = _make_flat_indices(scope, lengths[new], middle)
        indices = _to_padded_indices(scope, indices, x.lengths[old], x.capacities[old])
        data = jnp.take(data, indices, axis=prefix, mode="clip")
    result = x.wrap_rearranged(data, lengths)
    if (exprs := get_symbolic_values(x)) is None or result.padded_axes:
        return result
    return result.with_abstract_value(symbolic_values=exprs.reshape(result.capacities))


def _resolve_shape(scope: Scope, size: Size, shape: Sequence[Size]) -> list[Size]:
    """Infer the negative length of `shape`, if any, and check that it has this `size`."""
    flags = [0 if scope.guard_or_false(less_equal(0, n)) else less(n, 0) for n in shape]
    pairs = list(zip(flags, shape, strict=True))
    explicit_size = product(select(is_negative, 1, n) for is_negative, n in pairs)
    inferred = bounds.floor_divide(size, bounds.maximum(explicit_size, 1))
    lengths = [select(is_negative, inferred, n) for is_negative, n in pairs]
    is_valid = bounds.all_of(
        less_equal(sum(flags), 1),
        bounds.any_of(equal(sum(flags), 0), less(0, explicit_size)),
        equal(product(lengths), size),
    )
    message = f"cannot reshape array of size {size} into shape {tuple(shape)}"
    scope.require(is_valid, ValueError(message))
    return lengths


def _count_common_prefix(a: Sequence[Size], b: Sequence[Size]) -> int:
    """Return how many leading lengths `a` and `b` have in common."""
    return [*map(operator.eq, a, b), False].index(False)


def _is_compact(lengths: Sequence[Size]) -> bool:
    """Return whether all padding follows all elements, in row-major order."""
    leading_ones = _count_common_prefix(lengths, [1] * len(lengths))
    return all(isinstance(length, int) for length in lengths[leading_ones + 1 :])


def _make_flat_indices(
    scope: Scope, lengths: Sequence[Size], capacities: Sequence[int]
) -> Array:
    """Return an array of `capacities` with each element's row-major index in `lengths`."""
    indices: Array = jnp.zeros((), int)
    for axis, (length, capacity) in enumerate(zip(lengths, capacities, strict=True)):
        coordinates = align_to_axis(jnp.arange(capacity), axis, len(lengths))
        indices = indices * scope.value(length) + coordinates
    return indices


def _to_padded_indices(
    scope: Scope, indices: Array, lengths: Sequence[Size], capacities: Sequence[int]
) -> Array:
    """Convert row-major `indices` in `lengths` to row-major indices in `capacities`."""
    if _is_compact(lengths):
        return indices
    offsets: Array | int = 0
    for axis in range(len(lengths) - 1, 0, -1):
        divisor = scope.value(bounds.maximum(lengths[axis], 1))
        indices, index = jnp.divmod(indices, divisor)
        offsets = offsets + index * prod(capacities[axis + 1 :])
    return offsets + indices * prod(capacities[1:])
