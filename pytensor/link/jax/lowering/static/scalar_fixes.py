"""Scalar Ops for which JAX has no function of the same name, or one with other values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

import pytensor.scalar.math as psm
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.link.jax.arrays import Array, get_jax_dtype
from pytensor.link.jax.dispatch.basic import jax_funcify
from pytensor.scalar.basic import Complex, IntDiv, Mod, Pow, RoundHalfAwayFromZero, Sign
from pytensor.scalar.exact_division import ExactDiv


type Lowering = Callable[..., Array]


@jax_funcify.register(Pow)
def jax_funcify_Pow(op: Pow, node: Apply, **kwargs: Any) -> Lowering:
    dtype = np.dtype(node.outputs[0].type.dtype)
    if dtype.kind == "c":
        return _compute_complex_power
    return partial(_compute_integer_power, dtype) if dtype.kind in "iu" else jnp.power


def _compute_integer_power(dtype: np.dtype, base: Array, exponent: Array) -> Array:
    """Return ``base ** exponent``, wrapped to `dtype`. `jnp.power` reads only 6 exponent bits."""
    dtype = get_jax_dtype(dtype)
    base, exponent = (jnp.asarray(x).astype(dtype) for x in (base, exponent))
    result = jnp.ones_like(base)
    for bit in range(6):
        result = jnp.where(exponent >> bit & 1, result * base, result)
        base = base * base
    # An odd number's 64th power is 1 + t, with 256 dividing t. So the binomial series
    # for the rest of the exponent ends after a term for each byte.
    rest, t, series = exponent >> 6, base - 1, jnp.ones((), dtype)
    for k in range(dtype.itemsize - 1, 0, -1):
        trailing_zeros = (k & -k).bit_length() - 1
        inverse = np.uint64(pow(k >> trailing_zeros, -1, 1 << 64)).astype(dtype)
        series = 1 + (rest - (k - 1)) * (t >> trailing_zeros) * inverse * series
    return result * jnp.where(base & 1, series, rest == 0)


@jax_funcify.register(IntDiv | Mod)
def jax_funcify_division(op: IntDiv | Mod, node: Apply, **kwargs: Any) -> Lowering:
    divide = jnp.floor_divide if isinstance(op, IntDiv) else jnp.mod
    if np.dtype(node.outputs[0].type.dtype).kind not in "biu":
        return divide

    def divide_integers(x: Array, y: Array) -> Array:
        return jnp.where(y == 0, 0, divide(x, y))

    # XLA corrects the sign of a truncated quotient, even where a shift gives the floor.
    divisor = _get_uniform_constant(node.inputs[1])
    if divisor is None or divisor < 1 or divisor.bit_count() > 1:
        return divide_integers

    def divide_by_power_of_two(x: Array, y: Array) -> Array:
        if (dtype := jnp.result_type(x, y)).kind not in "iu":
            return divide_integers(x, y)
        x = jnp.broadcast_arrays(x, y)[0].astype(dtype)
        if isinstance(op, IntDiv):
            return x >> (divisor.bit_length() - 1)
        return x & (divisor - 1)

    return divide_by_power_of_two


def _get_uniform_constant(variable: Variable) -> int | None:
    """Return the one element of `variable`, if it is a constant of that size."""
    is_scalar = isinstance(variable, Constant) and np.size(variable.data) == 1
    return int(np.asarray(variable.data).item()) if is_scalar else None  # type: ignore[attr-defined]


@jax_funcify.register(Complex)
def jax_funcify_Complex(op: Complex, node: Apply, **kwargs: Any) -> Lowering:
    dtype = np.finfo(node.outputs[0].type.dtype).dtype

    def make_complex(*parts: Array) -> Array:
        reals = [jnp.real(x).astype(get_jax_dtype(dtype)) for x in parts]
        return lax.complex(*jnp.broadcast_arrays(*reals))

    return make_complex


@jax_funcify.register(Sign)
def jax_funcify_Sign(op: Sign, **kwargs: Any) -> Lowering:
    def compute_sign(x: Array) -> Array:
        if jnp.iscomplexobj(x):
            # With one infinite part, a number lies along that part's axis.
            re, im = (jnp.where(jnp.isinf(p), jnp.sign(p), 0) for p in (x.real, x.imag))
            x = jnp.where((re == 0) != (im == 0), lax.complex(re, im), x)
        return jnp.sign(x)

    return compute_sign


@jax_funcify.register(RoundHalfAwayFromZero)
def jax_funcify_round(op: RoundHalfAwayFromZero, **kwargs: Any) -> Lowering:
    return lambda x: lax.round(x) if jnp.issubdtype(x.dtype, jnp.floating) else x


@jax_funcify.register(ExactDiv)
def jax_funcify_ExactDiv(op: ExactDiv, **kwargs: Any) -> Lowering:
    return divide_exactly


def divide_exactly(x: Array, y: Array) -> Array:
    """Return ``x / y``, where XLA would multiply by the reciprocal of a shared divisor."""
    # A GPU divides single precision only approximately.
    x, y = (jnp.asarray(v, get_jax_dtype("float64")) for v in (x, y))
    x = lax.optimization_barrier(x)
    # This equals `y` wherever the result is not NaN, but XLA sees one divisor per element.
    return x / jnp.where(jnp.isnan(x), x, y)


def _compute_complex_power(base: Array, exponent: Array) -> Array:
    is_zero = (base == 0) & (exponent.real > 0) & (exponent.imag != 0)
    return jnp.where(is_zero, 0, jnp.power(jnp.where(is_zero, 1, base), exponent))


@jax_funcify.register(psm.PolyGamma)
def jax_funcify_PolyGamma(op: psm.PolyGamma, **kwargs: Any) -> Lowering:
    def compute_polygamma(order: Array, x: Array) -> Array:
        # Operands arrive in the dtype of the result, and JAX requires an integer order.
        order = jnp.asarray(order, int)
        sign = jnp.where(order % 2, 1, -1)
        is_pole = (order > 0) & (x <= 0) & (x == jnp.floor(x))
        # JAX's sum skips the largest terms at very negative `x`, so reflect it.
        is_reflected = (order > 0) & (x < 0) & ~is_pole
        y = jnp.where(is_reflected, x, -0.5)
        points = jnp.where(is_reflected, y - jnp.floor(y), x), jnp.ceil(y) - y, 1 - y
        near, reflected, far = (special.polygamma(order, point) for point in points)
        value = near + jnp.where(is_reflected, sign * (reflected - far), 0)
        value = jnp.where((order == 0) & (x == 0), jnp.copysign(np.inf, -x), value)
        value = jnp.where((order > 0) & (x == np.inf), 0, value)
        return jnp.where(is_pole, sign * np.inf, value)

    return compute_polygamma


@jax_funcify.register(psm.TriGamma)
def jax_funcify_TriGamma(op: psm.TriGamma, **kwargs: Any) -> Lowering:
    return partial(jax_funcify_PolyGamma(psm.polygamma), 1)


@jax_funcify.register(psm.GammaLn)
def jax_funcify_GammaLn(op: psm.GammaLn, **kwargs: Any) -> Lowering:
    return lambda x: jnp.where(x == -np.inf, -np.inf, special.gammaln(x))


@jax_funcify.register(psm.Owens_t)
def jax_funcify_Owens_t(op: psm.Owens_t, **kwargs: Any) -> Lowering:
    return lambda h, a: jnp.where(
        (h == 0) & jnp.isinf(a), jnp.sign(a) / 4, special.owens_t(h, a)
    )


@jax_funcify.register(psm.GammaInc)
def jax_funcify_GammaInc(op: psm.GammaInc, **kwargs: Any) -> Lowering:
    return lambda a, x: jnp.where((a == 0) & (x > 0), 1, special.gammainc(a, x))


@jax_funcify.register(psm.GammaIncC)
def jax_funcify_GammaIncC(op: psm.GammaIncC, **kwargs: Any) -> Lowering:
    return lambda a, x: jnp.where((a == 0) & (x > 0), 0, special.gammaincc(a, x))


@jax_funcify.register(psm.NdtriExp)
def jax_funcify_NdtriExp(op: psm.NdtriExp, node: Apply, **kwargs: Any) -> Lowering:
    dtype = node.outputs[0].type.dtype
    return lambda y: ndtri_exp(jnp.asarray(y, get_jax_dtype(dtype)))


def ndtri_exp(y: Array) -> Array:
    """Return ``ndtri(exp(y))``, also where ``exp(y)`` underflows or is near 1."""
    underflow = 0.9 * float(np.log(np.finfo(y.dtype).tiny))
    in_tail, above_half = (y < underflow) & (y > -np.inf), y > np.log(0.5)
    # Each formula sees only values at which its derivative is finite.
    tail, body = jnp.where(in_tail, y, underflow), jnp.where(in_tail, -1, y)
    x = special.ndtri(jnp.where(above_half, -jnp.expm1(body), jnp.exp(body)))
    return jnp.where(in_tail, _solve_lower_tail(tail), jnp.where(above_half, -x, x))


def _solve_lower_tail(y: Array) -> Array:
    """Solve ``log(ndtr(x)) = y``, for very negative `y`, by its asymptotic series."""
    half_square = -y
    for _ in range(5):
        r = 0.5 / half_square
        series = jnp.log1p(-r * (1 - 3 * r * (1 - 5 * r * (1 - 7 * r))))
        half_square = series - y - (jnp.log(half_square) + np.log(4 * np.pi).item()) / 2
    return -(2**0.5) * jnp.sqrt(half_square)
