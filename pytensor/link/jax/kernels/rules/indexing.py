"""Reads and writes at run-time indices. Each index is clamped or tested before it is used."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from jax.lax import GatherScatterMode

from pytensor.link.jax.kernels import scalars
from pytensor.link.jax.kernels.builder import (
    BIT,
    I64,
    INT64,
    ZERO,
    Builder,
    DType,
    Index,
    Tensor,
    Value,
    make_constant,
)
from pytensor.link.jax.kernels.frame import Frame, register_pure_rule, register_rule
from pytensor.link.jax.kernels.program import Node, Shape, UnsupportedError


_COMBINERS = {
    "scatter": lambda b, dtype, old, new: new,
    **{
        f"scatter{separator}{name}": scalars.SCALAR_FUNCTIONS[name]
        for name in ("add", "sub", "mul", "min", "max")
        for separator in "-_"
    },
}


def _clamp_start(
    b: Builder, start: Value, dtype: DType, limit: int
) -> tuple[Value, Value]:
    """Return `start` clamped to ``0..limit``, and whether it was in that range."""
    b.count_operations(2)
    start = scalars.convert_scalar(b, dtype, start, INT64)
    is_valid = b.icmp_unsigned("<=", start, I64(limit))
    if dtype.kind == "i":
        start = b.call_intrinsic("smax", start, ZERO)
    return b.call_intrinsic("umin", start, I64(limit)), is_valid


def _clamp_starts(
    b: Builder, starts: Sequence[Tensor], shape: Shape, window: Shape
) -> Index:
    return [
        ZERO if n == size else _clamp_start(b, x.read_first(), x.dtype, n - size)[0]
        for x, n, size in zip(starts, shape, window, strict=True)
    ]


@register_pure_rule("dynamic_slice")
def emit_dynamic_slice(b: Builder, node: Node, x: Tensor, *starts: Tensor) -> Tensor:
    shape = node.outputs[0].shape
    origin = _clamp_starts(b, starts, x.shape, shape)
    return x.make_view(shape, lambda index: [*map(b.add_indices, origin, index)])


@register_rule("dynamic_update_slice")
def emit_dynamic_update(frame: Frame, node: Node) -> list[Tensor]:
    b, result = frame.builder, frame.acquire_buffer(node.inputs[0], node.outputs[0])
    update, *starts = frame.get_tensors(node.inputs[1:])
    origin = _clamp_starts(b, starts, result.shape, update.shape)
    with b.loop_over(update.shape) as index:
        result.write_element([*map(b.add_indices, origin, index)], update.read(index))
    return [result]


class _Windows:
    """The windows of an array of `shape` that a gather reads or a scatter writes.

    Parameters
    ----------
    slices_shape
        The shape of the gather's result, or of the scatter's updates.
    numbers
        The primitive's dimension numbers, whose fields correspond for the two.
    """

    def __init__(
        self,
        shape: Shape,
        slices_shape: Shape,
        indices: Tensor,
        numbers: Sequence[Shape],
    ) -> None:
        window_axes, collapsed, self.indexed_axes, batched, index_axes = numbers
        self.shape, self.indices = shape, indices
        self.batch_pairs = list(zip(batched, index_axes, strict=True))
        self.sliced = [k for k in range(len(shape)) if k not in (*collapsed, *batched)]
        self.window_shape = [slices_shape[k] for k in window_axes]
        batch_axes = [k for k in range(len(slices_shape)) if k not in window_axes]
        self.batch_shape = [slices_shape[k] for k in batch_axes]
        self.order = np.argsort([*batch_axes, *window_axes]).tolist()

    def compute_origin(self, b: Builder, batch: Index) -> tuple[Index, Value]:
        """Return the clamped origin of the window `batch`, and whether no clamping was needed."""
        origin, flags = [ZERO] * len(self.shape), [BIT(1)]
        sizes = dict(zip(self.sliced, self.window_shape, strict=True))
        for axis, index_axis in self.batch_pairs:
            origin[axis] = batch[index_axis]
        for k, axis in enumerate(self.indexed_axes):
            start = self.indices.read([*batch, I64(k) if k else ZERO])
            limit = self.shape[axis] - sizes.get(axis, 1)
            origin[axis], is_valid = _clamp_start(b, start, self.indices.dtype, limit)
            flags.append(is_valid)
        return origin, reduce(b.and_, flags)

    def get_array_index(self, b: Builder, origin: Index, offsets: Index) -> Index:
        shifts = dict(zip(self.sliced, offsets, strict=True))
        return [b.add_indices(i, shifts.get(k, ZERO)) for k, i in enumerate(origin)]

    def get_slices_index(self, batch: Index, offsets: Index) -> Index:
        return [[*batch, *offsets][k] for k in self.order]


@register_pure_rule("gather")
def emit_gather(b: Builder, node: Node, x: Tensor, indices: Tensor) -> Tensor:
    [output], mode = node.outputs, node.params["mode"]
    if not x.size or mode == GatherScatterMode.ONE_HOT:
        raise UnsupportedError(f"kernels do not gather from {x.shape} in {mode}")
    x = b.evaluate_once(x) if output.size > x.size else x
    windows = _Windows(x.shape, output.shape, indices, node.params["dimension_numbers"])
    result = b.allocate_buffer(output.shape, output.dtype)
    with b.loop_over(windows.batch_shape) as batch:
        origin, is_valid = windows.compute_origin(b, batch)
        with b.loop_over(windows.window_shape) as offsets:
            value = x.read(windows.get_array_index(b, origin, offsets))
            if mode == GatherScatterMode.FILL_OR_DROP:
                fill_value = make_constant(node.params["fill_value"], x.dtype)
                value = b.select(is_valid, value, fill_value)
            result.write_element(windows.get_slices_index(batch, offsets), value)
    return result


@register_rule(*_COMBINERS)
def emit_scatter(frame: Frame, node: Node) -> list[Tensor]:
    function = node.params["update_jaxpr"]
    if node.name == "scatter" and function is not None and function.eqns:
        raise UnsupportedError("kernels do not support scatter with a custom function")
    b, result = frame.builder, frame.acquire_buffer(node.inputs[0], node.outputs[0])
    indices, updates = frame.get_tensors(node.inputs[1:])
    numbers = node.params["dimension_numbers"]
    windows = _Windows(result.shape, updates.shape, indices, numbers)
    with b.loop_over(windows.batch_shape) as batch:
        origin, is_valid = windows.compute_origin(b, batch)
        is_clipped = node.params["mode"] == GatherScatterMode.CLIP
        with (
            b.if_then(BIT(1) if is_clipped else is_valid),
            b.loop_over(windows.window_shape) as offsets,
        ):
            index = windows.get_array_index(b, origin, offsets)
            update = updates.read(windows.get_slices_index(batch, offsets))
            combine = _COMBINERS[node.name]
            result.write_element(
                index, combine(b, result.dtype, result.read(index), update)
            )
    return [result]
