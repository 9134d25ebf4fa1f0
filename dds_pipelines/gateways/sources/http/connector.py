"""Any HTTP API that answers in JSON, as its gateway file describes it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date, timedelta
from functools import cached_property
from zoneinfo import ZoneInfo

from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import BadData, Cancelled, DdsError
from dds_pipelines.gateways.config.selection import fiscal_year_of
from dds_pipelines.gateways.connector import Column, Context, Piece, Rows, Table, Tenant
from dds_pipelines.gateways.sources.api import ApiConnector, Days, field_of, segment
from dds_pipelines.gateways.sources.declared import declared_columns, whole_piece
from dds_pipelines.gateways.sources.http.spec import (
    PLACEHOLDER,
    HttpGateway,
    HttpTable,
    placeholders,
)
from dds_pipelines.gateways.sources.threads import side_by_side
from dds_pipelines.gateways.staging.names import FISCAL_YEAR, TENANT
from dds_pipelines.sources.http.paging import Pages
from dds_pipelines.sources.http.spec import Listing
from dds_pipelines.sources.json.records import Records
from dds_pipelines.sources.json.values import Record, find, text_of


class HttpConnector(ApiConnector):
    """Reads a JSON API by the requests that its gateway file describes."""

    def __init__(self, spec: HttpGateway, context: Context) -> None:
        super().__init__(spec.source, context)
        self._spec = spec
        self._years: dict[str | None, list[int]] = {}

    def tables(self) -> list[Table]:
        tables = []
        for table in self._spec.declared_tables():
            spec = self._spec.table_specs[table.name]
            columns = declared_columns(table, spec.columns, self._spec)
            if "tenant" in self._spec.asks_by(table.name) and not spec.tenant_column:
                columns = declared_columns(
                    replace(table, by_tenant=False), spec.columns, self._spec
                )
            links = {name: Column(name) for name in _links(spec).values() if name not in columns}
            fields = {name: Column(name) for name in _key_fields(spec) if name not in columns}
            columns |= links | fields
            # A child's key holds within its parent.
            own = spec.key and (*spec.key, *(n for n in _links(spec).values() if n not in spec.key))
            keyed = spec.model_copy(update={"key": own})
            tables.append(replace(table, columns=list(columns.values()), spec=keyed))
        return tables

    def tenants(self) -> list[Tenant]:
        return side_by_side(self._tenant, self._tenants, self.threads)

    def _tenant(self, key: str) -> Tenant:
        request = self._spec.tenants.request
        name = text_of(find(self._tenants[key], request.name)) if request and request.name else None
        try:
            return Tenant(key, name or "", self._years_of(key))
        except Cancelled:
            raise
        except DdsError as error:
            self.unreadable[key] = error
            return Tenant(key, name or "")

    def pieces(self, table: Table, tenants: Sequence[Tenant]) -> Iterator[Piece]:
        asks_by = self._spec.asks_by(table.name)
        whole = whole_piece(table, self._spec)
        keys = [tenant.key for tenant in tenants if tenant.key in self._tenants]
        for key in keys if "tenant" in asks_by else [None]:
            tenant = whole.tenant if key is None else key
            if "year" not in asks_by:
                yield Piece(tenant, whole.year)
            elif key is not None and key in self.unreadable:
                yield Piece(key, place=self.unreadable[key])
            else:
                yield from (Piece(tenant, year) for year in self._years_of(key))

    def read(self, table: Table, piece: Piece) -> Iterator[Rows]:
        if isinstance(piece.place, DdsError):
            raise piece.place
        spec = self._spec.table_specs[table.name]
        tenant = piece.tenant if isinstance(piece.tenant, str) else None
        values, days = self._values(tenant), None
        if isinstance(piece.year, int):
            start, end = (
                date.fromisoformat(f"{year}-{self.context.year_start(tenant)}")
                for year in (piece.year, piece.year + 1)
            )
            days = Days(start, end)
            values |= {"year": str(piece.year), "year_start": str(start)}
            values |= {"year_end": str(end - timedelta(1)), "next_year_start": str(end)}
        lists = self._lists(self._spec.ancestry(table.name), values)
        notation = spec.model_dump(include={"time_format", "decimal", "missing"})
        for rows in self.typed(table, lists, **notation):
            if days and spec.date_column:
                self.check_days(table, rows, days)
            elif isinstance(piece.year, int) and spec.year_source:
                self.check_year(table, rows, piece.year)
            yield rows

    def _lists(self, ancestry: list[HttpTable], values: Record) -> Iterator[Records]:
        spec, links = ancestry[0], _links(ancestry[0])
        parents: list[tuple[str, ...]] = [()]
        if spec.parent:
            # Read to the end first: a response left open during many requests would time out.
            parents = [
                tuple(field_of(row, used.removeprefix("parent."), spec.parent) for used in links)
                for rows in self._lists(ancestry[1:], values)
                for row in rows
            ]
        for parent in dict.fromkeys(parents):
            listing = self._filled(spec, values | dict(zip(links, parent, strict=True)))
            listing = listing.model_copy(update={"key": self._key_in_response(spec)})
            link = dict(zip(links.values(), parent, strict=True))
            for rows in Pages(self.api, listing, error_is_a_field="error" in spec.columns):
                yield rows.with_fields(link)

    def _key_in_response(self, spec: HttpTable) -> tuple[str, ...]:
        """A key holds within its tenant, and perhaps its year, of which a response has several."""
        tenant = None if spec.shared else spec.tenant_column or self._spec.tenants.column
        year = spec.year_source if FISCAL_YEAR in (spec.key or ()) else None
        fields = _key_fields(spec)
        return (*fields, *filter(None, [tenant, year])) if fields else ()

    def _filled(self, listing: Listing, values: Record) -> Listing:
        def value(match: re.Match[str]) -> str:
            return field_of(values, match[1], "the tenants")

        source, given = self._spec.source, listing.model_fields_set
        update = {name: getattr(source, name) for name in ("rows", "paging") if name not in given}
        update["path"] = PLACEHOLDER.sub(lambda match: segment(value(match)), listing.path)
        update["query"] = {name: PLACEHOLDER.sub(value, t) for name, t in listing.query.items()}
        return listing.model_copy(update=update)

    def _values(self, tenant: str | None) -> Record:
        fields = self._tenants.get(tenant or "", {})
        return {"tenant": tenant} | {f"tenant.{name}": value for name, value in fields.items()}

    @cached_property
    def _tenants(self) -> dict[str, Record]:
        tenants = self._spec.tenants
        if request := tenants.request:
            records = self.records(self._filled(request, {}))
            return {field_of(record, request.key, "the tenants"): record for record in records}
        return {key: {} for key in (tenants.keys or filter(None, [tenants.single]))}

    def _years_of(self, tenant: str | None) -> list[int]:
        if tenant not in self._years:
            self._years[tenant] = self._list_years(tenant)
        return self._years[tenant]

    def _list_years(self, tenant: str | None) -> list[int]:
        first, request = self._spec.fiscal_years.first, self._spec.fiscal_years.request
        if not request:
            today = utc_now().astimezone(ZoneInfo(self.context.timezone)).date()
            current = fiscal_year_of(today, self.context.year_start(tenant))
            return list(range(first, current + 1)) if first else []
        if tenant is None and placeholders(request):
            return sorted({year for key in self._tenants for year in self._years_of(key)})
        years = set()
        for record in self.records(self._filled(request, self._values(tenant))):
            text = field_of(record, request.field, "the fiscal years")
            if not re.match("[12][0-9]{3}", text):
                raise BadData(f'The fiscal year "{text}" does not start with a year.')
            years.add(int(text[:4]))
        return sorted(year for year in years if year >= (first or 0))


def _key_fields(spec: HttpTable) -> list[str]:
    return [name for name in spec.key or () if name not in (TENANT, FISCAL_YEAR)]


def _links(spec: HttpTable) -> dict[str, str]:
    """The column that keeps each {parent.FIELD}, since a child row seldom names its parent."""
    used = sorted(name for name in placeholders(spec) if name.startswith("parent."))
    return {name: f"_{name.replace('.', '_')}" for name in used}
