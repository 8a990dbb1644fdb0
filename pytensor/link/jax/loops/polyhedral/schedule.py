"""A schedule: a tree of sequential loops whose leaves are vectorized statements."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from pytensor.bounds import Symbol
from pytensor.link.jax.loops.polyhedral import vectorization
from pytensor.link.jax.loops.polyhedral.vectorization import VectorizedStatement


class ScheduledLoop(NamedTuple):
    """A loop that runs `body` for each value of the counter `time` within `bounds`."""

    time: Symbol
    bounds: vectorization.AxisBounds
    context: vectorization.LoopContext
    body: "Schedule"

    @property
    def trip_count(self) -> int:
        """The estimated number of iterations."""
        return self.context.estimate_extent(self.bounds)


class Schedule(NamedTuple):
    """The `steps` to run in order, their estimated `work`, and the transformations applied."""

    steps: tuple[VectorizedStatement | ScheduledLoop, ...]
    work: float
    transformations: frozenset[str] = frozenset()

    def iter_statements(
        self, times: tuple[Symbol, ...] = ()
    ) -> Iterator[tuple[VectorizedStatement, tuple[Symbol, ...]]]:
        """Yield each statement, with `times` extended by the counters of its enclosing loops."""
        for step in self.steps:
            if isinstance(step, ScheduledLoop):
                yield from step.body.iter_statements((*times, step.time))
            else:
                yield step, times

    def __str__(self) -> str:
        """For example, ``a loop of 900 iterations over (1 statement); then 2 statements``."""
        parts = []
        get_loop = lambda step: step if isinstance(step, ScheduledLoop) else None
        for loop, group in groupby(self.steps, get_loop):
            if isinstance(loop, ScheduledLoop):
                parts.append(
                    f"a loop of {loop.trip_count} iterations over ({loop.body})"
                )
            else:
                count = len(list(group))
                parts.append(f"{count} statement{'s' * (count > 1)}")
        return "; then ".join(parts)
