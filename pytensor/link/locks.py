"""A lock that an interrupt cannot leave held."""

import _thread


class Lock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock, which `with` releases even if a signal handler raises on entry.

    Python 3.14 runs handlers right after any call of a C function, and so between a plain
    lock's `__enter__` and the block that would release it.
    """

    __slots__ = ()

    def __enter__(self) -> bool:  # type: ignore[override]
        # The unpacking bytecode makes the call, and no handler runs after that bytecode.
        [acquired] = map(_thread.RLock.acquire, (self,))
        return acquired
