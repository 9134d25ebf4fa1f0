"""The queries on one table in one place: its joins, each row's slice, and its totals."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import date, timedelta
from typing import cast

from dds_pipelines.core.errors import suggest
from dds_pipelines.gateways.model import Context, Found, Table, TableUnfit, as_sum
from dds_pipelines.gateways.names import any_key, digest, one_of
from dds_pipelines.gateways.selection import Selection, TenantYear, shared_key
from dds_pipelines.gateways.sql.database import Field, Query, Relation, SourceColumn
from dds_pipelines.gateways.sql.places import Place
from dds_pipelines.gateways.sql.spec import SqlGateway, SqlTable, Via

_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")
# Navision writes 1753-01-01 for no date.
_BLANK_YEARS = "1752, 1753"


class Part:
    def __init__(
        self, table: Table, place: Place, relations: Sequence[Relation], context: Context
    ) -> None:
        self.table, self.spec, self.context = table, cast(SqlTable, table.spec), context
        self.place, self.db, self.own = place, place.database, relations
        self.tenant = place.tenant if table.by_tenant else None
        self.relations = [relations[0]]
        self.source = f"{self.db.name_of(relations[0])} t0"
        self.fields = self._fields_of(relations[0], "t0")
        # Each parent with the columns by which it is joined, which must be unique there.
        self._lookups: list[tuple[Relation, list[str]]] = []
        for companion in relations[1:]:
            self._join_companion(companion)
        self._reach = [self.fields]
        for via in self.spec.via:
            self._join_parent(via)
        for name in self.spec.as_text:
            self._find(name, "`as_text`")
        column = self.spec.tenant_column or context.spec.tenants.column
        self._tenant_field = None
        if table.by_tenant and self.tenant is None:
            hint = "the tenant. Add `shared: true`, `tenant_column`, or `via` a table that has it"
            self._tenant_field = self._find(column or "", hint)
        year = self.spec.year_source
        self._year_field = self._find(year, "the fiscal year") if year else None
        self._tenant_sql = self.db.tenant_text(self._tenant_field) if self._tenant_field else None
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

    # Joins

    def _fields_of(self, relation: Relation, alias: str) -> list[Field]:
        return [Field(f"{alias}.{self.db.quote(c.name)}", c) for c in relation.columns]

    def _join(self, relation: Relation, key: dict[str, Field]) -> list[Field]:
        alias = f"t{len(self.relations)}"
        fields = self._fields_of(relation, alias)
        by_name = {field.column.name: field for field in fields}
        for name in key.keys() - by_name.keys():
            raise TableUnfit(f'{relation.name} has no column "{name}". {suggest(name, by_name)}')
        on = " AND ".join(f"{by_name[name].sql} = {field.sql}" for name, field in key.items())
        self.source += f" LEFT JOIN {self.db.name_of(relation)} {alias} ON {on}"
        self.relations.append(relation)
        if not relation.primary_key or not set(relation.primary_key) <= key.keys():
            self._lookups.append((relation, list(key)))
        return fields

    def _join_companion(self, companion: Relation) -> None:
        own = {field.column.name: field for field in self.fields}
        common = [c.name for c in companion.columns if c.name in own and c.name != "timestamp"]
        key = self.own[0].primary_key or common
        if not key:
            raise TableUnfit(f"{companion.name} shares no key with {self.own[0].name}.")
        fields = self._join(companion, {name: own[name] for name in key})
        self.fields += [field for field in fields if field.column.name not in own]

    def _join_parent(self, via: Via) -> None:
        relations = self.place.relations(via.table)
        if not relations:
            remedy = suggest(via.table, self.place.names)
            raise TableUnfit(f'The source has no table "{via.table}" for `via`. {remedy}')
        child = {field.column.name: field for field in self._reach[-1]}
        parents = {column.name for column in relations[0].columns}
        for names, columns, side in (
            (via.key.keys(), child.keys(), f"The child of {via.table}"),
            (via.key.values(), parents, f"The parent {via.table}"),
        ):
            for name in set(names) - columns:
                raise TableUnfit(
                    f'{side} has no column "{name}" for `via.key`. Where the two tables name it '
                    f"differently, write `key: {{child: parent}}`. {suggest(name, columns)}"
                )
        key = {parent: child[own] for own, parent in via.key.items()}
        # Where both have the tenant column, numbers usually repeat from tenant to tenant.
        tenant = self.context.spec.tenants.column or ""
        if tenant in child and tenant in relations[0].primary_key:
            key.setdefault(tenant, child[tenant])
        self._reach.append(self._join(relations[0], key))

    def _find(self, name: str, purpose: str) -> Field:
        """The table's own column, or else the nearest parent's."""
        reach = {field.column.name: field for fields in reversed(self._reach) for field in fields}
        if name not in reach:
            remedy = suggest(name, reach)
            raise TableUnfit(f'{self.table.name} has no column "{name}" for {purpose}. {remedy}')
        return reach[name]

    def _refuse_ambiguous_parents(self) -> None:
        for relation, key in self._lookups:
            names = [self.db.quote(name) for name in key]
            present = " AND ".join(f"{name} IS NOT NULL" for name in names)
            repeated = f"""SELECT 1 AS one FROM {self.db.name_of(relation)} WHERE {present}
                GROUP BY {", ".join(names)} HAVING count(*) > 1"""
            if self.db.rows(f"SELECT count(*) FROM ({repeated}) repeated")[0][0]:
                raise TableUnfit(
                    f"{', '.join(key)} is not unique in {relation.name}, so rows of "
                    f"{self.table.name} would be staged twice. Name its whole key in `via`."
                )
        self._lookups = []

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

    def _tenants_are(self, tenants: Collection[str | None]) -> str:
        if self._tenant_field is None or self._tenant_sql is None:
            return "1 = 1"
        field = self._tenant_field
        exact = one_of(self._tenant_sql, tenants, self.db.literal)
        # The plain column comes first, so that an index on it can help.
        if field.column.kind == "integer" and all(_INTEGER.fullmatch(t or "") for t in tenants):
            return one_of(field.sql, tenants, str)
        if field.column.kind == "text" and all(tenants) and self.db.compares_text_loosely:
            return f"{one_of(field.sql, tenants, self.db.literal)} AND {exact}"
        return exact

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

    def survey(self, selection: Selection, summed: Sequence[str] | None) -> dict[TenantYear, Found]:
        """One scan gives each slice's count and, unless `summed` is None, sums and evidence."""
        self._refuse_ambiguous_parents()
        conditions = [self._tenants_are(selection.tenants)] if selection.tenants else []
        if self._year_sql and (bounds := selection.year_bounds):
            conditions.append(self._years_between(*bounds))
        sums = {
            field.column.name: total
            for field in self.fields
            if field.column.name in (summed or ()) and (total := self.db.exact_sum(field))
        }
        is_provable = summed is not None and self.has_row_versions
        versions = [self.db.row_version(f"t{n}") for n in range(len(self.own) * is_provable)]
        tenant_group = self._tenant_field and self.db.tenant_group(self._tenant_field)
        keys = [key for key in (tenant_group, self._year_sql) if key]
        fields = [self._tenant_sql or "NULL", self._year_sql or "NULL", self.db.count]
        query = f"SELECT {', '.join([*fields, *sums.values(), *versions])} FROM {self.source}"
        query += f" WHERE {' AND '.join(conditions)}" if conditions else ""
        rows = self.db.rows(query + (f" GROUP BY {', '.join(keys)}" if keys else ""))
        identity = self.db.identity(self.relations)
        return {
            shared_key(self.tenant or tenant, None if year is None else int(year)): Found(
                count,
                dict(zip(sums, map(as_sum, totals), strict=False)),
                digest(identity, count, totals[len(sums) :]) if is_provable else None,
            )
            for tenant, year, count, *totals in rows
            if count or not self.table.by_year
        }

    def query(self, keys: Collection[TenantYear] | None) -> Query:
        """Of these slices, or of all."""
        condition = "1 = 1" if keys is None else any_key(keys, self._tenants_are, self._year_is)
        tenant = self.db.literal(self.tenant) if self.tenant else self._tenant_sql
        return Query(tenant, self._year_sql, self.fields, self.source, condition, self.own[0])
