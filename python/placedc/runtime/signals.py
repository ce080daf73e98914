"""Python runs a signal's handler between any two of its own steps, and the handler may use the runner."""

import _signal  # type: ignore[import-not-found]  # `signal` takes a microsecond to make each handler an enum
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = sorted(_signal.valid_signals())


@contextmanager
def handlers_postponed() -> Iterator[None]:
    """The program's handlers run when the block has ended. Python's own, which raises KeyboardInterrupt, stays."""
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else []
    current = zip(numbers, map(_signal.getsignal, numbers), strict=True)
    handlers = {
        n: handler for n, handler in current if callable(handler) and handler is not _signal.default_int_handler
    }
    arrived: dict[int, object] = {}  # with the frame that each interrupted
    try:
        for number in handlers:
            _signal.signal(number, arrived.__setitem__)
        yield
    finally:
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        for number, frame in arrived.items():
            handlers[number](number, frame)
