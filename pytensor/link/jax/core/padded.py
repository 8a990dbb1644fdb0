"""The representation of a tensor while a graph is traced."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pytensor.bounds import Interval, Size, Symbol, lookup, multiply
from pytensor.bounds.interval import INT64
from pytensor.bounds.reals import FloatInterval
from pytensor.link.jax.arrays import Array, PyTree, get_jax_dtype
from pytensor.link.jax.cost_model.tracing import MAX_SCANNED_ELEMENTS
from pytensor.scalar.basic import ScalarOp


#: The traced value of a `Variable`. Upstream's `Type`s are an open set, so this is one too:
#: `Padded` for a tensor, and a list, a sparse matrix or a generator's state for others.
type Value = Any


class StaticSliceView(NamedTuple):
    """Says that a block is the static slice of `array` that begins at `starts`."""

    array: Array
    starts: tuple[int, ...]


class OffsetView(NamedTuple):
    """Says that a value begins at `offsets` in `block`, which has the same capacities.

    See `lowering.indexing.blocks`.
    """

    block: Array
    offsets: tuple[Size, ...]
    #: Whether `block` was read from an array, and not computed.
    is_read: bool = False
    #: Whether it was read at constant indices.
    has_static_start: bool = False
    #: The block as it was read, if `block` is its transpose.
    transposed: Array | None = None
    static_slice: StaticSliceView | None = None


class IndexFunction(NamedTuple):
    """Maps an index to the expression for that element of a vector, in `cost` operations."""

    get_element: Callable[[Size], Size]
    cost: int = 1


def make_progression(start: Size, step: Size) -> IndexFunction:
    """Return the index function of ``start, start + step, start + 2 * step, ...``."""
    return IndexFunction(lambda index: start + multiply(step, index))


class LazyElemwise(NamedTuple):
    """Says that a value can be recomputed from `operands` by `function`, in `cost` operations."""

    scalar_op: ScalarOp
    function: Callable[..., Array]
    operands: Sequence["Padded"]
    cost: int


class LazyConcat(NamedTuple):
    """Says that a value is the concatenation of `first` and `second` along `axis`."""

    axis: int
    first: "Padded"
    second: "Padded"


#: A second representation of a value, which is cheaper for the rules that can use it.
type View = OffsetView | StaticSliceView | LazyElemwise | LazyConcat


@dataclass(frozen=True, eq=False)
class Padded:
    """An array `data` of static shape, whose first `lengths` elements on each axis are valid.

    The shape of `data` gives the *capacities*. The padding may hold anything, NaN included.
    An axis whose length is an `int` has none. NumPy data is known at trace time.

    The other fields are the abstract value; see `core.abstract_values`. A `view` is valid
    for this `data` only, so `dataclasses.replace` drops it.
    """

    data: Array
    lengths: tuple[Size, ...]
    symbolic_values: np.ndarray | None = None
    index_function: IndexFunction | None = None
    symbolic_range: tuple[Size, Size] | None = None
    is_distinct: bool = False
    float_interval: FloatInterval | None = None
    #: An upper bound on the number of elements that are not zero.
    max_nonzero: int | None = None
    view: View | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        lengths, data = tuple(self.lengths), self.data
        if lengths != data.shape:
            pairs = zip(lengths, data.shape, strict=True)
            shape = [n if isinstance(n, int) else capacity for n, capacity in pairs]
            data = resize_array(data, shape)
        vars(self).update(lengths=lengths, data=data)

    @classmethod
    def from_array(cls, data: ArrayLike) -> "Padded":
        """Wrap `data`, which has no padding."""
        array = data if isinstance(data, jax.Array) else np.asarray(data)
        return cls(array, array.shape)

    @property
    def capacities(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    @property
    def ndim(self) -> int:
        return len(self.lengths)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.data.dtype)

    @property
    def padded_axes(self) -> tuple[int, ...]:
        return tuple(k for k, n in enumerate(self.lengths) if not isinstance(n, int))

    @property
    def is_known(self) -> bool:
        """Whether the value is a constant at trace time."""
        return isinstance(self.data, np.ndarray) and not self.padded_axes

    def bound_nonzero_after_write(self, element_count: int) -> int | None:
        """Return `max_nonzero` after a write to at most `element_count` elements."""
        return None if self.max_nonzero is None else self.max_nonzero + element_count

    @cached_property
    def known_range(self) -> tuple[int, int]:
        """The minimum and the maximum of an integer constant."""
        return int(self.data.min()), int(self.data.max())

    @cached_property
    def known_float_interval(self) -> FloatInterval | None:
        """The range of a float constant of 1 to `MAX_SCANNED_ELEMENTS` elements, or None."""
        is_float_constant = self.is_known and self.dtype.kind == "f"
        if not (is_float_constant and 0 < self.data.size <= MAX_SCANNED_ELEMENTS):
            return None
        extrema = (ufunc.reduce(self.data, None) for ufunc in (np.fmin, np.fmax))
        return FloatInterval.from_values(extrema)

    @cached_property
    def known_index_function(self) -> IndexFunction:
        """The index function of a constant vector of integers."""
        data = np.asarray(self.data)
        if data.dtype == "uint64":
            data = np.minimum(data, INT64.high)
        table = data.astype("int64")
        interval = Interval(int(table.min()), int(table.max()))
        steps = np.diff(table)
        if interval.size <= INT64.high and (steps == steps[:1]).all():
            return make_progression(int(table[0]), int(steps[:1].sum()))
        return IndexFunction(partial(lookup, Symbol("constant", interval, table=table)))

    def with_view(self, view: View | None) -> "Padded":
        result = copy(self)
        vars(result).update(view=view)
        return result

    def with_abstract_value(self, **fields: Any) -> "Padded":
        """Return the same value and view, with these `fields` of its abstract value set."""
        return replace(self, **fields).with_view(self.view)

    def wrap_rearranged(self, data: Array, lengths: Sequence[Size]) -> "Padded":
        """Wrap `data`, whose elements all come from this value and so inherit its range."""
        has_known_range = self.is_known and self.dtype.kind in "biu" and self.data.size
        bounds = self.symbolic_range or (self.known_range if has_known_range else None)
        interval = self.float_interval or self.known_float_interval
        return Padded(data, (*lengths,), symbolic_range=bounds, float_interval=interval)

    def with_data(self, data: Array) -> "Padded":
        """Return the same value in `data`, whose padding may differ in contents or size."""
        return replace(self, data=data, float_interval=None, max_nonzero=None)


@dataclass(frozen=True, eq=False)
class IndexProxy:
    """Replaces `base` in a graph that only indexes it and reads its shape.

    `scope` is a `Scope`, and `axes` has a `lowering.indexing.AxisIndex` for each axis. Both
    modules import this one, so those parameters are typed as `Any`.
    """

    base: Padded

    @property
    def lengths(self) -> tuple[Size, ...]:
        return self.base.lengths

    def read_subtensor(self, scope: Any, axes: Any) -> Padded:
        """Return ``base[axes]``."""
        raise NotImplementedError

    def write_subtensor(
        self, scope: Any, axes: Any, y: Padded, **options: bool
    ) -> "IndexProxy":
        """Return the proxy for `base` after ``base[axes]`` is set to or incremented by `y`."""
        raise NotImplementedError

    def get_arrays(self, scope: Any) -> PyTree:
        """Return the arrays that a loop body outputs for this value."""
        raise NotImplementedError


def is_padded(value: Value) -> bool:
    return isinstance(value, Padded) and bool(value.padded_axes)


def resize_array(data: Array, capacities: Sequence[int]) -> Array:
    """Return `data`, with the end of each axis truncated or zero-padded to `capacities`."""
    if tuple(capacities) == data.shape:
        return data
    data = data[tuple(slice(capacity) for capacity in capacities)]
    widths = [
        (0, new - old, 0) for new, old in zip(capacities, data.shape, strict=True)
    ]
    if any(after for _, after, _ in widths):
        return lax.pad(data, jnp.zeros((), data.dtype), widths)
    return data


def apply_mask(data: Array, mask: Array | None, value: ArrayLike = 0) -> Array:
    """Return `data` with `value` where `mask` is false. A `mask` of None is all true."""
    if mask is None:
        return data
    return jnp.where(mask, data, jnp.asarray(value, data.dtype))


def align_to_axis(vector: Array, axis: int, ndim: int) -> Array:
    """Reshape `vector` to lie along `axis` of an array of rank `ndim`."""
    return vector.reshape([len(vector) if k == axis else 1 for k in range(ndim)])


def replace_item[T](items: Sequence[T], index: int, item: T) -> tuple[T, ...]:
    """Return `items` with `item` at the non-negative `index`."""
    return (*items[:index], item, *items[index + 1 :])


def cast_array(data: Array, dtype: DTypeLike) -> Array:
    """Return `data` as `dtype`, skipping a redundant ``astype``, which is slow to trace."""
    dtype = get_jax_dtype(dtype)
    has_dtype = data.dtype == dtype and not getattr(data, "weak_type", False)
    return data if has_dtype else data.astype(dtype)
