"""Real Fourier transforms, and convolution in two dimensions."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import concrete_or_error

from pytensor.graph.basic import Apply
from pytensor.link.jax.arrays import Array, get_jax_dtype
from pytensor.link.jax.dispatch.basic import jax_funcify
from pytensor.link.residency import make_placeholder
from pytensor.tensor.fft import IRFFTOp, RFFTOp
from pytensor.tensor.signal.conv import Convolve2d


type Lowering = Callable[..., Array]


def _get_fft_axes(sizes: Array) -> tuple[list[int], Sequence[int]]:
    """Return the concrete `sizes` of an FFT, and the trailing axes that it transforms."""
    sizes = concrete_or_error(np.asarray, sizes)
    if (sizes < 1).any():
        message = f"Invalid number of FFT data points ({sizes.min()}) specified."
        raise ValueError(message)
    return sizes.tolist(), range(-len(sizes), 0)


def _promote_to_float(x: Array) -> Array:
    return jnp.asarray(x, get_jax_dtype(np.result_type(x.dtype, "float32")))


@jax_funcify.register(RFFTOp)
def jax_funcify_RFFTOp(op: RFFTOp, **kwargs: Any) -> Lowering:
    def compute_rfft(x: Array, sizes: Array) -> Array:
        spectrum = jnp.fft.rfftn(_promote_to_float(x), *_get_fft_axes(sizes))
        return jnp.stack([spectrum.real, spectrum.imag], axis=-1)

    return compute_rfft


@jax_funcify.register(IRFFTOp)
def jax_funcify_IRFFTOp(op: IRFFTOp, **kwargs: Any) -> Lowering:
    def compute_irfft(pairs: Array, sizes: Array) -> Array:
        (shape, axes), pairs = _get_fft_axes(sizes), _promote_to_float(pairs)
        spectrum = lax.complex(pairs[..., 0], pairs[..., 1])
        return jnp.fft.irfftn(spectrum, shape, axes) * prod(shape)

    return compute_irfft


@jax_funcify.register(Convolve2d)
def jax_funcify_Convolve2d(op: Convolve2d, node: Apply, **kwargs: Any) -> Lowering:
    from scipy.signal import choose_conv_method

    dtype = np.dtype(node.outputs[0].type.dtype)
    if dtype.kind not in "fc":
        raise NotImplementedError("JAX convolves integers in floating point")

    def convolve_2d(x: Array, y: Array, is_full: Array) -> Array:
        mode: Literal["full", "valid"] = "full" if is_full else "valid"
        method = op.method
        x, y = (jnp.asarray(v, get_jax_dtype(dtype)) for v in (x, y))
        if method == "auto":
            method = choose_conv_method(make_placeholder(x), make_placeholder(y), mode)
        return jax.scipy.signal.convolve(x, y, mode, method)

    return convolve_2d
