"""Compares one table: by slice, then by bucket, and only then by row."""

from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import TypeVar

from dds_pipelines.core.errors import BadData
from dds_pipelines.core.waiting import in_background
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.differences import row_differences, slice_fields
from dds_pipelines.gateways.refresh.comparison import Comparison
from dds_pipelines.gateways.refresh.table_sync import TableSync
from dds_pipelines.gateways.sources.model import Found
from dds_pipelines.gateways.staging.drift import staged_columns
from dds_pipelines.gateways.staging.names import (
    FISCAL_YEAR,
    SOURCE_ID,
    TENANT,
    literal,
    one_of,
    quote,
)
from dds_pipelines.gateways.staging.rows import own_columns
from dds_pipelines.gateways.verify.columns import Columns
from dds_pipelines.gateways.verify.digests import Content, HashedRows, differing_buckets
from dds_pipelines.gateways.verify.findings import Verification, VerifiedSlice
from dds_pipelines.gateways.verify.postgres_source import PostgresTable

T = TypeVar("T")

_SOURCE_ROWS = "pg_temp._dds_source_rows"
_EMPTY = Content()


class TableVerifier:
    """One table's comparison, within one snapshot of staging that is rolled back at the end."""

    def __init__(
        self,
        comparison: Comparison,
        sync: TableSync,
        findings: Verification,
        check_cancelled: Callable[[], None],
    ) -> None:
        self._source, self._selection = comparison.source, comparison.selection
        self._target, self._schema = comparison.state.target, comparison.gateway.schema
        self._sync, self._spill, self._findings = sync, sync.spill, findings
        self._check_cancelled = check_cancelled
        stored = comparison.state.tables(sync.table.name).get(sync.table.name)
        # A column that only rows bring may be staged although no row that is read now has it.
        self._earlier = (
            [c for c in stored.columns if c not in stored.vanished_columns] if stored else []
        )
        self._unreadable: set[str | None] = set()

    def verify(self) -> None:
        target, name = self._target, self._sync.table.name
        exists = bool(staged_columns(target, self._schema, name))
        with target.transaction(force_rollback=True):
            target.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            if exists:
                # Before the snapshot, to which a table that is rewritten later would look empty.
                target.execute(f"LOCK TABLE {self._sync.staging.name} IN ACCESS SHARE MODE")
            self._staged_types = {
                column: found.sql_type
                for column, found in staged_columns(target, self._schema, name).items()
            }
            self._compare()

    def _compare(self) -> None:
        spill, columns = self._spill, self._columns()
        spill.memory, spill.staged_types = {}, columns.types
        server = PostgresTable.of(self._source, spill)
        spill.wants_digest = server is not None
        with self._meanwhile(lambda: self._staged(columns).contents(columns.summed)) as counting:
            found = self._scan()
            if not server:
                self._extract(found)
        staged = counting.result()
        if server:
            source = {k: Content(f.rows or 0, f.sums, f.digest or 0) for k, f in found.items()}
        else:
            if (late := self._columns()).types != columns.types:
                columns, staged = late, self._staged(late).contents(late.summed)
            source = self._loaded(columns, found.keys() - spill.errors.keys()).contents(
                columns.summed
            )
            self._check_reading(found, source)
        keys = sorted(filter(self._is_compared, {*source, *staged}), key=lambda key: key.order)
        name = self._sync.table.name
        slices = [
            VerifiedSlice(name, k, source.get(k, _EMPTY), staged.get(k, _EMPTY)) for k in keys
        ]
        if differing := [one.key for one in slices if not one.source.matches(one.staged)]:
            self._name_differences(columns, differing, server)
        self._findings.slices += slices

    def _name_differences(
        self, columns: Columns, keys: list[TenantYear], server: PostgresTable | None
    ) -> None:
        condition = self._sync.staging.holds(keys)
        staged = replace(self._staged(columns), condition=condition)
        source = self._rows(columns, _SOURCE_ROWS, condition)
        with self._meanwhile(staged.buckets) as counting:
            parts = server.buckets(keys) if server else [source.buckets()]
        buckets = differing_buckets(parts, counting.result())
        suspects = f"""CREATE TEMP TABLE _dds_staged_rows AS
            SELECT * FROM {staged.relation} WHERE {staged.within(buckets)}"""
        with self._meanwhile(lambda: self._target.execute(suspects)) as copying:
            if server:
                server.read(keys, buckets)
        copying.result()
        if server:
            self._loaded(columns, keys)
        sides = f"{_SOURCE_ROWS} WHERE {source.within(buckets)}", "pg_temp._dds_staged_rows"
        for difference in row_differences(self._target, columns.table, *sides, list(columns.types)):
            self._check_cancelled()
            self._findings.add(difference)

    # The source

    def _scan(self) -> dict[TenantYear, Found]:
        table, selection = self._sync.table, self._selection
        found = self._source.scan(table, selection, self._spill)
        for (tenant, _), entry in found.items():
            if entry.error and (not table.by_tenant or selection.has_tenant(tenant)):
                self._unreadable.add(tenant)
                place = table.name + (f", tenant {tenant}" if tenant else "")
                self._findings.report.error(place, entry.error)
        return {key: entry for key, entry in found.items() if self._is_compared(key)}

    def _extract(self, found: Mapping[TenantYear, Found]) -> None:
        table, errors = self._sync.table, self._spill.errors
        self._source.extract(table, found.keys(), self._spill)
        for key in sorted(errors.keys() & found.keys(), key=lambda key: key.order):
            self._findings.report.error(f"{table.name}, {key}", errors[key])

    def _check_reading(
        self, found: Mapping[TenantYear, Found], read: Mapping[TenantYear, Content]
    ) -> None:
        """The source's own totals show a fault in our reading, which staging would share."""
        for key, entry in found.items():
            content = read.get(key, _EMPTY)
            is_whole = entry.rows in (None, content.rows) and all(
                content.sums.get(name, total) == total for name, total in entry.sums.items()
            )
            if self._is_compared(key) and not is_whole:
                error = BadData(
                    "The rows that were read do not add up to the source's own count and sums. "
                    "If they changed meanwhile, verify at a quieter time."
                )
                self._spill.fail(key, error)
                self._findings.report.error(f"{self._sync.table.name}, {key}", error)

    def _is_compared(self, key: TenantYear) -> bool:
        is_readable = key.tenant not in self._unreadable and key not in self._spill.errors
        return is_readable and self._sync.is_chosen(key, self._selection)

    def _loaded(self, columns: Columns, keys: Collection[TenantYear]) -> HashedRows:
        """Copy the spilled rows into a temporary table, by the very way that a load takes."""
        types = own_columns(columns.table) | columns.by_staged_name
        listed = ", ".join(f"{quote(name)} {kind}" for name, kind in types.items())
        self._target.execute(f"CREATE TEMP TABLE {_SOURCE_ROWS} ({listed})")
        table = copy(self._sync.staging)
        table.name = _SOURCE_ROWS
        for rows, chunks in self._spill.chunks(keys).items():
            table.copy(self._target, rows, chunks, lambda _: self._check_cancelled(), types)
        return self._rows(columns, _SOURCE_ROWS, "true")

    # Staging

    def _columns(self) -> Columns:
        table = replace(self._sync.table, columns=list(self._spill.columns.values()))
        return Columns(table, self._staged_types, self._earlier)

    def _staged(self, columns: Columns) -> HashedRows:
        table, selection = columns.table, self._selection
        source = f"FROM {self._sync.staging.name}" if self._staged_types else "WHERE false"
        conditions = [f"{quote(SOURCE_ID)} = {self._spill.source_id}"]
        if table.by_tenant and selection.tenants is not None:
            conditions.append(one_of(TENANT, selection.tenants, literal))
        if table.by_year and (bounds := selection.year_bounds):
            conditions.append(f"{FISCAL_YEAR} BETWEEN {bounds[0]} AND {bounds[1]}")
        relation = f"(SELECT {columns.staged_fields} {source}) AS staged"
        rows = self._rows(columns, relation, " AND ".join(conditions))
        return replace(rows, types=columns.staged_types)

    def _rows(self, columns: Columns, relation: str, condition: str) -> HashedRows:
        values = list(map(quote, columns.by_staged_name))
        place = slice_fields(columns.table)
        return HashedRows(
            self._target.execute, relation, condition, place, values, [*columns.types.values()]
        )

    @contextmanager
    def _meanwhile(self, query: Callable[[], T]) -> Iterator[Future[T]]:
        """Have the target work while the block waits for the source."""
        answer = in_background(query)
        try:
            yield answer
        except BaseException:
            while not wait([answer], 0.05).done:
                self._target.cancel_safe()
            raise
