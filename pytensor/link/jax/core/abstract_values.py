"""Abstract values of tensors, as expressions and intervals of `pytensor.bounds`.

A `Padded` value may have:

``symbolic_values``
    An object array of expressions, for integer scalars and shape vectors.
``index_function``
    For an integer vector, the function from an index to the expression for that element.
``symbolic_range``
    A lower and an upper bound on the elements. They are valid only if they fit the dtype,
    so a sum can propagate them without first ruling out overflow.
``float_interval``
    For floats, an interval that contains every element except NaN.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pytensor.bounds import Interval, Size, compute_range, lookup
from pytensor.bounds.interval import INT64
from pytensor.bounds.reals import FloatInterval
from pytensor.link.jax.core.padded import IndexFunction, Padded, Value, get_jax_dtype
from pytensor.link.jax.core.scope import HostReader, Scope
from pytensor.link.jax.cost_model.tracing import MAX_LAZY_OPS, MAX_SYMBOLIC_VALUES


def is_discrete(value: Value) -> bool:
    """Return whether `value` is a tensor of integers or booleans."""
    return isinstance(value, Padded) and value.dtype.kind in "biu"


@cache
def get_dtype_range(dtype: np.dtype) -> Interval:
    """Return the range of `dtype`, saturated at the maximum of int64."""
    return Interval.from_dtype(dtype).minimum(Interval(0, INT64.high))


def get_symbolic_values(x: Padded) -> np.ndarray | None:
    """Return an expression for each element of `x`, or None if it is large or unknown."""
    if x.symbolic_values is not None:
        return x.symbolic_values
    if not is_discrete(x) or x.padded_axes or x.data.size > MAX_SYMBOLIC_VALUES:
        return None
    if x.is_known:
        values = [min(int(value), INT64.high) for value in np.ravel(x.data)]
        return np.array(values, object).reshape(x.capacities)
    return None if x.index_function is None else np.array(get_exprs(x), object)


def get_expr(x: Padded) -> Size:
    """Return the expression for the integer scalar `x`."""
    exprs = get_symbolic_values(x)
    assert exprs is not None
    return exprs.item()


def get_exprs(x: Padded) -> list[Size]:
    """Return the expression for each element of the unpadded integer vector `x`."""
    if x.symbolic_values is not None:
        return list(x.symbolic_values)
    return [get_element_expr(x, k) for k in range(len(x.data))]


def get_element_expr(x: Padded, index: Size) -> Size:
    """Return the expression for ``x[index]``, where `x` is a non-empty integer vector."""
    if x.symbolic_values is not None and isinstance(index, int):
        return x.symbolic_values[index]
    return (x.index_function or x.known_index_function).get_element(index)


def derive_index_function(
    get_element: Callable[[Size], Size], *operands: Padded
) -> IndexFunction | None:
    """Return `get_element` as the index function of a vector computed from `operands`.

    Return None if it would take more than `MAX_LAZY_OPS` operations, theirs included.
    """
    cost = 1 + sum(x.index_function.cost if x.index_function else 1 for x in operands)
    return IndexFunction(get_element, cost) if cost <= MAX_LAZY_OPS else None


def get_symbolic_range(x: Padded) -> tuple[Size, Size]:
    """Return a lower and an upper bound on `x`, which are valid only if they fit its dtype."""
    if x.symbolic_range is not None:
        return x.symbolic_range
    if x.is_known and x.data.size:
        return x.known_range
    if (exprs := x.symbolic_values) is not None and exprs.size:
        if exprs.size == 1:
            return exprs.item(), exprs.item()
        ranges = [compute_range(expr) for expr in exprs.flat]
        return min(r.low for r in ranges), max(r.high for r in ranges)
    dtype_range = Interval.from_dtype(x.dtype)
    return dtype_range.low, dtype_range.high


def get_value_range(x: Padded) -> Interval:
    """Return an interval that contains every element of `x` outside its padding."""
    low, high = get_symbolic_range(x)
    interval = compute_range(low) | compute_range(high)
    dtype_range = get_dtype_range(x.dtype)
    return interval if interval.is_within(dtype_range) else dtype_range


def get_float_interval(x: Padded) -> FloatInterval:
    """Like `get_value_range`, for a tensor `x` of integers or floats."""
    if is_discrete(x) and x.dtype != np.uint64:
        return FloatInterval(get_value_range(x).low, get_value_range(x).high)
    return x.float_interval or x.known_float_interval or FloatInterval()


def materialize_exprs(
    scope: Scope, exprs: Size | Sequence[Size] | np.ndarray, dtype: DTypeLike = "int64"
) -> Padded:
    """Return the tensor of `dtype` whose elements are the values of `exprs`."""
    array = np.array(exprs, object)
    if all(isinstance(expr, int) for expr in array.flat):
        return Padded.from_array(array.astype(dtype))
    values = [jnp.asarray(scope.value(expr), int) for expr in array.flat]
    data = jnp.stack(values).reshape(array.shape) if array.ndim else values[0]
    return Padded(data.astype(get_jax_dtype(dtype)), array.shape, symbolic_values=array)


def specialize_scalar(scope: Scope, x: Value) -> Value:
    """Return `x`, as a constant if it is a single integer that a guard has fixed."""
    if not is_discrete(x) or x.symbolic_values is None or x.symbolic_values.size != 1:
        return x
    value = scope.planner.get_guarded_value(get_expr(x))
    # The expression for a uint64 saturates at the maximum of int64.
    if value is None or x.dtype == "uint64":
        return x
    return Padded.from_array(np.full(x.capacities, value, x.dtype))


def ensure_symbolic_value(
    scope: Scope, x: Padded, name: str, read: HostReader | None = None
) -> Padded:
    """Return `x`, with a new symbol `name` if it is an integer scalar or vector without one.

    See `Scope.make_symbol` for `read`.
    """
    if not is_discrete(x) or x.is_known or x.ndim > 1:
        return x
    if (x.index_function if x.ndim else x.symbolic_values) is not None:
        return x
    symbol = scope.make_symbol(name, x.data, get_value_range(x), read)
    if not x.ndim:
        return replace(x, symbolic_values=np.array(symbol.as_expr(), object))
    return x.with_abstract_value(index_function=IndexFunction(partial(lookup, symbol)))
