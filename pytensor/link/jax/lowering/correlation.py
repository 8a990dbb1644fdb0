"""Cross-correlation of arrays with channels.

`signal` has the axes (group, batch, channel, *space), `kernel` has (group, filter, channel,
*space), and the result has (group, batch, filter, *space). Unless `is_full`, `signal` is at
least as long as `kernel` along each spatial axis.
"""

from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def get_output_shape(
    signal: tuple[int, ...], kernel: tuple[int, ...], is_full: bool
) -> tuple[int, ...]:
    """Return the spatial shape of the result, given those of the operands."""
    pairs = zip(signal, kernel, strict=True)
    return tuple(n + m - 1 if is_full else n - m + 1 for n, m in pairs)


def correlate_natively(
    signal: jax.Array, kernel: jax.Array, is_full: bool
) -> jax.Array:
    """Return the result by XLA's convolution."""
    correlate = partial(_correlate_group, is_full=is_full)
    if len(signal) == 1:
        return correlate(signal[0], kernel[0])[None]
    return jax.vmap(correlate)(signal, kernel)


def _correlate_group(signal: jax.Array, kernel: jax.Array, is_full: bool) -> jax.Array:
    if signal.ndim == 3:
        planes = signal[:, :, None], kernel[:, :, None]
        return _correlate_group(*planes, is_full).squeeze(2)
    # XLA on a CPU is several times slower if the convolution pads, or if it is in a loop or a
    # branch and its channels are not last.
    if is_full:
        widths = [(m - 1, m - 1) for m in kernel.shape[2:]]
        signal = jnp.pad(signal, [(0, 0), (0, 0), *widths])
    x, y = signal.transpose(0, 2, 3, 1), kernel.transpose(2, 3, 1, 0)
    layouts = "NHWC", "HWIO", "NHWC"
    z = lax.conv_general_dilated(x, y, (1, 1), "VALID", dimension_numbers=layouts)
    return z.transpose(0, 3, 1, 2)


def correlate_by_taps(signal: jax.Array, kernel: jax.Array, is_full: bool) -> jax.Array:
    """Return the result by one matrix product for each position in `kernel`, or in the result.

    It multiplies no padding and mixes no groups, so an infinity or a NaN does not spread.
    """
    kernel_shape = kernel.shape[3:]
    shape = get_output_shape(signal.shape[3:], kernel_shape, is_full)
    zeros = jnp.zeros((*signal.shape[:2], kernel.shape[1], *shape), signal.dtype)
    if is_full:
        kernel = jnp.flip(kernel, range(3, kernel.ndim))

    def read_window(x: jax.Array, start: jax.Array, size: tuple[int, ...]) -> jax.Array:
        return lax.dynamic_slice(x, (0, 0, 0, *start), (*x.shape[:3], *size))

    def add_tap(total: jax.Array, start: jax.Array) -> jax.Array:
        window = signal if is_full else read_window(signal, start, shape)
        terms = jnp.einsum("gnc...,goc->gno...", window, kernel[..., *start])
        if not is_full:
            return total + terms
        terms += read_window(total, start, signal.shape[3:])
        return lax.dynamic_update_slice(total, terms, (0, 0, 0, *start))

    def set_position(total: jax.Array, start: jax.Array) -> jax.Array:
        window = read_window(signal, start, kernel_shape)
        operands = (x.reshape(*x.shape[:2], -1) for x in (window, kernel))
        return total.at[..., *start].set(jnp.einsum("gnc,goc->gno", *operands))

    is_short = prod(shape) < prod(kernel_shape)
    # Otherwise `jax.grad` would save a copy of `signal` for each position.
    step = jax.checkpoint(set_position if is_short else add_tap, prevent_cse=False)
    starts = np.array([*np.ndindex(shape if is_short else kernel_shape)])
    return lax.scan(lambda total, start: (step(total, start), None), zeros, starts)[0]
