"""Distributions whose parameters have a core axis, which may be padded."""

import jax
import jax.numpy as jnp
import numpy as np

import pytensor.tensor.random.basic as ptr
from pytensor.bounds import any_of, equal, less, product
from pytensor.link.jax.core.broadcasting import unify_axes
from pytensor.link.jax.core.padded import Padded, resize_array
from pytensor.link.jax.lowering.rules.random import padded_key
from pytensor.link.jax.lowering.rules.random.domains import require_all
from pytensor.link.jax.lowering.rules.random.draw import Draw, sample_padded
from pytensor.link.jax.lowering.static import samplers


_sample_default = sample_padded.dispatch(object)


@sample_padded.register
def sample_categorical(op: ptr.CategoricalRV, draw: Draw) -> Padded:
    """Take the argmax of the log-probabilities plus Gumbel noise, outside the padding."""
    [p] = draw.params
    length, capacity = p.lengths[-1], p.capacities[-1]
    if capacity == 0:
        return Padded(jnp.zeros(draw.capacities, draw.dtype), draw.lengths)
    if isinstance(length, int):
        return _sample_default(op, draw)
    logits = jnp.log(samplers.as_float(draw.scope.fill(p, 0)))
    elements = draw.extend_batch(length, capacity)
    noise = elements.sample_noise(jax.random.gumbel, logits.dtype)
    scores = draw.scope.fill(noise.with_data(noise.data + logits), -np.inf)
    return Padded(jnp.argmax(scores, -1), draw.lengths)


@sample_padded.register
def sample_dirichlet(op: ptr.DirichletRV, draw: Draw) -> Padded:
    """Normalize gamma draws, with no weight in the padding."""
    [alpha] = draw.params
    length, capacity = alpha.lengths[-1], alpha.capacities[-1]
    if isinstance(length, int):
        return _sample_default(op, draw)
    scope, dtype, elements = draw.scope, draw.dtype, draw.extend_batch(length, capacity)
    flat = scope.fill(elements.flatten_batch(alpha), 1).astype(dtype)
    logits = elements.unflatten_batch(jax.random.loggamma(draw.key, flat, dtype=dtype))
    # Finite, so that a row of only padding gives no NaN.
    lowest = jnp.finfo(dtype).min
    return logits.with_data(jax.nn.softmax(scope.fill(logits, lowest), -1))


@sample_padded.register
def sample_multinomial(op: ptr.MultinomialRV, draw: Draw) -> Padded:
    """Distribute the trials among the valid categories, by one binomial draw for each."""
    scope, (n, p) = draw.scope, draw.params
    length = p.lengths[-1]
    is_valid = any_of(less(0, length), equal(product(draw.lengths), 0))
    scope.require(is_valid, ValueError("pvals must not be empty"))
    pvals = p.data if p.is_known else scope.fill(p, 0)
    is_last = np.arange(p.capacities[-1]) == scope.value(length - 1)
    # NumPy sums in float64, so a sum in a narrower dtype needs a tolerance.
    tolerance = 8 * float(jnp.finfo(p.dtype).eps) if p.dtype.kind == "f" else 0
    is_normalized = (pvals * ~is_last).sum(-1) <= 1 + 1e-12 + tolerance
    error = ValueError("sum(pvals[:-1]) > 1.0")
    require_all(scope, is_normalized, p.lengths[:-1], error)
    if all(isinstance(size, int) for size in (*draw.lengths, length)):
        return _sample_default(op, draw)
    row_count = scope.value(product(draw.lengths))
    rows = (scope.fill(draw.flatten_batch(x), 0) for x in (n, p))
    trials, pvals = (padded_key.repeat_first_row(x, row_count) for x in rows)
    key = padded_key.make_padded_key(draw.key, row_count)
    counts = samplers.sample_multinomial_counts(key, trials, pvals, scope.value(length))
    return draw.unflatten_batch(counts, (length,))


@sample_padded.register
def sample_multivariate_normal(op: ptr.MvNormalRV, draw: Draw) -> Padded:
    """Multiply normal noise by the Cholesky factor of `cov`, padded with the identity."""
    scope, (mean, cov) = draw.scope, draw.params
    axes = [(mean, mean.ndim - 1), (cov, cov.ndim - 2), (cov, cov.ndim - 1)]
    error = ValueError(
        "mean and cov must have the same length, and cov be square, but their core "
        f"shapes are {mean.lengths[-1:]} and {cov.lengths[-2:]}"
    )
    length, capacity = unify_axes(scope, axes, error)

    def resize_core(x: Padded, ndim: int) -> Padded:
        data = resize_array(x.data, x.capacities[:-ndim] + (capacity,) * ndim)
        return Padded(data, x.lengths[:-ndim] + (length,) * ndim)

    mean, cov = draw.params = [resize_core(mean, 1), resize_core(cov, 2)]
    # Padding would change the order and the signs of the other methods' vectors.
    if isinstance(length, int) or op.method != "cholesky":
        return _sample_default(op, draw)

    mask, matrix = scope.mask(cov), samplers.as_float(cov.data)
    if mask is not None:
        matrix = jnp.where(mask, matrix, jnp.eye(capacity, dtype=matrix.dtype))
    elements = draw.extend_batch(length, capacity)
    noise = elements.sample_noise(jax.random.normal, draw.dtype)
    operands = jnp.linalg.cholesky(matrix), scope.fill(noise, 0)
    deviation = jnp.einsum("...ij,...j->...i", *operands, precision="highest")
    return noise.with_data(scope.fill(mean, 0) + deviation)
