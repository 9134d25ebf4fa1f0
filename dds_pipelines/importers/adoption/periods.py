"""Checks the periods of the adopted rows, and joins those that follow each other unchanged."""

from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from psycopg import Cursor, sql

from dds_pipelines.core.calendars import format_time
from dds_pipelines.core.errors import BadData, UsageError
from dds_pipelines.core.wording import counted
from dds_pipelines.importers.history.table import OPEN_TIME, History, names

UNITS = ("day", "second", "millisecond", "microsecond")
_EXAMPLES = 5
_INSTANT = """coalesce(({local} - {offset} * interval '1 s') AT TIME ZONE 'UTC',
                       {local} AT TIME ZONE {zone})"""


class Periods:
    """The period of each row in the work table `adopted`, as a work table of its own."""

    def __init__(self, history: History, zone: ZoneInfo) -> None:
        self.history, self.zone = history, zone
        self._tables = {name: history.work_table(name) for name in ("adopted", "periods")}

    def _run(self, statement: str, **parts: Any) -> Cursor[tuple[Any, ...]]:
        return self.history.run(statement, **self._tables, zone=self.zone.key, **parts)

    def _instant(self, column: str, shift: str = "0") -> sql.Composed:
        local = sql.SQL("({} + {}::interval)").format(sql.Identifier(column), shift)
        offset = sql.Identifier(f"{column} offset")
        return sql.SQL(_INSTANT).format(local=local, offset=offset, zone=self.zone.key)

    def read(self, horizon: datetime, inclusive_end: str | None) -> list[str]:
        """Every end after `horizon` counts as open. Returns some of those, as they were written."""
        shift = f"1 {inclusive_end}" if inclusive_end in UNITS else "0"
        # Python has no time before the year 1, in any zone.
        statement = """
            CREATE TABLE {periods} AS SELECT {line} AS line, {key} AS key, " to" AS written,
                greatest({start}, '0001-01-03Z') AS start,
                CASE WHEN {written} <= {horizon} THEN {end} ELSE {open} END AS stop
            FROM {adopted}"""
        times = {"start": self._instant(" from"), "written": self._instant(" to")}
        self._run(statement, horizon=horizon, end=self._instant(" to", shift), **times)
        if not inclusive_end:
            self._refuse_inclusive_ends()
        future = "Check --timezone, or leave them out."
        self._refuse("begin in the future", "start > {horizon}", future, horizon=horizon)
        early = "If such an end means that the row is open, name it with --open."
        self._refuse("end before they begin", "stop < start", early)
        self._refuse_overlaps()
        spellings = """SELECT coalesce(written::text, 'no end') FROM {periods} WHERE stop = {open}
                       GROUP BY written ORDER BY count(*) DESC LIMIT {most}"""
        return [text for (text,) in self._run(spellings, most=_EXAMPLES)]

    def _refuse_inclusive_ends(self) -> None:
        """As exclusive ends, they would leave a gap in which the row did not exist."""
        query = """
            SELECT extract(epoch FROM gap)::float FROM (
                SELECT lead(start AT TIME ZONE {zone}) OVER (PARTITION BY key ORDER BY start)
                    - (stop AT TIME ZONE {zone}) AS gap FROM {periods}) gaps
            WHERE gap IS NOT NULL GROUP BY gap ORDER BY count(*) DESC, gap LIMIT 1"""
        for (seconds,) in self._run(query):
            if unit := dict(zip((86400, 1, 1e-3, 1e-6), UNITS, strict=True)).get(seconds):
                raise UsageError(
                    f"Most versions end one {unit} before the next begins. If an end names the "
                    f"last {unit} on which its row held, add `--inclusive-end {unit}`. If these "
                    "are real gaps, add `--inclusive-end none`."
                )

    def _refuse(self, fault: str, condition: str, remedy: str, **parts: Any) -> None:
        query = f"""SELECT count(*) OVER (), key, line, start, stop FROM {{periods}}
                    WHERE {condition} ORDER BY line LIMIT {_EXAMPLES}"""
        if rows := self._run(query, **parts).fetchall():
            examples = [f'"{key}": {self._described(*period)}' for _, key, *period in rows]
            self._raise(f"Periods {fault} in {counted(rows[0][0], 'row')}", examples, remedy)

    def _refuse_overlaps(self) -> None:
        query = f"""
            SELECT count(*) OVER (), * FROM (
                SELECT key, lag(line) OVER w, lag(start) OVER w, lag(stop) OVER w AS earlier_stop,
                    line, start, stop
                FROM {{periods}} WHERE start < stop
                WINDOW w AS (PARTITION BY key ORDER BY start, stop)) pairs
            WHERE start < earlier_stop ORDER BY key, start LIMIT {_EXAMPLES}"""
        if rows := self._run(query).fetchall():
            self._raise(
                f"Versions of one key overlap in {counted(rows[0][0], 'place')}",
                [f'"{r[1]}": {self._described(*r[2:5])}; {self._described(*r[5:])}' for r in rows],
                "Correct the source, or add to the layout's `key` what tells these rows apart.",
            )

    def _described(self, line: int, start: datetime, stop: datetime) -> str:
        end = "open" if stop == OPEN_TIME else f"to {format_time(stop, self.zone)}"
        return f"row {line:,} from {format_time(start, self.zone)}, {end}"

    def _raise(self, fault: str, examples: list[str], remedy: str) -> None:
        raise BadData(
            "\n".join([f"{fault}, so nothing was adopted. For example:", *examples, remedy])
        )

    def count_empty(self) -> int:
        """The rows that end as they begin, and so never held."""
        return int(next(self._run("SELECT count(*) FROM {periods} WHERE start = stop"))[0])

    def write(self, columns: list[str], loaded_at: datetime) -> int:
        """Fill the history. A version that only repeats the one before it prolongs that one."""
        # Each window has the same order, so the rows are sorted once.
        statement = """
            INSERT INTO {table}
                ({columns}, "Unreliable", {key}, "ValidFrom", "ValidTo", "ModifiedDate")
            WITH marked AS (
                SELECT {stored}, {marks} AS " marks", p.key AS {key}, p.start AS " start",
                    lag(p.stop) OVER w AS " earlier stop",
                    last_value(p.stop) OVER w AS " last stop",
                    lag(p.stop) OVER w = p.start AND lag(ROW({row})) OVER w = ROW({row})
                        AS " repeats"
                FROM {periods} p JOIN {adopted} a ON a.{line} = p.line WHERE p.start < p.stop
                WINDOW w AS (PARTITION BY p.key ORDER BY p.start
                             ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING))
            SELECT {columns}, " marks", {key}, " start",
                lead(" earlier stop", 1, " last stop") OVER (PARTITION BY {key} ORDER BY " start"),
                {loaded_at}
            FROM marked WHERE " repeats" IS NOT TRUE"""
        marks = sql.SQL('coalesce(a."Unreliable" || a." marks", a."Unreliable", a." marks")')
        stored = names(columns, "a")
        row = sql.SQL("{}, {}").format(stored, marks)
        parts = {"columns": names(columns), "stored": stored, "marks": marks, "row": row}
        return self._run(statement, loaded_at=loaded_at, **parts).rowcount
