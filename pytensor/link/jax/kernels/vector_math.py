"""Transcendental functions on vectors of doubles, for the CPU, whose math library is scalar.

Each is free of branches, and accurate to a few units in the last place.
"""

import math
from collections.abc import Callable, Sequence

from llvmlite import ir

from pytensor.link.jax.kernels.builder import I64, Builder, Value


#: The logarithm of 2, split so that the first part times an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023
#: Adding this rounds to an integer, which the low bits of the sum then hold.
_ROUNDING_SHIFT = 1.5 * 2**_MANTISSA_BITS


def _get_bits(b: Builder, x: Value) -> Value:
    return b.bitcast(x, ir.VectorType(I64, x.type.count))


def _multiply_add(b: Builder, x: Value, y: Value, z: Value) -> Value:
    return b.call_intrinsic("fmuladd", x, y, z)


def _replace_where(
    b: Builder, x: Value, operator: str, limit: float, new: float, old: Value
) -> Value:
    return b.select(
        b.fcmp_ordered(operator, x, x.type(float(limit))), x.type(float(new)), old
    )


def _evaluate_polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """Use Estrin's scheme, which has less latency than Horner's. The constant comes first."""
    terms = [x.type(c) for c in coefficients]
    while len(terms) > 1:
        pairs = [
            _multiply_add(b, high, x, low) for low, high in zip(terms[::2], terms[1::2])
        ]
        terms, x = pairs + terms[2 * len(pairs) :], b.fmul(x, x)
    return terms[0]


def _reduce_exponent(b: Builder, x: Value) -> tuple[Value, Value]:
    """Return the integer `k` and the small `p` for which ``exp(x) == 2**k * (1 + p)``."""
    shift = x.type(_ROUNDING_SHIFT)
    shifted = _multiply_add(b, x, x.type(1 / math.log(2)), shift)
    k = b.fsub(shifted, shift)
    r = _multiply_add(b, k, x.type(-_LN2_HIGH), x)
    r = _multiply_add(b, k, x.type(-_LN2_LOW), r)
    series = _evaluate_polynomial(b, r, [1 / math.factorial(n) for n in range(2, 14)])
    exponent = b.sub(_get_bits(b, shifted), _get_bits(b, shift))
    return exponent, _multiply_add(b, b.fmul(r, r), series, r)


def _make_power_of_two(b: Builder, k: Value, like: Value) -> Value:
    biased = b.add(k, k.type(_EXPONENT_BIAS))
    return b.bitcast(b.shl(biased, k.type(_MANTISSA_BITS)), like.type)


def _compute_exp(b: Builder, x: Value) -> Value:
    x = _replace_where(b, x, "<", -746, -746, _replace_where(b, x, ">", 710, 710, x))
    k, p = _reduce_exponent(b, x)
    # The result may be finite although 2**k is not.
    half = b.ashr(k, k.type(1))
    first, second = (_make_power_of_two(b, n, x) for n in (half, b.sub(k, half)))
    return b.fmul(_multiply_add(b, p, first, first), second)


def _compute_tanh(b: Builder, x: Value) -> Value:
    magnitude = b.call_intrinsic("fabs", x)
    magnitude = _replace_where(b, magnitude, ">", 20, 20, magnitude)
    k, p = _reduce_exponent(b, b.fadd(magnitude, magnitude))
    scale = _make_power_of_two(b, k, x)
    expm1 = _multiply_add(b, p, scale, b.fsub(scale, x.type(1.0)))
    return b.call_intrinsic("copysign", b.fdiv(expm1, b.fadd(expm1, x.type(2.0))), x)


def _compute_logistic(b: Builder, x: Value) -> Value:
    one = x.type(1.0)
    return b.fdiv(one, b.fadd(one, _compute_exp(b, b.fneg(x))))


def _compute_log(b: Builder, x: Value) -> Value:
    """Write `x` as ``2**k * (1 + f)``, and sum the series of ``2 * atanh(f / (2 + f))``."""
    bits = _get_bits(b, x)
    shift = bits.type(_MANTISSA_BITS)
    k = b.ashr(b.sub(bits, _get_bits(b, x.type(math.sqrt(0.5)))), shift)
    f = b.fsub(b.bitcast(b.sub(bits, b.shl(k, shift)), x.type), x.type(1.0))
    s = b.fdiv(f, b.fadd(f, x.type(2.0)))
    square, exponent = b.fmul(s, s), b.sitofp(k, x.type)
    series = _evaluate_polynomial(b, square, [2 / n for n in range(3, 23, 2)])
    result = _multiply_add(b, s, _multiply_add(b, square, series, b.fneg(f)), f)
    for part in (_LN2_LOW, _LN2_HIGH):
        result = _multiply_add(b, exponent, x.type(part), result)
    # XLA treats a subnormal number as zero.
    result = _replace_where(b, x, "<", 2.0**-1022, -math.inf, result)
    result = _replace_where(b, x, "<", 0, math.nan, result)
    return b.select(b.fcmp_unordered("==", x, x.type(math.inf)), x, result)


VECTOR_FUNCTIONS: dict[str, Callable[[Builder, Value], Value]] = {
    "exp": _compute_exp,
    "log": _compute_log,
    "tanh": _compute_tanh,
    "logistic": _compute_logistic,
}
