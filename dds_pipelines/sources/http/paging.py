"""All rows of a listing, page by page. Whatever could leave the list incomplete is an error."""

import re
import sqlite3
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

import httpx

from dds_pipelines.core.errors import BadData
from dds_pipelines.sources.http.client import Api, ErrorStatus, error_text, shown
from dds_pipelines.sources.http.spec import (
    CursorPaging,
    LinkPaging,
    Listing,
    NoPaging,
    NumberPaging,
    OffsetPaging,
)
from dds_pipelines.sources.json.records import Cutter, Records
from dds_pipelines.sources.json.stream import JsonRows
from dds_pipelines.sources.json.values import Record, find, text_of

# httpx's own reading of this header trims quotes off the link, and cuts it at a semicolon.
_NEXT_LINK = re.compile(r"""<([^<>]*)>[^<]*;\s*rel=["']?(?:\w+ )*next\b""", re.I)
# Keys of an envelope, in lower case and without _ and -.
_SAYS_MORE = re.compile(
    r"(@odata\.|@)?(next(page|records)?(link|url|uri|cursor|token|offset)?"
    r"|has(more|next)(pages?)?|morerecords|continuationtoken)"
)
_SAYS_LAST = re.compile("last|islast(page)?")
_COUNTS_PAGES = re.compile("totalpages|pagecount|lastpage")
_COUNTS_ROWS = re.compile("total(count|elements|entries|items|records|results|size)")
# What servers answer when asked for a page that cannot exist.
_NO_SUCH_PAGE = (400, 404, 416, 422, 500)


@dataclass
class _Page:
    url: httpx.URL
    size: int = 0
    ends: list[Record] = field(default_factory=list)  # its first and last row
    envelope: Record = field(default_factory=dict)
    header_link: str | None = None


class _Keys:
    """Those seen so far, in a temporary database: a set would grow with the list."""

    def __init__(self, names: str | tuple[str, ...] | None) -> None:
        self._names = [names] if isinstance(names, str) else names or ()
        self._store = sqlite3.connect("", check_same_thread=False)
        if self._names:
            self._store.execute(
                "CREATE TABLE seen (key BLOB PRIMARY KEY, content BLOB) WITHOUT ROWID"
            )

    def close(self) -> None:
        self._store.close()

    def unseen(self, rows: Records) -> Records:
        if not self._names:
            return rows
        parts = [map(text_of, rows.values(name)) for name in self._names]
        keys = [repr(key) if all(key) else None for key in zip(*parts, strict=True)]
        return rows.where(list(map(self._is_new, keys, rows.digests())))

    def _is_new(self, key: str | None, content: bytes) -> bool:
        entry = key or content, content
        if self._store.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", entry).rowcount:
            return True
        same = "SELECT 1 FROM seen WHERE key = ? AND content = ?"
        if self._store.execute(same, entry).fetchone():
            return False
        raise BadData(
            f"Two different rows have the same {' and '.join(self._names)}. Unless one was changed "
            "while the pages were read, `key` lacks a field."
        )


class Pages:
    """Iterates lists of rows, each of bounded size even where a page is not."""

    def __init__(
        self,
        api: Api,
        listing: Listing,
        *,
        error_is_a_field: bool = False,
        on_notice: Callable[[str], None] | None = None,
        start: httpx.URL | None = None,
    ) -> None:
        """With `on_notice`, an error object among the rows is reported there and left out.

        `start` is a link that continues the list, in place of its first page.
        """
        self._start = start
        self._api, self._listing = api, listing
        self._error_is_a_field, self._on_notice = error_is_a_field, on_notice
        self._cutter = Cutter()
        self._delivered = self._position = 0
        # Of the first page and of the last one that had rows.
        self._outer_rows: list[Record] = []

    def __iter__(self) -> Iterator[Records]:
        with closing(_Keys(self._listing.key)) as keys:
            yield from self._pages(keys)

    def _pages(self, keys: _Keys) -> Iterator[Records]:
        url: httpx.URL | None = self._start or self._address()
        visited, previous, total = set(), None, None
        while url is not None:
            visited.add(url)
            page = _Page(url)
            yield from self._read(page, keys)
            self._check_progress(page, previous)
            self._outer_rows[2:] = page.ends or self._outer_rows[2:]
            if total is None and self._listing.total:
                total = text_of(find(page.envelope, self._listing.total))
            if (url := self._next(page)) in visited:
                raise BadData(f"{shown(page.url)} repeats a link or cursor, and would never end.")
            previous = page
        self._check_end(page, total, len(visited))
        paging = self._listing.paging
        if isinstance(paging, NumberPaging) and paging.first is None and not self._listing.total:
            self._check_page_zero(paging.parameter)

    def _address(self, **more: object) -> httpx.URL:
        match paging := self._listing.paging:
            case OffsetPaging():
                more = {paging.offset_parameter: self._position, paging.size_parameter: paging.size}
            case NumberPaging():
                first = 1 if paging.first is None else paging.first
                more = {paging.parameter: first + self._position} | more
        return self._api.url(self._listing.path, {**self._listing.query, **more})

    def _read(self, page: _Page, keys: _Keys) -> Iterator[Records]:
        name = shown(page.url)
        with self._api.get(page.url) as response:
            link = _NEXT_LINK.search(response.headers.get("Link", ""))
            page.url, page.header_link = response.url, link[1] if link else None
            if response.status_code == 204:
                return
            document = JsonRows(response.iter_bytes(), self._listing.rows, name, self._cutter)
            for elements in document:
                self._api.check_cancelled()
                if rows := self._without_errors(elements, name):
                    page.size += len(rows)
                    page.ends = [page.ends[0] if page.ends else rows.first(), rows.last()]
                    rows = keys.unseen(rows)
                    self._delivered += len(rows)
                    yield rows
        page.envelope = document.envelope
        if error := page.envelope.get("error") or page.envelope.get("errors"):
            said = error_text(page.envelope) or error_text(error)
            raise BadData(f"{name} reports an error: {said}")
        if not document.found:
            top = ", ".join(page.envelope) or "none"
            raise BadData(f"{name} sent no list where `rows` points. The keys at its top: {top}.")

    def _without_errors(self, rows: Records, name: str) -> Records:
        if self._error_is_a_field or "error" not in rows.names:
            return rows
        errors = list(map(bool, rows.values("error")))
        for notice in rows.where(errors):
            message = f"{name} has an error among its rows: {error_text(notice)}"
            if self._on_notice is None:
                raise BadData(message)
            self._on_notice(message)
        return rows.where([not is_error for is_error in errors])

    def _check_progress(self, page: _Page, previous: _Page | None) -> None:
        if not isinstance(self._listing.paging, OffsetPaging | NumberPaging) or not page.size:
            return
        stuck = previous is not None and (page.size, page.ends) == (previous.size, previous.ends)
        if self._listing.key:  # overlapping pages may repeat, but only within the rows seen
            stuck = stuck and self._position >= self._delivered
        if stuck:
            raise BadData(
                f"{shown(page.url)} sends the same page again. Check the parameters in `paging`."
            )

    def _next(self, page: _Page) -> httpx.URL | None:
        match paging := self._listing.paging:
            case NoPaging():
                return None
            # A short page is not the last: servers cap and filter. Only an empty one is.
            case OffsetPaging():
                # How a server counts the surplus of an overlong page is unknown. With a key it is
                # safe to read too much.
                self._position += min(page.size, paging.size) if self._listing.key else page.size
                return self._address() if page.size else None
            case NumberPaging():
                self._position += 1
                return self._address() if page.size else None
            case CursorPaging():
                cursor = text_of(find(page.envelope, paging.field) or None)
                return self._address(**{paging.parameter: cursor}) if cursor else None
            case LinkPaging(field=str(path)):
                # OData 4.01 may drop the prefix.
                link = find(page.envelope, path) or find(
                    page.envelope, path.replace("@odata.", "@")
                )
            case _:
                link = page.header_link
        return self._api.follow(page.url, str(link)) if link else None

    def _check_page_zero(self, parameter: str) -> None:
        """A server that counts from 1 refuses page 0, or sends no rows, its first or its last."""
        if parameter in self._api.counts_from_one:
            return
        page = _Page(self._address(**{parameter: 0}))
        try:
            with closing(_Keys(None)) as keys:
                deque(self._read(page, keys), maxlen=0)
        except ErrorStatus as refusal:
            if refusal.status not in _NO_SUCH_PAGE:
                raise
        except BadData:
            if not page.envelope:  # else a whole answer says that there is no such page
                raise
        outer = self._outer_rows
        if page.ends and page.ends[0] not in outer and page.ends[1:] != outer[-1:]:
            raise BadData(
                f"{shown(page.url)} has rows on page 0 that the pages from 1 on lack. Set "
                "`paging.first` to 0 if its pages are counted from 0, or else to 1."
            )
        if outer:
            self._api.counts_from_one.add(parameter)

    def _check_end(self, last: _Page, total: str | None, pages: int) -> None:
        name, paging = shown(last.url), self._listing.paging
        if self._listing.total and total != str(self._delivered):
            raise BadData(
                f"{name} gave {self._delivered:,} rows, but its `total` is {total or 'missing'}."
            )
        if isinstance(paging, NoPaging | OffsetPaging | NumberPaging):
            return
        # Totals may move while pages are read, so they count only where paging never began.
        key = _hint_at_more(last.envelope, last.size if pages == 1 else None)
        if key or last.header_link:
            hint = f'"{key}"' if key else "Link header"
            raise BadData(
                f"{name} seems to have more pages, by its {hint}. Set `paging` to follow them, "
                "or to `none` if there are none."
            )


def _hint_at_more(envelope: Record, only_page_size: int | None) -> str | None:
    plain = {key: re.sub("[_-]", "", key.lower()) for key in envelope}
    # Some servers name a next offset or cursor even on the page that says it is the last.
    if any(envelope[key] is False and _SAYS_MORE.fullmatch(plain[key]) for key in envelope):
        return None
    for key, value in envelope.items():
        if _announces_more(plain[key], value, only_page_size):
            return key
        if isinstance(value, dict) and (inner := _hint_at_more(value, only_page_size)):
            return f"{key}.{inner}"
    return None


def _announces_more(key: str, value: object, only_page_size: int | None) -> bool:
    if _SAYS_MORE.fullmatch(key):
        return bool(value) and value not in (b"0", "false")
    if only_page_size is not None and isinstance(value, bytes) and value.isdigit():
        if _COUNTS_PAGES.fullmatch(key):
            return int(value) > 1
        return bool(_COUNTS_ROWS.fullmatch(key)) and int(value) > only_page_size
    return value is False and bool(_SAYS_LAST.fullmatch(key))
