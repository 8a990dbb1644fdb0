"""The regions that a loop's iterations read and write of an array that they only index."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pytensor.bounds import Symbol
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.core.padded import Padded, Value
from pytensor.link.jax.cost_model.loops import MAX_REGION_SPARSITY
from pytensor.link.jax.loops.analysis.accesses import AccessKind, ArrayAccess
from pytensor.link.jax.loops.codegen.traced_body import TracedBody, tabulate_size
from pytensor.link.jax.loops.plans import Region
from pytensor.link.jax.lowering import indexing
from pytensor.link.jax.lowering.indexing import AxisIndex, ScalarIndex, SliceIndex
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape


class SliceAccess(NamedTuple):
    """A read or write of an array, as one slice for each axis, in terms of the counter."""

    is_write: bool
    slices: tuple[SliceIndex, ...]
    #: Whether it is cheap on a partitioned array: it is a write, or its result is a vector,
    #: which is cheap to concatenate, or is only multiplied, and so need not be concatenated.
    allows_partition: bool


class Footprint(NamedTuple):
    """All the `accesses` of an iteration to an array of this `shape`."""

    shape: tuple[int, ...]
    accesses: tuple[SliceAccess, ...]
    counter: Symbol

    def compute_region(self, iterations: range, *, only_writes: bool = False) -> Region:
        """Return the smallest region that contains every access in `iterations`."""
        starts, stops, _ = self._bound_accesses(iterations, only_writes)
        return Region(tuple(starts.min(0).tolist()), tuple(stops.max(0).tolist()))

    def is_dense(self, iterations: range) -> bool:
        """Return whether a single access covers much of the region of `iterations`."""
        region = self.compute_region(iterations)
        *_, lengths = self._bound_accesses(iterations, only_writes=False)
        largest = lengths.prod(axis=1).max()
        return min(region.shape) > 0 and MAX_REGION_SPARSITY * largest >= region.size

    def _bound_accesses(self, iterations: range, only_writes: bool) -> np.ndarray:
        """Return the three results of `_bound_slice`, each indexed by access and by axis."""
        bounds = [
            [self._bound_slice(iterations, *pair) for pair in zip(a.slices, self.shape)]
            for a in self.accesses
            if a.is_write or not only_writes
        ]
        return np.moveaxis(np.array(bounds), 2, 0)

    def _bound_slice(
        self, iterations: range, index: SliceIndex, size: int
    ) -> tuple[int, int, int]:
        """Return the lowest start, highest stop and greatest length of `index` in `iterations`."""
        starts = tabulate_size(index.start, self.counter)
        lengths = tabulate_size(index.length, self.counter)
        if index.step != 1 or starts is None or lengths is None:
            return 0, size, index.capacity
        rows = slice(iterations.start, iterations.stop)
        starts, lengths = starts[rows], lengths[rows]
        return max(starts.min(), 0), min((starts + lengths).max(), size), lengths.max()


def compute_footprint(
    full_body: TracedBody, x: Value, accesses: Sequence[ArrayAccess]
) -> Footprint | None:
    """Return the footprint of `accesses` on `x`, or None if `x` must be used whole."""
    # A region of an integer array would lose its index function.
    if not isinstance(x, Padded) or x.padded_axes or x.dtype.kind in "biu":
        return None
    if not accesses or any(a.kind is AccessKind.SUM or not a.axes for a in accesses):
        return None
    slices = (_make_slice_access(access, full_body.body.fgraph) for access in accesses)
    return Footprint(x.capacities, tuple(slices), full_body.counter)


def _make_slice_access(access: ArrayAccess, fgraph: FunctionGraph) -> SliceAccess:
    [out], is_write = access.node.outputs, access.kind is not AccessKind.READ
    is_cheap = is_write or out.type.ndim < 2 or _is_only_multiplied(out, fgraph)
    is_basic = not any(isinstance(axis, indexing.ArrayIndex) for axis in access.axes)
    slices = tuple(map(_convert_to_slice, access.axes))
    return SliceAccess(is_write, slices, is_basic and is_cheap)


def _convert_to_slice(axis: AxisIndex) -> SliceIndex:
    if isinstance(axis, ScalarIndex):
        return SliceIndex(axis.value, 1, 1, 1)
    # A step other than 1 stands for any index along the axis.
    return axis if isinstance(axis, SliceIndex) else SliceIndex(0, 0, 1, 1)


def _is_only_multiplied(x: Variable, fgraph: FunctionGraph) -> bool:
    return all(
        _is_only_multiplied(node.outputs[0], fgraph)
        if isinstance(node.op, DimShuffle | SpecifyShape)
        else isinstance(node.op, Dot | Shape | Shape_i)
        for node, _ in fgraph.clients[x]
    )
