"""Inputs that JAX cannot hold, such as strings. They stay on the host, for host Ops."""

from dataclasses import dataclass
from weakref import WeakValueDictionary

import jax
import numpy as np
from jax.extend.core import valid_jaxtype


_live_objects: WeakValueDictionary[int, "HostObject"] = WeakValueDictionary()


class HostObject:
    """A `value` that a program can refer to by `object_id`, while this object is alive."""

    def __init__(self, value: object):
        self.value, self.object_id = value, np.int64(id(self))
        _live_objects[id(self)] = self


@dataclass(frozen=True, eq=False)
class HostHandle:
    """The traced value of a `HostObject`."""

    object_id: jax.Array


def get_host_value(object_id: np.ndarray) -> object:
    return _live_objects[int(object_id)].value


def is_host_only(value: object) -> bool:
    """Return whether the pytree `value` has a leaf that JAX cannot hold."""
    return not all(map(valid_jaxtype, jax.tree.leaves(value)))
