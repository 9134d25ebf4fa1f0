"""The one way to change an SCD2 table: give some keys other values for one period.

A new delivery sets the period from its date on. An older one sets the period up to the next
delivery. A second one for a date sets the first one's period. An undo sets a period back.
Equal neighbours are always joined, so the versions depend only on the snapshots that stand.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from psycopg import Cursor, sql

from dds_pipelines.importers.history.table import OPEN_TIME, UNRELIABLE, History, names

# Keys per statement, where the delivery asks for no other number.
STEP = 200_000

_CHUNK = "FROM {keys} WHERE number >= {first} AND number < {stop}"
_ROWS = f"FROM {{staged}} WHERE ctid = ANY(ARRAY(SELECT place {_CHUNK}))"
_INSERT = 'INSERT INTO {table} ({values}, {key}, "ValidFrom", "ValidTo", "ModifiedDate")'
_LOG = "INSERT INTO dds.undo_log SELECT {id}, {loaded_at}, {key}"
_TIMES = '"ValidFrom", "ValidTo", "ModifiedDate"'
_COVERS = '"ValidFrom" <= {start} AND "ValidTo" > {start}'

# Closes the open rows of some keys. OFFSET makes the server find and update one row after the
# other, so that it meets each page of the key's index while that is in the processor's cache.
_CLOSE = f"""
    WITH closed AS (
        UPDATE {{table}} h SET "ValidTo" = {{start}}, "ModifiedDate" = {{loaded_at}}
        FROM (SELECT s.*, " place", " modified" FROM ({{among}}) s, LATERAL (
            SELECT ctid AS " place", "ModifiedDate" AS " modified" FROM {{table}} o
            WHERE o.{{key}} = s.{{key}} AND "ValidTo" = {{open}} AND {{condition}}
            OFFSET 0) o OFFSET 0) s
        WHERE h.ctid = " place" RETURNING s.*, h."ValidFrom"),
    logged AS ({_LOG}, "ValidFrom", {{open}}, " modified" FROM closed
               WHERE " modified" <> "ValidFrom")"""

# Takes out the version in the period, and its neighbours if they equal the new row. Puts back what
# lay outside the period, and the new row, widened by those neighbours.
_SPLICE = f"""
    WITH incoming AS (SELECT * {_ROWS}),
    gone AS (
        DELETE FROM {{table}} h USING (
            SELECT k.{{key}} AS " key", incoming.* FROM (SELECT {{key}} {_CHUNK}) k
            LEFT JOIN incoming USING ({{key}})) s
        WHERE h.{{key}} = ANY(ARRAY(SELECT {{key}} {_CHUNK})) AND h.{{key}} = s." key"
            AND "ValidTo" >= {{start}} AND "ValidFrom" <= {{end}} AND ({_COVERS} OR {{same}})
        RETURNING h.*, {{same}} AS " same"),
    pieces ({{values}}, {{key}}, "ValidFrom", "ValidTo") AS (
        SELECT {{values}}, {{key}}, "ValidFrom", {{start}} FROM gone
        WHERE "ValidFrom" < {{start}} AND NOT " same"
        UNION ALL
        SELECT {{values}}, {{key}}, {{end}}, "ValidTo" FROM gone
        WHERE "ValidTo" > {{end}} AND NOT " same"
        UNION ALL (
        SELECT DISTINCT ON ({{key}}) {{values}}, {{key}}, least({{start}}, "ValidFrom"),
            greatest({{end}}, max("ValidTo") OVER (PARTITION BY {{key}}))
        FROM gone WHERE " same" ORDER BY {{key}}, gone."ValidFrom")
        UNION ALL
        SELECT {{values}}, {{key}}, {{start}}, {{end}} FROM incoming s
        WHERE NOT EXISTS (SELECT FROM gone WHERE " same" AND gone.{{key}} = s.{{key}})),
    logged AS ({{log}}),
    written AS ({_INSERT} {{stamped}} RETURNING "ValidFrom", "ValidTo")
    SELECT (SELECT count(*) FROM written WHERE {_COVERS})
         - (SELECT count(*) FROM gone WHERE {_COVERS})"""
# A version that the log lacks was last written at its own start or end.
_RESTAMPED = """
    SELECT p.*, coalesce(log.modified, nullif(p."ValidTo", {open}), p."ValidFrom")
    FROM pieces p
    LEFT JOIN (SELECT DISTINCT key, valid_from, valid_to, modified FROM dds.undo_log
               WHERE history_id = {id} AND loaded_at = {loaded_at}) log
        ON (log.key, log.valid_from, log.valid_to) = (p.{key}, p."ValidFrom", p."ValidTo")"""


@dataclass
class Splice:
    """Writes the work table `staged` into the history, for the period from `start` to `end`.

    Which keys to write stands in a work table with the columns `number`, the key, `differs` (true
    if it has a version in the period) and `place` (the ctid of its staged row, if it has one).
    """

    history: History
    start: datetime
    end: datetime
    loaded_at: datetime
    # The rows of a replaced delivery are logged whole, since nothing else could bring them back.
    replaces: bool = False
    is_undo: bool = False

    @property
    def is_latest(self) -> bool:
        return self.end == OPEN_TIME

    @cached_property
    def appends(self) -> bool:
        """Whether the period is new, and lies after all others. Ask before writing."""
        if not self.is_latest or self.replaces or self.is_undo:
            return False
        query = """SELECT (SELECT max("ValidFrom") FROM {table}) >= {start}
                       OR (SELECT max("ValidTo") FROM {table} WHERE {is_closed}) >= {start}"""
        return not self.history.value(query, start=self.start)

    @cached_property
    def _values(self) -> list[str]:
        return [*self.history.columns(), UNRELIABLE]

    @cached_property
    def _compared(self) -> list[str]:
        return self.history.fields()

    def differs(self, one: str, other: str) -> sql.Composed:
        """The condition that the rows with these two aliases differ in a field."""
        sides = (names(self._compared, alias) for alias in (one, other))
        return sql.SQL("ROW({}) IS DISTINCT FROM ROW({})").format(*sides)

    def run(self, statement: str, **parts: Any) -> Cursor[tuple[Any, ...]]:
        """Run a statement that may name the period, the columns and the staged rows."""
        return self.history.run(statement, **self._parts, **parts)

    @cached_property
    def _parts(self) -> dict[str, Any]:
        times = {"start": self.start, "end": self.end, "loaded_at": self.loaded_at}
        return {"staged": self.history.work_table("staged"), "values": names(self._values), **times}

    def create_staged(self) -> None:
        """Create the work table. A column that is no longer delivered stays empty in it."""
        # What is scanned alone comes first, where the server need not step over the values.
        self.run("""CREATE TABLE {staged} AS SELECT NULL::uuid AS {hash}, 0::bigint AS {line},
                        {key}, {values} FROM {table} WITH NO DATA""")

    def write(self, keys: sql.Identifier, chunk: range) -> int:
        """Write the keys with these numbers. Returns by how many rows the period has grown."""
        parts = {"keys": keys, "first": chunk.start, "stop": chunk.stop}
        return self._append(parts) if self.appends else self._splice(parts)

    def _value(self, statement: str, methods: Mapping[str, bool], **parts: Any) -> Any:
        """A statement's first value, with these methods of the planner on or off meanwhile."""
        before, after = (
            "; ".join(f"SET LOCAL enable_{name} = {on == wanted}" for name, on in methods.items())
            for wanted in (True, False)
        )
        return next(self.run(f"{before}; {statement}; {after}", **parts).set_result(len(methods)))[
            0
        ]

    def _append(self, parts: dict[str, Any]) -> int:
        """The splice for a period without a later neighbour, at half its cost."""
        among = self.history.compose(f"SELECT {{key}} {_CHUNK} AND differs", **parts)
        closed: int = self._close("SELECT count(*) FROM closed", among=among, condition=True)
        rows = f"SELECT {{values}}, {{key}}, {{start}}, {{end}}, {{loaded_at}} {_ROWS}"
        return self.run(f"{_INSERT} {rows}", **parts).rowcount - closed

    def close_differing(
        self, markers: sql.Identifier, column: str, written: sql.Composable
    ) -> list[int]:
        """For an append: close the open rows that differ in this column from those in `markers`.

        Notes the keys and hashes of these in `written`, returns their lines, and empties `markers`.
        The caller must add their successors.
        """
        ending = """, noted AS (INSERT INTO {written} SELECT {key}, {hash} FROM closed)
                    SELECT json_agg({line}) FROM closed; TRUNCATE {markers}"""
        among = sql.SQL("TABLE {}").format(markers)
        # A key that comes again is not closed again.
        condition = sql.SQL('o.{0} IS DISTINCT FROM s.{0} AND ("ValidFrom" < {1}) IS TRUE')
        differs = condition.format(names([column]), self.start)
        parts = {"among": among, "condition": differs, "markers": markers, "written": written}
        return self._close(ending, **parts) or []

    def _close(self, ending: str, **parts: Any) -> Any:
        # Whatever its statistics say, the history must not be scanned once for each key.
        return self._value(f"{_CLOSE} {ending}", {"nestloop": True, "seqscan": False}, **parts)

    def _splice(self, parts: dict[str, Any]) -> int:
        log, stamped = f"{_LOG}, {_TIMES} FROM gone", "SELECT *, {loaded_at} FROM pieces"
        if self.is_undo:
            log, stamped = "SELECT", _RESTAMPED
        elif self.replaces:
            version = f"CASE WHEN {_COVERS} THEN to_jsonb(gone.*) END"
            log = f"{_LOG}, {_TIMES}, {version} FROM gone"
            self.run(f"{_LOG} {_CHUNK} AND differs IS NULL", **parts)
        statement = _SPLICE.replace("{log}", log).replace("{stamped}", stamped)
        is_same = "(s.{key} IS NOT NULL AND NOT {differs})"
        same = self.history.compose(is_same, differs=self.differs("h", "s"))
        # A bitmap scan visits each page once. An index scan does so once for each row.
        return int(self._value(statement, {"indexscan": False}, same=same, **parts))


def chunks(count: int, size: int = STEP) -> list[range]:
    """The numbers from 1 to `count`, in parts."""
    return [range(start, min(start + size, count + 1)) for start in range(1, count + 1, size)]
