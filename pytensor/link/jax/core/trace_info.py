"""The analysis results of a trace, which loop planners read and `explain` prints."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytensor.bounds import Expr, Size
from pytensor.graph.basic import Apply
from pytensor.link.jax.core.planner import CapacityChoice, Check
from pytensor.link.jax.core.speculation import Path


class CapacityRequest(NamedTuple):
    """A `length` for which the rule at `path` requested a capacity, and the result."""

    path: Path
    length: Expr
    choice: CapacityChoice
    #: Whether the capacity holds only for the iterations of one size class.
    is_size_class: bool


class Rejection(NamedTuple):
    """The `reason` why a loop `transformation` is illegal or unprofitable."""

    transformation: str
    reason: str


class LoopDecision(NamedTuple):
    """The `plan` of the loop at `path`, and the `rejections` of the preferred transformations."""

    path: Path
    plan: object
    rejections: tuple[Rejection, ...]

    def format_lines(self) -> list[str]:
        lines = [f"rejected {name}: {reason}" for name, reason in self.rejections]
        return [str(self.plan), *lines]


class SizeClasses(NamedTuple):
    """Cases that are worth a branch each. ``limits[case]`` maps lengths to their capacities."""

    case: Size
    limits: list[dict[Size, int]]


@dataclass
class TraceInfo:
    """The results for one scope. Its lists include those of the merged child scopes."""

    requests: list[CapacityRequest] = field(default_factory=list)
    size_classes: list[SizeClasses] = field(default_factory=list)
    loops: list[LoopDecision] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    #: The polyhedral `Schedule` of each nest that was reordered.
    plans: list[tuple[Path, Any]] = field(default_factory=list)
    #: What the gradient of a loop recomputes instead of saving it.
    recomputations: list[tuple[Path, str]] = field(default_factory=list)
    #: The nodes that run on the host.
    host_paths: list[Path] = field(default_factory=list)
    #: The `HostKernel` of each of those that may have side effects.
    effectful_kernels: list[Any] = field(default_factory=list)
    #: The `AxisIndex` along each axis, for each indexing node.
    indices: dict[Apply, Any] = field(default_factory=dict)

    def merge_child(self, other: "TraceInfo") -> None:
        self.requests.extend(other.requests)
        self.size_classes.extend(other.size_classes)
        self.loops.extend(other.loops)
        self.checks.extend(other.checks)
        self.plans.extend(other.plans)
        self.recomputations.extend(other.recomputations)
        self.host_paths.extend(other.host_paths)
        self.effectful_kernels.extend(other.effectful_kernels)
