"""Interval analysis of floats, which bounds a length such as ``ceil(clip(x, 1, 30))``."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from pytensor.bounds.reals import FloatInterval, compute_image
from pytensor.graph.basic import Apply, Constant
from pytensor.link.jax.core.abstract_values import get_dtype_range, get_float_interval
from pytensor.link.jax.core.padded import Padded
from pytensor.scalar import basic as ps
from pytensor.scalar.exact_division import ExactDiv
from pytensor.scalar.math import Erf, Erfc, Sigmoid, Softplus


_EXACT_OPS = (
    *(ps.Ceil, ps.Floor, ps.Trunc, ps.RoundHalfToEven, ps.RoundHalfAwayFromZero),
    *(ps.Neg, ps.Abs, ps.Sign, ps.Minimum, ps.Maximum),
)
_ARITHMETIC_OPS = ps.Add, ps.Sub, ps.Mul, ps.TrueDiv, ExactDiv
_INEXACT_OPS = (
    *(ps.Sqr, ps.Sqrt, ps.Reciprocal, ps.Exp, ps.Exp2, ps.Expm1, Sigmoid, Softplus),
    *(ps.Log, ps.Log2, ps.Log10, ps.Log1p, ps.Tanh, ps.ArcTan, Erf, Erfc),
)


def infer_float_interval(
    node: Apply, inputs: Sequence[Padded], result: Padded
) -> Padded:
    """Return the `result` of the elementwise `node`, with the range that `inputs` imply."""
    op, kinds = getattr(node.op, "scalar_op", node.op), {x.dtype.kind for x in inputs}
    dtype = result.dtype
    if isinstance(op, ps.Cast) and kinds == {"f"} and dtype.kind in "iu":
        if dtype != np.uint64:
            bounds = get_float_interval(inputs[0]).truncate_to(get_dtype_range(dtype))
            return result.with_abstract_value(symbolic_range=(bounds.low, bounds.high))
    if dtype.kind != "f" or "c" in kinds:
        return result
    if isinstance(op, _ARITHMETIC_OPS) and any(map(_is_unbounded_float, inputs)):
        return result
    if (interval := _compute_interval(op, node, inputs, dtype)) == FloatInterval():
        return result
    return result.with_abstract_value(float_interval=interval)


def _is_unbounded_float(x: Padded) -> bool:
    return x.dtype.kind == "f" and x.float_interval is None and not x.is_known


def _compute_interval(
    op: ps.ScalarOp, node: Apply, inputs: Sequence[Padded], dtype: np.dtype
) -> FloatInterval:
    """Return an interval that holds every result of `op` but NaN, rounded to `dtype`."""

    def apply_op(*operands: FloatInterval) -> FloatInterval:
        image = compute_image(op.impl, *operands)
        return image if isinstance(op, _EXACT_OPS) else image.add_rounding_error(dtype)

    intervals = [get_float_interval(x).round_to(dtype) for x in inputs]
    if isinstance(op, _EXACT_OPS + _ARITHMETIC_OPS + _INEXACT_OPS):
        return reduce(apply_op, intervals) if intervals[1:] else apply_op(*intervals)
    match op, intervals:
        case ((ps.Cast() | ps.Identity() | ps.Second()), [*_, x]):
            return x
        case ps.Pow(), [base, power] if base.low >= 0 or power.low == power.high:
            return apply_op(base, power)
        case ps.IntDiv(), [a, b]:
            quotient = compute_image(np.divide, a, b).add_rounding_error(dtype)
            return compute_image(np.floor, quotient)
        case ps.Mod(), [_, divisor]:
            return FloatInterval.from_values([0, *divisor])
        case ((ps.Sin() | ps.Cos()), _):
            return FloatInterval(-1, 1).add_rounding_error(dtype)
        case ps.Clip(), [x, lower, upper]:
            # A bound that is NaN clips nothing.
            low = max(x.low, lower.low) if _is_never_nan(inputs[1]) else x.low
            high = min(x.high, upper.high) if _is_never_nan(inputs[2]) else x.high
            return FloatInterval(min(low, upper.low), max(high, lower.high))
        case ps.Switch(), _:
            branches = (_narrow_branch(node, k, intervals[k]) for k in (1, 2))
            return FloatInterval.from_values([end for x in branches for end in x])
    return FloatInterval()


def _is_never_nan(x: Padded) -> bool:
    return x.dtype.kind != "f" or (x.is_known and not np.isnan(x.data).any())


def _narrow_branch(node: Apply, index: int, interval: FloatInterval) -> FloatInterval:
    """Narrow the `interval` of input `index` of a switch whose condition compares it.

    For ``switch(x > 30, 30, x)``, the second branch is at most 30.
    """
    condition, branch = node.inputs[0].owner, node.inputs[index]
    op = condition and getattr(condition.op, "scalar_op", condition.op)
    if not isinstance(op, ps.LT | ps.LE | ps.GT | ps.GE):
        return interval
    is_less = isinstance(op, ps.LT | ps.LE) == (index == 1)
    smaller, larger = condition.inputs if is_less else condition.inputs[::-1]
    limit = larger if smaller is branch else smaller
    if branch not in (smaller, larger) or not isinstance(limit, Constant):
        return interval
    if not np.size(limit.data) or np.isnan(limit.data).any():
        return interval
    limits = FloatInterval(np.min(limit.data), np.max(limit.data))
    limits = limits.add_rounding_error(np.promote_types(branch.type.dtype, "float32"))
    end = limits.high if smaller is branch else limits.low
    clip = np.minimum if smaller is branch else np.maximum
    return compute_image(clip, interval, FloatInterval(end, end))
