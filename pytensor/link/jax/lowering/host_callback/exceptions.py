"""Exceptions that stay on the host while a program returns their IDs as error codes."""

from itertools import count
from traceback import clear_frames

from pytensor.link.jax.cost_model.lowering import MAX_STORED_EXCEPTIONS


#: Lower error codes belong to a program's own checks.
FIRST_ERROR_ID = 1 << 30

_serial_numbers = count()
_exceptions: dict[int, BaseException] = {}


def store_exception(error: BaseException) -> int:
    """Store `error`, and return its error ID."""
    serial = next(_serial_numbers)
    clear_frames(error.__traceback__)
    # The exception of a discarded batch element is never retrieved, so evict the oldest.
    oldest = serial - MAX_STORED_EXCEPTIONS
    _exceptions.pop(FIRST_ERROR_ID + oldest % FIRST_ERROR_ID, None)
    _exceptions[error_id := FIRST_ERROR_ID + serial % FIRST_ERROR_ID] = error
    return error_id


def get_exception(error_id: int, *, remove: bool = False) -> BaseException:
    """Return the exception stored under `error_id`. If `remove` is true, also delete it."""
    message = "An Op raised on the host, too often to keep its first error"
    lookup = _exceptions.pop if remove else _exceptions.get
    return lookup(error_id, RuntimeError(message))
