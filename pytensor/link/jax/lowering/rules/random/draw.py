"""The rule for `RandomVariable`, and the sampling of a draw with padded batch axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import singledispatch
from math import prod
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from pytensor.bounds import Size, product
from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array, get_jax_dtype
from pytensor.link.jax.core import broadcasting
from pytensor.link.jax.core.abstract_values import get_element_expr
from pytensor.link.jax.core.padded import Padded, Value, resize_array
from pytensor.link.jax.core.planner import CapacityChoice, UnboundedLengthError
from pytensor.link.jax.core.registry import is_built_in, rule
from pytensor.link.jax.core.scope import PaddedShape, Scope
from pytensor.link.jax.dispatch.random import jax_sample_fn
from pytensor.link.jax.lowering.exact_shape import SizeResolver, specialize_sizes
from pytensor.link.jax.lowering.host_callback import run_on_host, warn_host_callback
from pytensor.link.jax.lowering.rules.random import domains
from pytensor.link.jax.lowering.rules.reshape import reshape_padded
from pytensor.tensor.random.op import RandomVariable


@dataclass
class Draw:
    """A `RandomVariable` node with its key, batch shape and parameters.

    Attributes
    ----------
    lengths, capacities
        Those of the batch axes.
    params
        Each has all the batch axes, with the batch's length or a length of 1.
    """

    scope: Scope
    node: Apply
    key: Array
    lengths: tuple[Size, ...]
    capacities: tuple[int, ...]
    params: list[Padded]

    @property
    def dtype(self) -> np.dtype:
        return get_jax_dtype(self.node.outputs[1].type.dtype)

    def choose_flat_capacity(self) -> CapacityChoice:
        """Return the length and capacity of one axis that holds all the batch axes."""
        return self.scope.room(product(self.lengths), prod(self.capacities))

    def flatten_batch(self, x: Padded) -> Padded:
        """Broadcast the parameter `x` to the batch, and merge the batch axes into one."""
        ndim = len(self.lengths)
        core, core_capacities = x.lengths[ndim:], x.capacities[ndim:]
        data: Array = jnp.broadcast_to(x.data, (*self.capacities, *core_capacities))
        x = Padded(data, (*self.lengths, *core))
        length, capacity, _ = self.choose_flat_capacity()
        data = reshape_padded(self.scope, x, (product(self.lengths), *core)).data
        return Padded(resize_array(data, (capacity, *core_capacities)), (length, *core))

    def unflatten_batch(self, rows: Array, core: Sequence[Size] = ()) -> Padded:
        """Invert `flatten_batch` for the result `rows`, whose core lengths are `core`."""
        flat = Padded(rows, (self.choose_flat_capacity().length, *core))
        data = reshape_padded(self.scope, flat, (*self.lengths, *core)).data
        data = resize_array(data, (*self.capacities, *rows.shape[1:]))
        return Padded(data, (*self.lengths, *core))

    def extend_batch(self, length: Size, capacity: int) -> Self:
        """Return this draw with one more batch axis, of `length` and `capacity`."""
        capacities = *self.capacities, capacity
        return replace(self, lengths=(*self.lengths, length), capacities=capacities)

    def sample_noise(self, sampler: Callable[..., Array], dtype: np.dtype) -> Padded:
        """Return ``sampler(key, shape, dtype)`` at the batch shape."""
        shape = (self.choose_flat_capacity().capacity,)
        return self.unflatten_batch(sampler(self.key, shape, dtype))

    def call_sampler(self, size: tuple[int, ...], *params: Array) -> Array:
        """Call the Op's `jax_sample_fn`, which knows no padding."""
        sample_fn = jax_sample_fn(self.node.op, node=self.node)
        return sample_fn(self.key, size, self.dtype, *map(jnp.asarray, params))


@rule(RandomVariable, always=True)
def lower_random_variable(
    scope: Scope, node: Apply, rng: Value, size: Padded | None, *params: Padded
) -> list[Value]:
    """Validate and broadcast `params`, and return the next state of `rng` and the draw."""
    op, ndim = node.op, node.op.batch_ndim(node)
    shapes = " ".join(broadcasting.format_shape(x.lengths) for x in params)
    error = ValueError(
        f"shape mismatch: parameters of shapes {shapes} cannot be broadcast to the "
        "shape of the draw"
    )
    if size is None:
        shape = _broadcast_batch(scope, params, ndim)
    else:
        shape = scope.choose_capacities(get_element_expr(size, k) for k in range(ndim))
    scope.planner.check_size(prod(shape[1]))

    aligned = [_align_to_batch(scope, x, shape, error) for x in params]
    next_key, key = jax.random.split(rng["jax_state"], 2)
    valid_params = domains.validate_parameters(scope, op, aligned, shape[0])
    draw = Draw(scope, node, key, *shape, valid_params)
    # A third-party sampler, or JAX's legacy setting, assigns bits to elements differently.
    is_builtin = is_built_in(jax_sample_fn.dispatch(type(op)))
    allows_padding = is_builtin and jax.config.jax_threefry_partitionable
    try:
        values = sample_padded(op, draw) if allows_padding else _sample_exact(draw)
    except UnboundedLengthError:
        raise
    except NotImplementedError as lowering_error:
        warn_host_callback(scope.interpreter, scope.path, lowering_error)
        return run_on_host(scope, node, [rng, size, *params])
    return [{**rng, "jax_state": next_key}, values]


def _broadcast_batch(scope: Scope, params: Sequence[Padded], ndim: int) -> PaddedShape:
    """Return the shape to which the first `ndim` axes of `params` broadcast."""
    batches = [
        Padded(np.broadcast_to(0, x.capacities[:ndim]), x.lengths[:ndim])
        for x in params
    ]
    return broadcasting.infer_numpy_broadcast(scope, batches) if batches else ((), ())


def _align_to_batch(
    scope: Scope, x: Padded, batch: PaddedShape, error: Exception
) -> Padded:
    """Return `x` with the length of `batch` along each batch axis not of length 1."""
    ndim = len(batch[0])
    lengths, capacities = batch[0] + x.lengths[ndim:], batch[1] + x.capacities[ndim:]
    if (lengths, capacities) == (x.lengths, x.capacities):
        return x
    data = broadcasting.apply_numpy_broadcast(scope, x, (lengths, capacities), error)
    pairs = zip(x.lengths, lengths, strict=True)
    return Padded(data, tuple(1 if old == 1 else new for old, new in pairs))


@singledispatch
def sample_padded(op: RandomVariable, draw: Draw) -> Padded:
    """Return the values of `draw`. This default allows padding along batch axes only."""
    ndim = len(draw.lengths)
    has_padded_core = any(k >= ndim for x in draw.params for k in x.padded_axes)
    if has_padded_core or all(isinstance(n, int) for n in draw.lengths):
        return _sample_exact(draw)

    def flatten_parameter(x: Padded) -> Array:
        if x.ndim > ndim and product(x.lengths[:ndim]) == 1:
            # A covariance that all draws share is factored once.
            return x.data.reshape(1, *x.capacities[ndim:])
        return draw.scope.fill(draw.flatten_batch(x), domains.get_padding_parameter(op))

    size = (draw.choose_flat_capacity().capacity,)
    rows = draw.call_sampler(size, *map(flatten_parameter, draw.params))
    return draw.unflatten_batch(rows, rows.shape[1:])


def _sample_exact(draw: Draw) -> Padded:
    """Sample `draw` without padding, which assumes nothing of the Op's `jax_sample_fn`."""

    def run_sampler(scope: Scope, resolve: SizeResolver) -> list[Value]:
        size = tuple(map(resolve, draw.lengths))
        params = [resize_array(x.data, [*map(resolve, x.lengths)]) for x in draw.params]
        return [Padded.from_array(draw.call_sampler(size, *params))]

    limits = dict(zip(draw.lengths, draw.capacities, strict=True))
    for x in draw.params:
        limits.update(zip(x.lengths, x.capacities, strict=True))
    return specialize_sizes(draw.scope, limits, run_sampler, limits)[0]
