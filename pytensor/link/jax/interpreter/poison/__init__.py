"""Deferred index errors: an out-of-bounds index is no error if a `switch` discards the result.

::

    switch(codes < 3, a[codes], 0.5)  # the code 3 means "no group"

Where that may happen, the index is clamped and the result gets a *poison* array, as in LLVM:
for each element, the code of the error that it would raise, or 0. Poison propagates from Op
to Op alongside the values. A *select*, such as a `switch`, drops the poison of the elements
that it does not use, and poison that reaches an output is raised. There is no cost in a graph
without a select, or for an index that is proved to be in bounds.
"""

from pytensor.link.jax.interpreter.poison.selects import SelectAnalysis
from pytensor.link.jax.interpreter.poison.tracking import PoisonTracker


__all__ = ["PoisonTracker", "SelectAnalysis"]
