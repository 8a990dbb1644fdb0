"""Python's slice semantics, on expressions."""

from typing import NamedTuple

from pytensor.bounds.algebra import (
    clip,
    floor_divide,
    less,
    maximum,
    minimum,
    select,
    unwrap,
)
from pytensor.bounds.expr import Size, set_label
from pytensor.bounds.interval import INT64
from pytensor.bounds.ranges import compute_range


class Span(NamedTuple):
    """The indices ``start + step * k`` for ``k`` in ``range(length)``."""

    start: Size
    step: Size
    length: Size


def range_length(distance: Size, stride: Size) -> Size:
    """Return ``len(range(0, distance, stride))`` for a positive `stride`."""
    return floor_divide(maximum(distance, 0) - 1, maximum(stride, 1)) + 1


def normalize_slice(
    size: Size, start: Size | None, stop: Size | None, step: Size | None
) -> Span:
    """Return the indices of ``range(size)[start:stop:step]``. `step` must not be 0."""
    slice_text = ":".join(
        "" if b is None else str(b) for b in (start, stop, step)
    ).removesuffix(":")
    step = 1 if step is None else maximum(step, -INT64.high)
    is_reversed = less(step, 0)
    lowest, highest = -is_reversed, size - is_reversed

    def normalize_bound(bound: Size | None, default: Size) -> Size:
        if bound is None:
            return default
        return clip(select(less(bound, 0), bound + size, bound), lowest, highest)

    first = normalize_bound(start, select(is_reversed, size - 1, 0))
    end = normalize_bound(stop, select(is_reversed, -1, size))
    distance = minimum(select(is_reversed, first - end, end - first), size)
    if start is not None and stop is not None and isinstance(is_reversed, int):
        lower, upper = (stop, start) if is_reversed else (start, stop)
        distance = _limit_to_width(distance, size, lower, upper)
    stride = select(is_reversed, -step, step)
    length = range_length(distance, stride)
    # A length that equals `size` or a bound keeps the text of that expression.
    if length not in (size, start, stop):
        set_label(length, f"len(range({size})[{slice_text}])")
    return Span(first, step, length)


def _limit_to_width(distance: Size, size: Size, lower: Size, upper: Size) -> Size:
    """Return `distance`, capped so that the range of ``len(x[i:i + 3])`` ends at 3.

    Clipping to `size` never widens a slice, and a negative bound widens it only where
    ``upper < 0 <= lower``. If the bounds overflowed, their difference is known modulo ``2**bits``.
    """
    difference = compute_range(upper - lower)
    if (
        difference.low >= 0
        or compute_range(upper).low >= 0
        or compute_range(lower).high < 0
    ):
        distance = minimum(distance, max(difference.high, 0))
    for bits in (64, 32, 16, 8):
        modulus = 1 << bits
        width = compute_range(unwrap(upper - lower, bits))
        if (
            width.low >= 0
            and max(-difference.low, difference.high, width.high) < modulus
        ):
            # The difference is `width` or `width - modulus`; only a negative one adds `size`.
            overflow_width = compute_range(size).high + width.high - modulus
            distance = minimum(distance, max(width.high, overflow_width))
    return distance
