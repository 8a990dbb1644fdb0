"""Selection of the devices on which a call runs, and transfers to them."""

from collections.abc import Iterable
from functools import lru_cache
from operator import attrgetter

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from pytensor.link.jax.arrays import Array, PyTree
from pytensor.link.jax.cost_model.runtime import MAX_CACHED_AVALS, MAX_CACHED_MESHES
from pytensor.link.jax.runtime.jax_internals import batched_device_put


#: Where a call runs. Arrays are committed to a sharding, with a replica on each device.
#: Otherwise this is the value of `jax.default_device`, and they stay uncommitted.
type Placement = Sharding | jax.Device | str | None


def _get_devices(sharding: Sharding) -> tuple[jax.Device, ...]:
    if isinstance(sharding, NamedSharding):
        return tuple(sharding.mesh.devices.flat)
    return tuple(sharding.device_set)


def choose_placement(arrays: Iterable[jax.Array]) -> Sharding:
    """Return the placement of the one of the committed `arrays` that costs most to move."""
    array = max(arrays, key=lambda x: (len(x.sharding.device_set), x.nbytes))
    if isinstance(array.sharding, NamedSharding):
        return NamedSharding(make_auto_mesh(array.sharding.mesh), PartitionSpec())
    return array.sharding


def has_placement(array: jax.Array, placement: Placement) -> bool:
    if isinstance(placement, Sharding):
        return _get_devices(array.sharding) == _get_devices(placement)
    return not isinstance(placement, jax.Device) or array.devices() == {placement}


def move_array(array: Array, placement: Placement) -> jax.Array:
    """Return `array` at `placement`. Without a sharding, it is copied to the default device."""
    if not isinstance(placement, Sharding):
        return array.copy() if isinstance(array, jax.Array) else jax.device_put(array)
    if isinstance(array, jax.Array):
        return jax.device_put(array, placement)
    # `device_put` would make all processes compare their copies.
    return jax.make_array_from_callback(array.shape, placement, array.__getitem__)


def device_put_like(array: np.ndarray, other: jax.Array) -> jax.Array:
    """Return `array` on the device of the uncommitted array `other`.

    This is the last step of `jax.device_put`, whose other steps take five times as long.
    """
    sharding = other.sharding
    aval = _get_aval(array.shape, array.dtype)
    return batched_device_put(aval, sharding, [array], [*sharding.device_set], False)


_get_aval = lru_cache(MAX_CACHED_AVALS)(jax.core.ShapedArray)


def upload_array(array: np.ndarray, placement: Placement) -> jax.Array:
    """Return a copy of `array` at `placement` that does not alias it, as one on a CPU can."""
    data = move_array(array, placement)
    if data.size and any(
        shard.data.unsafe_buffer_pointer() == array.ctypes.data
        for shard in data.addressable_shards
    ):
        data = move_array(array.copy(), placement)
    return data.block_until_ready()


@lru_cache(MAX_CACHED_MESHES)
def make_auto_mesh(mesh: Mesh) -> Mesh:
    # With explicit axes, every slice would have to specify the sharding of its result.
    return Mesh(mesh.devices, mesh.axis_names)


def get_explicit_mesh(value: object) -> Mesh | AbstractMesh | None:
    """Return the mesh of `value`, if it is an array on a mesh with explicit axes."""
    if isinstance(value, jax.Array) and isinstance(value.sharding, NamedSharding):
        return value.sharding.mesh if value.sharding.mesh.explicit_axes else None
    return None


def convert_to_auto_mesh(array: jax.Array) -> jax.Array:
    """Return the buffers of `array` on a mesh that leaves the sharding of results to XLA."""
    mesh = get_explicit_mesh(array)
    return array if mesh is None else _replace_mesh(array, make_auto_mesh(mesh))


def restore_mesh(value: PyTree, mesh: Mesh | AbstractMesh) -> PyTree:
    """Undo `convert_to_auto_mesh`, if `value` is an array on ``make_auto_mesh(mesh)``."""
    if isinstance(value, jax.Array) and isinstance(value.sharding, NamedSharding):
        if value.sharding.mesh == make_auto_mesh(mesh):
            return _replace_mesh(value, mesh)
    return value


def _replace_mesh(array: jax.Array, mesh: Mesh | AbstractMesh) -> jax.Array:
    sharding = NamedSharding(mesh, array.sharding.spec)  # type: ignore[attr-defined]
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


def get_partitioning(value: object) -> Sharding | None:
    """Return the sharding of `value`, if it is an array that is not fully replicated."""
    if isinstance(value, jax.Array) and not value.sharding.is_fully_replicated:
        return value.sharding
    return None


def get_local_device(placement: Placement) -> jax.Device:
    """Return a device of this process on which a call at `placement` runs."""
    if isinstance(placement, Sharding):
        return min(placement.addressable_devices, key=attrgetter("id"))
    if isinstance(placement, jax.Device):
        return placement
    return jax.local_devices(backend=placement)[0]
