"""The form in which JAX code passes and receives an array of run-time shape."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pytensor.bounds import Size
from pytensor.link.jax.arrays import Array
from pytensor.link.jax.core.padded import Padded
from pytensor.link.jax.core.scope import Scope
from pytensor.link.residency import make_prefix_index
from pytensor.tensor.type import TensorType


class PaddedArray(NamedTuple):
    """An array of run-time shape, as a pytree of two arrays of static shape."""

    #: Holds the array at the start of each axis. In a result, the other elements are 0.
    data: Array
    #: The shape of the array, as a vector of integers.
    lengths: Array

    def remove_padding(self) -> Array:
        """Return the array itself. This needs a concrete vector `lengths`."""
        lengths = np.asarray(self.lengths)
        if lengths.shape != (self.data.ndim,):
            raise ValueError(
                f"Expected lengths of shape ({self.data.ndim},), got {lengths.shape}. "
                "Index data and lengths to select one element of a batch."
            )
        return self.data[make_prefix_index(lengths.tolist())]


jax.export.register_namedtuple_serialization(
    PaddedArray, serialized_name="pytensor.PaddedArray"
)


def make_padded_array(scope: Scope, value: Padded) -> PaddedArray:
    lengths = jnp.array([scope.value(n) for n in value.lengths], int)
    return PaddedArray(jnp.asarray(scope.fill(value, 0)), lengths)


def read_padded_array(
    scope: Scope, array: PaddedArray, name: str, value_type: TensorType
) -> Padded:
    """Return the value of the input `name`, checking the lengths of `array`."""
    data, lengths = jnp.asarray(array.data), jnp.asarray(array.lengths)
    if lengths.shape != (data.ndim,) or lengths.dtype.kind not in "iu":
        raise TypeError(
            f"The lengths of {name} must be {data.ndim} integers, "
            f"got {lengths.dtype} of shape {lengths.shape}"
        )
    sizes: list[Size] = []
    for axis, static in enumerate(value_type.shape):
        length, high = lengths[axis], data.shape[axis]
        low, high = (0, high) if static is None else (static, min(static, high))
        message = f"The length of {name} on axis {axis} must be in {low}..{high}"
        scope.require((low <= length) & (length <= high), ValueError(message))
        label, length = f"{name}.shape[{axis}]", jnp.clip(length, low, high)
        sizes.append(low if low >= high else scope.symbol(label, length, low, high))
    return Padded(data, tuple(sizes))
