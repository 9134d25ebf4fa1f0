"""DATEVconnect Accounting. A tenant is a consultant's and a client's number, such as 1001-456."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cache, cached_property

from dds_pipelines.core.errors import BadData, DdsError, TransientError, Unreachable
from dds_pipelines.core.wording import counted
from dds_pipelines.gateways.connector import Column, Context, Piece, Rows, Table, Tenant
from dds_pipelines.gateways.sources.api import ApiConnector, field_of, segment
from dds_pipelines.gateways.sources.datevconnect.postings import (
    Balances,
    date_filter,
    ranges,
    within,
)
from dds_pipelines.gateways.sources.datevconnect.spec import (
    CLIENTS,
    FISCAL_YEARS,
    DatevGateway,
    endpoints,
)
from dds_pipelines.gateways.staging.names import FISCAL_YEAR
from dds_pipelines.sources.http.paging import Pages
from dds_pipelines.sources.http.spec import Listing, NoPaging, OffsetPaging
from dds_pipelines.sources.json.records import Records
from dds_pipelines.sources.json.values import Record, text_of

_POSTINGS, _BALANCES = "account-postings", "accounting-sums-and-balances"
# Rows name neither their year nor their parent. Two short years may share one slice.
_YEAR_ID, _PARENT_ID = "_fiscal_year_id", "_parent_id"


@dataclass(frozen=True)
class FiscalYear:
    """One fiscal year of a DATEV client."""

    client: Record
    record: Record
    id: str
    begins: date
    tenant: str

    @classmethod
    def of(cls, client: Record, record: Record) -> "FiscalYear":
        fields = ("id", "consultant_number", "client_number")
        year_id, *numbers = (field_of(record, field, FISCAL_YEARS) for field in fields)
        try:
            begins = date.fromisoformat(year_id)
        except ValueError:
            raise BadData(f'The id "{year_id}" of a fiscal year is not its first day.') from None
        return cls(client, record, year_id, begins, "-".join(numbers))

    @property
    def path(self) -> str:
        return f"{_years_path(self.client)}/{segment(self.id)}"


class DatevConnector(ApiConnector):
    """Reads DATEVconnect Accounting."""

    def __init__(self, spec: DatevGateway, context: Context) -> None:
        super().__init__(spec.source, context)
        self._spec = spec
        self._unlisted: dict[str, Tenant] = {}

    def tables(self) -> list[Table]:
        tables = []
        for table in self._spec.declared_tables():
            endpoint = endpoints()[table.name]
            types = endpoint.columns | getattr(table.spec, "columns", {})
            added = [_PARENT_ID] * bool(endpoint.parent) + [_YEAR_ID] * table.by_year
            columns = [*(Column(*entry) for entry in types.items()), *map(Column, added)]
            # Each fiscal year numbers its rows anew.
            key = ["id", *added, *[FISCAL_YEAR] * table.by_year] if "id" in types else []
            tables.append(replace(table, columns=columns, key=key))
        return tables

    def tenants(self) -> list[Tenant]:
        tenants = [
            replace(
                _tenant(key, [year.client for year in years]),
                years=sorted({year.begins.year for year in years}),
                year_start=f"{years[-1].begins:%m-%d}",
            )
            for key, years in self._years.items()
        ]
        # Last, so that the state keeps the GUIDs of clients that did not answer.
        return [*tenants, *self._unlisted.values()]

    def pieces(self, table: Table, tenants: Sequence[Tenant]) -> Iterator[Piece]:
        for key in dict.fromkeys(tenant.key for tenant in tenants):
            years = self._years.get(key, [])
            if key in self.unreadable:
                yield Piece(key, place=self.unreadable[key])
            elif table.by_year:
                yield from (Piece(key, year.begins.year, place=year) for year in years)
            elif years:
                yield Piece(key, place=years[-1])

    def read(self, table: Table, piece: Piece) -> Iterator[Rows]:
        if isinstance(year := piece.place, DdsError):
            raise year
        if table.name == CLIENTS:
            return self.typed(table, [[year.client]])
        if table.name == _POSTINGS:
            return self._postings(table, year)
        if table.name == FISCAL_YEARS:
            return self.typed(table, [[year.record | {_YEAR_ID: year.id}]])
        return self.typed(table, self._lists(table.name, year))

    def _lists(self, name: str, year: FiscalYear, **query: str) -> Iterator[Records]:
        added = {year.path: {_YEAR_ID: year.id}}
        if parent := endpoints()[name].parent:
            keys = [
                field_of(row, "id", parent) for rows in self._lists(parent, year) for row in rows
            ]
            added = {
                f"{year.path}/{parent}/{segment(key)}": {_YEAR_ID: year.id, _PARENT_ID: key}
                for key in keys
            }
        for path, fields in added.items():
            for rows in Pages(self.api, self._listing(name, f"{path}/{name}", **query)):
                yield rows.with_fields(fields)

    def _postings(self, table: Table, year: FiscalYear) -> Iterator[Rows]:
        source, balances = self._spec.source, Balances()
        for days in ranges(year.begins, source.posting_days):
            for rows in self.typed(table, self._lists(_POSTINGS, year, **date_filter(days))):
                data = within(rows.data, days)
                balances.add(data)
                yield replace(rows, data=data)
        if source.compare_balances:
            self._compare(balances, year)

    def _compare(self, balances: Balances, year: FiscalYear) -> None:
        place = f"Tenant {year.tenant}, fiscal year {year.id}"
        try:
            stated = [row for rows in self._lists(_BALANCES, year) for row in rows]
            if differences := balances.differences(stated):
                self.context.warn(
                    f"{place}: the postings do not add up to the balance in "
                    f"{counted(len(differences), 'account')}, such as {'; '.join(differences[:3])}."
                )
        except TransientError as error:
            self.context.warn(f"{place}: the postings were not compared with the balances. {error}")

    def _listing(self, name: str, path: str, **query: str) -> Listing:
        endpoint, size = endpoints()[name], self._spec.source.page_size
        paged = OffsetPaging(
            kind="offset", offset_parameter="skip", size_parameter="top", size=size
        )
        paging = paged if endpoint.paged else NoPaging(kind="none")
        return Listing(path=path, query=endpoint.query | query, paging=paging, key=endpoint.key)

    @cached_property
    def _years(self) -> dict[str, list[FiscalYear]]:
        """By tenant. The numbers are on the fiscal year, so each client's years are listed."""
        # With several data paths the list may be incomplete, and then says so among its rows.
        notices: list[str] = []
        pages = Pages(self.api, self._listing(CLIENTS, CLIENTS), on_notice=notices.append)
        clients = {field_of(row, "id", CLIENTS): row for rows in pages for row in rows}
        years, known = defaultdict(list), cache(self.context.known_tenants)
        for notice in dict.fromkeys(notices):
            self.context.warn(notice)
            lacking = Unreachable(f"The list of clients is incomplete, and lacks it. {notice}")
            listed = set(_aliases(clients.values()))
            self._fail([t for t in known() if not listed.issuperset(t.aliases)], lacking)
        for guid, client in clients.items():
            try:
                records = self.records(self._listing(FISCAL_YEARS, _years_path(client)))
                for year in [FiscalYear.of(client, record) for record in records]:
                    years[year.tenant].append(year)
            except TransientError as error:
                self._fail(_without_years(guid, client, known()), error)
        for key, found in years.items():
            found.sort(key=lambda year: year.begins)
            if len({year.id for year in found}) < len(found):
                self.unreadable[key] = BadData(
                    f"Two clients have the numbers {key} and the same fiscal year, perhaps in two "
                    "data paths. Limit the account's rights to one of them."
                )
        return dict(years)

    def _fail(self, tenants: Sequence[Tenant], error: DdsError) -> None:
        """Whole, since the years that are not listed would be emptied."""
        for tenant in tenants:
            self.unreadable[tenant.key] = error
            self._unlisted[tenant.key] = tenant


def _years_path(client: Record) -> str:
    return f"{CLIENTS}/{segment(field_of(client, 'id', CLIENTS))}/{FISCAL_YEARS}"


def _tenant(key: str, clients: Sequence[Record]) -> Tenant:
    """Its old years may belong to a client in another data path. The last gives the name."""
    return Tenant(key, text_of(clients[-1].get("name")) or "", aliases=_aliases(clients))


def _aliases(clients: Iterable[Record]) -> list[str]:
    names = (text_of(client.get(field)) for client in clients for field in ("number", "id"))
    return list(dict.fromkeys(filter(None, names)))


def _without_years(guid: str, client: Record, known: Sequence[Tenant]) -> list[Tenant]:
    """Only its years hold a client's numbers, so an earlier run has to tell them."""
    # A stand-in stays in the state, so it must not answer to the client's name or number.
    stand_in = Tenant(guid, f"{_tenant(guid, [client]).name} (years not listed)")
    return [tenant for tenant in known if guid in tenant.aliases] or [stand_in]
