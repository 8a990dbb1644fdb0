"""Permutations, and choices without replacement."""

from collections.abc import Callable
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pytensor.tensor.random.basic as ptr
from pytensor.bounds import Size, less_equal, maximum, product
from pytensor.link.jax.arrays import Array
from pytensor.link.jax.core.abstract_values import (
    ensure_symbolic_value,
    get_element_expr,
    get_expr,
    get_symbolic_values,
)
from pytensor.link.jax.core.errors import make_unsupported_error
from pytensor.link.jax.core.padded import Padded, resize_array
from pytensor.link.jax.lowering.rules.random.domains import require_all
from pytensor.link.jax.lowering.rules.random.draw import Draw, sample_padded
from pytensor.link.jax.lowering.rules.reshape import reshape_padded
from pytensor.link.jax.lowering.static.samplers import as_float


MAX_SORT_KEY = np.uint32(2**32 - 1)


@sample_padded.register
def sample_permutation(op: ptr.PermutationRV, draw: Draw) -> Padded:
    items = draw.flatten_batch(_get_population(draw))
    order = _shuffle_indices(draw, items)
    return _take_from_rows(draw, items, Padded(order, items.lengths[:2]))


@sample_padded.register
def sample_choice(op: ptr.ChoiceWithoutReplacement, draw: Draw) -> Padded:
    """Order the population randomly, and take the requested number of leading items."""
    scope, items = draw.scope, draw.flatten_batch(_get_population(draw))
    shape = _get_first_in_batch(draw, draw.params[-1])
    sizes = [get_element_expr(shape, axis) for axis in range(shape.capacities[0])]
    for size in sizes:
        error = ValueError("negative dimensions are not allowed")
        scope.require(less_equal(0, size), error)
    sample_size, (row_count, population_size) = product(sizes), items.lengths[:2]
    message = "Cannot take a larger sample than population when replace is False"
    scope.require(less_equal(sample_size, population_size), ValueError(message))
    if op.has_p_param:
        order = _sample_weighted_order(draw, items, draw.params[1], sample_size)
    else:
        order = _shuffle_indices(draw, items)
    length, capacity, _ = scope.room(sample_size, items.capacities[1])
    indices = Padded(resize_array(order, (len(order), capacity)), (row_count, length))
    indices = reshape_padded(scope, indices, (row_count, *sizes))
    return _take_from_rows(draw, items, indices)


def _get_first_in_batch(draw: Draw, x: Padded) -> Padded:
    """Return the first batch element of `x`, all of whose batch elements are equal."""
    ndim = len(draw.lengths)
    if ndim == 0:
        return x
    core = x.capacities[ndim:]
    first = Padded.from_array(resize_array(x.data, (1,) * ndim + core).reshape(core))
    if (exprs := get_symbolic_values(x)) is not None and exprs.size:
        first = first.with_abstract_value(symbolic_values=exprs[(0,) * ndim + (...,)])
    return ensure_symbolic_value(draw.scope, first, "<size of a draw>")


def _get_population(draw: Draw) -> Padded:
    """Return the first parameter of `draw`, or ``arange`` of it if it is a scalar."""
    scope, x, ndim = draw.scope, draw.params[0], len(draw.lengths)
    if draw.node.op.ndims_params[0]:
        return x
    if product(x.lengths) != 1:
        reason = "Its population is a batch of integers."
        raise make_unsupported_error(scope.path, reason, "Pass the items themselves.")
    length, capacity, _ = scope.room(maximum(get_expr(_get_first_in_batch(draw, x)), 0))
    scope.planner.check_size(capacity)
    data = jnp.arange(capacity, dtype=draw.dtype).reshape(*[1] * ndim, capacity)
    return Padded(data, (*[1] * ndim, length))


def _map_over_keys(draw: Draw, function: Callable[[Array], Array]) -> Array:
    """Return ``function(key)`` for each row of the flattened batch, each with its own key."""
    if not draw.lengths:
        return jax.vmap(function)(draw.key[None])
    keys = jax.random.split(draw.key, draw.choose_flat_capacity().capacity)
    return jax.vmap(function)(keys)


def _shuffle_indices(draw: Draw, items: Padded) -> Array:
    """Return for each row of `items` what `jax.random.permutation` gives at its length."""
    length, capacity = items.lengths[1], items.capacities[1]
    if isinstance(length, int):
        return _map_over_keys(draw, lambda key: jax.random.permutation(key, length))
    n, indices = draw.scope.value(length), jnp.arange(capacity)

    def shuffle_row(key: Array) -> Array:
        # JAX sorts by new random keys until their combinations outnumber the cube of `n`.
        order, round_count = indices, 0
        while capacity > (max_length := int(float(MAX_SORT_KEY) ** (round_count / 3))):
            key, subkey = jax.random.split(key)
            bits = jax.random.bits(subkey, (capacity,), "uint32")
            bits = jnp.where((indices < n) & (n > max_length), bits, MAX_SORT_KEY)
            _, order = lax.sort_key_val(bits, order, is_stable=True)
            round_count += 1
        return order

    return _map_over_keys(draw, shuffle_row)


def _sample_weighted_order(draw: Draw, items: Padded, p: Padded, size: Size) -> Array:
    """Return the indices of the top `size` of `items`, by ``log(p)`` plus Gumbel noise."""
    scope, length, capacity = draw.scope, items.lengths[1], items.capacities[1]
    error = ValueError(f"a and p must have same size: {length} vs {p.lengths[-1]}")
    scope.require_equal(p.lengths[-1], length, error)
    rows = draw.flatten_batch(p)
    pvals = resize_array(as_float(scope.fill(rows, 0)), (rows.capacities[0], capacity))
    tolerance = float(jnp.finfo(pvals.dtype).eps) ** 0.5
    for message, is_valid in {
        "Probabilities are not non-negative": (pvals >= 0).all(-1),
        "Probabilities do not sum to 1": abs(pvals.sum(-1) - 1) <= tolerance,
        "Fewer non-zero entries in p than size": (pvals > 0).sum(-1)
        >= scope.value(size),
    }.items():
        require_all(scope, is_valid, rows.lengths[:1], ValueError(message))
    sample_gumbel = partial(jax.random.gumbel, shape=(capacity,), dtype=pvals.dtype)
    noise = _map_over_keys(draw, sample_gumbel)
    k = min(scope.room(size, capacity).capacity, capacity)
    return lax.top_k(lax.stop_gradient(noise + jnp.log(pvals)), k)[1]


def _take_from_rows(draw: Draw, items: Padded, indices: Padded) -> Padded:
    """Return ``items[i][indices[i]]`` for each row ``i``, in the batch shape of `draw`."""
    core = (*indices.lengths[1:], *items.lengths[2:])
    shape = (items.capacities[0], *indices.capacities[1:], *items.capacities[2:])
    if items.data.size == 0 or prod(shape) == 0:
        return draw.unflatten_batch(jnp.zeros(shape, draw.dtype), core)
    take_rows = jax.vmap(partial(jnp.take, axis=0, mode="clip"))
    return draw.unflatten_batch(take_rows(items.data, indices.data), core)
