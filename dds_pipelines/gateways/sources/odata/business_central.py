"""Business Central: companies are tenants, and accounting periods give the fiscal years."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from functools import cached_property
from itertools import pairwise
from zoneinfo import ZoneInfo

from dds_pipelines.core.errors import BadData, DdsError, TransientError
from dds_pipelines.gateways.connector import IN_ROWS, Context, Piece, Rows, Table, Tenant
from dds_pipelines.gateways.sources.api import Days, field_of, segment
from dds_pipelines.gateways.sources.odata.connector import ODataConnector, listing_of, own_filter
from dds_pipelines.gateways.sources.odata.spec import BusinessCentralGateway, ODataServer
from dds_pipelines.sources.http.spec import Listing, OAuth2Login
from dds_pipelines.sources.json.values import text_of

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

    def __init__(self, server: ODataServer, context: Context) -> None:
        if isinstance(server.auth, OAuth2Login) and not server.auth.scope:
            login = server.auth.model_copy(update={"scope": _SCOPE})
            server = server.model_copy(update={"auth": login})
        super().__init__(server, context, **{"Data-Access-Intent": "ReadOnly"})

    def tenants(self) -> list[Tenant]:
        return [company.tenant for company in self._companies.values()]

    def pieces(self, table: Table, tenants: Sequence[Tenant]) -> Iterator[Piece]:
        if not table.by_tenant:
            yield Piece(None, IN_ROWS if table.by_year else None)
            return
        for key in (tenant.key for tenant in tenants if tenant.key in self._companies):
            if not table.spec.date_column:
                yield Piece(key, IN_ROWS if table.by_year else None)
                continue
            try:
                yield from list(self._dated_pieces(table, self._companies[key]))
            except TransientError as error:
                yield Piece(key, place=error)

    def read(self, table: Table, piece: Piece) -> Iterator[Rows]:
        if isinstance(days := piece.place, DdsError):
            raise days
        company = self._companies[piece.tenant] if isinstance(piece.tenant, str) else None
        for rows in self.entities(table, self._listing(table, company, days)):
            if days:
                self.check_days(table, rows, days)
            yield rows

    def _dated_pieces(self, table: Table, company: Company) -> Iterator[Piece]:
        key, years = company.tenant.key, list(company.years.values())
        if key in self.unreadable:
            raise self.unreadable[key]
        for year, days in company.years.items():
            yield Piece(key, year, place=days)
        # Blank dates are 0001-01-01. Two requests, since the service is wary of `or`.
        outside = [Days(None, years[0].start), Days(years[-1].end, None)] if years else [None]
        for rest in outside:
            if self.count(self._listing(table, company, rest)) != 0:
                yield Piece(key, None, place=rest)

    def _listing(self, table: Table, company: Company | None, days: Days | None) -> Listing:
        column = table.spec.date_column
        instants = any(c.name == column and "with time zone" in c.sql_type for c in table.columns)

        def literal(day: date) -> str:
            midnight = datetime.combine(day, time(), ZoneInfo(self.context.timezone))
            return (midnight if instants else day).isoformat()

        sides = (("ge", days.start), ("lt", days.end)) if days else ()
        filters = [f"{column} {operator} {literal(day)}" for operator, day in sides if day]
        path = f"{company.path}/{segment(table.name)}" if company else segment(table.name)
        return listing_of(path, own_filter(table), *filters)

    @cached_property
    def _companies(self) -> dict[str, Company]:
        companies = {}
        for record in self.records(listing_of("companies")):
            guid, name = (field_of(record, field, "companies") for field in ("id", "name"))
            path, starts = f"companies({segment(guid)})", []
            try:
                starts = self._year_starts(path)
            except TransientError as error:
                self.unreadable[name] = error
            shown = text_of(record.get("displayName")) or name
            years, start = fiscal_years(starts), f"{max(starts):%m-%d}" if starts else None
            companies[name] = Company(path, Tenant(name, shown, list(years), [guid], start), years)
        return companies

    def _year_starts(self, company: str) -> list[date]:
        periods = self.records(listing_of(f"{company}/accountingPeriods"))
        firsts = (period for period in periods if period.get("newFiscalYear") is True)
        days = [field_of(period, "startingDate", "accountingPeriods") for period in firsts]
        try:
            return [date.fromisoformat(day[:10]) for day in days]
        except ValueError as error:
            raise BadData(f"An accounting period starts on no date: {error}.") from None


def open_connector(spec: BusinessCentralGateway, context: Context) -> BusinessCentralConnector:
    """The connector for a gateway of this kind."""
    return BusinessCentralConnector(spec.source, context)
