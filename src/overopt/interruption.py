"""Being asked to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOPPED = 130  # the exit code, as after Ctrl-C


@contextmanager
def on_sigterm(respond: Callable[[], object]) -> Iterator[None]:
    """Only the main thread gets signals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda *_: respond())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def interrupt() -> None:
    """Clean up as after Ctrl-C."""
    raise KeyboardInterrupt
