"""Validation of distribution parameters, as NumPy and SciPy do it."""

from collections.abc import Callable, Sequence
from operator import le, lt, ne
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import pytensor.tensor.random.basic as ptr
from pytensor.bounds import Size, equal, product
from pytensor.link.jax.arrays import Array
from pytensor.link.jax.core.padded import Padded
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.lowering.static import derived_samplers
from pytensor.tensor.random.op import RandomVariable


# Ten standard deviations below the largest int64.
MAX_POISSON_MEAN = 2.0**63 - 10 * 2.0**31.5


class Domain(NamedTuple):
    """The valid values of a parameter. `requirement` completes "The parameter must"."""

    requirement: str
    contains: Callable[[Array], Array]


# NumPy accepts NaN where it requires a sign, and SciPy does not.
NONNEGATIVE_OR_NAN = Domain("not be negative", lambda x: ~(x < 0))
POSITIVE_OR_NAN = Domain("be positive", lambda x: ~(x <= 0))
NONNEGATIVE = Domain("be at least 0", lambda x: x >= 0)
POSITIVE = Domain("be positive", lambda x: x > 0)
PROBABILITY = Domain("be in [0, 1]", lambda x: (x >= 0) & (x <= 1))
POISSON_MEAN = Domain(
    f"be in [0, {MAX_POISSON_MEAN:.3g}]", lambda x: (x >= 0) & (x <= MAX_POISSON_MEAN)
)

DOMAINS: dict[type | str, tuple[Domain | None, ...]] = {
    ptr.BernoulliRV: (PROBABILITY,),
    ptr.BetaRV: (POSITIVE_OR_NAN, POSITIVE_OR_NAN),
    ptr.BinomialRV: (NONNEGATIVE_OR_NAN, PROBABILITY),
    ptr.CauchyRV: (None, NONNEGATIVE),
    ptr.DirichletRV: (NONNEGATIVE_OR_NAN,),
    ptr.ExponentialRV: (NONNEGATIVE_OR_NAN,),
    ptr.GammaRV: (NONNEGATIVE_OR_NAN, NONNEGATIVE_OR_NAN),
    ptr.GumbelRV: (None, NONNEGATIVE),
    ptr.LaplaceRV: (None, NONNEGATIVE_OR_NAN),
    ptr.LogisticRV: (None, NONNEGATIVE_OR_NAN),
    ptr.MultinomialRV: (NONNEGATIVE_OR_NAN, PROBABILITY),
    ptr.NormalRV: (None, NONNEGATIVE_OR_NAN),
    ptr.ParetoRV: (POSITIVE, NONNEGATIVE),
    ptr.PoissonRV: (POISSON_MEAN,),
    ptr.StudentTRV: (POSITIVE, None, NONNEGATIVE),
    ptr.VonMisesRV: (None, NONNEGATIVE_OR_NAN),
    derived_samplers.HALF_CAUCHY: (None, NONNEGATIVE),
    derived_samplers.TRUNCATED_EXPONENTIAL: (POSITIVE, None, NONNEGATIVE),
    derived_samplers.WEIBULL: (NONNEGATIVE_OR_NAN,),
    derived_samplers.TRUNCATED_NORMAL: (None, POSITIVE),
    derived_samplers.SHIFTED_WALD: (POSITIVE_OR_NAN, POSITIVE_OR_NAN),
}

#: The indices of two parameters, the comparison that must hold, and the error message.
COMPARISONS = {
    derived_samplers.TRUNCATED_NORMAL: [(2, 3, lt, "lower must be below upper")],
    derived_samplers.DISCRETE_UNIFORM: [(0, 1, le, "lower must not be above upper")],
    derived_samplers.TRIANGULAR: [
        (0, 1, le, "left > mode"),
        (1, 2, le, "mode > right"),
        (0, 2, ne, "left == right"),
    ],
}


def get_padding_parameter(op: RandomVariable) -> int:
    """Return a parameter value for the padding that leaves the other draws unchanged.

    NumPyro takes the signs of von Mises draws from the last round of its rejection loop.
    At concentration 0 an element is accepted immediately, and so adds no round.
    """
    return 0 if isinstance(op, ptr.VonMisesRV) else 1


def require_all(
    scope: Scope, is_valid: Array, lengths: Sequence[Size], error: Exception
) -> None:
    """Raise `error` unless `is_valid` is true within `lengths`."""
    if not (isinstance(is_valid, np.ndarray | np.bool_) and is_valid.all()):
        padded = Padded(is_valid[...], tuple(lengths))
        scope.require(scope.fill(padded, True).all()[...], error)


def validate_parameters(
    scope: Scope, op: RandomVariable, params: list[Padded], batch: Sequence[Size]
) -> list[Padded]:
    """Check `params`, and return them without values that could hang a sampler.

    `batch` has the lengths of the draw's batch axes.
    """
    params, name = list(params), derived_samplers.get_qualified_name(type(op))
    if type(op) in (ptr.UniformRV, ptr.IntegersRV):
        _check_interval(scope, op, params, batch)
    for i, j, compare, message in COMPARISONS.get(name, ()):
        x, y = params[i], params[j]
        is_valid = compare(x.data, y.data)
        require_all(scope, is_valid, _broadcast_lengths(x, y), ValueError(message))
    for k, domain in enumerate(DOMAINS.get(type(op)) or DOMAINS.get(name, ())):
        if domain is None:
            continue
        x = params[k]
        is_valid = domain.contains(x.data)
        error = ValueError(f"Parameter {k} of {op.name} must {domain.requirement}")
        require_all(scope, is_valid, x.lengths, error)
        if not x.is_known:
            data = jnp.where(is_valid, x.data, jnp.ones((), x.dtype))
            params[k] = Padded(data, x.lengths)
    return params


def _broadcast_lengths(x: Padded, y: Padded) -> list[Size]:
    return [b if a == 1 else a for a, b in zip(x.lengths, y.lengths, strict=True)]


def _check_interval(
    scope: Scope, op: RandomVariable, ends: Sequence[Padded], batch: Sequence[Size]
) -> None:
    """Check the `ends` of a uniform or integer distribution."""
    low, high = ends
    xp = np if low.is_known and high.is_known else jnp
    lengths = _broadcast_lengths(low, high)
    if isinstance(op, ptr.IntegersRV):
        # NumPy does not check the ends of an empty draw.
        is_valid = low.data < high.data
        if not (xp is np and is_valid.all()):
            is_valid = is_valid | (scope.value(equal(product(batch), 0)) != 0)
        require_all(scope, is_valid, lengths, ValueError("low >= high"))
        return
    width = xp.asarray(high.data, float) - xp.asarray(low.data, float)
    error = OverflowError("high - low range exceeds valid bounds")
    require_all(scope, xp.isfinite(width), lengths, error)
    require_all(scope, width >= 0, lengths, ValueError("high - low < 0"))
