"""What differs between two states of an SCD2 table, field by field."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from psycopg import sql

from dds_pipelines.importers.history.table import KEY, History, stored_name

TICK = timedelta(microseconds=1)
_FETCHED_ROWS = 2000

# The versions that hold just before one time, and not just before the other. Each has an index.
# IS TRUE keeps the planner from also scanning all that the other index has up to that time.
_ENDED = """SELECT * FROM {table} WHERE {is_closed}
            AND "ValidTo" >= {since} AND "ValidTo" < {until}
            AND ("ValidFrom" < {since}) IS TRUE"""
_BEGUN = """SELECT * FROM {table} WHERE "ValidFrom" >= {since} AND "ValidFrom" < {until}
            AND ("ValidTo" >= {until} OR "ValidTo" = {open})"""
_KEY = "coalesce(n.{key}, o.{key})"
_CHANGE = """CASE WHEN o.{key} IS NULL THEN 'added' WHEN n.{key} IS NULL THEN 'removed'
             ELSE 'changed' END"""
_PAIRS = """
    FROM (SELECT * FROM ({old}) o WHERE {among}) o
    FULL JOIN (SELECT * FROM ({new}) n WHERE {among}) n ON o.{key} = n.{key}
    WHERE o.{key} IS NULL OR n.{key} IS NULL OR {differs}"""


class RowChange(NamedTuple):
    """One row that was added, changed or removed. All values are text."""

    table: str
    unique_key: str
    # By column.
    key: dict[str, str | None]
    change: str
    # Each field that differs, with its value before and after.
    fields: dict[str, tuple[str | None, str | None]]

    @property
    def row(self) -> dict[str, str | None]:
        """The filled fields of a row that was added or removed."""
        return {name: new if old is None else old for name, (old, new) in self.fields.items()}


class ChangeCounts(NamedTuple):
    """How many rows differ, by the kind of change."""

    added: int = 0
    changed: int = 0
    removed: int = 0


@dataclass(frozen=True)
class Diff:
    """The difference between two sets of a table's versions, each given as a query."""

    history: History
    old: sql.Composable
    new: sql.Composable

    @classmethod
    def between(cls, history: History, since: object, until: object) -> "Diff":
        """What the deliveries from `since` up to, but not including, `until` have changed."""
        sides = (history.compose(side, since=since, until=until) for side in (_ENDED, _BEGUN))
        return cls(history, *sides)

    @classmethod
    def at(cls, history: History, date: datetime) -> "Diff":
        """The changes of the delivery with this date."""
        return cls.between(history, date, date + TICK)

    def _query(self, statement: str, among: sql.Composable | None = None) -> sql.Composed:
        """`statement` may name the joined `pairs` of versions, and their `fields`."""
        compose, fields = self.history.compose, self.history.fields()
        sides = [(name, sql.Identifier("o", name), sql.Identifier("n", name)) for name in fields]
        differs = sql.SQL(" OR ").join(
            sql.SQL("{1} IS DISTINCT FROM {2}").format(*side) for side in sides
        )
        field = sql.SQL("""CASE WHEN {1} IS DISTINCT FROM {2}
                           THEN jsonb_build_array({0}, {1}::text, {2}::text) END""")
        listed = sql.SQL(", ").join(field.format(*side) for side in sides)
        key = [sql.Identifier("o", name) + sql.SQL("::text") for name in self._key_columns]
        new_key = [sql.Identifier("n", name) + sql.SQL("::text") for name in self._key_columns]
        among = among or sql.SQL("true")
        return compose(
            statement,
            pairs=compose(_PAIRS, old=self.old, new=self.new, among=among, differs=differs),
            fields=sql.SQL("array_remove(ARRAY[{}], NULL)").format(listed),
            key_values=sql.SQL(", ").join(map(sql.SQL("coalesce({}, {})").format, new_key, key)),
        )

    @property
    def _key_columns(self) -> list[str]:
        return list(map(stored_name, self.history.key)) or [KEY]

    def _fetch(self, query: sql.Composed) -> list[tuple[Any, ...]]:
        return self.history.connection.execute(query, prepare=False).fetchall()

    def counts(self) -> ChangeCounts:
        query = self._query(f"SELECT {_CHANGE}, count(*) {{pairs}} GROUP BY 1")
        return ChangeCounts(**dict(self._fetch(query)))

    def changes(self, limit: int | None = None, after: str | None = None) -> Iterator[RowChange]:
        """In the order of the keys. Call it in a transaction."""
        among = self.history.compose("true" if after is None else "{key} > {after}", after=after)
        if limit is not None:
            # Finding the keys first spares the server the fields of all other rows.
            keys = self._fetch(
                self._query(f"SELECT {_KEY} {{pairs}} ORDER BY 1 LIMIT {int(limit)}", among)
            )
            among = self.history.compose("{key} = ANY({keys})", keys=[key for (key,) in keys])
        row = f"json_build_array({_CHANGE}, ARRAY[{{key_values}}], {{fields}})::text"
        query = self._query(f"SELECT {_KEY}, {row} {{pairs}} ORDER BY 1", among)
        table, key_columns = self.history.name, self._key_columns
        with self.history.connection.cursor("changes") as cursor:
            cursor.itersize = _FETCHED_ROWS
            for unique_key, details in cursor.execute(query):
                change, key, fields = json.loads(details)
                named = dict(zip(key_columns, key, strict=True))
                yield RowChange(table, unique_key, named, change, {n: (a, b) for n, a, b in fields})


def has_function(history: History) -> bool:
    """Whether TABLE_changes exists. Earlier releases did not create it."""
    signature = history.compose("{changes_function}(timestamptz, timestamptz)").as_string()
    return bool(history.value("SELECT to_regprocedure({signature})", signature=signature))


def create_function(history: History) -> None:
    """Create TABLE_changes(since, until), which has a row for each field that differs."""
    diff = Diff.between(history, sql.SQL("$1"), sql.SQL("$2"))
    body = diff._query(f"""
        SELECT key, change, field ->> 0, field ->> 1, field ->> 2
        FROM (SELECT {_KEY}, {_CHANGE}, {{fields}} {{pairs}}) AS changes (key, change, fields)
        LEFT JOIN unnest(fields) field ON true""")
    statement = """
        CREATE OR REPLACE FUNCTION {changes_function}(timestamptz, timestamptz)
        RETURNS TABLE ({key} text, change text, field text, "from" text, "to" text)
        LANGUAGE sql STABLE AS {body}"""
    history.run(statement, body=body.as_string(history.connection))
