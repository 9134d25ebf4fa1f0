"""Long lists, a page at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from dds_pipelines.web.toolkit.request_context import RequestContext

T = TypeVar("T")


@dataclass(frozen=True)
class Page(Generic[T]):
    """One page of a long list, with the links to its neighbours."""

    rows: Sequence[T]
    total: int
    number: int
    count: int
    previous: str | None
    next: str | None


def page_of(context: RequestContext, rows: Sequence[T], size: int = 100) -> Page[T]:
    """Return the page of the rows that the query string asks for."""
    count = max(math.ceil(len(rows) / size), 1)
    number = min(max(context.number("page", 1), 1), count)

    def url(other: int) -> str | None:
        query = context.request.url.include_query_params(page=other).query
        return f"?{query}" if 1 <= other <= count else None

    shown = rows[(number - 1) * size : number * size]
    return Page(shown, len(rows), number, count, url(number - 1), url(number + 1))


def matches(search: str, *texts: str | None) -> bool:
    """Whether each word of the search is in one of the texts."""
    haystack = " ".join(filter(None, texts)).casefold()
    return all(word in haystack for word in search.casefold().split())
