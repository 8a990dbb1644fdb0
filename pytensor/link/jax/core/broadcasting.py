"""Broadcasting of padded operands to common lengths and capacities."""

from collections.abc import Sequence

import jax.numpy as jnp

from pytensor.bounds import Size, any_of, equal, select
from pytensor.link.jax.core.padded import Array, Padded, replace_item, resize_array
from pytensor.link.jax.core.scope import PaddedShape, Scope


def format_shape(lengths: Sequence[Size]) -> str:
    return str(tuple(lengths))


def unify_axes(
    scope: Scope, axes: Sequence[tuple[Padded, int]], error: Exception
) -> tuple[Size, int]:
    """Return the common length and capacity of `axes`, which are ``(operand, axis)`` pairs.

    The call raises `error` if their lengths differ.
    """
    sizes = [(x.lengths[axis], x.capacities[axis]) for x, axis in axes]
    # Prefer a static length, and then the smallest capacity.
    length, capacity = min(sizes, key=lambda s: (not isinstance(s[0], int), s[1]))
    for other_length, _ in sizes:
        scope.require_equal(length, other_length, error)
    return length, capacity


def unify_shapes(
    scope: Scope, operands: Sequence[Padded], patterns: Sequence[Sequence[bool]]
) -> PaddedShape:
    """Return the shape of the leading axes of `operands` under PyTensor's broadcasting.

    An axis broadcasts only if the operand's pattern in `patterns` marks it.
    """
    if not any(patterns):
        return (), ()
    shapes = " ".join(format_shape(x.lengths) for x in operands)
    error = ValueError(f"operands could not be broadcast together with shapes {shapes}")
    sizes = []
    for axis, broadcastable in enumerate(zip(*patterns, strict=True)):
        pairs = zip(operands, broadcastable, strict=True)
        axes = [(x, axis) for x, is_broadcast in pairs if not is_broadcast]
        sizes.append(unify_axes(scope, axes, error) if axes else (1, 1))
    return tuple(n for n, _ in sizes), tuple(capacity for _, capacity in sizes)


def resize_for_broadcast(
    x: Padded, pattern: Sequence[bool], capacities: Sequence[int]
) -> Array:
    """Return the data of `x`, with leading axes of `capacities`, or 1 where `pattern` is true."""
    leading = [1 if b else c for b, c in zip(pattern, capacities, strict=True)]
    return resize_array(x.data, [*leading, *x.capacities[len(leading) :]])


def infer_numpy_broadcast(scope: Scope, operands: Sequence[Padded]) -> PaddedShape:
    """Return the shape of `operands` under NumPy's rule: any run-time length of 1 broadcasts.

    This checks nothing. `apply_numpy_broadcast` does.
    """
    lengths, capacities = [], []
    for axis in range(-max(x.ndim for x in operands), 0):
        length: Size = 1
        capacity = 1
        for x in operands:
            if x.ndim < -axis or x.lengths[axis] == 1:
                continue
            x_length, x_capacity = x.lengths[axis], x.capacities[axis]
            if length == 1 or scope.guard_or_false(equal(length, x_length)):
                if length == 1 or not isinstance(length, int):
                    length, capacity = x_length, x_capacity
            elif isinstance(x_length, int):
                length, capacity = x_length, x_capacity
            elif not isinstance(length, int):
                length = select(equal(length, 1), x_length, length)
                capacity = max(capacity, x_capacity)
        lengths.append(length)
        capacities.append(capacity)
    return tuple(lengths), tuple(capacities)


def apply_numpy_broadcast(
    scope: Scope, x: Padded, shape: PaddedShape, error: Exception
) -> Array:
    """Return the data of `x`, made broadcastable to the capacities of `shape`.

    The call raises `error` if NumPy could not broadcast `x` to the lengths of `shape`.
    """
    lengths, capacities = shape
    if (extra_ndim := x.ndim - len(lengths)) > 0:
        for length in x.lengths[:extra_ndim]:
            scope.require_equal(length, 1, error)
        trailing = x.capacities[extra_ndim:]
        data = resize_array(x.data, (1,) * extra_ndim + trailing)
        x = Padded(data.reshape(trailing), x.lengths[extra_ndim:])

    data = x.data.reshape((1,) * (len(lengths) - x.ndim) + x.capacities)
    for axis, length in enumerate(x.lengths, len(lengths) - x.ndim):
        if length == 1:
            continue
        resized = resize_array(data, replace_item(data.shape, axis, capacities[axis]))
        if not scope.guard_or_false(is_equal := equal(length, lengths[axis])):
            scope.require(any_of(is_equal, is_one := equal(length, 1)), error)
            if is_one != 0:
                first = resize_array(data, replace_item(data.shape, axis, 1))
                resized = jnp.where(scope.value(is_one), first, resized)
        data = resized
    return data
