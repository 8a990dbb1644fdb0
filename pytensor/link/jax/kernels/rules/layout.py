"""Primitives that rearrange elements at static indices. Most are views."""

from collections.abc import Sequence
from itertools import accumulate

from pytensor.link.jax.kernels import scalars
from pytensor.link.jax.kernels.builder import (
    I64,
    INT64,
    ZERO,
    Buffer,
    Builder,
    Index,
    Tensor,
    Value,
    make_constant,
    make_uniform,
)
from pytensor.link.jax.kernels.frame import register_pure_rule
from pytensor.link.jax.kernels.program import Node, Shape


def transpose_tensor(x: Tensor, permutation: Sequence[int]) -> Tensor:
    if list(permutation) == sorted(permutation):
        return x
    inverse = [list(permutation).index(axis) for axis in range(len(x.shape))]
    shape = tuple(x.shape[axis] for axis in permutation)
    return x.make_view(shape, lambda index: [index[k] for k in inverse])


def reshape_tensor(b: Builder, x: Tensor, shape: Shape) -> Tensor:
    old_lengths, new_lengths = ([n for n in s if n != 1] for s in (x.shape, shape))
    if isinstance(x, Buffer) or old_lengths != new_lengths:
        return b.materialize_tensor(x).reshape(shape)

    def map_index(index: Index) -> Index:
        remaining = (i for i, n in zip(index, shape, strict=True) if n != 1)
        return [ZERO if n == 1 else next(remaining) for n in x.shape]

    return x.make_view(shape, map_index)


def _map_affinely(
    b: Builder, index: Index, starts: Sequence[int], steps: Sequence[int]
) -> Index:
    scale = lambda i, step: i if step == 1 or i is ZERO else b.mul(i, I64(int(step)))
    return [
        b.add_indices(scale(i, step), I64(int(start)) if start else ZERO)
        for i, start, step in zip(index, starts, steps, strict=True)
    ]


def _slice_tensor(
    b: Builder,
    x: Tensor,
    shape: Shape,
    starts: Sequence[int],
    steps: Sequence[int] = (),
) -> Tensor:
    steps = steps or [1] * len(shape)
    return x.make_view(shape, lambda index: _map_affinely(b, index, starts, steps))


def _make_axis_offset(rank: int, axis: int, offset: int) -> list[int]:
    return [offset * (k == axis) for k in range(rank)]


@register_pure_rule("reshape", "squeeze")
def emit_reshape(b: Builder, node: Node, x: Tensor) -> Tensor:
    if node.name == "reshape" and node.params["dimensions"] is not None:
        x = transpose_tensor(x, node.params["dimensions"])
    return reshape_tensor(b, x, node.outputs[0].shape)


@register_pure_rule("transpose")
def emit_transpose(b: Builder, node: Node, x: Tensor) -> Tensor:
    return transpose_tensor(x, node.params["permutation"])


@register_pure_rule("broadcast_in_dim")
def emit_broadcast(b: Builder, node: Node, x: Tensor) -> Tensor:
    [output], axes = node.outputs, node.params["broadcast_dimensions"]
    if output.size == x.size and list(axes) == sorted(axes):
        return reshape_tensor(b, x, output.shape)
    pairs = list(zip(x.shape, axes, strict=True))
    map_index = lambda index: [ZERO if n == 1 else index[axis] for n, axis in pairs]
    return b.evaluate_once(x).make_view(output.shape, map_index)


@register_pure_rule("tile")
def emit_tile(b: Builder, node: Node, x: Tensor) -> Tensor:
    map_index = lambda index: [b.urem(i, I64(n)) for i, n in zip(index, x.shape)]
    return b.evaluate_once(x).make_view(node.outputs[0].shape, map_index)


@register_pure_rule("slice")
def emit_slice(b: Builder, node: Node, x: Tensor) -> Tensor:
    starts, steps = node.params["start_indices"], node.params["strides"] or ()
    return _slice_tensor(b, x, node.outputs[0].shape, starts, steps)


@register_pure_rule("rev")
def emit_reversal(b: Builder, node: Node, x: Tensor) -> Tensor:
    steps = [-1 if k in node.params["dimensions"] else 1 for k in range(len(x.shape))]
    starts = [(n - 1) * (step < 0) for n, step in zip(x.shape, steps, strict=True)]
    return _slice_tensor(b, x, x.shape, starts, steps)


@register_pure_rule("split", "unstack")
def emit_split(b: Builder, node: Node, x: Tensor) -> list[Tensor]:
    x, axis, parts = b.evaluate_once(x), node.params["axis"], []
    sizes = [*map(int, node.params.get("sizes", [1] * len(node.outputs)))]
    for output, size, stop in zip(node.outputs, sizes, accumulate(sizes), strict=True):
        shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
        starts = _make_axis_offset(len(shape), axis, stop - size)
        parts.append(
            reshape_tensor(b, _slice_tensor(b, x, shape, starts), output.shape)
        )
    return parts


@register_pure_rule("concatenate", "stack")
def emit_concatenation(b: Builder, node: Node, *parts: Tensor) -> Tensor:
    result = b.allocate_buffer(node.outputs[0].shape, node.outputs[0].dtype)
    axis = node.params["axis" if node.name == "stack" else "dimension"]
    offset, rank = 0, len(result.shape)
    for x in parts:
        if node.name == "stack":
            x = reshape_tensor(b, x, (*x.shape[:axis], 1, *x.shape[axis:]))
        starts = _make_axis_offset(rank, axis, offset)
        with b.loop_over(x.shape) as index:
            result.write_element(
                _map_affinely(b, index, starts, [1] * rank), x.read(index)
            )
        offset += x.shape[axis]
    return result


@register_pure_rule("pad")
def emit_padding(b: Builder, node: Node, x: Tensor, padding: Tensor) -> Tensor:
    shape, config = node.outputs[0].shape, node.params["padding_config"]
    result = b.copy_tensor(make_uniform(padding.read_first(), shape, x.dtype))
    # Negative padding removes the elements that would fall outside the result.
    firsts, counts, starts, steps = [], [], [], []
    for (low, _, interior), old, new in zip(config, x.shape, shape, strict=True):
        low, step = int(low), int(interior) + 1
        first, stop = max(-(low // step), 0), min(-((low - new) // step), old)
        firsts.append(first)
        counts.append(max(stop - first, 0))
        starts.append(low + first * step)
        steps.append(step)
    kept = _slice_tensor(b, x, tuple(counts), firsts)
    with b.loop_over(counts) as index:
        result.write_element(_map_affinely(b, index, starts, steps), kept.read(index))
    return result


@register_pure_rule("iota")
def emit_iota(b: Builder, node: Node) -> Tensor:
    [output], axis = node.outputs, node.params["dimension"]

    def read_element(index: Index) -> Value:
        return scalars.convert_scalar(b, INT64, index[axis], output.dtype)

    return Tensor(output.shape, output.dtype, read_element)


@register_pure_rule("empty", "empty2")
def emit_empty(b: Builder, node: Node) -> Tensor:
    [output] = node.outputs
    return make_uniform(make_constant(0, output.dtype), output.shape, output.dtype)
