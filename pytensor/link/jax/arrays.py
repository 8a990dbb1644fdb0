"""The array types that lowerings operate on."""

from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike


type Array = jax.Array | np.ndarray
#: Nested containers of arrays, which JAX itself types as `Any`.
type PyTree = Any


def get_jax_dtype(dtype: DTypeLike) -> np.dtype:
    """Return `dtype`, narrowed to 32 bits if ``jax_enable_x64`` is off."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))
