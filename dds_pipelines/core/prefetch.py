"""Lets a source work on its next item while the caller works on this one."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def read_ahead(
    items: Iterator[T], interrupt: Callable[[], None] = lambda: None, ahead: int = 1
) -> Generator[T, None, None]:
    """Close it to stop early: `interrupt` then ends the wait for an item that nobody wants."""
    with ThreadPoolExecutor(1, "read") as reader:
        coming = deque(reader.submit(next, items, None) for _ in range(ahead))
        try:
            while (item := coming[0].result()) is not None:
                coming.popleft()
                coming.append(reader.submit(next, items, None))
                yield item
            coming.clear()
        finally:
            if [one for one in reversed(coming) if not one.cancel() and not one.done()]:
                interrupt()
