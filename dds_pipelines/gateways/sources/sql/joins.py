"""A table joined to its companions and its parents, and the checks that no row is lost or added."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, cast

from dds_pipelines.core.errors import BadData, suggest
from dds_pipelines.gateways.config.privacy import tenant_columns
from dds_pipelines.gateways.sources.model import Table, TableUnfit
from dds_pipelines.gateways.sources.sql import apps
from dds_pipelines.gateways.sources.sql.database import Field, Relation
from dds_pipelines.gateways.sources.sql.places import Place, spelt
from dds_pipelines.gateways.sources.sql.spec import SELF, DeclaredColumn, SqlGateway, SqlTable, Via


class _Level(NamedTuple):
    """The table itself or one of its parents, with its columns by name."""

    name: str
    spec: SqlTable
    relations: Sequence[Relation]
    fields: dict[str, Field]
    # By its own columns: those of its child that they are joined to.
    key: dict[str, Field]


class _Join(NamedTuple):
    relation: Relation
    key: Sequence[str]
    # The FROM clause up to and including this join.
    source: str


class Joins:
    """The FROM clause of one table in one place. The table has the alias t0."""

    def __init__(
        self, table: Table, place: Place, own: Sequence[Relation], gateway: SqlGateway
    ) -> None:
        self._name, self._spec = table.name, cast(SqlTable, table.spec)
        self._place, self._db, self._gateway = place, place.database, gateway
        self.relations = [own[0]]
        self.source = self._alone = self._unfiltered = f"{self._db.name_of(own[0])} t0"
        if where := self._spec.where:
            self.source = self._alone = self._db.filtered(own[0], _bracketed(where))
            self._try(self.source, table.name)
        self._tenant_columns = {*tenant_columns(gateway, table), *gateway.tenants.columns}
        # For each parent that has a `where`: the condition that a row's parent does not fail it.
        self._filters: list[str] = []
        self._joins: list[_Join] = []
        self._guessed: list[_Join] = []
        fields = self._fields_of(own[0], "t0")
        for companion in own[1:]:
            added = self._join_companion(companion, fields)
            fields |= {name: field for name, field in added.items() if name not in fields}
        self.fields = list(fields.values())
        self._levels = [_Level(table.name, self._spec, own, fields, {})]
        for via in self._spec.via:
            self._join_parent(via)
        self._joined = self.source
        if self._filters:
            self.source += f" JOIN {self._db.one_row} w1 ON {' AND '.join(self._filters)}"

    def own(self, name: str, purpose: str) -> Field:
        """A column of the table itself."""
        fields = self._levels[0].fields
        if (name := self._spelt(name, fields)) not in fields:
            remedy = suggest(name, fields)
            raise TableUnfit(f'{self._name} has no column "{name}" for {purpose}. {remedy}')
        return fields[name]

    def find(self, name: str, purpose: str) -> Field:
        """The table's own column, or else the nearest parent's."""
        for level in self._levels:
            if field := level.fields.get(self._spelt(name, level.fields)):
                return field
        remedy = suggest(name, {name for level in self._levels for name in level.fields})
        raise TableUnfit(f'{self._name} has no column "{name}" for {purpose}. {remedy}')

    def find_year(self, name: str) -> tuple[Field, DeclaredColumn | None]:
        """The column that decides the fiscal year, and the type that its table declares for it."""
        level = self._year_level(name)
        name = self._spelt(name, level.fields)
        return level.fields[name], level.spec.columns.get(self._spelt(name, level.spec.columns))

    def _year_level(self, name: str) -> _Level:
        """Where several tables have the column, config chooses."""
        name = self.find(name, "the fiscal year").column.name
        owners = [one for one in self._levels if self._spelt(name, one.fields) in one.fields]
        # A column by which a parent is joined has the same value there.
        rivals = [
            level
            for level in owners[1:]
            if name not in level.key or level.key[name].column.name != name
        ]
        for level in self._levels[: self._levels.index(owners[0]) + 1]:
            if choice := level.spec.year_from:
                by_name = {one.name: one for one in (level, *reversed(self._levels[1:]))}
                chosen = level if choice == SELF else by_name.get(choice)
                if chosen is None or chosen not in owners:
                    raise TableUnfit(
                        f'`year_from` of {level.name} names no table that has the column "{name}". '
                        f"{suggest(choice, [one.name for one in owners])}"
                    )
                return chosen
        if rivals:
            near, far = owners[0].name, rivals[0].name
            own = SELF if owners[0] is self._levels[0] else near
            raise TableUnfit(
                f'Both {near} and {far} have the column "{name}". Say which one decides the '
                f"fiscal year of {self._name}: add `year_from: {far}` or `year_from: {own}`."
            )
        return owners[0]

    # Checks

    def refuse_row_security(self) -> None:
        for level in self._levels:
            if self._spec.row_security or level.spec.row_security:
                continue
            for relation in filter(self._db.has_row_security, level.relations):
                raise TableUnfit(
                    f"Row-level security may hide rows of {relation.name} from the gateway's "
                    f"login. Exempt the login, or add `row_security: true` to {self._name} to "
                    "stage only the rows that it sees."
                )

    def refuse_doubled_rows(self, joined_rows: int | None = None) -> None:
        """Count the table by itself, since no key proves that a join finds one row at most.

        Types, collations and inheritance can all make a primary key repeat under a join.
        """
        if not self._joins:
            return
        before = self._count(self._alone)
        if joined_rows is None or self._filters:
            joined_rows = self._count(self._joined)
        if joined_rows <= before:
            return
        for join in self._joins:
            # Without a snapshot, rows may have been written since the first count.
            if self._count(join.source) > max(before, self._count(self._alone)):
                raise TableUnfit(
                    f"{', '.join(join.key)} is not unique in {join.relation.name}, so rows of "
                    f"{self._name} would be staged twice. Name its whole key in `via`, or look "
                    "for keys that the database takes as equal, such as 1001 and 01001."
                )

    def refuse_false_companions(self) -> None:
        """Without primary keys, only its rows can show that a table is no companion."""
        for relation, key, _ in self._guessed:
            on = " AND ".join(f"t0.{name} = t1.{name}" for name in map(self._db.quote, key))
            unmatched = f"NOT EXISTS (SELECT 1 FROM {self._unfiltered} WHERE {on})"
            if self._count(f"{self._db.name_of(relation)} t1 WHERE {unmatched}"):
                raise TableUnfit(
                    f"{relation.name} has rows that {self.relations[0].name} lacks, so it is no "
                    f"companion of it. Choose one with `app: {apps.guid_of(self.relations[0])}` "
                    f"or `app: {apps.guid_of(relation)}`."
                )

    def _count(self, source: str) -> int:
        return int(self._db.rows(f"SELECT {self._db.count} FROM {source}")[0][0])

    def _try(self, source: str, table: str) -> None:
        try:
            self._count(f"{source} WHERE 1 = 0")
        except BadData as error:
            raise TableUnfit(f"The `where` of {table} does not work. {error}") from None

    # Building the clause

    def _spelt(self, name: str, names: Collection[str]) -> str:
        return spelt(name, names, self._db)

    def _fields_of(self, relation: Relation, alias: str) -> dict[str, Field]:
        return {c.name: Field(f"{alias}.{self._db.quote(c.name)}", c) for c in relation.columns}

    def _join(self, relation: Relation, key: dict[str, Field]) -> dict[str, Field]:
        alias = f"t{len(self.relations)}"
        fields = self._fields_of(relation, alias)
        for name in key.keys() - fields.keys():
            raise TableUnfit(f'{relation.name} has no column "{name}". {suggest(name, fields)}')
        on = " AND ".join(self._equal(fields[name], field) for name, field in key.items())
        self.source += f" LEFT JOIN {self._db.name_of(relation)} {alias} ON {on}"
        self.relations.append(relation)
        self._joins.append(_Join(relation, list(key), self.source))
        return fields

    def _equal(self, parent: Field, child: Field) -> str:
        condition = f"{parent.sql} = {child.sql}"
        is_tenant = any(self._is_tenant(field.column.name) for field in (parent, child))
        if is_tenant and self._gateway.tenants.exact_keys:
            parents, own = (f"COALESCE({self._db.tenant_text(f)}, '')" for f in (parent, child))
            return f"{condition} AND {parents} = {own}"
        return condition

    def _is_tenant(self, name: str) -> bool:
        return self._spelt(name, self._tenant_columns) in self._tenant_columns

    def _join_companion(self, companion: Relation, own: dict[str, Field]) -> dict[str, Field]:
        base = self.relations[0]
        key = base.primary_key or apps.shared_columns(base, companion)
        if not key:
            raise TableUnfit(f"{companion.name} shares no key with {base.name}.")
        fields = self._join(companion, {name: own[name] for name in key})
        if not base.primary_key and not apps.is_ext(companion):
            self._guessed.append(self._joins[-1])
        return fields

    def _join_parent(self, via: Via) -> None:
        entry = self._gateway.entry_of(via.table, self._db.ignores_case)
        name, place = entry.table or via.table, self._place
        if not self._gateway.tenants.schemas and (entry.table or not place.relations(name)):
            place = place.in_schema(entry.schema_name or self._gateway.source.schema_name)
        relations = apps.with_companions(place.relations(name), via.app or entry.app)
        if not relations:
            remedy = suggest(via.table, self._place.names)
            raise TableUnfit(f'The source has no table "{via.table}" for `via`. {remedy}')
        parent, child = relations[0], self._levels[-1].fields
        parents = {column.name for column in parent.columns}
        pairs = {self._spelt(a, child): self._spelt(b, parents) for a, b in via.key.items()}
        for names, columns, side in (
            (pairs.keys(), child.keys(), f"The child of {via.table}"),
            (pairs.values(), parents, f"The parent {via.table}"),
        ):
            for name in set(names) - columns:
                raise TableUnfit(
                    f'{side} has no column "{name}" for `via.key`. Where the two tables name it '
                    f"differently, write `key: {{child: parent}}`. {suggest(name, columns)}"
                )
        key = {other: child[own] for own, other in pairs.items()}
        # Where both have the tenant column, numbers usually repeat from tenant to tenant.
        for tenant in filter(self._is_tenant, parent.primary_key):
            if field := child.get(self._spelt(tenant, child)):
                key.setdefault(tenant, field)
        self._levels.append(_Level(via.table, entry, [parent], self._join(parent, key), key))
        if entry.where:
            self._filter_by(parent, key, entry.where, via.table)

    def _filter_by(self, parent: Relation, key: dict[str, Field], where: str, name: str) -> None:
        """Lines stay out with their header. Those that have no header are still read."""
        self._try(self._db.filtered(parent, _bracketed(where)), name)
        fields = self._fields_of(parent, "p")
        on = " AND ".join(self._equal(fields[name], field) for name, field in key.items())
        fails = f"CASE WHEN {_bracketed(where)} THEN 1 ELSE 0 END = 0"
        self._filters.append(
            f"NOT EXISTS (SELECT 1 FROM {self._db.name_of(parent)} p WHERE {on} AND {fails})"
        )


def _bracketed(condition: str) -> str:
    # The line break ends a comment.
    return f"({condition}\n)"
