"""A table joined to its companions and its parents, and the checks that no row is lost or added."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from dds_pipelines.core.errors import suggest
from dds_pipelines.gateways.sources.model import Table, TableUnfit
from dds_pipelines.gateways.sources.sql import apps
from dds_pipelines.gateways.sources.sql.database import Field, Relation
from dds_pipelines.gateways.sources.sql.places import Place
from dds_pipelines.gateways.sources.sql.spec import SELF, SqlGateway, SqlTable, Via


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
        self.source = self._alone = f"{self._db.name_of(own[0])} t0"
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

    def own(self, name: str, purpose: str) -> Field:
        """A column of the table itself."""
        fields = self._levels[0].fields
        if name not in fields:
            remedy = suggest(name, fields)
            raise TableUnfit(f'{self._name} has no column "{name}" for {purpose}. {remedy}')
        return fields[name]

    def find(self, name: str, purpose: str) -> Field:
        """The table's own column, or else the nearest parent's."""
        for level in self._levels:
            if name in level.fields:
                return level.fields[name]
        remedy = suggest(name, {name for level in self._levels for name in level.fields})
        raise TableUnfit(f'{self._name} has no column "{name}" for {purpose}. {remedy}')

    def find_year(self, name: str) -> Field:
        """The column that decides the fiscal year. Where several tables have it, config chooses."""
        nearest = self.find(name, "the fiscal year")
        owners = [level for level in self._levels if name in level.fields]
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
                if chosen is None or name not in chosen.fields:
                    raise TableUnfit(
                        f'`year_from` of {level.name} names no table that has the column "{name}". '
                        f"{suggest(choice, [one.name for one in owners])}"
                    )
                return chosen.fields[name]
        if rivals:
            near, far = owners[0].name, rivals[0].name
            own = SELF if owners[0] is self._levels[0] else near
            raise TableUnfit(
                f'Both {near} and {far} have the column "{name}". Say which one decides the '
                f"fiscal year of {self._name}: add `year_from: {far}` or `year_from: {own}`."
            )
        return nearest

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
        if (self._count(self.source) if joined_rows is None else joined_rows) <= before:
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
            unmatched = f"NOT EXISTS (SELECT 1 FROM {self._alone} WHERE {on})"
            if self._count(f"{self._db.name_of(relation)} t1 WHERE {unmatched}"):
                raise TableUnfit(
                    f"{relation.name} has rows that {self.relations[0].name} lacks, so it is no "
                    f"companion of it. Choose one with `app: {apps.guid_of(self.relations[0])}` "
                    f"or `app: {apps.guid_of(relation)}`."
                )

    def _count(self, source: str) -> int:
        return int(self._db.rows(f"SELECT {self._db.count} FROM {source}")[0][0])

    # Building the clause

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
        is_tenant = self._tenant_column in (parent.column.name, child.column.name)
        if is_tenant and self._gateway.tenants.exact_keys:
            parents, own = (f"COALESCE({self._db.tenant_text(f)}, '')" for f in (parent, child))
            return f"{condition} AND {parents} = {own}"
        return condition

    @property
    def _tenant_column(self) -> str:
        return self._spec.tenant_column or self._gateway.tenants.column or ""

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
        entry = self._gateway.entry_of(via.table)
        relations = apps.with_companions(self._place.relations(via.table), via.app or entry.app)
        if not relations:
            remedy = suggest(via.table, self._place.names)
            raise TableUnfit(f'The source has no table "{via.table}" for `via`. {remedy}')
        parent, child = relations[0], self._levels[-1].fields
        for names, columns, side in (
            (via.key.keys(), child.keys(), f"The child of {via.table}"),
            (via.key.values(), {c.name for c in parent.columns}, f"The parent {via.table}"),
        ):
            for name in set(names) - columns:
                raise TableUnfit(
                    f'{side} has no column "{name}" for `via.key`. Where the two tables name it '
                    f"differently, write `key: {{child: parent}}`. {suggest(name, columns)}"
                )
        key = {other: child[own] for own, other in via.key.items()}
        # Where both have the tenant column, numbers usually repeat from tenant to tenant.
        for tenant in (self._tenant_column, self._gateway.tenants.column or ""):
            if tenant in child and tenant in parent.primary_key:
                key.setdefault(tenant, child[tenant])
        self._levels.append(_Level(via.table, entry, [parent], self._join(parent, key), key))
