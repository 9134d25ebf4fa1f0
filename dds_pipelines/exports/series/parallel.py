"""Work in threads whose results keep their order. Arrow, NumPy, ISA-L and libpq release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future
from typing import TypeVar

T = TypeVar("T")

THREADS = min(os.cpu_count() or 1, 3)


def in_order(
    pool: Executor, tasks: Iterable[Callable[[], T]], ahead: int
) -> Generator[T, None, None]:
    """The tasks' results in order, with at most `ahead` tasks started in advance."""
    started: deque[Future[T]] = deque()
    try:
        for task in tasks:
            started.append(pool.submit(task))
            if len(started) > ahead:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        for future in started:
            future.cancel()
