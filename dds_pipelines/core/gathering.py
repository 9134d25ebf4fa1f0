"""Gathers small items into batches, for work that has a fixed cost for each batch."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def gathered(
    items: Iterable[Item], measure: Callable[[Item], tuple[int, int]], rows: int, size: int
) -> Iterator[list[Item]]:
    """Lists that end once they hold so many rows or bytes. `measure` gives an item's of both."""
    batch: list[Item] = []
    rows_held = size_held = 0
    for item in items:
        batch.append(item)
        more_rows, more_size = measure(item)
        rows_held, size_held = rows_held + more_rows, size_held + more_size
        if rows_held >= rows or size_held >= size:
            del item  # It may be large, and must be gone before the next is made.
            yield batch
            batch, rows_held, size_held = [], 0, 0
    if batch:
        yield batch
