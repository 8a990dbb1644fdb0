"""How a loop is to run, as plain data. `explain` prints the plans."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import ClassVar, NamedTuple

from jax import lax

from pytensor.bounds import Size
from pytensor.graph.basic import Variable
from pytensor.link.jax.core.padded import Array
from pytensor.link.jax.core.trace_info import Rejection, SizeClasses


class Region(NamedTuple):
    """The part of an array from `start` up to `stop` along each axis."""

    start: tuple[int, ...]
    stop: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(b - a for a, b in zip(self.start, self.stop, strict=True))

    @property
    def size(self) -> int:
        return prod(self.shape)

    def slice_array(self, data: Array) -> Array:
        return lax.slice(data, self.start, self.stop)


class Partition(NamedTuple):
    """Two regions adjacent along `axis`, of which only ``regions[written]`` is written."""

    axis: int
    regions: tuple[Region, Region]
    written: int


class Segment(NamedTuple):
    """Consecutive `iterations`, and the region that they access of each input.

    A key is an index among the inputs of one kind. An input without a key is used whole.
    `partitions` is for states, and takes precedence over `states`.
    """

    iterations: range
    sequences: Mapping[int, Region]
    states: Mapping[int, Region]
    non_sequences: Mapping[int, Region]
    partitions: Mapping[int, Partition]


class ForwardedElement(NamedTuple):
    """An element of a `state` that an iteration loads as `read`, and the previous one stored.

    `written` is the stored value. The first iteration loads the element at `first_index`.
    """

    state: int
    written: Variable
    read: Variable
    first_index: tuple[Size, ...]


class LoopPlan:
    """The base class of plans. `name` is that of the transformation, for a `Rejection`."""

    name: ClassVar[str]


#: The result of a planner. It is None if the loop has nothing to act on.
type Planned[P] = P | Rejection | None


@dataclass(frozen=True)
class Sequential(LoopPlan):
    """One loop at full capacity. `hoists` is whether to search it for work to hoist."""

    hoists: bool

    def __str__(self) -> str:
        return "one loop"


@dataclass(frozen=True)
class Forwarded(Sequential):
    """One loop, whose iterations pass some `elements` of the states directly to the next."""

    name = "store-to-load forwarding"
    elements: Sequence[ForwardedElement]

    def __str__(self) -> str:
        return "one loop, with store-to-load forwarding"


@dataclass(frozen=True)
class Unrolled(LoopPlan):
    """A copy of the body for each iteration."""

    name = "unrolling"

    def __str__(self) -> str:
        return "unrolled"


@dataclass(frozen=True)
class Vectorized(LoopPlan):
    """The iterations of each segment run in batches."""

    name = "vectorization"
    segments: Sequence[range]

    def __str__(self) -> str:
        count = len(self.segments)
        return f"vectorized, in {count} segment{'s' * (count > 1)}"


@dataclass(frozen=True)
class VectorizedByClass(LoopPlan):
    """The iterations of each size class, which need not be consecutive, run in batches."""

    name = "vectorization by size class"
    classes: Sequence[Sequence[int]]

    def __str__(self) -> str:
        return f"vectorized, in {len(self.classes)} size classes"


@dataclass(frozen=True)
class PartitionedByClass(LoopPlan):
    """The iterations are sorted into size `classes` at run time, and each class runs in batches."""

    name = "vectorization by size class"
    classes: SizeClasses

    def __str__(self) -> str:
        return (
            f"vectorized, in {len(self.classes.limits)} size classes found at run time"
        )


@dataclass(frozen=True)
class Switched(LoopPlan):
    """One loop, each iteration of which branches to the trace for its size class."""

    name = "switching by size class"
    classes: SizeClasses

    def __str__(self) -> str:
        return f"one loop over {len(self.classes.limits)} size classes"


@dataclass(frozen=True)
class Segmented(LoopPlan):
    """One loop for each of two or more segments, in order."""

    name = "segmentation"
    segments: Sequence[Segment]

    def __str__(self) -> str:
        return f"loops in {len(self.segments)} segments"


class Blocked(Segmented):
    """Segments whose products with the read-only part of a state are hoisted."""

    name = "blocking"

    def __str__(self) -> str:
        return f"blocked {super().__str__()}"


@dataclass(frozen=True)
class Resized(LoopPlan):
    """One loop for each of the ascending `capacities`, which runs while it best fits the states."""

    name = "resizing"
    capacities: Sequence[int]

    def __str__(self) -> str:
        return f"loops at {len(self.capacities)} capacities of the state"


class Predicated(Resized):
    """Resized loops that keep a mask of the remaining elements, and defer compaction."""

    name = "predication"

    def __str__(self) -> str:
        return f"{super().__str__()}, predicated by a mask"
