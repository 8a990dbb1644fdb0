"""Deferral of signals, while a handler could observe a donated buffer as deleted."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def defer_signals() -> Iterator[None]:
    """Record the signals that arrive within the block, and run their handlers after it."""
    received: dict[int, None] = {}

    def raise_signals() -> None:
        with ExitStack() as stack:
            for number in reversed(received):
                stack.callback(signal.raise_signal, number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(raise_signals)
            for number in signal.valid_signals():
                if callable(handler := signal.getsignal(number)):
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, lambda n, _: received.setdefault(n))
        yield
