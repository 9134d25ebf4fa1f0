"""Runs the same work on several items at once."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def side_by_side(work: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    """The results in the items' order. The first error cancels the items that have not begun."""
    if threads == 1:
        return list(map(work, items))
    with ThreadPoolExecutor(threads, "side") as pool:
        return list(pool.map(work, items))
