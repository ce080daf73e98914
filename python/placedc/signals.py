"""Python runs a signal's handler between any two of its own steps. This makes the handler wait for a safe one."""

import _signal  # type: ignore[import-not-found]  # `signal` takes a microsecond to make each handler an enum
import threading
import time
from collections.abc import Callable
from types import FrameType

_SIGNALS = sorted(_signal.valid_signals())
Handler = Callable[[int, FrameType | None], object]


class Postponed:
    """Inside `with`, it stands in for the program's handlers. Python's own, which raises KeyboardInterrupt, stays."""

    def __enter__(self) -> None:
        # Ctrl-C may cut the swapping short, here or in __exit__. Signals then still get through.
        self._handlers, self._is_holding = _handlers(), False
        self._arrived: dict[int, FrameType | None] = {}
        for number in self._handlers:
            _signal.signal(number, self)
        self._is_holding = True

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._arrived[number] = frame
        if not self._is_holding:
            self.deliver()

    def __exit__(self, *exception: object) -> None:
        self._is_holding = False
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        self.deliver()

    def deliver(self, patience: float = 0) -> None:
        """Runs the handlers of the signals that have arrived. It waits `patience` seconds for a first one."""
        deadline = time.monotonic() + patience
        while not self._arrived and time.monotonic() < deadline:
            time.sleep(0.001)
        while self._arrived:
            number = next(iter(self._arrived))
            self._handlers[number](number, self._arrived.pop(number))

    @staticmethod
    def current() -> "Postponed | None":
        """The one that stands in for any handlers now."""
        return next((handler for handler in _handlers().values() if isinstance(handler, Postponed)), None)


def _handlers() -> dict[int, Handler]:
    """Those of the program's own that can interrupt this thread."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    current = list(map(_signal.getsignal, _SIGNALS))
    if list(filter(callable, current)) == [_signal.default_int_handler]:  # most programs have none
        return {}
    pairs = zip(_SIGNALS, current, strict=True)
    return {n: handler for n, handler in pairs if callable(handler) and handler is not _signal.default_int_handler}
