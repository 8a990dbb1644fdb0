"""The representations of a shared value on the host and on a device.

A shared variable's storage cell holds a host value, which any back end can use, or, after an
update on a device, a `DeviceValue`. This module does not import JAX.
"""

import copy
import sys
from collections.abc import Hashable, Iterable
from types import EllipsisType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike


if TYPE_CHECKING:
    from pytensor.tensor.type import TensorType

#: Upstream's storage for one variable: a list of one value.
type Cell = list[Any]


def make_prefix_index(shape: Iterable[int]) -> tuple[slice | EllipsisType, ...]:
    """Return the index of the first ``shape[axis]`` elements along each axis."""
    return (*map(slice, shape), ...)


class DeviceValue:
    """A value on a device. The JAX runtime has a subclass for each type of value."""

    __slots__ = ()

    def to_host(self) -> Any:
        """Return a new host value, of whatever class its `Type` uses."""
        raise NotImplementedError

    def to_internal(self) -> object:
        """Return a copy for ``return_internal_type=True``, on the device if possible."""
        return self.to_host()

    def __reduce__(self) -> tuple[object, ...]:
        return copy.copy, (self.to_host(),)


class CachedHostValue:
    """A host value that nothing can mutate, with its cached copies on devices.

    Attributes
    ----------
    copies
        Keyed by placement, and for a padded copy also by its capacities and padded axes.
    source
        The value from which `host` was transferred, if it was last written on a device.
    """

    __slots__ = ("copies", "host", "source")

    def __init__(self, host: Any, source: DeviceValue | None = None):
        self.host, self.source = host, source
        self.copies: dict[Hashable, Any] = {}


def copy_to_host(value: object) -> object:
    """Return a new host value for a `DeviceValue`, a `CachedHostValue` or a host value."""
    if isinstance(value, DeviceValue):
        return value.to_host()
    return copy.deepcopy(value.host if isinstance(value, CachedHostValue) else value)


# The attribute that holds the base of a view. Unpickled arrays are views of their bytes.
_BASE_ATTRIBUTES = {np.ndarray: "base", memoryview: "obj"}


def _is_compressed(value: object) -> bool:
    """Return whether `value` is a SciPy matrix of `data`, `indices` and `indptr`."""
    return type(value).__module__.startswith("scipy.") and hasattr(value, "indptr")


def is_cacheable(value: object) -> bool:
    """Return whether `is_borrowed` detects every alias of a value of this type."""
    return type(value) in (np.ndarray, list) or _is_compressed(value)


def is_borrowed(holder: Any, index: int | str = 0, holder_count: int = 1) -> bool:
    """Return whether the memory of ``holder[index]`` has more than `holder_count` referrers.

    Such a value may be mutated at any time, so a cached copy of it may be stale.
    """
    # The argument of `getrefcount` is one more reference.
    if sys.getrefcount(holder[index]) > holder_count + 1:
        return True
    value = holder[index]
    if isinstance(value, list):
        return any(is_borrowed(value, k) for k in range(len(value)))
    if _is_compressed(value):
        return any(is_borrowed(vars(value), k) for k in ("data", "indices", "indptr"))
    get_attribute = _BASE_ATTRIBUTES.get
    while (name := get_attribute(type(value))) and getattr(value, name) is not None:
        if sys.getrefcount(getattr(value, name)) > 2:
            return True
        value = getattr(value, name)
    return type(value) not in (np.ndarray, bytes, bytearray)


def is_jax_array(value: object) -> bool:
    # Another thread may be in the middle of importing JAX.
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def make_placeholder(array: Any, dtype: DTypeLike | None = None) -> np.ndarray:
    """Return zeros with the shape of `array` that use no memory, for a `Type` to check."""
    return np.broadcast_to(np.zeros((), dtype or array.dtype), array.shape)


def is_valid_jax_array(
    value_type: "TensorType",
    array: Any,
    strict: bool = False,
    allow_downcast: bool | None = None,
) -> bool:
    """Return whether `value_type` accepts the JAX `array` regardless of its elements.

    A wrong shape raises the error of `Type.filter`.
    """
    if not hasattr(value_type, "numpy_dtype"):
        # The type is a generator's, which takes a typed key or the data of one.
        is_typed_key = str(array.dtype).startswith("key<") and array.shape == ()
        return is_typed_key or (array.dtype == "uint32" and array.shape == (2,))
    dtype = value_type.numpy_dtype
    is_valid = array.dtype == dtype or (
        not strict and (allow_downcast or np.can_cast(array.dtype, dtype))
    )
    if is_valid:
        value_type.filter(make_placeholder(array, dtype))
    return bool(is_valid)
