"""Python's slice arithmetic as elementwise graphs, and vectorization of dynamic slices."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import _vectorize_node
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorLike
from pytensor.tensor.basic import (
    arange,
    as_tensor_variable,
    constant,
    expand_dims,
    join,
    second,
    switch,
)
from pytensor.tensor.dynamic_subtensor import (
    DynamicIncSubtensor,
    DynamicSubtensor,
    SliceLength,
    is_omitted,
)
from pytensor.tensor.extra_ops import broadcast_shape, broadcast_to
from pytensor.tensor.math import clip, eq, maximum, minimum, neq
from pytensor.tensor.shape import shape_padleft, shape_padright
from pytensor.tensor.subtensor import inc_subtensor, unflatten_index_variables
from pytensor.tensor.variable import TensorVariable


#: An integer tensor, or None or `NoneConst` for an omitted start, stop or step.
type SliceBound = Any

INT64_MAX = np.iinfo("int64").max

check_step = CheckAndRaise(ValueError, "slice step cannot be zero")
check_equal_lengths = CheckAndRaise(
    ValueError, "The slices of a batch must all have the same length"
)


def saturate_to_int64(index: TensorVariable) -> TensorVariable:
    """Cast `index` to int64. Larger values, which exceed every axis, become its maximum."""
    if index.type.dtype == "uint64":
        index = minimum(index, np.uint64(INT64_MAX))
    return index.astype("int64")


def normalize_slice(
    size: TensorLike, start: SliceBound, stop: SliceBound, step: SliceBound
) -> tuple[TensorVariable, ...]:
    """Return the first index, step and length of ``range(size)[start:stop:step]``.

    The arguments broadcast against each other.
    """
    size = saturate_to_int64(as_tensor_variable(size))
    if is_omitted(step):
        step = constant(1, dtype="int64")
    else:
        # The most negative step has no absolute value.
        step = maximum(saturate_to_int64(step), -INT64_MAX)
        step = check_step(step, neq(step, 0).all())
    is_reversed = step < 0
    lowest, highest = switch(is_reversed, -1, 0), switch(is_reversed, size - 1, size)

    def normalize_bound(bound: SliceBound, default: TensorVariable) -> TensorVariable:
        if is_omitted(bound):
            return default
        bound = saturate_to_int64(bound)
        return clip(switch(bound < 0, bound + size, bound), lowest, highest)

    first = normalize_bound(start, switch(is_reversed, highest, lowest))
    end = normalize_bound(stop, switch(is_reversed, lowest, highest))
    distance = switch(is_reversed, first - end, end - first)
    return first, step, switch(distance > 0, (distance - 1) // abs(step) + 1, 0)


def _get_common_length(lengths: TensorVariable) -> TensorVariable:
    """Return the value that all `lengths` must share, or zero for an empty batch."""
    longest = join(0, lengths.ravel(), np.zeros(1, "int64")).max()
    all_equal = eq(lengths, longest).all()
    return cast(TensorVariable, check_equal_lengths(longest, all_equal))


def _make_gather_indices(
    x: TensorVariable, core_ndim: int, indices: Sequence[Any]
) -> tuple[TensorVariable, ...]:
    """Convert batched basic `indices` to one integer array for each axis of `x`."""
    batch_ndim = x.type.ndim - core_ndim
    indices = [*indices, *[slice(None)] * (core_ndim - len(indices))]
    slice_count = sum(isinstance(index, slice) for index in indices)
    arrays = [
        shape_padright(arange(x.shape[axis]), batch_ndim - axis - 1 + slice_count)
        if not x.type.broadcastable[axis]
        else constant(np.zeros((1,) * (batch_ndim - axis + slice_count), "int64"))
        for axis in range(batch_ndim)
    ]
    remaining_slices = slice_count
    for axis, index in enumerate(indices, start=batch_ndim):
        if not isinstance(index, slice):
            arrays.append(shape_padright(index, slice_count))
            continue
        remaining_slices -= 1
        first, step, lengths = normalize_slice(
            x.shape[axis], index.start, index.stop, index.step
        )
        length = _get_common_length(lengths) if lengths.type.ndim else lengths
        first = second(lengths, first)  # The stop alone may have batch axes.
        offsets = shape_padright(arange(length), remaining_slices)
        arrays.append(
            shape_padright(first, slice_count)
            + shape_padright(step, slice_count) * offsets
        )
    return tuple(arrays)


@_vectorize_node.register(SliceLength)
def vectorize_slice_length(
    op: SliceLength, node: Apply, size: TensorVariable, *bounds: Variable
) -> Apply | list[Variable]:
    if all(is_omitted(value) or value.type.ndim == 0 for value in (size, *bounds)):
        return op.make_node(size, *bounds)
    _first, _step, length = normalize_slice(size, *bounds)
    return [length]


@_vectorize_node.register(DynamicSubtensor)
def vectorize_dynamic_subtensor(
    op: DynamicSubtensor, node: Apply, x: TensorVariable, *indices: TensorVariable
) -> Apply | list[Variable]:
    core_ndim = node.inputs[0].type.ndim
    if not any(index.type.ndim for index in indices):
        batch_axes = (slice(None),) * (x.type.ndim - core_ndim)
        return DynamicSubtensor(batch_axes + op.idx_list).make_node(x, *indices)
    basic_indices = unflatten_index_variables(indices, op.idx_list)
    return [x[_make_gather_indices(x, core_ndim, basic_indices)]]


@_vectorize_node.register(DynamicIncSubtensor)
def vectorize_dynamic_inc_subtensor(
    op: DynamicIncSubtensor,
    node: Apply,
    x: TensorVariable,
    y: TensorVariable,
    *indices: TensorVariable,
) -> Apply | list[Variable]:
    batch_shapes = [
        tuple(new.shape)[: new.type.ndim - old.type.ndim]
        for new, old in zip((x, y, *indices), node.inputs, strict=True)
    ]
    batch_shape = broadcast_shape(
        *(
            [
                1 if is_broadcast else size
                for size, is_broadcast in zip(shape, new.type.broadcastable)
            ]
            for shape, new in zip(batch_shapes, (x, y, *indices), strict=True)
        ),
        arrays_are_shapes=True,
    )
    core_ndim, y_core_ndim = (old.type.ndim for old in node.inputs[:2])
    x = broadcast_to(x, (*batch_shape, *tuple(x.shape)[len(batch_shapes[0]) :]))

    # Align the batch axes of `y` with those of the slice.
    slice_ndim = core_ndim - sum(isinstance(index, int) for index in op.idx_list)
    y_batch_ndim = len(batch_shapes[1])
    missing_axes = range(y_batch_ndim, y_batch_ndim + slice_ndim - y_core_ndim)
    y = expand_dims(y, tuple(missing_axes))
    y = shape_padleft(y, len(batch_shape) - y_batch_ndim)

    if not any(index.type.ndim for index in indices):
        idx_list = (slice(None),) * len(batch_shape) + op.idx_list
        batched_op = DynamicIncSubtensor(idx_list, op.set_instead_of_inc)
        return batched_op.make_node(x, y, *indices)
    basic_indices = unflatten_index_variables(indices, op.idx_list)
    selected = x[_make_gather_indices(x, core_ndim, basic_indices)]
    return [inc_subtensor(selected, y, set_instead_of_inc=op.set_instead_of_inc)]
