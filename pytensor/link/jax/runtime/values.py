"""The device representation of each type of value, and its conversion from and to the host."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Self

import jax
import numpy as np
import scipy.sparse
from jax.sharding import Sharding

from pytensor.link.jax.arrays import Array, PyTree
from pytensor.link.jax.core import keys
from pytensor.link.jax.core.packed_list import ListLayout, PackedList
from pytensor.link.jax.core.sparse_matrix import (
    extract_sparse_arrays,
    get_storage_format,
)
from pytensor.link.jax.core.speculation import round_capacity
from pytensor.link.jax.cost_model import runtime as thresholds
from pytensor.link.jax.runtime.placement import (
    Placement,
    convert_to_auto_mesh,
    device_put_like,
    has_placement,
    move_array,
    restore_mesh,
    upload_array,
)
from pytensor.link.residency import CachedHostValue, DeviceValue, make_prefix_index
from pytensor.tensor.type import TensorType


#: The value of one input in a call: whatever its `Type` accepts, a `jax.Array`, a
#: `JAXValue`, a `CachedHostValue`, or what its `InputHandler` has substituted for these.
type InputValue = Any
#: The `state` dictionary of a NumPy bit generator.
type GeneratorState = PyTree


def pad_on_host(array: Array, capacities: Sequence[int]) -> np.ndarray:
    """Return a copy of `array`, padded with zeros to the shape `capacities`."""
    result = np.zeros(capacities, array.dtype)
    result[make_prefix_index(array.shape)] = array
    return result


def read_on_host(value: InputValue) -> InputValue:
    """Return the host form of `value`, which the caller must not mutate."""
    if isinstance(value, DeviceTensor):
        return value.get_host_array()
    if isinstance(value, DeviceValue):
        return value.to_host()
    return value.host if isinstance(value, CachedHostValue) else value


def get_input_shape(value: InputValue) -> tuple[int, ...]:
    """Return the shape of the tensor `value`, without padding."""
    value = value.host if type(value) is CachedHostValue else value
    return value.shape if hasattr(value, "shape") else np.shape(value)


class JAXValue(DeviceValue):
    """A value in the representation that programs take and return.

    Attributes
    ----------
    data
        An array, or a tree of arrays.
    committed
        Whether `data` is committed in JAX's sense, so that a call runs on its devices.
    """

    __slots__ = ("_moved", "committed", "data")

    data: PyTree
    committed: bool

    def move_to(self, placement: Placement) -> Self:
        """Return this value at `placement`. The last moved copy is cached."""
        if all(has_placement(x, placement) for x in jax.tree.leaves(self.data)):
            return self
        last_placement, moved = getattr(self, "_moved", (None, None))
        if moved is None or last_placement != placement:
            moved = object.__new__(type(self))
            for name in "committed", *type(self).__slots__:
                setattr(moved, name, getattr(self, name))
            data = jax.tree.map(lambda x: move_array(x, placement), self.data)
            moved.data = jax.block_until_ready(data)
            self._moved = placement, moved
        return moved


@dataclass(eq=False, repr=False, slots=True)
class DeviceTensor(JAXValue):
    """A tensor of shape `shape`, which `data` may exceed along `padded_axes`."""

    data: PyTree
    shape: tuple[int, ...]
    padded_axes: tuple[int, ...] = ()
    committed: bool = False
    #: The minimum and maximum element, cached once a guard has read them.
    value_range: tuple[int, int] | None = None
    host: np.ndarray | None = None

    @classmethod
    def from_jax_array(cls, array: jax.Array) -> Self:
        """Return a copy of the user's `array` on the same devices, which updates may donate."""
        if isinstance(array, jax.core.Tracer):
            raise TypeError(
                "A shared variable cannot store a traced value. Pass its value as explicit "
                "state, with `pytensor.link.jax.functional.as_jax_function`."
            )
        with jax.enable_x64(), jax.core.eval_context(), jax.set_mesh(None):
            data = jax.numpy.array(convert_to_auto_mesh(array), array.dtype)
        # An array whose computation failed must not replace a value.
        return cls(data.block_until_ready(), data.shape, committed=data.committed)

    def to_host(self) -> np.ndarray:
        return np.array(np.asarray(self.data)[make_prefix_index(self.shape)])

    def to_internal(self) -> object:
        if self.data.shape != self.shape:
            return self.to_host()
        # The next update may donate the stored buffer.
        with jax.enable_x64(), jax.core.eval_context():
            mesh = jax.sharding.get_mesh()
            with jax.set_mesh(None):
                data = self.data.copy()
            return restore_mesh(data, mesh) if mesh.explicit_axes else data

    def get_host_array(self) -> np.ndarray:
        """Return a cached host copy, which the caller must not mutate."""
        if self.host is None:
            self.host = self.to_host()
        return self.host

    def remove_padding(self) -> "DeviceTensor":
        placement = self.data.sharding if self.committed else None
        data = upload_array(self.to_host(), placement)
        return DeviceTensor(data, self.shape, committed=self.committed)

    def to_jax_array(self, placement: Placement) -> jax.Array:
        """Return the tensor without its padding, at `placement` if it is committed."""
        if self.data.shape == self.shape:
            return self.data
        # Slicing on the device would compile a program for every length.
        trimmed = np.asarray(self.data)[make_prefix_index(self.shape)]
        if self.committed:
            return move_array(trimmed, placement)
        return device_put_like(trimmed, self.data)


@dataclass(eq=False, repr=False, slots=True)
class DeviceGenerator(JAXValue):
    """A JAX key, which replaces the low 64 bits of the PCG64 state `template`."""

    data: PyTree
    template: GeneratorState
    committed: bool = False

    @classmethod
    def from_host(cls, generator: InputValue) -> Self:
        """Convert a NumPy `generator`, the dictionary that `jax_typify` makes of one, or a key."""
        if keys.is_key(generator):
            generator = keys.convert_to_generator(generator)
        if isinstance(generator, dict):
            return cls({"jax_state": generator["jax_state"]}, np.random.PCG64(0).state)
        state = generator.bit_generator.state
        if state["bit_generator"] != "PCG64":
            seed = copy.deepcopy(generator.bit_generator).random_raw(4)
            state = np.random.PCG64(seed).state
        bits = state["state"]["state"]
        key = np.array([bits & 0xFFFFFFFF, bits >> 32 & 0xFFFFFFFF], "uint32")
        return cls({"jax_state": key}, state)

    def to_host(self) -> np.random.Generator:
        low, high = np.asarray(self.data["jax_state"]).tolist()
        state = copy.deepcopy(self.template)
        state["state"]["state"] = state["state"]["state"] >> 64 << 64 | high << 32 | low
        generator = np.random.default_rng(0)
        generator.bit_generator.state = state
        return generator


@dataclass(eq=False, repr=False, slots=True)
class DeviceList(JAXValue):
    """The arrays of a `PackedList`: its flat buffer, followed by its columns.

    Attributes
    ----------
    is_canonical
        Whether the arrays have the sizes that `from_host` chooses. An update such as
        `append` leaves other sizes, each of which would compile a program.
    """

    data: PyTree
    layout: ListLayout
    length: int
    committed: bool = False
    is_canonical: bool = True
    _repacked: Self | None = None

    def make_canonical(self, item_type: TensorType, placement: Placement) -> Self:
        """Return this list if it is canonical, and otherwise a cached, repacked copy."""
        if self.is_canonical:
            return self
        if self._repacked is None:
            self._repacked = self.from_host(self.to_host(), item_type, placement)
        return self._repacked

    @classmethod
    def from_host(
        cls, items: Sequence[np.ndarray], item_type: TensorType, placement: Placement
    ) -> Self:
        packed = PackedList.from_arrays(items, item_type)
        vectors = [packed.flat, *(column.data for column in packed.columns)]
        capacities = [round_capacity(len(vector)) for vector in vectors]
        # Arithmetic on a list processes its whole capacity, so a large one gets less padding.
        coarse = capacities[0]
        granularity = max(
            coarse // thresholds.CAPACITY_SUBDIVISIONS,
            min(coarse, thresholds.MIN_LIST_GRANULARITY),
        )
        padding = coarse - max(len(packed.flat), 1)
        capacities[0] -= padding // granularity * granularity
        data = [
            move_array(pad_on_host(vector, [capacity]), placement)
            for vector, capacity in zip(vectors, capacities, strict=True)
        ]
        return cls(data, packed.layout, len(items), isinstance(placement, Sharding))

    def to_host(self) -> list[np.ndarray]:
        flat, *columns = map(np.asarray, self.data)
        rows = zip(*(column[: self.length].tolist() for column in columns), strict=True)
        items = []
        for offset, class_index, *shape in rows:
            capacities = self.layout.classes[class_index]
            block = flat[offset : offset + prod(capacities)].reshape(capacities)
            items.append(block[make_prefix_index(shape)].copy())
        return items


@dataclass(eq=False, repr=False, slots=True)
class DeviceSparse(JAXValue):
    """The arrays of a `SparseMatrix`, in which the first `nnz` elements are stored ones."""

    data: list[Array]
    format: str
    shape: tuple[int, ...]
    nnz: int
    committed: bool = False
    host_indptr: np.ndarray | None = None

    @classmethod
    def from_host(
        cls, matrix: InputValue, format: str, placement: Placement, *, is_cached: bool
    ) -> Self:
        """Return a padded copy of SciPy's `matrix`.

        Its arrays stay on the host unless it `is_cached` or has a `placement`.
        """
        data, indices, indptr, major_indices = extract_sparse_arrays(matrix, format)
        capacity = round_capacity(nnz := len(data))
        if nnz > thresholds.MAX_COARSE_SPARSE_ELEMENTS:
            capacity = nnz + -nnz % (capacity // thresholds.CAPACITY_SUBDIVISIONS)
        arrays: list[Array] = [
            pad_on_host(x, [capacity]) for x in (data, indices, major_indices)
        ]
        arrays.insert(2, indptr := indptr.copy())
        if is_cached or placement is not None:
            arrays = [move_array(array, placement) for array in arrays]
        return cls(arrays, format, matrix.shape, nnz, host_indptr=indptr)

    def get_host_indptr(self) -> np.ndarray:
        """Return a cached host copy of `indptr`, with which guards count a slice's elements."""
        if self.host_indptr is None:
            major_length = self.shape[self.format == "csc"]
            self.host_indptr = np.array(np.asarray(self.data[2])[: major_length + 1])
        return self.host_indptr

    def to_host(self) -> scipy.sparse.spmatrix:
        data, indices = (np.array(np.asarray(x)[: self.nnz]) for x in self.data[:2])
        matrix_type = getattr(scipy.sparse, f"{get_storage_format(self.format)}_matrix")
        matrix = matrix_type((data, indices, self.get_host_indptr().copy()), self.shape)
        return matrix.asformat(self.format)
