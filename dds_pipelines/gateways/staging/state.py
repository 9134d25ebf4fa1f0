"""What a target knows of its slices. It commits together with their rows."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from psycopg.types.json import Jsonb

from dds_pipelines.gateways.config.selection import TenantYear, shared_key
from dds_pipelines.gateways.refresh.key_ranges import KeyRanges
from dds_pipelines.gateways.refresh.report import SliceResult
from dds_pipelines.gateways.sources.model import Sum, Table, TableUnfit, Tenant, as_sum
from dds_pipelines.gateways.staging.changes import ChangeLog
from dds_pipelines.gateways.staging.names import quote, staged_column_name, staged_table_name
from dds_pipelines.gateways.staging.state_schema import IS_OUTDATED, SLICE_KEY, stored_format
from dds_pipelines.runs.ledger import storable
from dds_pipelines.storage.connections import Connection

# A table's name and one of its slices, with the values to store.
Entry = tuple[str, TenantYear, Mapping[str, Any]]

_ENTRIES_AT_ONCE = 2000
_IS_READ_LATER = "greatest(s.scanned_at, s.refreshed_at) > excluded.scanned_at"


@dataclass(frozen=True, slots=True)
class StoredSlice:
    """A slice's row in `_dds_slices`."""

    source_rows: int | None
    staged_rows: int
    loaded_rows: int | None
    # JSON, which takes a fifth of a dictionary's memory.
    sums: str | None
    fingerprint: str | None
    loaded_at: datetime | None
    # When the source was read. A run that began earlier must not overwrite this one's rows.
    refreshed_at: datetime | None
    error: str | None
    # Within a DatenquellenID, these times are in the order of the commits.
    committed_at: datetime | None
    # The rules by which its rows were given their tenant and year. Format 1 did not record them.
    slicing: str | None
    has_ranges: bool
    is_outdated: bool

    @property
    def is_empty(self) -> bool:
        return self.source_rows == 0 and self.staged_rows == 0 and self.error is None

    @property
    def loaded_sums(self) -> dict[str, Sum]:
        return {name: as_sum(total) for name, total in json.loads(self.sums or "{}").items()}


@dataclass(frozen=True)
class StoredTable:
    """A table's row in `_dds_tables`."""

    table_name: str
    gateway: str
    source: str
    dataset: str
    by_tenant: bool
    by_year: bool
    # The staged name of each of the source's columns.
    columns: Mapping[str, str]
    # Those that the source named before its rows were read.
    declared_columns: Sequence[str]
    vanished_columns: Sequence[str]
    # Those that it named when it was last opened, with the excluded ones.
    source_columns: Sequence[str]
    memory: dict[str, Any]
    error: str | None
    vanished_at: datetime | None


class StagingState:
    """The queries on one gateway's state tables."""

    def __init__(self, target: Connection, schema: str, source_id: int, gateway: str) -> None:
        self.target, self.source_id, self.gateway = target, source_id, gateway
        # Queries here have parameters, so a percent sign in the name must be doubled.
        self._schema = quote(schema).replace("%", "%%")
        self._mine = {"source_id": source_id, "gateway": gateway}
        self.changes = ChangeLog(target, schema, source_id, gateway)

    def _execute(self, query: str, **values: Any) -> Any:
        return self.target.execute(query, self._mine | values)

    def _select(self, query: str, **values: Any) -> Any:
        return self.target.execute(query, self._mine | values)

    # Tables

    def tables(self, name: str | None = None) -> dict[str, StoredTable]:
        """All that have this DatenquellenID, whichever their gateway."""
        columns = ", ".join(StoredTable.__dataclass_fields__)
        query = f"SELECT {columns} FROM {self._schema}._dds_tables WHERE source_id = %(source_id)s"
        query += "" if name is None else " AND table_name = %(name)s"
        tables = (StoredTable(*row) for row in self._select(query, name=name))
        return {table.table_name: table for table in tables}

    def own_tables(self) -> list[StoredTable]:
        return [table for table in self.tables().values() if table.gateway == self.gateway]

    def claim_table(self, table: Table, source: str) -> None:
        """A table passes to another gateway only if that reads the same source, as on a rename."""
        query = f"""
            INSERT INTO {self._schema}._dds_tables AS t
                (source_id, table_name, staged_name, gateway, source, dataset, by_tenant, by_year,
                 hash_rules)
            VALUES (%(source_id)s, %(name)s, %(staged)s, %(gateway)s, %(source)s, %(dataset)s,
                    %(by_tenant)s, %(by_year)s, %(rules)s)
            ON CONFLICT (source_id, table_name) DO UPDATE
            SET gateway = excluded.gateway, source = excluded.source, dataset = excluded.dataset,
                vanished_at = NULL
            WHERE t.gateway = excluded.gateway OR t.source = excluded.source"""
        values = {"staged": staged_table_name(table.name), "rules": Jsonb(table.hash_rules)}
        if not self._execute(query, **vars(table), **values, source=source).rowcount:
            raise self._taken_by(self.tables()[table.name])

    def _taken_by(self, owner: StoredTable) -> TableUnfit:
        return TableUnfit(
            f'The gateway "{owner.gateway}" fills {owner.table_name} under the DatenquellenID '
            f"{self.source_id} from another source, and the two would overwrite each other. "
            f"Give this one another source_id or, if it replaces that one, `id: {owner.gateway}`."
        )

    def update_table(self, name: str, **values: Any) -> None:
        changes = ", ".join(f"{column} = %({column})s" for column in values)
        query = f"""UPDATE {self._schema}._dds_tables SET {changes}
            WHERE source_id = %(source_id)s AND gateway = %(gateway)s AND table_name = %(name)s"""
        stored = {k: Jsonb(v) if isinstance(v, dict | list) else v for k, v in values.items()}
        self._execute(query, name=name, **stored)

    def note_columns(
        self, name: str, columns: Iterable[str], declared: list[str], vanished: Collection[str]
    ) -> None:
        mapping = {column: staged_column_name(column) for column in columns}
        self.update_table(
            name, columns=mapping, declared_columns=declared, vanished_columns=sorted(vanished)
        )

    def reshape(self, table: Table) -> None:
        """For a table without rows, which is now split in another way."""
        self._forget("source_id = %(source_id)s AND table_name = %(table)s", table=table.name)
        self.update_table(table.name, by_tenant=table.by_tenant, by_year=table.by_year)

    # Tenants

    def tenants(self) -> list[Tenant]:
        query = f"""SELECT tenant, name, aliases FROM {self._schema}._dds_tenants
            WHERE source_id = %(source_id)s AND gateway = %(gateway)s"""
        return [Tenant(key, name, (), aliases) for key, name, aliases in self._select(query)]

    def vanished_tenants(self) -> set[str]:
        query = f"""SELECT tenant FROM {self._schema}._dds_tenants
            WHERE source_id = %(source_id)s AND gateway = %(gateway)s AND vanished_at IS NOT NULL"""
        return {tenant for (tenant,) in self._select(query)}

    def note_tenants(self, present: Iterable[Tenant], vanished: Iterable[str]) -> None:
        rows = {key: {"tenant": key, "vanished": True} for key in vanished}
        rows |= {t.key: {"tenant": t.key, "name": t.name, "aliases": t.aliases} for t in present}
        query = f"""
            INSERT INTO {self._schema}._dds_tenants AS t
            SELECT %(source_id)s, %(gateway)s, tenant, coalesce(name, ''),
                coalesce(aliases, '{{}}'), CASE WHEN vanished THEN now() END
            FROM jsonb_to_recordset(%(rows)s::jsonb)
                AS new (tenant text, name text, aliases text[], vanished boolean)
            ORDER BY tenant
            ON CONFLICT (source_id, gateway, tenant) DO UPDATE
            SET name = coalesce(nullif(excluded.name, ''), t.name),
                aliases = coalesce(nullif(excluded.aliases, '{{}}'), t.aliases),
                vanished_at = CASE WHEN excluded.vanished_at IS NOT NULL
                                   THEN least(t.vanished_at, excluded.vanished_at) END"""
        self._execute(query, rows=json.dumps(list(rows.values())))

    def forget_tenant(self, tenant: str | None) -> None:
        self._execute(
            f"""DELETE FROM {self._schema}._dds_tenants WHERE source_id = %(source_id)s
                AND gateway = %(gateway)s AND tenant = %(tenant)s""",
            tenant=tenant,
        )
        self._forget(
            f"""tenant IS NOT DISTINCT FROM %(tenant)s AND (source_id, table_name) IN (
                SELECT source_id, table_name FROM {self._schema}._dds_tables
                WHERE by_tenant AND source_id = %(source_id)s AND gateway = %(gateway)s)""",
            tenant=tenant,
        )

    # Slices

    def slices(
        self, table: str, tenants: Collection[str | None] | None = None
    ) -> dict[TenantYear, StoredSlice]:
        condition = "true" if tenants is None else "coalesce(tenant, '') = ANY(%(tenants)s)"
        return self._slices(table, condition, tenants=[t or "" for t in tenants or ()])

    def loaded_tenant_years(self) -> set[TenantYear]:
        """Those that a run has loaded in any table."""
        query = f"""SELECT DISTINCT tenant, fiscal_year FROM {self._schema}._dds_slices
            WHERE source_id = %(source_id)s AND loaded_at IS NOT NULL"""
        return {shared_key(*key) for key in self._select(query)}

    def loaded_by_others(
        self, table: str, after: datetime | None, read_at: datetime
    ) -> dict[TenantYear, StoredSlice]:
        """The slices that were committed after that commit, or read later than `read_at`."""
        condition = """loaded_at > %(read_at)s OR loaded_at < %(read_at)s
            AND committed_at > coalesce(%(after)s, '-infinity'::timestamptz)"""
        return self._slices(table, condition, after=after, read_at=read_at)

    def _slices(self, table: str, condition: str, **values: Any) -> dict[TenantYear, StoredSlice]:
        query = f"""
            SELECT tenant, fiscal_year, source_rows, staged_rows, loaded_rows, sums::text,
                fingerprint, loaded_at, refreshed_at, error, committed_at, slicing,
                ranges IS NOT NULL, {IS_OUTDATED}
            FROM {self._schema}._dds_slices s
            WHERE source_id = %(source_id)s AND table_name = %(table)s AND ({condition})"""
        rows = self._select(query, table=table, **values)
        return {shared_key(row[0], row[1]): StoredSlice(*row[2:]) for row in rows}

    def key_ranges(
        self, table: str, slices: Mapping[TenantYear, StoredSlice]
    ) -> dict[TenantYear, KeyRanges]:
        """Of those slices that no run has loaded again since."""
        query = f"""
            SELECT tenant, fiscal_year, ranges FROM {self._schema}._dds_slices
            JOIN unnest(%(tenants)s::text[], %(years)s::integer[], %(times)s::timestamptz[])
                AS k (name, year, at) ON (coalesce(tenant, ''), loaded_at) = (name, at)
            WHERE source_id = %(source_id)s AND table_name = %(table)s
              AND fiscal_year IS NOT DISTINCT FROM year AND ranges IS NOT NULL"""
        tenants, years = [key.tenant or "" for key in slices], [key.year for key in slices]
        times = [stored.loaded_at for stored in slices.values()]
        rows = self._select(query, table=table, tenants=tenants, years=years, times=times)
        return {shared_key(tenant, year): KeyRanges.load(text) for tenant, year, text in rows}

    def write(
        self,
        entries: Iterable[Entry],
        unless: str = "false",
        spared: Mapping[str, str] | None = None,
    ) -> None:
        """All entries have the same fields. `unless` spares stored rows `s`, given `excluded`.

        `spared` holds such a condition for single fields. All is written in one statement and one
        order, so that two runs cannot deadlock.
        """
        rows = [
            {"table_name": table, "tenant": key.tenant, "fiscal_year": key.year, **values}
            for table, key, values in entries
        ]
        if not rows:
            return
        names = list(rows[0])
        changes = {name: f"excluded.{name}" for name in names[3:]}
        for name, condition in (spared or {}).items():
            changes[name] = f"CASE WHEN {condition} THEN s.{name} ELSE excluded.{name} END"
        query = f"""
            INSERT INTO {self._schema}._dds_slices AS s (source_id, {", ".join(names)})
            SELECT %(source_id)s, {", ".join(names)}
            FROM json_populate_recordset(NULL::{self._schema}._dds_slices, %(rows)s::json)
            ORDER BY table_name, tenant, fiscal_year
            ON CONFLICT ({SLICE_KEY}) DO UPDATE
            SET {", ".join(f"{name} = {value}" for name, value in changes.items())}
            WHERE ({unless}) IS NOT TRUE"""
        self._execute(query, rows=json.dumps(rows, default=str))

    def note_scan(self, entries: Iterable[Entry]) -> None:
        """What a later read has stored stays, and so does the count of a load since ours."""
        is_reloaded = "s.loaded_at IS DISTINCT FROM excluded.loaded_at"
        self.write(entries, _IS_READ_LATER, {"staged_rows": is_reloaded, "loaded_at": "true"})

    def doubt(self, slices: Iterable[tuple[str, TenantYear, datetime]]) -> None:
        """A read at that time did not find them as loaded. They are outdated until one does."""
        entries = (
            (t, key, {"source_fingerprint": None, "scanned_at": at}) for t, key, at in slices
        )
        self.write(entries, _IS_READ_LATER)

    def confirm(self, slices: Sequence[tuple[str, TenantYear, StoredSlice]], at: datetime) -> None:
        """They were found unchanged. One that an earlier read has replaced since is outdated."""
        seen = {"scanned_at": at, "refreshed_at": at, "error": None}
        is_replaced = "s.fingerprint IS DISTINCT FROM excluded.source_fingerprint"
        for start in range(0, len(slices), _ENTRIES_AT_ONCE):
            entries = (
                (table, key, seen | {"source_fingerprint": stored.fingerprint})
                for table, key, stored in slices[start : start + _ENTRIES_AT_ONCE]
            )
            spared = dict.fromkeys(("refreshed_at", "error"), is_replaced)
            spared |= dict.fromkeys(("scanned_at", "source_fingerprint"), _IS_READ_LATER)
            self.write(entries, "s.refreshed_at > excluded.refreshed_at", spared)

    def fail(self, results: Iterable[SliceResult], read_at: datetime) -> None:
        """Apart from slices that a later run has refreshed."""
        entries = (
            (s.table, s.key, {"error": storable(s.error), "held_loss": s.held_loss})
            for s in results
            if s.error
        )
        self.write(entries, unless=f"s.refreshed_at > '{read_at.isoformat()}'")

    def forget_slices(self, table: str) -> None:
        """Of every DatenquellenID, as TRUNCATE does."""
        self._forget("table_name = %(table)s", table=table)
        query = f"DELETE FROM {self._schema}._dds_writes WHERE staged_name = %(staged)s"
        self._execute(query, staged=staged_table_name(table))

    def _forget(self, condition: str, **values: Any) -> None:
        for table in ("_dds_damage", "_dds_slices"):
            self._execute(f"DELETE FROM {self._schema}.{table} WHERE {condition}", **values)

    # Damage

    def damaged(self, table: str) -> set[TenantYear]:
        query = f"""SELECT tenant, fiscal_year FROM {self._schema}._dds_damage
            WHERE source_id = %(source_id)s AND table_name = %(table)s"""
        return {shared_key(*key) for key in self._select(query, table=table)}

    def has_foreign_writes(self, table: str) -> bool:
        """Whether someone else has written to the table, and not all of that is mended."""
        query = f"""SELECT FROM {self._schema}._dds_writes WHERE staged_name = %(staged)s
            UNION ALL SELECT FROM {self._schema}._dds_damage
            WHERE source_id = %(source_id)s AND table_name = %(table)s LIMIT 1"""
        return bool(self._select(query, table=table, staged=staged_table_name(table)).rowcount)

    def clear_damage(self, table: str, keys: Sequence[TenantYear]) -> dict[TenantYear, str]:
        """Call it before the rows are deleted, so that later damage stays. Returns the causes."""
        query = f"""
            DELETE FROM {self._schema}._dds_damage d
            USING unnest(%(tenants)s::text[], %(years)s::integer[]) AS k (tenant, fiscal_year)
            WHERE source_id = %(source_id)s AND table_name = %(table)s
              AND (d.tenant, d.fiscal_year) IS NOT DISTINCT FROM (k.tenant, k.fiscal_year)
            RETURNING d.tenant, d.fiscal_year, cause"""
        tenants, years = map(list, zip(*keys, strict=True))
        rows = self._execute(query, table=table, tenants=tenants, years=years)
        return {shared_key(tenant, year): cause for tenant, year, cause in rows}

    # Progress

    def note_progress(self, run_id: int | None, step: str, done: int, total: int | None) -> None:
        self.clear_progress()
        query = f"""INSERT INTO {self._schema}._dds_progress VALUES
            (pg_backend_pid(), %(gateway)s, %(run)s, %(step)s, %(done)s, %(total)s, now())"""
        self._execute(query, run=run_id, step=step, done=done, total=total)

    def clear_progress(self) -> None:
        """Also that of runs which were killed."""
        self._execute(f"""DELETE FROM {self._schema}._dds_progress
            WHERE pid = pg_backend_pid() OR pid NOT IN (SELECT pid FROM pg_stat_activity)""")


class ReadOnlyState(StagingState):
    """The state as a dry run sees it. Writes are dropped, and a missing schema reads as empty."""

    def __init__(self, target: Connection, schema: str, source_id: int, gateway: str) -> None:
        super().__init__(target, schema, source_id, gateway)
        self._exists = stored_format(target, schema) > 0

    def _execute(self, query: str, **values: Any) -> None:
        pass

    def _select(self, query: str, **values: Any) -> Any:
        return super()._select(query, **values) if self._exists else ()

    def claim_table(self, table: Table, source: str) -> None:
        owner = self.tables(table.name).get(table.name)
        if owner and owner.gateway != self.gateway and owner.source != source:
            raise self._taken_by(owner)
