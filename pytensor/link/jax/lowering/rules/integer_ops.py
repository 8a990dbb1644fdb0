"""Transfer functions: how elementwise Ops map the abstract values of integer tensors."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from pytensor import bounds
from pytensor.bounds import Size, compute_range, equal, less, less_equal, select
from pytensor.link.jax.core.abstract_values import (
    derive_index_function,
    get_element_expr,
    get_symbolic_range,
    get_symbolic_values,
    get_value_range,
    is_discrete,
)
from pytensor.link.jax.core.padded import Padded
from pytensor.scalar import basic as ps


type TransferFunction = Callable[..., Size]


def _make_variadic(binary: TransferFunction) -> TransferFunction:
    return lambda *args: reduce(binary, args)


# Each gives the mathematical result, which then wraps to the output's dtype.
_INTEGER_FUNCTIONS: dict[type, TransferFunction] = {
    ps.Add: _make_variadic(operator.add),
    ps.Sub: operator.sub,
    ps.Neg: operator.neg,
    ps.Mul: _make_variadic(bounds.multiply),
    ps.Sqr: lambda a: bounds.multiply(a, a),
    ps.IntDiv: bounds.floor_divide,
    ps.Mod: bounds.modulo,
    ps.Minimum: _make_variadic(bounds.minimum),
    ps.Maximum: _make_variadic(bounds.maximum),
    ps.Abs: lambda a: select(less(a, 0), -a, a),
    ps.Sign: lambda a: less(0, a) - less(a, 0),
    ps.Clip: lambda a, low, high: select(less(a, low), low, bounds.minimum(a, high)),
    ps.Switch: select,
    ps.Second: lambda _, b: b,
    ps.Identity: lambda a: a,
    ps.Cast: lambda a: a,
    ps.LT: less,
    ps.GT: lambda a, b: less(b, a),
    ps.LE: less_equal,
    ps.GE: lambda a, b: less_equal(b, a),
    ps.EQ: equal,
    ps.NEQ: lambda a, b: 1 - equal(a, b),
}
_BOOLEAN_FUNCTIONS: dict[type, TransferFunction] = _INTEGER_FUNCTIONS | {
    ps.AND: bounds.all_of,
    ps.OR: bounds.any_of,
    ps.XOR: lambda a, b: 1 - equal(a, b),
    ps.Invert: lambda a: 1 - a,
}


def get_transfer_function(
    op: ps.ScalarOp, input_dtypes: Sequence[np.dtype], dtype: np.dtype
) -> TransferFunction | None:
    """Return `op` as a function of expressions with a result of `dtype`, if it is one."""
    if any(d.kind not in "biu" or d == np.uint64 for d in (*input_dtypes, dtype)):
        return None
    table = _BOOLEAN_FUNCTIONS if dtype.kind == "b" else _INTEGER_FUNCTIONS
    if (function := table.get(type(op))) is None:
        return None

    def apply_in_dtype(*args: Size) -> Size:
        value = function(*args)
        if dtype.kind != "b":
            return bounds.wrap(value, dtype)
        is_boolean = compute_range(value).is_within(bounds.Interval(0, 1))
        return value if is_boolean else 1 - equal(value, 0)

    return apply_in_dtype


def infer_abstract_value(
    op: ps.ScalarOp, inputs: Sequence[Padded], result: Padded
) -> Padded:
    """Return the `result` of `op`, with the abstract value that `inputs` imply."""
    transfer = get_transfer_function(op, [x.dtype for x in inputs], result.dtype)
    if transfer is None or not is_discrete(result) or not result.data.size:
        return result

    operands = [e for x in inputs if (e := get_symbolic_values(x)) is not None]
    if len(operands) == len(inputs):
        flat = [np.broadcast_to(e, result.capacities).flat for e in operands]
        exprs = np.array(list(map(transfer, *flat)), object).reshape(result.capacities)
        if all(isinstance(expr, int) for expr in exprs.flat):
            return Padded.from_array(exprs.astype(result.dtype))
        return replace(result, symbolic_values=exprs)

    def get_element(k: Size) -> Size:
        exprs = (get_element_expr(x, 0 if x.lengths[0] == 1 else k) for x in inputs)
        return transfer(*exprs)

    function = derive_index_function(get_element, *inputs) if result.ndim == 1 else None
    ends = _infer_range(op, transfer, inputs, result.dtype)
    return result.with_abstract_value(index_function=function, symbolic_range=ends)


def _infer_range(
    op: ps.ScalarOp,
    transfer: TransferFunction,
    inputs: Sequence[Padded],
    dtype: np.dtype,
) -> tuple[Size, Size]:
    """Return a lower and an upper bound of the result, which are symbolic for a sum."""
    lows, highs = zip(*map(get_symbolic_range, inputs), strict=True)
    # Modular arithmetic needs no proof that an equally wide operand has not wrapped.
    is_modular = dtype.kind != "b" and all(
        x.dtype.itemsize >= dtype.itemsize or _has_valid_range(x) for x in inputs
    )
    if is_modular and isinstance(op, ps.Add | ps.Cast):
        return sum(lows), sum(highs)
    if is_modular and isinstance(op, ps.Sub):
        return lows[0] - highs[1], highs[0] - lows[1]
    elements = (bounds.Symbol("element", get_value_range(x)).as_expr() for x in inputs)
    interval = compute_range(transfer(*elements))
    return interval.low, interval.high


def _has_valid_range(x: Padded) -> bool:
    """Return whether the symbolic range of `x` provably fits its dtype, and so holds."""
    limits = bounds.Interval.from_dtype(x.dtype)
    return all(compute_range(end).is_within(limits) for end in get_symbolic_range(x))
