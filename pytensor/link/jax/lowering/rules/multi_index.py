"""Conversion between flat indices and one index for each axis."""

import jax.numpy as jnp

from pytensor.bounds import Size, all_of, any_of, equal, less, maximum, product
from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array
from pytensor.link.jax.core import broadcasting
from pytensor.link.jax.core.abstract_values import get_element_expr
from pytensor.link.jax.core.padded import Padded, Value
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.lowering.indexing.axes import require_in_range
from pytensor.link.jax.lowering.static.index_ops import sort_major_to_minor
from pytensor.tensor.extra_ops import RavelMultiIndex, UnravelIndex


def _get_dims(scope: Scope, dims: Padded, ndim: int, index_count: Size) -> list[Size]:
    """Return the `ndim` elements of `dims`, which must be positive unless `index_count` is 0."""
    message = f"dims must be a sequence of length {ndim}, not {dims.lengths[0]}"
    scope.require_equal(dims.lengths[0], ndim, ValueError(message))
    sizes = [get_element_expr(dims, axis) for axis in range(ndim)]
    is_valid = any_of(equal(index_count, 0), all_of(*(less(0, n) for n in sizes)))
    scope.require(is_valid, ValueError(f"invalid dims: {sizes} must all be positive"))
    return sizes


@rule(UnravelIndex, always=True)
def lower_unravel_index(
    scope: Scope, node: Apply, flat: Padded, dims: Padded
) -> list[Padded]:
    sizes = _get_dims(scope, dims, len(node.outputs), product(flat.lengths))
    quotient: Array = flat.data.astype(int)
    message = f"an index is out of bounds for array with size {product(sizes)}"
    require_in_range(scope, Padded(quotient, flat.lengths), product(sizes), message)

    indices = {}
    for axis in reversed(sort_major_to_minor(range(len(sizes)), node.op.order)):
        quotient, index = jnp.divmod(quotient, scope.value(maximum(sizes[axis], 1)))
        indices[axis] = Padded(index, flat.lengths, symbolic_range=(0, sizes[axis] - 1))
    return [indices[axis] for axis in range(len(sizes))]


@rule(RavelMultiIndex, always=True)
def lower_ravel_multi_index(scope: Scope, node: Apply, *inputs: Padded) -> Padded:
    *indices, dims = inputs
    shapes = " ".join(broadcasting.format_shape(index.lengths) for index in indices)
    error = ValueError(f"operands could not be broadcast together with shapes {shapes}")
    lengths, capacities = shape = broadcasting.infer_numpy_broadcast(scope, indices)
    sizes = _get_dims(scope, dims, len(indices), product(lengths))

    flat: Value = 0
    for axis in sort_major_to_minor(range(len(sizes)), node.op.order):
        index = broadcasting.apply_numpy_broadcast(scope, indices[axis], shape, error)
        index = jnp.broadcast_to(index.astype(int), capacities)
        size = scope.value(maximum(sizes[axis], 1))
        if node.op.mode == "raise":
            message = "invalid entry in coordinates array"
            require_in_range(scope, Padded(index, lengths), sizes[axis], message)
        index = index % size if node.op.mode == "wrap" else index.clip(0, size - 1)
        flat = flat * size + index
    return Padded(flat, lengths, symbolic_range=(0, product(sizes) - 1))
