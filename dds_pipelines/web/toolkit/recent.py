"""What the web server remembers for a moment: answers to forms, and secrets to be shown."""

import threading
from collections.abc import Callable, Hashable
from time import monotonic
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """Values that are forgotten after some seconds. They are never stored outside the process."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._lock = seconds, threading.Lock()
        self._values: dict[Hashable, tuple[float, T]] = {}

    def get(self, key: Hashable) -> T | None:
        until, value = self._values.get(key, (0, None))
        return value if until > monotonic() else None

    def get_or_add(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            now = monotonic()
            self._values = {k: entry for k, entry in self._values.items() if entry[0] > now}
            if key not in self._values:
                self._values[key] = (now + self._seconds, make())
            return self._values[key][1]

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._values.pop(key, None)
