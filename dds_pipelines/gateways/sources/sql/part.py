"""The queries on one table in one place: each row's slice, and the slices' totals."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, cast

from dds_pipelines.gateways.config.privacy import ColumnRules, tenant_columns
from dds_pipelines.gateways.config.selection import Selection, TenantYear
from dds_pipelines.gateways.sources.context import Context
from dds_pipelines.gateways.sources.model import Table, TableUnfit
from dds_pipelines.gateways.sources.sql.conversion import hashed, parsed
from dds_pipelines.gateways.sources.sql.database import Field, Query, Relation, SourceColumn
from dds_pipelines.gateways.sources.sql.joins import Joins
from dds_pipelines.gateways.sources.sql.places import Place
from dds_pipelines.gateways.sources.sql.spec import DeclaredColumn, SqlGateway, SqlTable
from dds_pipelines.gateways.sources.sql.tenant_column import TenantColumn, TenantColumns, tenants_in
from dds_pipelines.gateways.sources.sql.years import YearColumn
from dds_pipelines.gateways.staging.names import FISCAL_YEAR, TENANT, any_key
from dds_pipelines.tabular.columns import SQL_TYPES


class Part:
    """The rows of a table in one database or schema, and the queries that scan and read them."""

    def __init__(
        self,
        table: Table,
        place: Place,
        relations: Sequence[Relation],
        rules: ColumnRules,
        context: Context,
    ) -> None:
        self.table, self.spec, self.context = table, cast(SqlTable, table.spec), context
        self.place, self.db, self.own = place, place.database, relations
        self.tenant = place.tenant if table.by_tenant else None
        gateway = cast(SqlGateway, context.spec)
        joins = self._joins = Joins(table, place, relations, gateway)
        self.relations, self.source = joins.relations, joins.source
        self.rules = rules
        for name in self.spec.as_text:
            joins.find(name, "`as_text`")
        for name in self.spec.columns:
            joins.own(name, "`columns`")
        self.fields = [
            self._converted(f) for f in joins.fields if not self.rules.excludes(f.column.name)
        ]
        if joins.fields and not self.fields:
            raise TableUnfit(f"{table.name} has no column left. List it under `exclude_tables`.")
        version = self.spec.version_column
        self.version = joins.own(version, "`version_column`") if version else None
        names = self.spec.key
        if names is None:
            names = () if relations[0].has_heirs else tuple(relations[0].primary_key)
        by_name = {field.column.name: field for field in self.fields}
        ours = [TENANT, *[FISCAL_YEAR] * table.by_year]
        key = [by_name.get(joins.own(n, "`key`").column.name) for n in names if n not in ours]
        # Without the tenant, unless the primary key holds it.
        yearly = [FISCAL_YEAR] if FISCAL_YEAR in names else []
        self.key_names = (*(f.column.name for f in key if f), *yearly) if all(key) else ()
        # The same as fields, unless staging has other values than the source.
        self.key = [f for f in key if f] if all(f and not f.convert for f in key) else []
        self.tenant_column: TenantColumn | TenantColumns | None = None
        if table.by_tenant and self.tenant is None:
            hint = "the tenant. Add `shared: true`, `tenant_column`, or `via` a table that has it"
            fields = [joins.find(name, hint) for name in tenant_columns(gateway, table) or [""]]
            self.tenant_column = tenants_in(self.db, fields, self.source, gateway.tenants)
        self.year_column: YearColumn | None = None
        if year := self.spec.year_source:
            field, declared = joins.find_year(year)
            tenant = self.tenant_column or self.tenant
            self.year_column = YearColumn(self.db, field, declared, table, context, tenant)
        self._tenant_sql = self.tenant_column.key if self.tenant_column else None
        self._year_sql = self.year_column.sql if self.year_column else None

    @property
    def has_snapshot(self) -> bool:
        return all(relation.has_snapshot for relation in self.relations)

    @property
    def salt(self) -> list[Field]:
        """For checksums, from which a hashed column's values could otherwise be guessed."""
        if not any(self.rules.hashes(field.column.name) for field in self.fields):
            return []
        return [Field(self.db.literal(self.rules.salt), SourceColumn("", "text", "text"))]

    # Columns

    def staged_type(self, column: SourceColumn) -> str:
        return "text" if self.rules.hashes(column.name) else self._clear_type(column)

    def _clear_type(self, column: SourceColumn) -> str:
        if column.name in self.spec.as_text:
            return "text"
        if declared := self.spec.columns.get(column.name):
            return SQL_TYPES[declared.type]
        is_inexact = column.kind == "float" or column.reading == "untyped"
        return "numeric" if is_inexact and column.name in self.spec.exact else column.sql_type

    def _converted(self, field: Field) -> Field:
        column = field.column
        is_hashed, declared = self.rules.hashes(column.name), self.spec.columns.get(column.name)
        if declared and _needs_parsing(column, declared):
            field = parsed(field, declared, is_private=is_hashed)
        return hashed(field, self._clear_type(column), self.rules.key) if is_hashed else field

    # Queries

    def tenants(self) -> set[str | None]:
        if not self._tenant_sql:
            return {self.tenant}
        return {
            row[0] for row in self.db.rows(f"SELECT DISTINCT {self._tenant_sql} FROM {self.source}")
        }

    def totals(self, selection: Selection, aggregates: Sequence[str]) -> list[Sequence[Any]]:
        """For each slice: tenant, year, an implausible year if it has one, count, `aggregates`."""
        self._joins.refuse_row_security()
        self._joins.refuse_false_companions()
        conditions = self._conditions(selection)
        rows = list(self.db.rows(self._totals_query(conditions, aggregates)))
        self._joins.refuse_doubled_rows(None if conditions else sum(row[3] for row in rows))
        return rows

    def _conditions(self, selection: Selection) -> list[str]:
        """They also let through the rows that may belong to the selection but for a fault."""
        conditions = []
        if self.tenant_column and selection.tenants:
            conditions.append(self.tenant_column.is_like(selection.tenants))
        if self.year_column and (bounds := selection.year_bounds):
            years, implausible = self.year_column.between(*bounds), self.year_column.implausible()
            conditions.append(f"({years} OR {implausible} IS NOT NULL)" if implausible else years)
        return conditions

    def _totals_query(self, conditions: Sequence[str], totals: Sequence[str]) -> str:
        """For each slice: tenant, year, an implausible year if it has one, count and `totals`."""
        year = self.year_column.implausible() if self.year_column else None
        implausible = f"MIN({year})" if year else None
        fields = [sql or "NULL" for sql in (self._tenant_sql, self._year_sql, implausible)]
        query = f"SELECT {', '.join([*fields, self.db.count, *totals])} FROM {self.source}"
        query += f" WHERE {' AND '.join(conditions)}" if conditions else ""
        tenant = self.tenant_column.group if self.tenant_column else None
        keys = [key for key in (tenant, self._year_sql) if key]
        return query + (f" GROUP BY {', '.join(keys)}" if keys else "")

    def query(self, keys: Collection[TenantYear] | None, roughly: bool = False) -> Query:
        """Of these slices, or of all. `roughly`, it may give some rows of other years too."""

        def year_is(year: int | None) -> str:
            return self.year_column.equals(year, roughly) if self.year_column else "1 = 1"

        condition = "1 = 1" if keys is None else any_key(keys, self._tenants_are, year_is)
        tenant = self.db.literal(self.tenant) if self.tenant else self._tenant_sql
        relation = self.own[0]
        if any(map(self.rules.covers, relation.primary_key)):
            # A dialect may walk the table by its key, and would select those values.
            relation = replace(relation, primary_key=())
        return Query(tenant, self._year_sql, self.fields, self.source, condition, relation)

    def _tenants_are(self, tenants: Collection[str | None]) -> str:
        return self.tenant_column.is_in(tenants) if self.tenant_column else "1 = 1"


def _needs_parsing(column: SourceColumn, declared: DeclaredColumn) -> bool:
    """False where the values fit the declared type as they are."""
    fitting = {"integer": ("integer",), "decimal": ("integer", "decimal", "float")}
    fits = declared.type == "text" or column.kind in fitting.get(declared.type, ())
    return bool(declared.missing) or not fits
