"""Turning SIGINT, SIGTERM and SIGHUP into a request that the loop serves between steps."""

import signal
import threading
from typing import Any


def stop_signals() -> list[signal.Signals]:
    """A hang-up is one of them, unless it is being ignored, as under nohup."""
    hears_hangups = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hears_hangups else [])]


class StopRequest:
    """While entered, `signal` holds the first signal received. A second Ctrl-C goes to the handler that was there."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in stop_signals()}
        return self

    def _note(self, number: int, frame: Any) -> None:
        previous = self._previous.get(number)
        if self.signal == number == signal.SIGINT and callable(previous):
            previous(number, frame)
        self.signal = self.signal or number

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
