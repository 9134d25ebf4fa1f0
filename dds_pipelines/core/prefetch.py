"""Lets a source work on its next item while the caller works on this one."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetch(
    items: Iterator[T], interrupt: Callable[[], None] = lambda: None, ahead: int = 1
) -> Generator[T, None, None]:
    """Yield the items while a thread fetches the next `ahead` of them.

    Close the generator to stop early. It then calls `interrupt` to end a fetch that is under way.
    """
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
