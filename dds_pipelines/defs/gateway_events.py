"""What Dagster shows of a gateway's slices: counts and states, which every login may read."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import dagster as dg

from dds_pipelines.core.errors import DdsError, UsageError
from dds_pipelines.core.wording import counted
from dds_pipelines.defs.data_versions import data_version
from dds_pipelines.defs.gateway_assets import CHECK, Partitions, add_partitions, asset_key
from dds_pipelines.gateways import (
    Gateway,
    InventorySlice,
    RefreshRequest,
    SliceResult,
    TenantYear,
    inventory_of,
    staged_table_name,
)
from dds_pipelines.orchestration.bulk_events import Event
from dds_pipelines.orchestration.checks import EventLog, with_summary
from dds_pipelines.runs.model import Run, State
from dds_pipelines.storage.connections import column_types

_ERRORS = {
    "failed": "Its last refresh failed, and it keeps its old rows.",
    "damaged": "Its staged rows were changed by someone else. The next refresh mends them.",
}
_WARNINGS = {
    "outdated": "The source has changed since its last refresh.",
    "vanished": "The source no longer has its tenant or table. Its rows are kept.",
}


class Slices:
    """Makes the events of one gateway's slices."""

    def __init__(self, gateway: Gateway) -> None:
        self.gateway = gateway
        self._tables = {table.name: table for table in gateway.known_tables()}
        self._keys = {name: asset_key(gateway, name) for name in self._tables}
        self._partitions = {
            name: Partitions(gateway, table.by_tenant, table.by_year)
            for name, table in self._tables.items()
        }

    def of_run(
        self, instance: dg.DagsterInstance, run: Run, results: Sequence[SliceResult]
    ) -> Iterator[Event]:
        """A check result for each slice, and a materialization unless it failed."""
        results = [result for result in results if result.table in self._tables]
        shapes = {name: (t.by_tenant, t.by_year) for name, t in self._tables.items()}
        add_partitions(instance, self.gateway, ((r.key, *shapes[r.table]) for r in results))
        # Dagster takes a table's columns and size from its latest materialization.
        last = {r.table: r for r in results if r.outcome in ("loaded", "unchanged")}
        described = self._describe(last)
        for result in results:
            details = {"outcome": result.outcome, "run": run.id, **(result.changes or {})}
            if result.outcome in ("loaded", "unchanged"):
                whole = described.get(result.table, {}) if last[result.table] is result else {}
                yield from self._refreshed(result.table, result.key, result.rows, details, whole)
            else:
                reason = f"{_ERRORS['failed']} See `dds runs show {run.id}`."
                yield self._check(result.table, result.key, details | {"rows": result.rows}, reason)
        for pair, staged in self._unread(run, results).items():
            if staged is None:
                yield from self._refreshed(
                    *pair, 0, {"outcome": "empty", "run": run.id}, described.get(pair[0], {})
                )
            elif staged.check == "vanished":
                yield self._verdict(staged)

    def vanished(self, run: Run, results: Sequence[SliceResult]) -> list[InventorySlice]:
        """The picked slices that were not refreshed because their tenant or table is gone."""
        return [s for s in self._unread(run, results).values() if s and s.check == "vanished"]

    def of_verification(
        self,
        run: Run,
        slices: Sequence[InventorySlice],
        differences: Counter[tuple[str, TenantYear]],
        *,
        with_summaries: bool,
    ) -> Iterator[Event]:
        """A check result for each of the verified slices, and perhaps one for each table."""

        def result(entry: InventorySlice) -> dg.AssetCheckEvaluation:
            count = differences[entry.table, entry.key]
            if entry.check == "vanished" or (is_error(entry) and not count):
                return self._verdict(entry)
            details = {"outcome": "differs" if count else "equal", "rows": entry.staged_rows}
            reason = f"It differs from the source in {counted(count, 'row')}. See run {run.id}."
            details |= {"differences": count, "run": run.id}
            return self._check(entry.table, entry.key, details, reason if count else None)

        for table in sorted({entry.table for entry in slices}):
            results = [result(entry) for entry in slices if entry.table == table]
            yield from with_summary(results) if with_summaries else results

    def purged(
        self, instance: dg.DagsterInstance, tenants: Collection[str | None]
    ) -> Iterator[Event]:
        """An empty materialization for each slice that Dagster knows of these tenants.

        A purge is no run, and later steps would otherwise keep the tenant's rows.
        """
        emptied: list[tuple[str, TenantYear]] = []
        for name in (name for name, table in self._tables.items() if table.by_tenant):
            for key in sorted(instance.get_materialized_partitions(self._keys[name])):
                # Dagster keeps the keys from before a table was split in another way.
                with suppress(UsageError):
                    if (place := self._partitions[name].place(key)).tenant in tenants:
                        emptied.append((name, place))
        described = self._describe({name for name, _ in emptied})
        for name, place in emptied:
            yield from self._refreshed(
                name, place, 0, {"outcome": "purged"}, described.get(name, {})
            )

    def corrections(self, log: EventLog, has_errors: bool) -> Iterator[Event]:
        """Results for the slices on which Dagster and the inventory disagree.

        Inventories, purges and cancelled runs change one of the two without the other.
        """
        checks = {dg.AssetCheckKey(self._keys[name], CHECK): t for name, t in self._tables.items()}
        whole = {check for check, table in checks.items() if not (table.by_tenant or table.by_year)}
        shown = log.unpassed(checks.keys() - whole, whole)
        if not (shown or has_errors):
            return
        inventory = [s for s in inventory_of(self.gateway, "table") if s.table in self._tables]
        for entry in inventory:
            partition = self._partition(entry.table, entry.key)
            state = shown.pop((self._keys[entry.table], partition), "passed")
            is_hidden = is_error(entry) and state in ("passed", "unanswered")
            if is_hidden or (entry.check == "passed" and state in ("failed", "unanswered")):
                yield self._verdict(entry)
        # What is left has no rows on either side, as far as the table could be compared.
        failed = {s.table for s in inventory if s.check == "failed"}
        compared = {s.table for s in inventory} - failed
        tables = {self._keys[table]: table for table in compared}
        for (key, partition), state in shown.items():
            if key in tables and state != "under way":
                yield dg.AssetCheckEvaluation(key, CHECK, True, {"rows": 0}, partition=partition)

    def _describe(self, tables: Collection[str]) -> dict[str, dict[str, Any]]:
        """The columns and the number of rows that each of these tables has in staging now."""
        if not tables:
            return {}
        rows: Counter[str] = Counter()
        try:
            for entry in inventory_of(self.gateway, "table"):
                rows[entry.table] += entry.staged_rows or 0
            with self.gateway.connect() as target:
                schema = self.gateway.schema
                types = {t: column_types(target, schema, staged_table_name(t)) for t in tables}
        except DdsError:
            return {}
        return {
            table: {
                "dagster/column_schema": dg.TableSchema.from_name_type_dict(types[table]),
                "dagster/row_count": rows[table],
            }
            for table in tables
        }

    def _unread(
        self, run: Run, results: Sequence[SliceResult]
    ) -> dict[tuple[str, TenantYear], InventorySlice | None]:
        """The picked slices that the source lacks, each with what is staged of it.

        Dagster expects an answer for each.
        """
        request = RefreshRequest.of(run)
        if request.verify:
            return {}
        selection = self.gateway.selection(request.select, request.only)
        answered = {(result.table, result.key) for result in results}
        read = {(r.table, r.key.tenant) for r in results if r.outcome != "failed"}
        open_pairs = {
            (table.name, key): None
            for table in (self._tables[name] for name in request.tables if name in self._tables)
            for key in self._partitions[table.name].places(request.only or ())
            if (table.name, key) not in answered
            and (run.state is State.SUCCESS or (table.name, key.tenant) in read)
            and selection.has_dataset(table.dataset)
            and selection.has(key, table.by_tenant, table.by_year)
        }
        inventory = inventory_of(self.gateway, "table") if open_pairs else []
        staged = {(s.table, s.key): s for s in inventory}
        return {pair: staged.get(pair) for pair in open_pairs}

    def _refreshed(
        self,
        table: str,
        place: TenantYear,
        rows: int,
        details: dict[str, Any],
        whole: dict[str, Any],
    ) -> Iterator[Event]:
        partition = self._partition(table, place)
        count = "dagster/partition_row_count" if partition else "dagster/row_count"
        metadata = details | whole | {count: rows}
        # A forced run loads a slice although no row of it has changed.
        counts = [details[kind] for kind in ("added", "changed", "removed") if kind in details]
        is_written = details["outcome"] in ("loaded", "purged")
        tags = data_version(is_written and (any(counts) or not counts))
        yield dg.AssetMaterialization(self._keys[table], None, metadata, partition, tags)
        yield self._check(table, place, details | {"rows": rows})

    def _verdict(self, entry: InventorySlice) -> dg.AssetCheckEvaluation:
        details = {"outcome": entry.check, "rows": entry.staged_rows}
        reason = None if entry.check == "passed" else (_ERRORS | _WARNINGS)[entry.check]
        return self._check(entry.table, entry.key, details, reason)

    def _check(
        self, table: str, place: TenantYear, details: dict[str, Any], reason: str | None = None
    ) -> dg.AssetCheckEvaluation:
        return dg.AssetCheckEvaluation(
            self._keys[table],
            CHECK,
            passed=reason is None,
            severity=dg.AssetCheckSeverity("WARN" if details["outcome"] in _WARNINGS else "ERROR"),
            description=reason,
            metadata=details,
            partition=self._partition(table, place),
        )

    def _partition(self, table: str, place: TenantYear) -> str | None:
        return self._partitions[table].key(place)


def is_error(entry: InventorySlice) -> bool:
    """Whether the slice fails its check with an error, rather than a warning."""
    return entry.check in _ERRORS
