"""Convolution of padded vectors, and convolution summed over channels."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pytensor.bounds import all_of, less, maximum, minimum, select
from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array, get_jax_dtype
from pytensor.link.jax.core.abstract_values import get_expr
from pytensor.link.jax.core.broadcasting import resize_for_broadcast, unify_shapes
from pytensor.link.jax.core.padded import Padded, Value, apply_mask
from pytensor.link.jax.core.registry import rule
from pytensor.link.jax.core.scope import Scope
from pytensor.link.jax.cost_model.rules import MAX_DIRECT_CONVOLUTION_TAPS
from pytensor.link.jax.lowering.correlation import (
    correlate_by_taps,
    correlate_natively,
    get_output_shape,
)
from pytensor.link.jax.lowering.finite_speculation import (
    add_masked_fallback,
    branch_on_finite,
)
from pytensor.tensor.rewriting.jax_convolution import SummedConvolution
from pytensor.tensor.signal.conv import Convolve1d


@rule(Convolve1d, always=True)
def lower_convolve1d(
    scope: Scope, node: Apply, a: Padded, b: Padded, full_mode: Padded
) -> Padded:
    """Convolve with zeros in the padding, at a capacity that follows the result's length.

    If those zeros could be multiplied by an infinity or a NaN, or the dtype is an integer,
    the terms are masked and added one kernel element (tap) at a time.
    """
    # Convolution commutes, and its cost follows the capacity of the kernel.
    signal, kernel = sorted((a, b), key=lambda x: -len(x.data))
    (n,), (m,), is_full = signal.lengths, kernel.lengths, get_expr(full_mode)
    error = ValueError(f"Convolved vectors cannot be empty, but have lengths {n}, {m}")
    scope.require(all_of(less(0, n), less(0, m)), error)
    start = select(is_full, 0, minimum(n, m) - 1)
    size = select(is_full, n + m - 1, maximum(n - m, m - n) + 1)
    max_tap = len(kernel.data) - 1
    length, capacity, _ = scope.room(maximum(size, 0), len(signal.data) + max_tap)
    dtype = get_jax_dtype(node.outputs[0].type.dtype)
    if capacity == 0 or max_tap < 0:
        return Padded(jnp.zeros(capacity, dtype), (length,))

    values, weights = (scope.fill(x, 0).astype(dtype) for x in (signal, kernel))
    # `jnp.convolve` computes integers in floating point. And on a batch of kernels, XLA on
    # a CPU propagates a NaN from one batch element to the others.
    needs_taps = dtype.kind not in "fc" or scope.is_batched
    is_static = dtype.kind in "fc" and all(isinstance(k, int) for k in (n, m, is_full))

    def convolve_static() -> Array:
        return jnp.convolve(values, weights, "full" if is_full else "valid")

    if is_static and not needs_taps:
        return Padded.from_array(convolve_static())

    extended = jnp.pad(values, (max_tap, capacity))
    window = lax.dynamic_slice_in_dim(extended, scope.value(start), capacity + max_tap)
    indices = jnp.arange(capacity)
    first, stop, tap_count, count = map(scope.value, (start, n, m, length))

    def multiply_tap(tap: jax.Array) -> jax.Array:
        source = first + indices - tap
        mask = (source >= 0) & (source < stop) & (tap < tap_count) & (indices < count)
        shifted = lax.dynamic_slice_in_dim(window, max_tap - tap, capacity)
        weight = lax.dynamic_index_in_dim(weights, tap)
        x, w = (jnp.where(mask, factor, dtype.type(0)) for factor in (shifted, weight))
        return x * w

    def scan_taps() -> Array:
        zeros, taps = jnp.zeros(capacity, dtype), jnp.arange(max_tap + 1)
        return lax.scan(lambda x, tap: (x + multiply_tap(tap), None), zeros, taps)[0]

    def vmap_taps() -> Array:
        return jax.vmap(multiply_tap)(jnp.arange(max_tap + 1)).sum(0, dtype=dtype)

    if needs_taps:
        other = convolve_static if is_static else vmap_taps
        data = scope.target.dispatch_platform(cpu=scan_taps, other=other)
    else:
        unmasked = partial(jnp.convolve, mode="valid")
        data = branch_on_finite(unmasked, scan_taps, window, weights)
    return Padded(data, (length,))


@rule(SummedConvolution, always=True)
def lower_summed_convolution(
    scope: Scope, node: Apply, a: Padded, b: Padded, full_mode: Padded
) -> Value:
    """Convolve once, with the summed axes as channels, if the spatial lengths are static."""
    op, ndim = node.op, a.ndim - node.op.core_op.ndim
    if (arrangement := _arrange_operands(op, a, b, full_mode)) is None:
        return scope.interpreter.run_graph(scope, op.fgraph, [a, b, full_mode])
    order, is_full = arrangement
    operands = [(a, b)[k] for k in order]
    patterns = [node.inputs[k].type.broadcastable[:ndim] for k in order]
    lengths, capacities = unify_shapes(scope, operands, patterns)

    summed = list(op.summed_axes)
    kept = [k for k in range(ndim) if k not in summed]
    groups = [k for k in kept if patterns[0][k] == patterns[1][k]]
    free = [[k for k in kept if k not in groups and not p[k]] for p in patterns]
    dtype = get_jax_dtype(node.outputs[0].type.dtype)
    spatial_axes = range(-op.core_op.ndim, 0)

    def merge_axes(
        x: Padded, pattern: Sequence[bool], axes: list[int], should_flip: bool
    ) -> jax.Array:
        """Return `x` with the axes (group, `axes`, channel, *space), and zeros as padding."""
        used, space = [groups, axes, summed], x.capacities[ndim:]
        flat = [k for part in used for k in part]
        shape = [capacities[k] if k in flat else 1 for k in range(ndim)]
        data = resize_for_broadcast(x, pattern, capacities)
        data = jnp.broadcast_to(jnp.asarray(data, dtype), (*shape, *space))
        mask = scope.make_mask((*lengths, *space), data.shape, flat)
        # XLA merges flips or transpositions only if no other operation separates them.
        data = apply_mask(data, mask, 0).squeeze(tuple({*range(ndim)} - {*flat}))
        data = jnp.flip(data, spatial_axes) if should_flip else data
        data = jnp.moveaxis(data, [*map(sorted(flat).index, flat)], range(len(flat)))
        return data.reshape(*(prod(shape[k] for k in part) for part in used), *space)

    # Either flip the kernel, or the signal and the result. The latter cancels the flip of the
    # signal in a kernel's gradient, whose result is short.
    shapes = [x.capacities[ndim:] for x in operands]
    is_short = prod(get_output_shape(shapes[0], shapes[1], is_full)) < prod(shapes[1])
    signal, kernel = map(merge_axes, operands, patterns, free, (is_short, not is_short))
    natively = partial(correlate_natively, is_full=is_full)
    by_taps = partial(correlate_by_taps, signal, kernel, is_full)

    def convolve_on_cpu() -> Array:
        # XLA on a CPU propagates a NaN between groups, and `jax.vmap` makes groups.
        if len(signal) > 1 or scope.is_batched:
            return by_taps()
        if is_full:
            # The zeros around `signal` must meet no infinity or NaN in `kernel`.
            unmasked = lambda kernel, signal: natively(signal, kernel)
            return add_masked_fallback(unmasked, by_taps, kernel, signal)
        return natively(signal, kernel)

    other = partial(natively, signal, kernel)
    data = scope.target.dispatch_platform(cpu=convolve_on_cpu, other=other)
    data = jnp.flip(data, spatial_axes) if is_short else data
    axes, space = [*groups, *free[0], *free[1]], data.shape[3:]
    data = data.reshape(*(capacities[k] for k in axes), *space)
    data = jnp.moveaxis(data, range(len(axes)), [kept.index(k) for k in axes])
    return Padded(data, (*(lengths[k] for k in kept), *space))


def _arrange_operands(
    op: SummedConvolution, a: Padded, b: Padded, full_mode: Padded
) -> tuple[tuple[int, int], bool] | None:
    """Return the indices of the signal and the kernel, and whether the mode is "full".

    Return None if the inner graph must run: it is faster, or raises, or takes run-time sizes.
    """
    shapes: list[Any] = [x.lengths[-op.core_op.ndim :] for x in (a, b)]
    is_static = all(isinstance(n, int) for shape in shapes for n in shape)
    if not (is_static and full_mode.is_known) or 0 in a.capacities + b.capacities:
        return None
    # A batch of modes must be uniform, and add no batch axis.
    pairs = zip(a.capacities, b.capacities, full_mode.capacities)
    if len(np.unique(full_mode.data)) != 1 or any(k > max(n, m) for n, m, k in pairs):
        return None
    is_full = bool(full_mode.data.all())
    order = (0, 1) if prod(shapes[0]) >= prod(shapes[1]) else (1, 0)
    shape = get_output_shape(shapes[order[0]], shapes[order[1]], is_full)
    tap_count = min(prod(shape), *map(prod, shapes))
    may_use_fft = getattr(op.core_op, "method", None) == "auto"
    if min(shape) < 1 or (may_use_fft and tap_count > MAX_DIRECT_CONVOLUTION_TAPS):
        return None
    return order, is_full
