"""The queries on one table in one place: each row's slice, and the slices' totals."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import date, timedelta
from typing import cast

from dds_pipelines.gateways.config.selection import Selection, TenantYear, shared_key
from dds_pipelines.gateways.refresh.routing import implausible_year
from dds_pipelines.gateways.sources.context import Context
from dds_pipelines.gateways.sources.model import Found, Table, as_sum
from dds_pipelines.gateways.sources.sql.database import Field, Query, Relation, SourceColumn
from dds_pipelines.gateways.sources.sql.joins import Joins
from dds_pipelines.gateways.sources.sql.places import Place
from dds_pipelines.gateways.sources.sql.spec import SqlGateway, SqlTable
from dds_pipelines.gateways.sources.sql.tenant_column import TenantColumn
from dds_pipelines.gateways.staging.names import any_key, digest

# Navision writes 1753-01-01 for no date.
_BLANK_YEARS = "1752, 1753"
_WRITTEN_DATES = ("____-__-__%", "____/__/__%", "____.__.__%", "__.__.____%")


class Part:
    """The rows of a table in one database or schema, and the queries that survey and read them."""

    def __init__(
        self, table: Table, place: Place, relations: Sequence[Relation], context: Context
    ) -> None:
        self.table, self.spec, self.context = table, cast(SqlTable, table.spec), context
        self.place, self.db, self.own = place, place.database, relations
        self.tenant = place.tenant if table.by_tenant else None
        gateway = cast(SqlGateway, context.spec)
        joins = self._joins = Joins(table, place, relations, gateway)
        self.relations, self.source, self.fields = joins.relations, joins.source, joins.fields
        for name in self.spec.as_text:
            joins.find(name, "`as_text`")
        version = self.spec.version_column
        self.version = joins.own(version, "`version_column`") if version else None
        key = self.spec.key
        if key is None:
            key = () if relations[0].has_heirs else tuple(relations[0].primary_key)
        # Without the tenant, unless the primary key holds it.
        self.key = [joins.own(name, "`key`") for name in key]
        self.tenant_column: TenantColumn | None = None
        if table.by_tenant and self.tenant is None:
            hint = "the tenant. Add `shared: true`, `tenant_column`, or `via` a table that has it"
            field = joins.find(self.spec.tenant_column or gateway.tenants.column or "", hint)
            self.tenant_column = TenantColumn(self.db, field, self.source, gateway.tenants)
        year = self.spec.year_source
        self._year_field = joins.find_year(year) if year else None
        self._tenant_sql = self.tenant_column.key if self.tenant_column else None
        self._year_sql = self._year_of(self._year_field) if self._year_field else None

    @property
    def has_snapshot(self) -> bool:
        return all(relation.has_snapshot for relation in self.relations)

    @property
    def has_row_versions(self) -> bool:
        return all(relation.has_row_versions for relation in self.own)

    @property
    def needs_zone(self) -> bool:
        field = self._year_field
        return bool(field and field.column.kind == "instant" and self.db.forgets_offsets)

    def staged_type(self, column: SourceColumn) -> str:
        if column.name in self.spec.as_text:
            return "text"
        is_inexact = column.kind == "float" or column.reading == "untyped"
        return "numeric" if is_inexact and column.name in self.spec.exact else column.sql_type

    # Slices

    def _year_of(self, field: Field) -> str:
        if not self.spec.date_column:
            return self.db.leading_year(field)
        by_start: defaultdict[str, list[str]] = defaultdict(list)
        if self._tenant_sql:
            for tenant, start in self.context.spec.tenants.fiscal_year_starts.items():
                by_start[start].append(tenant)
        zone = self.context.chosen_timezone
        year = self.db.fiscal_year(field, self.context.year_start(self.tenant), zone)
        if by_start:
            cases = " ".join(
                f"WHEN {self._tenants_are(tenants)} THEN {self.db.fiscal_year(field, start, zone)}"
                for start, tenants in by_start.items()
            )
            year = f"(CASE {cases} ELSE {year} END)"
        if cast(SqlGateway, self.context.spec).tenants.table_prefix or self.db.has_blank_dates:
            return f"(CASE WHEN {year} NOT IN ({_BLANK_YEARS}) THEN {year} END)"
        return year

    def _implausible_year(self) -> str | None:
        """An expression for the year of a number or period that is out of range, else NULL."""
        field = self._year_field
        if field is None or field.column.kind in ("date", "timestamp", "instant"):
            return None
        year, (first, last) = self.db.leading_year(field), self.spec.plausible_years
        cases = f"WHEN {year} NOT BETWEEN {first} AND {last} THEN {year}"
        if self.spec.date_column and field.column.kind in ("text", "other"):
            text = self.db.tenant_text(field)
            is_date = " OR ".join(f"{text} LIKE '{form}'" for form in _WRITTEN_DATES)
            cases = f"WHEN {is_date} THEN NULL {cases}"
        return f"(CASE {cases} END)"

    def _tenants_are(self, tenants: Collection[str | None]) -> str:
        return self.tenant_column.is_in(tenants) if self.tenant_column else "1 = 1"

    def _years_between(self, first: int, last: int) -> str:
        exact, field = f"{self._year_sql} BETWEEN {first} AND {last}", self._year_field
        if not field or not self.spec.date_column or not self.db.may_narrow_by(field.column):
            return exact
        gateway = self.context.spec
        starts = sorted([gateway.fiscal_year_start, *gateway.tenants.fiscal_year_starts.values()])
        bounds = []
        # Two days to spare, for any zone.
        if 1800 < first < 9000:
            day = date.fromisoformat(f"{first}-{starts[0]}") - timedelta(days=2)
            bounds.append(f"{field.sql} >= {self.db.date_literal(day)}")
        if 1800 < last < 9000:
            day = date.fromisoformat(f"{last + 1}-{starts[-1]}") + timedelta(days=2)
            bounds.append(f"{field.sql} < {self.db.date_literal(day)}")
        return " AND ".join([*bounds, exact])

    def _year_is(self, year: int | None) -> str:
        if not self._year_sql:
            return "1 = 1"
        return f"{self._year_sql} IS NULL" if year is None else self._years_between(year, year)

    # Queries

    def tenants(self) -> set[str | None]:
        if not self._tenant_sql:
            return {self.tenant}
        return {
            row[0] for row in self.db.rows(f"SELECT DISTINCT {self._tenant_sql} FROM {self.source}")
        }

    def survey(self, selection: Selection, summed: Sequence[str]) -> dict[TenantYear, Found]:
        """One scan gives each slice's count, sums and evidence of change."""
        self._joins.refuse_row_security()
        self._joins.refuse_false_companions()
        sums = {
            field.column.name: total
            for field in self.fields
            if field.column.name in summed and (total := self.db.exact_sum(field))
        }
        is_provable = self.has_row_versions
        versions = [self.db.row_version(f"t{n}") for n in range(len(self.own) * is_provable)]
        conditions = self._conditions(selection)
        rows = self.db.rows(self._totals_query(conditions, [*sums.values(), *versions]))
        identity = self.db.identity(self.relations)
        self._joins.refuse_doubled_rows(None if conditions else sum(row[3] for row in rows))
        found = {}
        for tenant, year, implausible, count, *totals in rows:
            key = shared_key(self.tenant or tenant, None if year is None else int(year))
            if implausible is not None:
                error = implausible_year(self.table, int(implausible))
                if not self.table.by_tenant:
                    raise error
                found[key] = Found(error=error)
            elif count or not self.table.by_year:
                found[key] = Found(
                    count,
                    dict(zip(sums, map(as_sum, totals), strict=False)),
                    digest(identity, count, totals[len(sums) :]) if is_provable else None,
                )
        return found

    def _conditions(self, selection: Selection) -> list[str]:
        """They also let through the rows that may belong to the selection but for a fault."""
        conditions = []
        if self.tenant_column and selection.tenants:
            conditions.append(self.tenant_column.is_like(selection.tenants))
        if self._year_sql and (bounds := selection.year_bounds):
            years, implausible = self._years_between(*bounds), self._implausible_year()
            conditions.append(f"({years} OR {implausible} IS NOT NULL)" if implausible else years)
        return conditions

    def _totals_query(self, conditions: Sequence[str], totals: Sequence[str]) -> str:
        """For each slice: tenant, year, an implausible year if it has one, count and `totals`."""
        implausible = f"MIN({year})" if (year := self._implausible_year()) else None
        fields = [sql or "NULL" for sql in (self._tenant_sql, self._year_sql, implausible)]
        query = f"SELECT {', '.join([*fields, self.db.count, *totals])} FROM {self.source}"
        query += f" WHERE {' AND '.join(conditions)}" if conditions else ""
        tenant = self.tenant_column.group if self.tenant_column else None
        keys = [key for key in (tenant, self._year_sql) if key]
        return query + (f" GROUP BY {', '.join(keys)}" if keys else "")

    def query(self, keys: Collection[TenantYear] | None) -> Query:
        """Of these slices, or of all."""
        condition = "1 = 1" if keys is None else any_key(keys, self._tenants_are, self._year_is)
        tenant = self.db.literal(self.tenant) if self.tenant else self._tenant_sql
        return Query(tenant, self._year_sql, self.fields, self.source, condition, self.own[0])
