"""Exceptions, and their source locations in the user's code."""

from collections.abc import Sequence

from pytensor.graph.basic import Apply
from pytensor.link.jax.core.source_location import find_user_line


class _LocationNote(str):
    """The note that `add_source_location` adds to an exception."""


def format_location(path: Sequence[Apply]) -> str:
    """Return the Op and the source line of the innermost node in `path`."""
    return f"{path[-1].op} at {find_user_line(path)}" if path else "the graph's inputs"


def add_source_location[E: BaseException](error: E, path: Sequence[Apply]) -> E:
    """Add the location of `path` to the notes of `error`, unless it has one, and return it."""
    if _LocationNote not in map(type, getattr(error, "__notes__", ())):
        error.add_note(_LocationNote(f"Raised by {format_location(path)}"))
    return error


def copy_exception[E: BaseException](error: E) -> E:
    """Return a copy of `error` with no traceback, to store or to raise again."""
    copy = type(error).__new__(type(error))
    copy.args = error.args
    vars(copy).update(vars(error), __notes__=[*getattr(error, "__notes__", ())])
    return copy


def make_bounds_error(message: str) -> IndexError:
    """Return the error for an out-of-bounds index, which a `switch` may discard.

    It is marked by an attribute and not a subclass, so that it prints as NumPy's does.
    """
    error = IndexError(message)
    vars(error)["is_out_of_bounds"] = True
    return error


def is_bounds_error(error: Exception) -> bool:
    """Return whether `error`, or the error that it copies, is from `make_bounds_error`."""
    return getattr(error, "is_out_of_bounds", False)


def make_memory_error(nbytes: int, memory: float | None = None) -> MemoryError:
    """Return the error for allocating `nbytes` on a device that has `memory` bytes."""
    limit = "" if memory is None else f": the device has {memory / 2**30:,.1f} GiB"
    return MemoryError(
        f"Unable to allocate {nbytes / 2**30:,.1f} GiB, padding included{limit}. Check "
        "the sizes that the arrays are built from."
    )


def make_unsupported_error(
    path: Sequence[Apply], problem: str, hint: str
) -> NotImplementedError:
    """Return the error for the node at `path`, which cannot be lowered due to `problem`."""
    location = format_location(path)
    return NotImplementedError(f"JAX cannot compile {location}\n{problem} {hint}")
