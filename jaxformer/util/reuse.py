"""Work that the runs of one sweep would each repeat: hashing data, tracing and compiling."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_made: contextvars.ContextVar[dict[Hashable, Any] | None] = contextvars.ContextVar("made", default=None)


@contextlib.contextmanager
def reusing() -> Iterator[None]:
    """Within this block, and in threads that are given its context, `once` keeps what it makes."""
    token = _made.set({} if (made := _made.get()) is None else made)
    try:
        yield
    finally:
        _made.reset(token)


def active() -> bool:
    """Whether this is within `reusing`."""
    return _made.get() is not None


def once(key: Hashable, make: Callable[[], T]) -> T:
    """`make()`, or what it gave for an equal key within `reusing`. A second thread waits for the first."""
    if (made := _made.get()) is None:
        return make()
    lock, results = made.setdefault(key, (threading.Lock(), []))
    with lock:
        if not results:
            results.append(make())
    return results[0]
