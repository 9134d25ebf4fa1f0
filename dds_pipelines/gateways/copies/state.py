"""What the staging schema knows of each copy: which commit of each slice it holds."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from psycopg.types.json import Jsonb

from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.config.spec import GatewaySpec
from dds_pipelines.gateways.copies.columns import Need, widest
from dds_pipelines.gateways.sources.model import as_sum
from dds_pipelines.gateways.staging.names import (
    literal,
    quote,
    staged_column_name,
    staged_table_name,
)
from dds_pipelines.gateways.staging.rows import Totals
from dds_pipelines.gateways.staging.state_schema import FORMAT, SLICE_KEY, stored_format
from dds_pipelines.runs.ledger import storable
from dds_pipelines.storage.connections import Connection

# Each slice that has rows in staging, or is recorded in the copy, or both. `table_name` in
# _dds_copied_slices is the staged name. Staging format 1 did not record its commits.
_SLICES = """
    WITH staged AS (
        SELECT staged_name, tenant, fiscal_year, loaded_rows, sums,
            coalesce(committed_at, loaded_at) AS committed_at, table_name
        FROM {s}._dds_slices JOIN {s}._dds_tables USING (source_id, table_name)
        WHERE source_id = %(source_id)s AND gateway = %(gateway)s AND loaded_rows > 0 AND {only}),
    copied AS (
        SELECT staged_name, c.* FROM {s}._dds_copied_slices c JOIN {s}._dds_copied_tables t
            ON (t.source_id, t.copy, t.staged_name) = (c.source_id, c.copy, c.table_name)
        WHERE c.source_id = %(source_id)s AND c.copy = %(copy)s AND gateway = %(gateway)s
            AND {only})
    SELECT {fields} FROM staged s FULL JOIN copied c
        ON (s.staged_name, coalesce(s.tenant, ''), coalesce(s.fiscal_year, -2147483648))
         = (c.staged_name, coalesce(c.tenant, ''), coalesce(c.fiscal_year, -2147483648))"""
_IS_CURRENT = "(s.committed_at = c.committed_at) IS TRUE"
# In place of a digest of its columns: the copied slice holds values that a rule now covers.
_PRIVATE = "private"


@dataclass(frozen=True, slots=True)
class Slice:
    """A slice as staging has it, and as it was last copied."""

    # None if staging no longer has it.
    totals: Totals | None
    committed_at: datetime | None
    is_current: bool
    # A digest of the columns with which it was copied.
    columns: str | None
    stamp: str | None
    is_damaged: bool

    @property
    def is_private(self) -> bool:
        return self.columns == _PRIVATE


@dataclass(frozen=True)
class CopyStatus:
    """How far one copy follows staging."""

    # Without a login.
    place: str
    slices: int = 0
    # Those that it still has to receive or to remove.
    behind: int = 0
    checked_at: datetime | None = None
    # It may quote data.
    error: str | None = None

    @property
    def check(self) -> str:
        return "failed" if self.error else "behind" if self.behind else "passed"


def copy_statuses(target: Connection, spec: GatewaySpec, gateway: str) -> list[CopyStatus]:
    """The status of each copy, from the state tables alone. `gateway` is the gateway's id."""
    schema, places = spec.target.schema_name, [copy.place for copy in spec.copies]
    if not places or stored_format(target, schema) < FORMAT:
        return list(map(CopyStatus, places))
    return [CopyState(target, schema, spec.source_id, gateway, p).status() for p in places]


def mark_private(target: Connection, schema: str, source_id: int, table: str) -> None:
    """Record that no copy may keep what it has of the table."""
    target.execute(f"""UPDATE {quote(schema)}._dds_copied_slices
        SET committed_at = NULL, stamp = NULL, columns = '{_PRIVATE}'
        WHERE source_id = {source_id} AND table_name = {literal(staged_table_name(table))}""")


class CopyState:
    """The queries on the records of one copy of one gateway."""

    def __init__(
        self, target: Connection, schema: str, source_id: int, gateway: str, copy: str
    ) -> None:
        self._target, self._schema = target, quote(schema).replace("%", "%%")
        self._place = copy
        self._mine = {"source_id": source_id, "gateway": gateway, "copy": copy}

    def _execute(self, query: str, **values: Any) -> Any:
        return self._target.execute(query, self._mine | values)

    def status(self) -> CopyStatus:
        fields = f"count(s.staged_name), count(*) FILTER (WHERE NOT {_IS_CURRENT})"
        [counts] = self._execute(_SLICES.format(s=self._schema, fields=fields, only="true"))
        [last] = self._execute(f"""SELECT min(checked_at), min(error)
            FROM {self._schema}._dds_copied_tables
            WHERE source_id = %(source_id)s AND gateway = %(gateway)s AND copy = %(copy)s""")
        return CopyStatus(self._place, *counts, *last)

    def claim_tables(self) -> list[str]:
        """The staged names of the gateway's tables, and of those that only the copy still has."""
        self._execute(f"""
            INSERT INTO {self._schema}._dds_copied_tables (source_id, gateway, copy, staged_name)
            SELECT DISTINCT source_id, gateway, %(copy)s, staged_name
            FROM {self._schema}._dds_tables
            WHERE source_id = %(source_id)s AND gateway = %(gateway)s ORDER BY 4
            ON CONFLICT (source_id, copy, staged_name) DO UPDATE SET gateway = excluded.gateway""")
        query = f"""SELECT staged_name FROM {self._schema}._dds_copied_tables
            WHERE source_id = %(source_id)s AND gateway = %(gateway)s AND copy = %(copy)s"""
        return sorted(name for (name,) in self._execute(query))

    def shape(self, table: str) -> tuple[dict[str, str], dict[str, Need]]:
        """The types that the copy was last given, and what the values of any source have needed."""
        query = f"""SELECT source_id = %(source_id)s, columns, needs
            FROM {self._schema}._dds_copied_tables
            WHERE copy = %(copy)s AND staged_name = %(table)s"""
        rows = self._execute(query, table=table).fetchall()
        own: dict[str, str] = next((columns for is_own, columns, _ in rows if is_own), {})
        return own, widest(*(needs for *_, needs in rows))

    def slices(self, table: str) -> dict[TenantYear, Slice]:
        fields = f"""coalesce(s.tenant, c.tenant), coalesce(s.fiscal_year, c.fiscal_year),
            loaded_rows, sums::text, s.committed_at, {_IS_CURRENT}, columns, stamp,
            EXISTS (SELECT FROM {self._schema}._dds_damage d
                WHERE (d.source_id, d.table_name) = (%(source_id)s, s.table_name)
                AND (d.tenant, d.fiscal_year) IS NOT DISTINCT FROM (s.tenant, s.fiscal_year))"""
        query = _SLICES.format(s=self._schema, fields=fields, only="staged_name = %(table)s")
        return {
            TenantYear(tenant, year): Slice(rows and Totals(rows, _sums(sums)), *rest)
            for tenant, year, rows, sums, *rest in self._execute(query, table=table)
        }

    def note_shape(
        self, table: str, types: Mapping[str, str], needs: Mapping[str, Need], columns: str
    ) -> None:
        """Slices that were copied with other `columns` are then behind, those of any source."""
        with self._target.transaction():
            self._update("columns = %(c)s, needs = %(n)s", table, c=Jsonb(types), n=Jsonb(needs))
            query = f"""UPDATE {self._schema}._dds_copied_slices SET committed_at = NULL
                WHERE copy = %(copy)s AND table_name = %(table)s AND columns <> %(columns)s"""
            self._execute(query, table=table, columns=columns)

    def note_result(self, table: str, error: str | None) -> None:
        changes = "error = %(error)s" if error else "error = %(error)s, checked_at = now()"
        self._update(changes, table, error=error and storable(error))

    def _update(self, changes: str, table: str, **values: Any) -> None:
        query = f"""UPDATE {self._schema}._dds_copied_tables SET {changes}
            WHERE source_id = %(source_id)s AND copy = %(copy)s AND staged_name = %(table)s"""
        self._execute(query, table=table, **values)

    def note_slices(
        self,
        table: str,
        keys: Collection[TenantYear],
        committed_at: datetime | None = None,
        columns: str | None = None,
        stamp: str | None = None,
    ) -> None:
        """Without the last three, it records that the slices are about to be written."""
        query = f"""
            INSERT INTO {self._schema}._dds_copied_slices
            SELECT %(source_id)s, %(copy)s, %(table)s, tenant, year, %(at)s, %(columns)s, %(stamp)s
            FROM unnest(%(tenants)s::text[], %(years)s::integer[]) AS k (tenant, year)
            ON CONFLICT (copy, {SLICE_KEY}) DO UPDATE SET committed_at = excluded.committed_at,
                columns = excluded.columns, stamp = excluded.stamp"""
        places = {"tenants": [key.tenant for key in keys], "years": [key.year for key in keys]}
        self._execute(query, table=table, **places, at=committed_at, columns=columns, stamp=stamp)

    def forget_slice(self, table: str, key: TenantYear) -> None:
        query = f"""DELETE FROM {self._schema}._dds_copied_slices WHERE (copy, {SLICE_KEY}) = (
            %(copy)s, %(source_id)s, %(table)s, coalesce(%(tenant)s, ''),
            coalesce(%(year)s, -2147483648))"""
        self._execute(query, table=table, **key._asdict())


def _sums(stored: str | None) -> dict[str, Any]:
    return {staged_column_name(n): as_sum(sum) for n, sum in json.loads(stored or "{}").items()}
