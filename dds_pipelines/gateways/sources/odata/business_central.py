"""Business Central: companies are tenants, and accounting periods give the fiscal years."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from functools import cached_property, partial
from itertools import pairwise
from zoneinfo import ZoneInfo

from dds_pipelines.core.errors import BadData, DdsError, TransientError
from dds_pipelines.gateways.config.selection import fiscal_year_of
from dds_pipelines.gateways.connector import IN_ROWS, Column, Context, Piece, Rows, Table, Tenant
from dds_pipelines.gateways.sources.api import Days, field_of, segment
from dds_pipelines.gateways.sources.odata.connector import (
    ODataConnector,
    listing_of,
    own_filter,
    set_of,
    with_options,
)
from dds_pipelines.gateways.sources.odata.metadata import Metadata
from dds_pipelines.gateways.sources.odata.spec import PERIODS, BusinessCentralGateway
from dds_pipelines.gateways.sources.threads import side_by_side
from dds_pipelines.sources.http.client import ErrorStatus
from dds_pipelines.sources.http.paging import Pages
from dds_pipelines.sources.http.spec import Listing, OAuth2Login
from dds_pipelines.sources.json.records import Records
from dds_pipelines.sources.json.values import Record, text_of

_SCOPE = "https://api.businesscentral.dynamics.com/.default"


@dataclass(frozen=True)
class Company:
    """A company in Business Central, with the days of its fiscal years."""

    path: str
    tenant: Tenant
    years: dict[int, Days]


def fiscal_years(starts: Sequence[date]) -> dict[int, Days]:
    """Each lasts until the next, and the last for twelve months. Two may share a calendar year."""
    if not starts:
        return {}
    last = max(starts)
    end = date(last.year + 1, last.month, 1) + timedelta(last.day - 1)
    firsts = {start.year: start for start in sorted(starts, reverse=True)}
    return {start.year: Days(start, to) for start, to in pairwise([*sorted(firsts.values()), end])}


class BusinessCentralConnector(ODataConnector):
    """Reads Business Central's API, company by company."""

    def __init__(self, spec: BusinessCentralGateway, context: Context) -> None:
        if isinstance(login := spec.source.auth, OAuth2Login) and not login.scope:
            login = login.model_copy(update={"scope": _SCOPE})
            spec = spec.model_copy(
                update={"source": spec.source.model_copy(update={"auth": login})}
            )
        super().__init__(spec, context, **{"Data-Access-Intent": "ReadOnly"})
        self._spec = spec

    def tables(self) -> list[Table]:
        is_optional = not self._spec.datasets and PERIODS not in self.metadata
        return [table for table in super().tables() if not (is_optional and table.name == PERIODS)]

    def described(self, table: Table, metadata: Metadata) -> Table:
        path = list(map(set_of, self._spec.ancestry(table)))
        if len(path) == 1:
            return super().described(table, metadata)
        own, parent = metadata.entity(path), metadata.entity(path[:-1])
        # A dimension's line has the dimension's id, which every parent repeats.
        links = [
            replace(c, name=f"_parent_{c.name}") for c in parent.columns if c.name in parent.key
        ]
        key = own.key and [*own.key, *(link.name for link in links)]
        return replace(table, columns=[*own.columns, *links], key=key)

    def tenants(self) -> list[Tenant]:
        return [company.tenant for company in self._companies.values()]

    def pieces(self, table: Table, tenants: Sequence[Tenant]) -> Iterator[Piece]:
        if not table.by_tenant:
            yield Piece(None, IN_ROWS if table.by_year else None)
            return
        companies = [self._companies[t.key] for t in tenants if t.key in self._companies]
        root = self._spec.ancestry(table)[0]
        if not root.spec.date_column or (root is not table and table.spec.year_source):
            yield from (Piece(c.tenant.key, IN_ROWS if table.by_year else None) for c in companies)
            return
        for pieces in side_by_side(partial(self._dated_pieces, root), companies, self.threads):
            yield from pieces

    def read(self, table: Table, piece: Piece) -> Iterator[Rows]:
        if isinstance(days := piece.place, DdsError):
            raise days
        company = self._companies[piece.tenant] if isinstance(piece.tenant, str) else None
        root, *lists = self._spec.ancestry(table)
        listing = self._listing(root, company, days)
        if lists:
            yield from self.typed(table, self._lines(root, lists, listing, days))
            return
        try:
            for rows in self.entities(table, listing):
                if days:
                    self.check_days(table, rows, days)
                yield rows
        except ErrorStatus as refusal:
            if refusal.status != 400 or not set_of(table).endswith("Lines"):
                raise
            remedy = "If its rows are reached only through others, name those under `parent`."
            raise refusal.reworded(f"{refusal} {remedy}") from None

    def _lines(
        self, root: Table, lists: list[Table], listing: Listing, days: Days | None
    ) -> Iterator[list[Record]]:
        """The rows of the last list. They come within their parents, a page in one request."""
        path, dated = [set_of(root), *map(set_of, lists)], root.spec.date_column
        entity, parent_key = self.metadata.entity(path[:1]), self.metadata.entity(path[:-1]).key
        fields = [*entity.key, *filter(None, [dated])]
        listing = with_options(listing, expand=_expansion(lists))
        listing = with_options(listing, select=",".join(fields)) if entity.key else listing
        dates = replace(root, columns=[c for c in entity.columns if c.name == dated])
        for page in self.counted_pages(lists[-1], listing):
            if days and dated:
                for rows in self.typed(dates, [Records({dated: page.lines(dated)}, len(page))]):
                    self.check_days(dates, rows, days)
            parents = list(page)
            for name in path[1:-1]:
                parents = [row for parent in parents for row in self._list_in(parent, name)]
            lines = [
                row | {f"_parent_{name}": parent.get(name) for name in parent_key}
                for parent in parents
                for row in self._list_in(parent, path[-1])
            ]
            if lines:
                yield lines

    def _list_in(self, parent: Record, name: str) -> Iterator[Record]:
        """All rows of an expanded list, which may go on in pages of its own."""
        if not isinstance(rows := parent.get(name), list):
            raise BadData(f'The server sent a row without the list "{name}" that was asked for.')
        yield from rows
        if link := parent.get(f"{name}@odata.nextLink") or parent.get(f"{name}@nextLink"):
            start = self.api.follow(self.api.url(""), str(link))
            for page in Pages(self.api, listing_of(name), start=start):
                yield from page

    def _dated_pieces(self, table: Table, company: Company) -> list[Piece]:
        key = company.tenant.key
        try:
            if key in self.unreadable:
                raise self.unreadable[key]
            by_year = company.years or self._configured_years(table, company)
            years = list(by_year.values())
            # Blank dates are 0001-01-01. Two requests, since the service is wary of `or`.
            outside = [Days(None, years[0].start), Days(years[-1].end, None)] if years else [None]
            return [
                *(Piece(key, year, place=days) for year, days in by_year.items()),
                *(
                    Piece(key, None, place=rest)
                    for rest in outside
                    if self.count(self._listing(table, company, rest)) != 0
                ),
            ]
        except TransientError as error:
            return [Piece(key, place=error)]

    def _configured_years(self, table: Table, company: Company) -> dict[int, Days]:
        """For a company without periods: by `fiscal_year_start`, from its first row to its last."""
        column, start = table.spec.date_column or "", self.context.year_start(company.tenant.key)
        first, last = table.spec.plausible_years
        listing = self._listing(table, company, Days(date(first, 1, 1), date(last, 12, 31)))
        ends = [
            fiscal_year_of(_day(row, column, table.name) + timedelta(margin), start)
            # A day's margin, since an instant may be written in another zone.
            for order, margin in (("asc", -1), ("desc", 1))
            for row in self.records(
                with_options(listing, orderby=f"{column} {order}", top="1", select=column)
            )
        ]
        years = range(min(ends), max(ends) + 1) if ends else ()
        return fiscal_years([date.fromisoformat(f"{year:04}-{start}") for year in years])

    def _listing(self, table: Table, company: Company | None, days: Days | None) -> Listing:
        column, name = table.spec.date_column, set_of(table)
        instants = Column(column or "", "timestamptz") in self.metadata.entity([name]).columns

        def literal(day: date) -> str:
            midnight = datetime.combine(day, time(), ZoneInfo(self.context.timezone))
            return (midnight if instants else day).isoformat()

        sides = (("ge", days.start), ("lt", days.end)) if days else ()
        filters = [f"{column} {operator} {literal(day)}" for operator, day in sides if day]
        path = f"{company.path}/{segment(name)}" if company else segment(name)
        return listing_of(path, own_filter(table), *filters)

    @cached_property
    def _companies(self) -> dict[str, Company]:
        # Before the threads, which would each fetch it.
        _ = self.metadata
        companies = side_by_side(self._company, self.records(listing_of("companies")), self.threads)
        return {company.tenant.key: company for company in companies}

    def _company(self, record: Record) -> Company:
        guid, name = (field_of(record, field, "companies") for field in ("id", "name"))
        path, starts = f"companies({segment(guid)})", []
        try:
            # An extension's API has no periods.
            listing = listing_of(f"{path}/{PERIODS}")
            periods = self.records(listing) if PERIODS in self.metadata else []
            firsts = (period for period in periods if period.get("newFiscalYear") is True)
            starts = [_day(period, "startingDate", PERIODS) for period in firsts]
        except TransientError as error:
            self.unreadable[name] = error
        shown = text_of(record.get("displayName")) or name
        years, start = fiscal_years(starts), f"{max(starts):%m-%d}" if starts else None
        return Company(path, Tenant(name, shown, list(years), [guid], start), years)


def _day(record: Record, field: str, what: str) -> date:
    try:
        return date.fromisoformat(field_of(record, field, what)[:10])
    except ValueError as error:
        raise BadData(f'The field "{field}" of {what} holds no date: {error}.') from None


def _expansion(lists: Sequence[Table]) -> str:
    """The $expand that nests these lists, each with its filter."""
    options = [f"$filter={text}" for text in [own_filter(lists[0])] if text]
    options += [f"$expand={_expansion(lists[1:])}"] if lists[1:] else []
    return set_of(lists[0]) + (f"({';'.join(options)})" if options else "")
