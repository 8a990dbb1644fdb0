"""Samplers that transform the draws of simpler ones. Other draws run on the host."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import log_ndtr
from jax.typing import DTypeLike

from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array
from pytensor.link.jax.dispatch.random import jax_sample_fn
from pytensor.link.jax.lowering.static.scalar_fixes import ndtri_exp
from pytensor.tensor.random.op import RandomVariable


type Sampler = Callable[..., Array]
type Shape = tuple[int, ...]

WEIBULL = "pytensor.tensor.random.basic.WeibullRV"
TRIANGULAR = "pytensor.tensor.random.basic.TriangularRV"
HALF_CAUCHY = "pytensor.tensor.random.basic.HalfCauchyRV"
TRUNCATED_EXPONENTIAL = "pytensor.tensor.random.basic.TruncExponentialRV"
# PyMC's classes are identified by name, since PyTensor cannot import PyMC.
TRUNCATED_NORMAL = "pymc.distributions.continuous.TruncatedNormalRV"
SHIFTED_WALD = "pymc.distributions.continuous.WaldRV"
DISCRETE_UNIFORM = "pymc.distributions.discrete.DiscreteUniformRV"


class SampleSpec(NamedTuple):
    """The arguments of a `jax.random` sampler that has no distribution parameters."""

    key: Array
    size: Shape
    dtype: DTypeLike


def get_qualified_name(op_type: type) -> str:
    return f"{op_type.__module__}.{op_type.__qualname__}"


def sample_weibull(spec: SampleSpec, shape: Array) -> Array:
    draws = jax.random.exponential(*spec) ** (1 / shape.astype(spec.dtype))
    return jnp.where(shape == 0, 0, draws)


def sample_triangular(spec: SampleSpec, *params: Array) -> Array:
    left, mode, right = (x.astype(spec.dtype) for x in params)
    return jax.random.triangular(spec.key, left, mode, right, spec.size, spec.dtype)


def sample_half_cauchy(spec: SampleSpec, loc: Array, scale: Array) -> Array:
    return loc + scale * abs(jax.random.cauchy(*spec))


def sample_truncated_exponential(spec: SampleSpec, *params: Array) -> Array:
    upper, loc, scale = (x.astype(spec.dtype) for x in params)
    u = jax.random.uniform(*spec)
    return loc - scale * jnp.log1p(u * jnp.expm1(-upper))


def sample_truncated_normal(spec: SampleSpec, *params: Array) -> Array:
    """Invert the CDF in log space, reflecting the interval into the lower tail."""
    mean, scale, lower, upper = (jnp.asarray(x, float) for x in params)
    a, b = (lower - mean) / scale, (upper - mean) / scale
    sign = jnp.where(a > 0, -1, 1)
    u = jax.random.uniform(spec.key, spec.size, minval=jnp.finfo(mean.dtype).epsneg)
    logs = log_ndtr(sign * a) + jnp.log1p(-u), log_ndtr(sign * b) + jnp.log(u)
    draws = mean + scale * sign * ndtri_exp(jnp.logaddexp(*logs))
    return draws.clip(lower, upper).astype(spec.dtype)


def sample_shifted_wald(spec: SampleSpec, *params: Array) -> Array:
    """Draw a squared normal, and select one of the two Wald values that map to it."""
    key, size, dtype = spec
    mean, scale, loc = (jnp.asarray(x, dtype) for x in params)
    normal_key, uniform_key = jax.random.split(key)
    half = mean * jax.random.normal(normal_key, size, dtype) ** 2 / (2 * scale)
    ratio = 1 + half + jnp.sqrt(half) * jnp.sqrt(half + 2)
    is_large = jax.random.uniform(uniform_key, size, dtype) * (1 + ratio) < 1
    return loc + mean * jnp.where(is_large, ratio, 1 / ratio)


def sample_discrete_uniform(spec: SampleSpec, *params: Array) -> Array:
    lower, upper = (jnp.asarray(x, spec.dtype) for x in params)
    return jax.random.randint(spec.key, spec.size, lower, upper + 1, spec.dtype)


# A subclass may have another `rng_fn`, and so is not covered.
SAMPLERS: dict[str, Sampler] = {
    WEIBULL: sample_weibull,
    HALF_CAUCHY: sample_half_cauchy,
    TRUNCATED_EXPONENTIAL: sample_truncated_exponential,
    TRIANGULAR: sample_triangular,
    TRUNCATED_NORMAL: sample_truncated_normal,
    SHIFTED_WALD: sample_shifted_wald,
    DISCRETE_UNIFORM: sample_discrete_uniform,
}


@jax_sample_fn.register(RandomVariable)
def jax_sample_fn_derived(op: RandomVariable, node: Apply) -> Sampler:
    if (sampler := SAMPLERS.get(get_qualified_name(type(op)))) is None:
        return jax_sample_fn.dispatch(object)(op, node)

    def sample_fn(
        key: Array, size: Shape | None, dtype: DTypeLike, *params: Array
    ) -> Array:
        if size is None:
            size = jnp.broadcast_shapes(*map(jnp.shape, params))
        return sampler(SampleSpec(key, size, dtype), *map(jnp.asarray, params))

    return sample_fn
