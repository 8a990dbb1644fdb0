"""Values in two parts, of which a loop changes only one; see `loops.transforms.blocking`."""

from collections.abc import Sequence

from pytensor.link.jax.core.padded import LazyConcat, Padded, replace_item, resize_array
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.lowering.indexing import SliceIndex, read_axis
from pytensor.link.jax.lowering.rules.joining import concatenate_padded


def materialize_concat(scope: Scope, concat: LazyConcat) -> Padded:
    """Return the concatenation of the parts of `concat`, with `concat` as its view."""
    axis, first, second = concat
    result = concatenate_padded(scope, (first, second), axis, first.dtype)
    return result.with_view(concat)


def split_like(
    scope: Scope, x: Padded, like: LazyConcat, axis: int | None = None
) -> Sequence[Padded]:
    """Split `x` along `axis` into the two lengths of `like`, whose axis is the default."""
    axis = like.axis if axis is None else axis
    lengths = [part.lengths[like.axis] for part in like[1:]]
    if isinstance(view := x.view, LazyConcat) and view.axis == axis:
        if view.first.lengths[axis] == lengths[0]:
            return view.first, view.second

    # A speculated capacity may be too small for a part of static length.
    size = max([x.capacities[axis], *(n for n in lengths if isinstance(n, int))])
    if size > x.capacities[axis]:
        x = x.with_data(resize_array(x.data, replace_item(x.capacities, axis, size)))
    slices = (
        SliceIndex(start, 1, length, min(part.capacities[like.axis], size))
        for start, length, part in zip((0, lengths[0]), lengths, like[1:], strict=True)
    )
    return [read_axis(scope, x, axis, s) for s in slices]
