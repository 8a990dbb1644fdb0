"""Gauss's hypergeometric function, with an estimate of its own error.

JAX's version sums 250 terms of a series, whether or not they suffice. Here the series gives
the function up to `SERIES_END`, and Taylor steps along its differential equation do the rest.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln, gammasgn

from pytensor.link.jax.arrays import Array, PyTree, get_jax_dtype
from pytensor.link.jax.dispatch.basic import jax_funcify
from pytensor.link.jax.primitives.partials import Elementwise, define_partials
from pytensor.scalar.math import Hyp2F1


SERIES_END = 0.9
#: The series alone is tried first up to here, or where its terms decay at least as this power.
SERIES_ONLY_END, SERIES_ONLY_POWER = 0.95, 12
MAX_TERMS = 4096
MAX_STEPS = 1024
TERMS_PER_STEP = 60
#: One loop iteration adds this many terms, so that they stay in registers.
UNROLL = 4
#: No further transformation is tried after one whose error is at most this many ulps.
MAX_ERROR_ULPS = 4096
#: The `jax.vmap` axis over the elements.
_ELEMENT_AXIS = "hyp2f1 elements"
#: The relative error allowed, by the number of bits computed in.
TOLERANCE = {32: 1e-3, 64: 1e-6}

type Argnums = Sequence[int]


@jax_funcify.register(Hyp2F1)
def jax_funcify_Hyp2F1(op: Hyp2F1, **kwargs: Any) -> Callable[..., Array]:
    def compute_hyp2f1(*operands: Array) -> Array:
        wide = [jnp.asarray(x, get_jax_dtype("float64")) for x in operands]
        return _evaluate_array(*wide).astype(jnp.result_type(*operands, float))

    return compute_hyp2f1


def _evaluate_scalar(a: Array, b: Array, c: Array, x: Array, varying: Argnums) -> Array:
    """Return SciPy's value for scalars, or NaN if it cannot be computed to `TOLERANCE`.

    Parameters
    ----------
    varying
        The indices of the operands in which derivatives are being taken.
    """
    d, is_polynomial = c - a - b, _is_terminal(a) | _is_terminal(b)
    # Where `a` or `b` terminates the series together with `c`, follow SciPy's conventions.
    is_inside = (x >= -1) & (x < 1)
    a_ends_first = _is_terminal(a) & ((a > c) | ((a == -1) & (c == -1)))
    b_ends_first = _is_terminal(b) & ((b > c) | ((b == c) & is_inside))
    has_pole = _is_terminal(c) & ~a_ends_first & ~b_ends_first

    gap = 1 - x
    value = _try_transforms(a, b, c, jnp.where(has_pole, jnp.nan, x), varying)
    has_failed = jnp.isnan(value)
    value = lax.cond(
        _is_any(has_failed),
        lambda: jnp.where(has_failed & _is_overflow(a, b, c, x), jnp.inf, value),
        lambda: value,
    )

    # Beyond 1, SciPy applies Euler's identity where its power of `gap` is real.
    has_euler_form = (d <= -1) & (d % 1 == 0) & ~is_polynomial
    infinity = jnp.where(has_euler_form & (x > 1) & (d % 2 == 1), -jnp.inf, jnp.inf)
    has_euler_polynomial = has_euler_form & (_is_terminal(c - a) | _is_terminal(c - b))

    def evaluate_at_one() -> Array:
        # The second factor is 1, and gives the derivative in `x`.
        finite = _sum_gauss(a, b, c) * (1 - jnp.where(d > 1, gap * a * b / (d - 1), 0))
        infinite = np.inf * lax.stop_gradient(_sum_gauss(c - a, c - b, c))
        return jnp.where(d <= -1, infinite, jnp.where(d <= 0, jnp.inf, finite))

    cases = [
        ((x == 0) & has_pole, 1),
        (jnp.isnan(d + x), jnp.nan),
        (jnp.isinf(x) & jnp.where(x < 0, has_pole, has_euler_form), jnp.nan),
        (has_pole & (a == c) & is_inside, gap**-b),
        (has_pole & (x > -jnp.inf), infinity),
        (is_polynomial, value),
        (x == 1, lax.cond(_is_any(x == 1), evaluate_at_one, lambda: value)),
        ((x > 1) & ~has_euler_polynomial, infinity),
    ]
    for condition, special_value in reversed(cases):
        value = jnp.where(condition, special_value, value)
    return value


def _is_any(condition: Array) -> Array:
    """Return whether `condition` holds for any element.

    The result is unbatched, so a loop on it needs no select for each element.
    """
    return lax.psum(condition.astype("int32"), _ELEMENT_AXIS) > 0


def _try_transforms(a: Array, b: Array, c: Array, x: Array, varying: Argnums) -> Array:
    """Try transformations in order of expected accuracy, until one is accurate.

    There are four, which lose precision in different regions: the identity, Euler's, and
    Pfaff's two, which map negative `x` into (0, 1).
    """
    precision, gap, d = jnp.finfo(x.dtype), 1 - x, c - a - b
    is_polynomial = _is_terminal(a) | _is_terminal(b)
    # Each is `gap` to a power, times the function of these two parameters and `c`.
    transforms = [(0 * d, a, b), (d, c - a, c - b), (-a, a, c - b), (-b, c - a, b)]
    a_varies, b_varies, c_varies = (k in varying for k in range(3))
    # Whether each is a polynomial for all values of the operands that vary.
    a_ends, b_ends = _is_terminal(a) & (not a_varies), _is_terminal(b) & (not b_varies)
    c_a_ends = _is_terminal(c - a) & (not (a_varies or c_varies))
    c_b_ends = _is_terminal(c - b) & (not (b_varies or c_varies))
    exact = [a_ends | b_ends, c_a_ends | c_b_ends, a_ends | c_b_ends, c_a_ends | b_ends]
    is_applicable = [
        ((x > -SERIES_END) & (x < 1)) | (is_polynomial & ~jnp.isnan(x)),
        # At an integer `c` below 1, the identities hold only if they keep the polynomial.
        (x > 0)
        & ~_is_terminal(c)
        & ((x < 1) | _is_terminal(c - a) | _is_terminal(c - b)),
        (x < 0) & (~_is_terminal(c) | (_is_terminal(a) & (a > c))),
        (x < 0) & (~_is_terminal(c) | (_is_terminal(b) & (b > c))),
    ]

    def compute_rank(k: int) -> Array:
        _, p, q = transforms[k]
        # Terms cancel while they alternate, and fall slowly if `p + q` is large.
        alternating = jnp.maximum(-p - 2, 0) + jnp.maximum(-q - 2, 0)
        cost = alternating + (p + q > c)
        if k == 0:
            cost = jnp.where((jnp.abs(x) < 0.25) | exact[0], -1, cost + 2 * (x < 0))
        return jnp.where(is_applicable[k], jnp.fmin(cost, precision.max), jnp.inf)

    def needs_retry(state: PyTree) -> Array:
        _, ranks, _, error = state
        return (ranks.min() < jnp.inf) & (error > MAX_ERROR_ULPS * precision.eps)

    def try_next_expansion(state: PyTree) -> PyTree:
        is_first, ranks, best, min_error = state
        k = jnp.argmin(ranks).astype("int32")
        power, p, q = (lax.select_n(k, *xs) for xs in zip(*transforms, strict=True))
        # A finished element must not prolong the loops of the others.
        is_active = needs_retry(state)
        z = jnp.where(is_active, jnp.where(k < 2, x, -x / gap), 0)
        z_gap = jnp.where(is_active, jnp.where(k < 2, gap, 1 / gap), 1)
        is_exact = lax.select_n(k, *exact)
        is_far = (z > SERIES_END) & (z_gap > 0) & ~is_exact
        is_fast = (z <= SERIES_ONLY_END) | (c - p - q >= SERIES_ONLY_POWER)
        tries_series = is_first & is_far & (is_fast | _is_terminal(p) | _is_terminal(q))
        value, error = _solve_ode(p, q, c, z, z_gap, is_far & ~tries_series, is_exact)

        scale = jnp.where(k == 0, 1, jnp.where(k == 0, 1, gap) ** power)
        # A scale out of range is acceptable if the product is out of range too.
        is_better = jnp.where(jnp.abs(value) < 1, jnp.isfinite(scale), scale != 0)
        is_better &= is_active & ~jnp.isnan(scale) & (error < min_error)
        return (
            False,
            jnp.where((jnp.arange(4) == k) & ~tries_series, jnp.inf, ranks),
            jnp.where(is_better, scale * value, best),
            jnp.where(is_better, error, min_error),
        )

    ranks = lax.stop_gradient(jnp.stack([*map(compute_rank, range(4))]))
    initial = True, ranks, jnp.full_like(x, jnp.nan), jnp.full_like(x, jnp.inf)
    *_, value, error = lax.while_loop(
        lambda state: _is_any(needs_retry(state)), try_next_expansion, initial
    )
    return jnp.where(error <= TOLERANCE[precision.bits], value, jnp.nan)


def _is_terminal(parameter: Array) -> Array:
    """Return whether the rising factorial of `parameter` reaches zero."""
    return (parameter <= 0) & (parameter % 1 == 0)


def _sum_gauss(a: Array, b: Array, c: Array) -> Array:
    """Return the function at ``x = 1``, by Gauss's summation theorem."""
    arguments = jnp.stack([c, c - a - b, c - a, c - b])
    logs = gammaln(arguments)
    value = gammasgn(arguments).prod() * jnp.exp(logs[:2].sum() - logs[2:].sum())
    return jnp.where(_is_terminal(arguments[2:]).any(), 0, value)


def _is_overflow(a: Array, b: Array, c: Array, x: Array) -> Array:
    """Return whether all terms of the series are positive, and one near the largest overflows."""
    a, b, c, x = lax.stop_gradient((a, b, c, x))
    precision, gap = jnp.finfo(x.dtype), 1 - x
    k = jnp.floor((jnp.maximum(a + b - c, 0) * x + jnp.sqrt(a * b * x * gap)) / gap)
    logs = gammaln(jnp.stack([a + k, b + k, c, a, b, c + k, k + 1]))
    log_term = logs[:3].sum() - logs[3:].sum() + k * jnp.log(x)
    log_term -= 8 * precision.eps * jnp.abs(logs).sum()
    is_positive = (jnp.stack([a, b, c, x, gap]) > 0).all()
    return is_positive & (log_term > jnp.log(precision.max))


def _solve_ode(
    a: Array, b: Array, c: Array, z: Array, gap: Array, is_far: Array, is_exact: Array
) -> tuple[Array, Array]:
    """Return the function at `z`, which is ``1 - gap``, and its relative error.

    If it `is_far`, the series stops at `SERIES_END`, and Taylor steps continue from there.
    For `is_exact`, see `_sum_series`.
    """
    precision = jnp.finfo(z.dtype)
    start = jnp.where(is_far, SERIES_END, z)
    start_gap = jnp.where(is_far, 1 - start, gap)
    sums, errors = _sum_series(a, b, c, start, is_exact)

    # The errors of the value and of the slope are propagated as two more solutions.
    to_slope = jnp.stack([jnp.ones_like(z), jnp.where(is_far, start_gap / start, 0)])
    initial = to_slope * sums, lax.stop_gradient(jnp.diag(to_slope * errors))

    def should_continue(state: PyTree) -> Array:
        steps, reached, solution, errors = state
        # `remaining` is an underestimate, so only an element that cannot finish stops early.
        remaining = (1.5 + jnp.abs(c - a - b) / 4) * jnp.log(reached / gap) - 1
        is_finite = jnp.isfinite(solution[0] + errors.sum())
        is_active = (reached > gap) & (steps + jnp.maximum(remaining, 0) < MAX_STEPS)
        return is_active & is_finite

    def advance_solution(state: PyTree) -> PyTree:
        steps, reached, solution, errors = state
        advanced = _take_step(a, b, c, gap, reached, solution)
        _, errors = _take_step(*lax.stop_gradient((a, b, c, gap, reached)), errors)
        return steps + 1, *advanced, errors

    steps, reached, (value, _), errors = lax.while_loop(
        should_continue, advance_solution, (0, start_gap, *initial)
    )
    error = jnp.abs(errors[0]).sum() * (steps + 1)
    # At the root of a polynomial with small terms, only the absolute error can be bounded.
    is_root = (_is_terminal(a) | _is_terminal(b)) & (error < 1e3 * precision.eps)
    allowed = jnp.where(is_root, TOLERANCE[precision.bits], jnp.inf)
    error = jnp.fmin(error / jnp.abs(value), allowed)
    has_converged = (reached == gap) & jnp.isfinite(value)
    return value, lax.stop_gradient(jnp.where(has_converged, error, jnp.inf))


def _sum_series(
    a: Array, b: Array, c: Array, z: Array, is_exact: Array
) -> tuple[Array, Array]:
    """Return the function and `z` times its slope, and the absolute error of each.

    If `is_exact`, the series is a polynomial for all values of the operands that vary, so the
    terms and their derivatives all vanish after a term of 0.
    """
    precision = jnp.finfo(z.dtype)

    def is_unfinished(state: PyTree) -> Array:
        k, term, size, _, _, total, _ = state
        # Terms can grow again where `c + k` passes zero.
        is_large = (k < 8 - jnp.minimum(c, 0)) | (size * k > precision.eps * total)
        can_end = is_exact | (jnp.abs(z) >= 1)
        has_ended = ((term == 0) & can_end) | ((z == 0) & (k >= 8))
        return is_large & ~has_ended & jnp.isfinite(total)

    def add_term(state: PyTree, _: int) -> PyTree:
        k, term, size, value, slope, total, slope_total = state
        p, q = a + k, b + k
        ratio = jnp.where(c + k == 0, 0, z / ((c + k) * (k + 1)))
        term = term * (p * q * ratio)
        # A polynomial's terms vanish, but their derivatives in `a` and `b` do not.
        size *= jnp.abs(jnp.where(p == 0, 1, p) * jnp.where(q == 0, 1, q) * ratio)
        k, added = k + 1, lax.stop_gradient(jnp.abs(term))
        sums = value + term, slope + k * term, total + added, slope_total + k * added
        return k, term, lax.stop_gradient(size), *sums

    zero, one = jnp.zeros_like(z), jnp.ones_like(z)
    state = lax.while_loop(
        lambda state: (state[0] < MAX_TERMS) & _is_any(is_unfinished(state)),
        lambda state: reduce(add_term, range(UNROLL), state),
        (jnp.zeros((), z.dtype), one, one, one, zero, one, zero),
    )
    _, term, _, value, slope, *totals = state
    sums, errors = jnp.stack([value, slope]), 2 * precision.eps * jnp.stack(totals)
    # A polynomial's value is acceptable, but converged derivatives are preferred.
    penalty = jnp.where(term == 0, TOLERANCE[precision.bits] / 2 * abs(sums), jnp.inf)
    is_truncated = is_unfinished(state) | ((jnp.abs(z) >= 1) & ~is_exact)
    return sums, jnp.where(is_truncated, jnp.maximum(errors, penalty), errors)


def _take_step(
    a: Array, b: Array, c: Array, target: Array, gap: Array, solutions: Array
) -> tuple[Array, Array]:
    """Take one Taylor step from ``1 - gap`` toward ``1 - target``.

    `solutions` has a row of values and a row of slopes times `gap`. Return the new gap and
    the new solutions.
    """
    # Large parameters need short steps, or the terms would cancel.
    stiffness = jnp.abs(c - a - b) + jnp.sqrt(jnp.abs(a * b) * gap)
    min_gap = lax.stop_gradient(gap * (1 - 1 / (2 + stiffness / 4)))
    new_gap = jnp.where(min_gap > target, min_gap, target)
    z, r = 1 - gap, (gap - new_gap) / gap

    def add_term(k: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        # The terms are kept without their last factor `r`, as the slope needs them.
        previous, term, value, slope = state
        drift = ((gap - z) * k + c - (a + b + 1) * z) * (k + 1)
        next_term = (k + a) * (k + b) * gap * previous - drift * term
        next_term *= r / (z * (k + 1) * (k + 2))
        return r * term, next_term, value + r * next_term, slope + (k + 2) * next_term

    value, slope = solutions
    state = value, slope, value + r * slope, slope
    *_, value, slope = lax.fori_loop(0, TERMS_PER_STEP, add_term, state, unroll=UNROLL)
    return new_gap, jnp.stack([value, (1 - r) * slope])


def _evaluate_vector(*operands: Array, varying: Argnums = ()) -> PyTree:
    evaluate = partial(_evaluate_scalar, varying=varying)
    return [jax.vmap(evaluate, axis_name=_ELEMENT_AXIS)(*operands)]


def _append_partials(function: Elementwise, argnums: Argnums) -> Elementwise:
    """Extend `function` with its partial derivatives in the operands at `argnums`.

    They use forward mode, since `jax.grad` cannot reverse a while loop.
    """

    def compute_partials(*operands: Array, varying: Argnums = ()) -> list[jax.Array]:
        def evaluate_at_offsets(offsets: Array) -> PyTree:
            point = list(operands)
            for k, offset in zip(argnums, list(offsets), strict=True):
                point[k] = point[k] + offset
            return (function(*point, varying=[*varying, *argnums]),) * 2

        zeros = jnp.zeros(len(argnums), operands[0].dtype)
        partials, results = jax.jacfwd(evaluate_at_offsets, has_aux=True)(zeros)
        return [*results, *(x[:, k] for k in range(len(argnums)) for x in partials)]

    return compute_partials


@jax.jit
def _evaluate_array(*operands: Array) -> Array:
    arrays = jnp.broadcast_arrays(*operands)
    evaluate = define_partials(_evaluate_vector, _append_partials)
    return evaluate(*map(jnp.ravel, arrays))[0].reshape(arrays[0].shape)
