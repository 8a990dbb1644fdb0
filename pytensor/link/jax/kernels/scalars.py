"""XLA's semantics of each elementwise primitive, on scalars.

No operation has undefined behavior: LLVM's division, shifts and conversions are guarded.
"""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np
from llvmlite import ir

from pytensor.link.jax.cost_model.kernels import DIVISION_COST, EXTREMUM_COST
from pytensor.link.jax.kernels.builder import (
    BOOL,
    Builder,
    DType,
    Value,
    get_register_type,
    make_constant,
)


#: ``function(builder, dtype, *operands)``, where `dtype` is that of the first operand.
type ScalarFunction = Callable[..., Value]


def compare_scalars(
    operator: str, b: Builder, dtype: DType, x: Value, y: Value
) -> Value:
    if dtype.kind == "f":
        return (b.fcmp_unordered if operator == "!=" else b.fcmp_ordered)(
            operator, x, y
        )
    return (b.icmp_signed if dtype.kind == "i" else b.icmp_unsigned)(operator, x, y)


def reorder_bits(b: Builder, bits: Value) -> Value:
    """Map the `bits` of a float to a signed integer of the same order, or back."""
    sign = b.ashr(bits, bits.type(bits.type.width - 1))
    return b.xor(bits, b.lshr(sign, bits.type(1)))


def compute_sort_key(b: Builder, dtype: DType, x: Value) -> Value:
    """Return a signed integer in XLA's total order of the float `x`."""
    b.count_operations(2)
    return reorder_bits(b, b.bitcast(x, ir.IntType(8 * dtype.itemsize)))


def _compare_in_total_order(
    operator: str, b: Builder, dtype: DType, x: Value, y: Value
) -> Value:
    if dtype.kind != "f":
        return compare_scalars(operator, b, dtype, x, y)
    return b.icmp_signed(operator, *(compute_sort_key(b, dtype, v) for v in (x, y)))


def is_nan(b: Builder, x: Value) -> Value:
    return b.fcmp_unordered("uno", x, x)


def convert_scalar(b: Builder, source: DType, x: Value, target: DType) -> Value:
    result = get_register_type(target)
    if source == target:
        return x
    if target == BOOL:
        return compare_scalars("!=", b, source, x, x.type(0))
    is_wider = source == BOOL or target.itemsize > source.itemsize
    if source.kind == "f" and target.kind == "f":
        return (b.fpext if is_wider else b.fptrunc)(x, result)
    if source.kind == "f":
        name = "fptosi" if target.kind == "i" else "fptoui"
        types = f"{result.intrinsic_name}.{x.type.intrinsic_name}"
        return b.call_function(f"llvm.{name}.sat.{types}", result, x)
    if target.kind == "f":
        return (b.sitofp if source.kind == "i" else b.uitofp)(x, result)
    extend = b.sext if source.kind == "i" else b.zext
    return (extend if is_wider else b.trunc)(x, result)


def add_scalars(b: Builder, dtype: DType, x: Value, y: Value) -> Value:
    if dtype.kind == "b":
        return b.or_(x, y)
    return (b.fadd if dtype.kind == "f" else b.add)(x, y)


def multiply_scalars(b: Builder, dtype: DType, x: Value, y: Value) -> Value:
    return (b.fmul if dtype.kind == "f" else b.mul)(x, y)


def _multiply_no_nan(b: Builder, dtype: DType, x: Value, y: Value) -> Value:
    has_zero = b.or_(*(compare_scalars("==", b, dtype, v, x.type(0)) for v in (x, y)))
    return b.select(has_zero, x.type(0), multiply_scalars(b, dtype, x, y))


def _divide_scalars(
    is_remainder: bool, b: Builder, dtype: DType, x: Value, y: Value
) -> Value:
    b.count_operations(DIVISION_COST)
    b.mark_scalar_loop()
    if dtype.kind == "f":
        return b.call_math("fmod", x, y) if is_remainder else b.fdiv(x, y)
    is_zero = is_invalid = b.icmp_unsigned("==", y, y.type(0))
    if dtype.kind == "i":
        is_lowest = b.icmp_signed("==", x, x.type(int(np.iinfo(dtype).min)))
        overflows = b.and_(is_lowest, b.icmp_signed("==", y, y.type(-1)))
        is_invalid = b.or_(is_zero, overflows)
    instructions = (b.sdiv, b.srem) if dtype.kind == "i" else (b.udiv, b.urem)
    result = instructions[is_remainder](x, b.select(is_invalid, y.type(1), y))
    return b.select(is_zero, x if is_remainder else x.type(-1), result)


def _compute_minimum(b: Builder, dtype: DType, x: Value, y: Value) -> Value:
    """Return `llvm.minimum` of two floats, with much less latency on x86.

    The two selects differ only for NaN and for zeros, where the union of their bits is NaN or -0.
    """
    integer = ir.IntType(8 * dtype.itemsize)
    selects = (b.select(b.fcmp_ordered("<", p, q), p, q) for p, q in ((x, y), (y, x)))
    return b.bitcast(b.or_(*(b.bitcast(v, integer) for v in selects)), x.type)


def _select_extremum(name: str, b: Builder, dtype: DType, x: Value, y: Value) -> Value:
    if dtype.kind == "f":
        b.count_operations(EXTREMUM_COST - 1)
        if name == "max":
            return b.fneg(_compute_minimum(b, dtype, b.fneg(x), b.fneg(y)))
        return _compute_minimum(b, dtype, x, y)
    return b.call_intrinsic(("s" if dtype.kind == "i" else "u") + name, x, y)


maximum, minimum = partial(_select_extremum, "max"), partial(_select_extremum, "min")


def _shift_scalar(
    instruction: str, b: Builder, dtype: DType, x: Value, y: Value
) -> Value:
    limit = y.type(y.type.width - 1)
    shifted = getattr(b, instruction)(x, b.call_intrinsic("umin", y, limit))
    if instruction == "ashr":
        return shifted
    return b.select(b.icmp_unsigned(">", y, limit), x.type(0), shifted)


def _compute_abs(b: Builder, dtype: DType, x: Value) -> Value:
    if dtype.kind == "f":
        return b.call_intrinsic("fabs", x)
    return b.select(compare_scalars("<", b, dtype, x, x.type(0)), b.neg(x), x)


def _compute_sign(b: Builder, dtype: DType, x: Value) -> Value:
    negative = b.select(compare_scalars("<", b, dtype, x, x.type(0)), x.type(-1), x)
    return b.select(compare_scalars(">", b, dtype, x, x.type(0)), x.type(1), negative)


def _select_case(b: Builder, dtype: DType, which: Value, *cases: Value) -> Value:
    result = cases[0]
    for k, case in enumerate(cases[1:], 1):
        is_selected = compare_scalars(">=", b, dtype, which, which.type(k))
        result = b.select(is_selected, case, result)
    return result


def raise_to_integer(b: Builder, dtype: DType, x: Value, exponent: int) -> Value:
    """Return ``x ** exponent`` by repeated squaring, in the order of JAX's lowering."""
    factors = []
    for bit in range(abs(exponent).bit_length()):
        x = multiply_scalars(b, dtype, x, x) if bit else x
        factors += [x] * (abs(exponent) >> bit & 1)
    power = (
        reduce(partial(multiply_scalars, b, dtype), factors) if factors else x.type(1)
    )
    return _divide_scalars(False, b, dtype, x.type(1), power) if exponent < 0 else power


def _compute_logistic(b: Builder, dtype: DType, x: Value) -> Value:
    return b.fdiv(x.type(1), b.fadd(x.type(1), b.call_math("exp", b.fneg(x))))


def _compute_digamma(b: Builder, dtype: DType, x: Value) -> Value:
    """Use the reflection formula below 1/2, ten steps of the recurrence, and Stirling's series."""
    double = np.dtype("float64")
    number = ir.DoubleType()
    x = convert_scalar(b, dtype, x, double)
    is_reflected = b.fcmp_ordered("<", x, number(0.5))
    z = b.select(is_reflected, b.fsub(number(1), x), x)
    steps = [
        _divide_scalars(False, b, double, number(1), b.fadd(z, number(k)))
        for k in range(11)
    ]
    inverse = steps.pop()
    square, series = b.fmul(inverse, inverse), number(0)
    for coefficient in (
        1 / 12,
        -691 / 32760,
        1 / 132,
        -1 / 240,
        1 / 252,
        -1 / 120,
        1 / 12,
    ):
        series = b.fmul(b.fadd(series, number(coefficient)), square)
    correction = reduce(b.fadd, [series, b.fmul(inverse, number(0.5)), *steps[::-1]])
    result = b.fsub(b.call_math("log", b.fadd(z, number(10))), correction)
    fraction = b.fsub(x, b.call_intrinsic("roundeven", x))
    tangent = b.call_math("tan", b.fmul(fraction, number(math.pi)))
    reflected = b.fsub(result, b.fdiv(number(math.pi), tangent))
    is_pole = b.fcmp_ordered("==", fraction, number(0))
    is_zero = b.fcmp_ordered("==", x, number(0))
    pole = b.select(is_zero, b.fdiv(number(-1), x), number(math.nan))
    reflected = b.select(is_pole, pole, reflected)
    return convert_scalar(b, double, b.select(is_reflected, reflected, result), dtype)


def _make_math_call(name: str) -> ScalarFunction:
    return lambda b, dtype, *operands: b.call_math(name, *operands)


def _make_intrinsic_call(name: str) -> ScalarFunction:
    return lambda b, dtype, *operands: b.call_intrinsic(name, *operands)


_COMPARISONS = dict(eq="==", ne="!=", lt="<", le="<=", gt=">", ge=">=")
MATH_FUNCTIONS = """
    exp exp2 expm1 log log2 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh
    atanh cbrt erf erfc lgamma
""".split()

#: The elementwise primitives that have no parameter.
SCALAR_FUNCTIONS: dict[str, ScalarFunction] = {
    **{
        name: partial(compare_scalars, operator)
        for name, operator in _COMPARISONS.items()
    },
    **{
        f"{name}_to": partial(_compare_in_total_order, _COMPARISONS[name])
        for name in ("eq", "lt", "le")
    },
    **{name: _make_math_call(name) for name in MATH_FUNCTIONS},
    **{name: _make_intrinsic_call(name) for name in ("sqrt", "floor", "ceil")},
    "add": add_scalars,
    "add_any": add_scalars,
    "sub": lambda b, dtype, x, y: (b.fsub if dtype.kind == "f" else b.sub)(x, y),
    "mul": multiply_scalars,
    "multiply_no_nan": _multiply_no_nan,
    "div": partial(_divide_scalars, False),
    "rem": partial(_divide_scalars, True),
    "neg": lambda b, dtype, x: (b.fneg if dtype.kind == "f" else b.neg)(x),
    "abs": _compute_abs,
    "sign": _compute_sign,
    "max": maximum,
    "min": minimum,
    "clamp": lambda b, t, low, x, high: minimum(b, t, maximum(b, t, x, low), high),
    "select_n": _select_case,
    "square": lambda b, dtype, x: multiply_scalars(b, dtype, x, x),
    "one_minus_square": lambda b, _, x: b.fmul(
        b.fsub(x.type(1), x), b.fadd(x.type(1), x)
    ),
    "rsqrt": lambda b, _, x: b.fdiv(x.type(1), b.call_intrinsic("sqrt", x)),
    "logistic": _compute_logistic,
    "digamma": _compute_digamma,
    "is_finite": lambda b, dtype, x: compare_scalars(
        "<", b, dtype, _compute_abs(b, dtype, x), make_constant(math.inf, dtype)
    ),
    "and": lambda b, _, x, y: b.and_(x, y),
    "or": lambda b, _, x, y: b.or_(x, y),
    "xor": lambda b, _, x, y: b.xor(x, y),
    "not": lambda b, _, x: b.not_(x),
    "shift_left": partial(_shift_scalar, "shl"),
    "shift_right_logical": partial(_shift_scalar, "lshr"),
    "shift_right_arithmetic": partial(_shift_scalar, "ashr"),
    "population_count": _make_intrinsic_call("ctpop"),
    "clz": lambda b, _, x: b.call_intrinsic("ctlz", x, make_constant(False, BOOL)),
}
