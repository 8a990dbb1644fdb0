"""An interrupt leaves no lock held."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytensor.link.locks import Lock


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_lock_is_released_after_interrupt_at_any_point():
    lock, previous = Lock(), signal.signal(signal.SIGALRM, signal.default_int_handler)

    def acquire_twice():
        with lock, lock:
            pass

    try:
        for _ in range(500):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-4)
                while True:
                    acquire_twice()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lock.acquire, blocking=False).result()
