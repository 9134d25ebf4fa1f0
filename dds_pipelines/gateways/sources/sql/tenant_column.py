"""A column that holds tenants, whose collation may take different spellings for equal."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import product
from urllib.parse import unquote

from dds_pipelines.core.errors import suggest
from dds_pipelines.gateways.sources.model import TableUnfit
from dds_pipelines.gateways.sources.sql.database import Database, Field, Relation
from dds_pipelines.gateways.sources.sql.places import spelt
from dds_pipelines.gateways.sources.sql.spec import SqlTenants, TenantNames
from dds_pipelines.gateways.staging.names import one_of

_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")
# SQLite allows 500 terms in a UNION.
_KEYS_AT_ONCE = 400


class TenantColumn:
    """The SQL that groups and filters rows by the column that holds their tenant."""

    def __init__(self, db: Database, field: Field, source: str, spec: SqlTenants) -> None:
        self._db, self._field, self._source = db, field, source
        # Whether two spellings that the database takes for equal are a fault.
        self.follows_collation = bool(field.column.collation) and not spec.exact_keys
        # A row's tenant as text that compares exactly, and what to group by for it.
        self.key, self.group = db.tenant_text(field), db.tenant_group(field)
        if field.column.collation and spec.canonical_keys:
            cases = " ".join(
                f"WHEN {self._resembles([key])} THEN {db.literal(key)}"
                for key in spec.canonical_keys
            )
            self.key = self.group = f"(CASE {cases} ELSE {self.key} END)"

    def is_in(self, tenants: Collection[str | None]) -> str:
        """The condition for the rows of these tenants."""
        exact = one_of(self.key, tenants, self._db.literal)
        if self._field.column.kind == "integer" and all(
            _INTEGER.fullmatch(tenant or "") for tenant in tenants
        ):
            return one_of(self._field.sql, tenants, str)
        # The plain column comes first, so that an index on it can help.
        return f"{self._resembles(tenants)} AND {exact}" if self._has_index(tenants) else exact

    def is_like(self, tenants: Collection[str | None]) -> str:
        """The condition for their rows and for those of their other spellings."""
        if not self.follows_collation:
            return self.is_in(tenants)
        if self._has_index(tenants):
            return self._resembles(tenants)
        return f"({self._resembles(tenants)} OR {self.is_in(tenants)})"

    def spellings(self, keys: Collection[str], among: Collection[str]) -> dict[str, set[str]]:
        """For each of `keys` that has any: the others that the column takes for equal to it."""
        found = defaultdict(set)
        for some, others in product(_chunks(keys), _chunks(among)):
            query = f"""SELECT a.n, b.n FROM ({self._values(some)}) a
                JOIN ({self._values(others)}) b ON a.v = b.v"""
            for one, other in self._db.rows(query):
                if some[one] != others[other]:
                    found[some[one]].add(others[other])
        return found

    def _has_index(self, tenants: Collection[str | None]) -> bool:
        return self._field.column.kind == "text" and all(tenants) and self._db.compares_text_loosely

    def _resembles(self, tenants: Collection[str | None]) -> str:
        return one_of(self._db.unpadded(self._field), tenants, self._collated)

    def _collated(self, text: str) -> str:
        return self._db.collated_literal(text, self._field.column)

    def _values(self, keys: Sequence[str]) -> str:
        """The numbered keys as a table. The empty first part gives them the column's collation."""
        parts = [f"SELECT {self._field.sql} AS v, 0 AS n FROM {self._source} WHERE 1 = 0"]
        parts += [f"SELECT {self._collated(key)}, {n}" for n, key in enumerate(keys)]
        return " UNION ALL ".join(parts)


class TenantColumns:
    """The same for a tenant in several columns, such as client and company code."""

    follows_collation = False

    def __init__(self, db: Database, columns: Sequence[TenantColumn]) -> None:
        self._db, self._columns = db, columns
        texts = [
            f"COALESCE(REPLACE(REPLACE({column.key}, '%', '%25'), '/', '%2F'), '')"
            for column in columns
        ]
        joined = db.concat([part for text in texts for part in ("'/'", text)][1:])
        self.key = self.group = f"NULLIF({joined}, '{'/' * (len(columns) - 1)}')"

    def is_in(self, tenants: Collection[str | None]) -> str:
        exact = one_of(self.key, tenants, self._db.literal)
        keys = [(tenant or "").split("/") for tenant in tenants]
        if not keys or any(len(key) != len(self._columns) for key in keys):
            return exact
        # Each column by itself comes first, so that an index can help.
        narrowed = (
            column.is_in({unquote(part) or None for part in parts})
            for column, *parts in zip(self._columns, *keys, strict=True)
        )
        return " AND ".join([*narrowed, exact])

    is_like = is_in

    def spellings(self, keys: Collection[str], among: Collection[str]) -> dict[str, set[str]]:
        return {}


def tenants_in(
    db: Database, fields: Sequence[Field], source: str, spec: SqlTenants
) -> TenantColumn | TenantColumns:
    """The SQL for the tenants that these fields hold."""
    columns = [TenantColumn(db, field, source, spec) for field in fields]
    return TenantColumns(db, columns) if columns[1:] else columns[0]


def tenant_names(
    db: Database, relation: Relation, names: TenantNames, spec: SqlTenants
) -> dict[str, str]:
    """Each tenant's name, from the table that lists them."""
    columns, fields = {column.name: column for column in relation.columns}, []
    for written in (names.name, *([names.key] if isinstance(names.key, str) else names.key)):
        if (name := spelt(written, columns, db)) not in columns:
            remedy = suggest(name, columns)
            raise TableUnfit(f'tenants.names: {names.table} has no column "{name}". {remedy}')
        fields.append(Field(db.quote(name), columns[name]))
    source = db.name_of(relation)
    key = tenants_in(db, fields[1:], source, spec).key
    rows = db.rows(f"SELECT {key}, {db.tenant_text(fields[0])} FROM {source}")
    return {key: name or "" for key, name in rows if key}


def _chunks(keys: Collection[str]) -> list[list[str]]:
    ordered = sorted(keys)
    return [ordered[at : at + _KEYS_AT_ONCE] for at in range(0, len(ordered), _KEYS_AT_ONCE)]
