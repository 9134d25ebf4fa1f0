"""The table `_dds_changes`: the rows that each run added, changed and removed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, TypeAlias

from psycopg.types.json import Json

from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.staging.names import FISCAL_YEAR, SOURCE_ID, TENANT, quote
from dds_pipelines.storage.connections import Connection, fetch_value

# Numbers of rows by slice and kind of change.
Counts: TypeAlias = Mapping[tuple[TenantYear, str], int]

_ORDER = "table_name, tenant, fiscal_year"


@dataclass(frozen=True, slots=True)
class LoggedChange:
    """One row that a run has written, or without a `key` a number of them."""

    table: str
    slice: TenantYear
    change: Literal["added", "changed", "removed"]
    rows: int
    changed_at: datetime
    key: dict[str, Any] | None = None
    # Of a changed row: the columns that differ.
    columns: list[str] | None = None


class ChangeLog:
    """The queries on one gateway's changes."""

    def __init__(self, target: Connection, schema: str, source_id: int, gateway: str) -> None:
        self._target, self._mine = target, {"source_id": source_id, "gateway": gateway}
        self._table = quote(schema, "_dds_changes").replace("%", "%%")
        self._rows = f"""FROM {self._table}
            WHERE gateway = %(gateway)s AND {quote(SOURCE_ID)} = %(source_id)s"""

    def latest_run(self) -> int | None:
        """The last run that changed anything."""
        query = f"SELECT run_id {self._rows} ORDER BY changed_at DESC LIMIT 1"
        run_id: int | None = fetch_value(self._target, query, self._mine)
        return run_id

    def counts(self, run_id: int) -> list[LoggedChange]:
        """A run's changes, counted by table, slice and kind of change."""
        query = f"""SELECT {_ORDER}, change, sum(rows)::bigint, max(changed_at) {self._rows}
            AND run_id = %(run)s GROUP BY {_ORDER}, change ORDER BY {_ORDER}, change"""
        return list(map(_change, self._target.execute(query, self._mine | {"run": run_id})))

    def keys(self, run_id: int, limit: int | None = None) -> Iterator[LoggedChange]:
        """Those of a run's changes that were recorded by key. It streams them."""
        query = f"""SELECT {_ORDER}, change, rows, changed_at, key, columns {self._rows}
            AND run_id = %(run)s AND key IS NOT NULL ORDER BY {_ORDER}, key LIMIT %(limit)s"""
        with self._target.transaction(), self._target.cursor("changes") as cursor:
            cursor.itersize = 2000
            cursor.execute(query, self._mine | {"run": run_id, "limit": limit})
            yield from map(_change, cursor)

    def record(self, run_id: int, table: str, counts: Counts, differences: str | None) -> None:
        """Store these counts, and by key the rows of a merge that `differences` gives."""
        own = "%(run)s, now(), %(gateway)s, %(source_id)s, %(table)s"
        query = f"""INSERT INTO {self._table} SELECT {own}, tenant, year, change, NULL, NULL, rows
            FROM json_to_recordset(%(counts)s)
                AS counts (tenant text, year int, change text, rows int8)"""
        if differences:
            query = f"""WITH counted AS ({query}) INSERT INTO {self._table}
                SELECT {own}, {TENANT}, {FISCAL_YEAR}, change, key, columns, 1
                FROM {differences.replace("%", "%%")}"""
        listed = [k._asdict() | {"change": c, "rows": n} for (k, c), n in counts.items() if n]
        values = {"run": run_id, "table": table, "counts": Json(listed)}
        self._target.execute(query, self._mine | values)

    def expire(self, days: int) -> None:
        self._delete("changed_at < now() - make_interval(days => %(days)s)", days=days)

    def forget_tenant(self, tenant: str | None, tables: list[str]) -> None:
        condition = "tenant IS NOT DISTINCT FROM %(tenant)s AND table_name = ANY(%(tables)s)"
        self._delete(condition, tenant=tenant, tables=tables)

    def forget_table(self, table: str) -> None:
        self._delete("table_name = %(table)s", table=table)

    def _delete(self, condition: str, **values: Any) -> None:
        self._target.execute(f"DELETE {self._rows} AND {condition}", self._mine | values)


def _change(row: tuple[Any, ...]) -> LoggedChange:
    return LoggedChange(row[0], TenantYear(row[1], row[2]), *row[3:])
