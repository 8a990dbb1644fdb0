"""Samplers that replace upstream's, where those are wrong."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

import pytensor.tensor.random.basic as ptr
from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array, PyTree
from pytensor.link.jax.dispatch import random as upstream
from pytensor.link.jax.dispatch.random import jax_sample_fn


type Sampler = Callable[..., Array]
type Shape = tuple[int, ...] | None

# A von Mises concentration that is effectively 0, but has a finite float32 reciprocal.
MIN_CONCENTRATION = 1e-20
# JAX's Poisson sampler works in float32, where its error grows with the mean. The error of
# the Cornish-Fisher expansion falls as the reciprocal of the mean.
MAX_EXACT_MEAN = 1e5


def as_float(x: Array) -> Array:
    return x if jnp.issubdtype(x.dtype, jnp.floating) else jnp.asarray(x, float)


@jax_sample_fn.register(ptr.BernoulliRV)
def jax_sample_fn_bernoulli(op: ptr.BernoulliRV, node: Apply) -> Sampler:
    """Accept an integer `p` as well."""
    sample_fn = upstream.jax_sample_fn_bernoulli(op, node)
    return lambda key, size, dtype, p: sample_fn(key, size, dtype, as_float(p))


@jax_sample_fn.register(ptr.VonMisesRV)
def jax_sample_fn_vonmises(op: ptr.VonMisesRV, node: Apply) -> Sampler:
    """Draw from the uniform distribution, instead of returning NaN, at concentration 0."""
    sample_fn = upstream.jax_sample_fn_vonmises(op, node)
    return lambda key, size, dtype, mu, kappa: sample_fn(
        key, size, dtype, mu, jnp.maximum(as_float(kappa), MIN_CONCENTRATION)
    )


@jax_sample_fn.register(ptr.PoissonRV)
def jax_sample_fn_poisson(op: ptr.PoissonRV, node: Apply) -> Sampler:
    """Use the Cornish-Fisher expansion for means too large for JAX's sampler."""

    def sample_fn(key: Array, size: Shape, dtype: DTypeLike, mean: Array) -> Array:
        clipped_mean = jnp.minimum(as_float(mean), MAX_EXACT_MEAN)
        small = jax.random.poisson(key, clipped_mean, size, dtype)
        mean, z = jnp.asarray(mean, float), jax.random.normal(key, small.shape)
        large = jnp.round(mean + jnp.sqrt(mean) * z + (z * z - 1) / 6)
        return jnp.where(mean > MAX_EXACT_MEAN, large.astype(dtype), small)

    return sample_fn


@jax_sample_fn.register(ptr.CategoricalRV)
def jax_sample_fn_categorical(op: ptr.CategoricalRV, node: Apply) -> Sampler:
    """JAX's "logits" are the logarithms of probabilities, not of odds."""
    return lambda key, size, dtype, p: jax.random.categorical(
        key, jnp.log(as_float(p)), shape=size
    )


@jax_sample_fn.register(ptr.MultinomialRV)
def jax_sample_fn_multinomial(op: ptr.MultinomialRV, node: Apply) -> Sampler:
    def sample_fn(
        key: Array, size: Shape, dtype: DTypeLike, n: Array, p: Array
    ) -> Array:
        if size is None:
            size = jnp.broadcast_shapes(n.shape, p.shape[:-1])
        p = jnp.broadcast_to(p, (*size, p.shape[-1]))
        n = jnp.broadcast_to(n, size)
        return sample_multinomial_counts(key, n, p, p.shape[-1]).astype(dtype)

    return sample_fn


def sample_multinomial_counts(
    key: Array, n: Array, p: Array, category_count: Array | int
) -> Array:
    """Divide `n` trials among the first `category_count` probabilities of `p`.

    Each count is a binomial draw from the remaining trials. The last category gets the rest.
    """

    def draw_count(remaining: PyTree, category: PyTree) -> tuple[PyTree, Array]:
        (trials, mass), (index, key, probability) = remaining, category
        # Rounding can leave less mass than `probability`, or none.
        conditional = jnp.where(probability < mass, probability / mass, 1)
        counts = jax.random.binomial(key, trials, conditional)
        counts = jnp.where(index < category_count - 1, counts, trials)
        return (trials - counts, mass - probability), counts

    capacity, initial = p.shape[-1], (n.astype(float), jnp.ones(n.shape))
    xs = jnp.arange(capacity), jax.random.split(key, capacity), jnp.moveaxis(p, -1, 0)
    return jnp.moveaxis(lax.scan(draw_count, initial, xs)[1], 0, -1)
