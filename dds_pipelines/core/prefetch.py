"""Lets a source work on its next item while the caller works on this one."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetch(
    items: Iterator[T],
    interrupt: Callable[[], None] = lambda: None,
    ahead: int = 1,
    is_large: Callable[[T], bool] = lambda item: False,
) -> Generator[T, None, None]:
    """Yield the items while a thread fetches the next `ahead` of them.

    Close the generator to stop early. It then calls `interrupt` to end a fetch that is under way.
    After an item that `is_large`, nothing is fetched until the caller is done with it.
    """
    is_paused = False

    def fetch() -> list[T] | None:
        nonlocal is_paused
        if is_paused:
            return []
        for item in items:
            is_paused = is_large(item)
            return [item]
        return None

    with ThreadPoolExecutor(1, "read") as reader:
        coming = deque(reader.submit(fetch) for _ in range(ahead))
        try:
            while (fetched := coming[0].result()) is not None:
                coming.popleft()
                coming.append(reader.submit(fetch))
                if fetched:
                    resumes = is_large(fetched[0])
                    yield fetched.pop()
                    if resumes:
                        is_paused = False
            coming.clear()
        finally:
            if [one for one in reversed(coming) if not one.cancel() and not one.done()]:
                interrupt()
