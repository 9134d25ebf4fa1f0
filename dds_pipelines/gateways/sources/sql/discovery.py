"""Finds where in a source each configured table lies, for each tenant."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import cast

from dds_pipelines.core.errors import BadData, Cancelled, DdsError, Unreachable, suggest
from dds_pipelines.gateways.config.privacy import ColumnRules, misspelt_rules, tenant_columns
from dds_pipelines.gateways.config.table_spec import is_pattern, matches
from dds_pipelines.gateways.sources.context import Context
from dds_pipelines.gateways.sources.model import SqlColumn, Table, TableUnfit
from dds_pipelines.gateways.sources.sql.apps import BASE_APP, other_apps, with_companions
from dds_pipelines.gateways.sources.sql.database import Relation
from dds_pipelines.gateways.sources.sql.part import Part
from dds_pipelines.gateways.sources.sql.places import Place, Places, spelt
from dds_pipelines.gateways.sources.sql.spec import SqlGateway, SqlTable
from dds_pipelines.gateways.staging.names import FISCAL_YEAR, TENANT
from dds_pipelines.gateways.staging.widening import common_type


@dataclass(frozen=True)
class Located:
    """A gateway's table, and where the source keeps its rows."""

    table: Table
    # One, or one for each tenant that has the table.
    parts: Sequence[Part] = ()
    # Tenants whose table cannot be read.
    errors: Sequence[tuple[str, DdsError]] = ()


class Discovery:
    """Finds the tables that a gateway's file names or matches."""

    def __init__(self, spec: SqlGateway, context: Context, places: Places) -> None:
        self.spec, self.context, self.places = spec, context, places

    @cached_property
    def tables(self) -> dict[str, Located]:
        """A table's own entry wins over a pattern, and an earlier pattern over a later one."""
        entries = self.spec.entries()
        named = [entry for entry in entries if not is_pattern(entry.name)]
        found: dict[str, Located] = {}
        for entry in entries:
            if not is_pattern(entry.name):
                found[entry.name] = self._locate(self._respelt(entry))
                continue
            matched = list(self._matching(entry))
            if not matched:
                self.context.warn(f'The pattern "{entry.name}" matches no table.')
            for table in matched:
                if table.name not in found and not self._has_entry(table, named):
                    found[table.name] = self._locate(self._adapted(self._respelt(table)))
        columns = {n: _columns([r for p in one.parts for r in p.own]) for n, one in found.items()}
        for name, error in misspelt_rules(self.spec, columns, self.context.warn).items():
            found[name] = Located(replace(found[name].table, error=error))
        return found

    def _has_entry(self, table: Table, named: Sequence[Table]) -> bool:
        """Whether an entry has its name, or stages it under another."""
        schema = self._schema_of(table)
        names = {entry.name for entry in named}
        names |= {_source_name(entry) for entry in named if self._schema_of(entry) == schema}
        places = islice(self._readable(table), 1)
        return any(spelt(table.name, names, place.database) in names for place in places)

    def _schema_of(self, table: Table) -> str | None:
        return cast(SqlTable, table.spec).schema_name or self.spec.source.schema_name

    @property
    def is_complete(self) -> bool:
        """Whether the patterns could be matched against every tenant's tables."""
        patterns = (entry for entry in self.spec.entries() if is_pattern(entry.name))
        return all(len(list(self._readable(p))) == len(self._places_of(p)) for p in patterns)

    def _matching(self, pattern: Table) -> Iterator[Table]:
        names = {
            name: by_tenant
            for by_tenant in dict.fromkeys([False, pattern.by_tenant])
            for place in self._readable(replace(pattern, by_tenant=by_tenant))
            for name in place.names
            if matches(pattern.name, name, ignore_case=place.database.ignores_case)
            and self.spec.would_take(name, place.database.ignores_case)
        }
        for name in sorted(names):
            yield replace(pattern, name=name, by_tenant=names[name])

    def _readable(self, table: Table) -> Iterator[Place]:
        for place in self._places_of(table):
            try:
                place.names  # noqa: B018
            except Cancelled:
                raise
            except DdsError:
                # Its tenant fails with each table that the others have.
                if place.tenant is None:
                    raise
            else:
                yield place

    def _relations(self, table: Table) -> Iterator[tuple[Place, list[Relation]]]:
        app = cast(SqlTable, table.spec).app
        for place in self._readable(table):
            with suppress(TableUnfit):  # `_locate` reports it
                yield place, with_companions(place.relations(_source_name(table)), app)

    def _respelt(self, table: Table) -> Table:
        """With its columns as the source spells them, where that ignores letter case."""
        with suppress(Unreachable, BadData):  # `_locate` reports it
            for place, relations in self._relations(table):
                if relations:
                    spell = partial(spelt, names=_columns(relations), db=place.database)
                    return replace(table, spec=cast(SqlTable, table.spec).respelt(spell))
        return table

    def _adapted(self, table: Table) -> Table:
        """What a pattern says of columns holds for the tables that have them."""
        spec, has, tenants = cast(SqlTable, table.spec), set[str](), set[str]()
        needed = tenant_columns(self.spec, table)
        for place, relations in self._relations(table):
            has |= _columns(relations)
            tenants |= {name for name in needed if spelt(name, has, place.database) in has}
        changes: dict[str, object] = {
            field: tuple(name for name in names if name in has)
            for field in ("decimals", "as_text", "sums")
            if (names := getattr(spec, field))
        }
        changes["columns"] = {name: kind for name, kind in spec.columns.items() if name in has}
        ours = {TENANT, FISCAL_YEAR} if spec.via or spec.year_source in has else {TENANT}
        if not (has | ours).issuperset(spec.key or ()):
            changes["key"] = None
        if spec.version_column not in has:
            changes["version_column"] = None
        changes["balance"] = tuple(b for b in spec.balance if has.issuperset(b.columns))
        if spec.via:
            return replace(table, spec=spec.model_copy(update=changes))
        if spec.year_source not in has:
            changes |= dict.fromkeys(("date_column", "year_column", "period_column"))
        spec = spec.model_copy(update=changes)
        by_tenant = table.by_tenant and tenants.issuperset(needed)
        return replace(table, spec=spec, by_tenant=by_tenant, by_year=bool(spec.year_source))

    def _places_of(self, table: Table) -> Sequence[Place]:
        schema = cast(SqlTable, table.spec).schema_name
        return self.places.of_tenants(schema) if table.by_tenant else self.places.shared(schema)

    def _locate(self, table: Table) -> Located:
        parts, errors, rules = [], [], ColumnRules.of(self.spec, table.name)
        places, app = self._places_of(table), cast(SqlTable, table.spec).app
        for place in places:
            try:
                if relations := with_companions(place.relations(_source_name(table)), app):
                    parts.append(Part(table, place, relations, rules, self.context))
            except TableUnfit as error:
                if len(places) == 1 or place.tenant is None:
                    return Located(replace(table, error=error))
                errors.append((place.tenant, cast(DdsError, error)))
            except DdsError as error:
                if place.tenant is None or isinstance(error, Cancelled):
                    raise
                errors.append((place.tenant, error))
        try:
            if not parts:
                raise errors[0][1] if errors else self._missing(table)
            names = {name for part in parts for name in _columns(part.own)}
            rules.check_names(names, are_all=not any(p.db.hides_columns(p.own[0]) for p in parts))
            rules.check_roles(table.spec, tenant_columns(self.spec, table))
            columns = _union(table, parts)
            versions = {relation.version_column for part in parts for relation in part.own}
            table = replace(
                table,
                columns=columns,
                key=_key(parts),
                version_columns=[column.name for column in columns if column.name in versions],
                hash_rules=rules.hash_rules,
                excluded_columns=tuple(filter(rules.excludes, names)),
            )
            table.check_columns()
        except DdsError as error:
            return Located(replace(table, error=error))
        self._warn(table, parts)
        return Located(table, parts, errors)

    def _warn(self, table: Table, parts: Sequence[Part]) -> None:
        name, years = _source_name(table), [part.year_column for part in parts]
        others = {app for p in parts for app in other_apps(p.place.relations(name), p.own)}
        for app in () if cast(SqlTable, table.spec).app else sorted(others):
            self.context.warn(
                f"Another app has a table {table.name} too, which is left out. Confirm the base "
                f"app's with `app: {BASE_APP}`, or choose the other with `app: {app}`."
            )
        if not self.context.chosen_timezone and any(year and year.needs_zone for year in years):
            self.context.warn(
                f"The dates of {table.name} are instants, and no zone says on which day they "
                "fall, so the source's own is used. Set `timezone` in the gateway's file."
            )

    def _missing(self, table: Table) -> TableUnfit:
        name = _source_name(table)
        remedy = suggest(name, {other for p in self._readable(table) for other in p.names})
        if table.by_tenant and any(name in place.names for place in self.places.shared(None)):
            remedy = "It belongs to no tenant, so add `shared: true`."
        elif any(name in place.names for place in self._readable(table)):
            remedy = "Only another app has one, so check `app`."
        elif not self._places_of(table):
            remedy = (
                "No tenant was found either: check `tenants`, and `source.url` for shared tables."
            )
        return TableUnfit(f'The source has no table "{name}". {remedy}')


def _source_name(table: Table) -> str:
    return cast(SqlTable, table.spec).table or table.name


def _columns(relations: Sequence[Relation]) -> set[str]:
    return {column.name for relation in relations for column in relation.columns}


def _key(parts: Sequence[Part]) -> tuple[str, ...]:
    """The declared key, else the primary key that all parts have, if it holds for every row."""
    table, keys = parts[0].table, {part.key_names for part in parts}
    key = keys.pop() if len(keys) == 1 else ()
    is_per_tenant = parts[0].tenant or (table.by_tenant and table.spec.key)
    return (*key, TENANT) if key and is_per_tenant else key


def _union(table: Table, parts: Sequence[Part]) -> list[SqlColumn]:
    types: dict[str, str] = {}
    inferred = {f.column.name for part in parts for f in part.fields if f.column.is_inferred}
    inferred -= cast(SqlTable, table.spec).columns.keys()
    for part in parts:
        for field in part.fields:
            name, own = field.column.name, part.staged_type(field.column)
            if (wide := common_type(types.setdefault(name, own), own, name in inferred)) is None:
                raise TableUnfit(
                    f'The column "{name}" of {table.name} is {types[name]} for one tenant and '
                    f"{own} for {part.tenant}. List it under `as_text`."
                )
            types[name] = wide
    return [SqlColumn(name, sql_type, name in inferred) for name, sql_type in types.items()]
