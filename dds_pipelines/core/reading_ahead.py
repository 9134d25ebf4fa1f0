"""Lets a source work on its next item while the caller works on this one."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def read_ahead(
    items: Iterator[T], interrupt: Callable[[], None] = lambda: None
) -> Generator[T, None, None]:
    """Close it to stop early: `interrupt` then ends the wait for an item that nobody wants."""
    with ThreadPoolExecutor(1, "read") as reader:
        coming = reader.submit(next, items, None)
        try:
            while (item := coming.result()) is not None:
                coming = reader.submit(next, items, None)
                yield item
        finally:
            if not coming.done():
                interrupt()
