"""Makes a `Connector` the source that the engine works with."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby

import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData, Cancelled, DdsError, describe, suggest
from dds_pipelines.core.gathering import gathered
from dds_pipelines.gateways.config.privacy import tenant_columns
from dds_pipelines.gateways.config.selection import Selection, TenantYear
from dds_pipelines.gateways.connector import IN_ROWS, Connector, Piece, Rows
from dds_pipelines.gateways.refresh.routing import spill_batch
from dds_pipelines.gateways.refresh.spill_file import TableSpill
from dds_pipelines.gateways.sources.base import Source
from dds_pipelines.gateways.sources.model import (
    Found,
    SqlColumn,
    Table,
    TableUnfit,
    Tenant,
    is_exact_number,
)
from dds_pipelines.gateways.sources.placement import Placement, known_key, named
from dds_pipelines.gateways.sources.threads import side_by_side
from dds_pipelines.gateways.staging.names import FISCAL_YEAR, TENANT, digest
from dds_pipelines.storage.widening import is_float, widest
from dds_pipelines.tabular.arrays import prefer_jemalloc
from dds_pipelines.tabular.columns import Column

_ENOUGH_ROWS, _ENOUGH_BYTES = 5000, 2**20


class ConnectorSource(Source):
    """Adapts a `Connector` to the engine's `Source` interface."""

    def __init__(self, connector: Connector, threads: int = 1) -> None:
        """With several `threads` it reads slices side by side."""
        prefer_jemalloc()
        self._connector, self._context, self._threads = connector, connector.context, threads
        self._placements: dict[str, Placement] = {}
        self._spilling = threading.Lock()
        self._pieces: dict[str, dict[TenantYear, list[Piece]]] = {}
        self._in_rows: set[str] = set()
        # By table, once it is scanned: what kept its rows from telling their tenants.
        self._scanned: dict[str, DdsError | None] = {}

    def tables(self) -> Sequence[Table]:
        return self._tables

    @cached_property
    def _tables(self) -> Sequence[Table]:
        with _in_words():
            found = {table.name: _described(table) for table in self._connector.tables()}
        for table in sorted(found.values(), key=lambda table: len(table.parents)):
            parent = self._placements.get(table.parents[0]) if table.parents else None
            placement = Placement(self._connector, table, parent, lambda: self._listed)
            try:
                placement.check_join()
            except TableUnfit as error:
                placement.table = replace(table, error=error)
            self._placements[table.name] = placement
        return [self._placements[name].table for name in found]

    @cached_property
    def _listed(self) -> Sequence[Tenant]:
        with _in_words():
            return self._connector.tenants()

    def named_tenants(self) -> Sequence[Tenant]:
        return self._listed

    def tenants(self) -> Sequence[Tenant]:
        listed = {tenant.key for tenant in self._listed}
        # Before a run, a list without any tenants is understood to leave them to the rows.
        for table in self._tables if listed or self._scanned else ():
            if tenant_columns(self._context.spec, table):
                self._learn_tenants(table)
        return [*self._listed, *map(Tenant, sorted(self._in_rows - listed))]

    def _learn_tenants(self, table: Table) -> None:
        """Those of a table that the run leaves out, or cannot read, have not vanished."""
        if error := table.error or self._scanned.get(table.name):
            raise error
        if table.name in self._scanned:
            return
        with _in_words():
            for piece in self._connector.pieces(table, self._listed):
                for rows in self._connector.read(table, piece) if piece.tenant is IN_ROWS else ():
                    self._context.check_cancelled()
                    tenants, _ = self._placements[table.name].place(piece, rows, named(rows))
                    self._in_rows.update(tenants.drop_null().unique().to_pylist())
        self._scanned[table.name] = None

    def close(self) -> None:
        self._connector.close()

    def scan(
        self, table: Table, selection: Selection, spill: TableSpill
    ) -> dict[TenantYear, Found]:
        self._scanned[table.name] = None
        try:
            with _in_words():
                return self._scan(table, selection, spill)
        except DdsError as error:
            self._scanned[table.name] = error
            raise

    def _scan(
        self, table: Table, selection: Selection, spill: TableSpill
    ) -> dict[TenantYear, Found]:
        chosen = [t for t in self._listed if not table.by_tenant or selection.has_tenant(t.key)]
        pieces = list(self._connector.pieces(table, chosen))
        by_slice = self._pieces[table.name] = defaultdict(list)
        if any(IN_ROWS in (piece.tenant, piece.year) for piece in pieces):
            return self._scan_by_reading(table, pieces, selection, spill)
        for piece in pieces:
            by_slice[known_key(table, piece)].append(piece)
        found = {}
        for key, group in by_slice.items():
            # It may hide any of the tenant's years, so a failure must be known beforehand.
            is_undated = table.by_year and key.year is None and selection.has_tenant(key.tenant)
            error = self._read_all(table, group, spill) if is_undated else None
            found[key] = Found(_total_rows(group), fingerprint=_fingerprint(group), error=error)
        return found

    def extract(self, table: Table, keys: Collection[TenantYear], spill: TableSpill) -> None:
        # Pieces that hold several slices may have been read by the scan.
        by_slice = self._pieces[table.name]
        unread = (k for k in keys if k not in spill.slices and k not in spill.errors)
        groups = {id(by_slice[k]): by_slice[k] for k in sorted(unread, key=lambda key: key.order)}
        errors = dict(zip(groups, self._read_each(table, groups.values(), spill), strict=True))
        for key, pieces in by_slice.items():
            if error := errors.get(id(pieces)):
                spill.fail(key, error)

    def _scan_by_reading(
        self, table: Table, pieces: list[Piece], selection: Selection, spill: TableSpill
    ) -> dict[TenantYear, Found]:
        """Only the rows tell the slices, so they are remembered while the pieces stay the same."""
        per_tenant = table.by_tenant and all(piece.tenant is not IN_ROWS for piece in pieces)
        groups: defaultdict[str | None, list[Piece]] = defaultdict(list)
        for piece in pieces:
            groups[known_key(table, piece).tenant if per_tenant else None].append(piece)
        chosen = {t: g for t, g in groups.items() if not per_tenant or selection.has_tenant(t)}
        placement = self._placements[table.name]
        evidence = {t: _fingerprint(placement.evidence(group)) for t, group in chosen.items()}
        unread = {
            tenant: group
            for tenant, group in chosen.items()
            if not evidence[tenant] or spill.memory.get(tenant or "", [None])[0] != evidence[tenant]
        }
        before = set(spill.slices)
        errors = dict(zip(unread, self._read_each(table, unread.values(), spill), strict=True))
        read = defaultdict(list)
        for key, spilled in spill.slices.items():
            if key not in before:
                listed = [*key, spilled.rows, spill.content_hash(key)]
                read[key.tenant if per_tenant else None].append(listed)
        found = {}
        for tenant, group in chosen.items():
            if error := errors.get(tenant):
                if not per_tenant:
                    raise error
                found[TenantYear(tenant, None)] = Found(error=error)
                continue
            if tenant in unread:
                spill.memory[tenant or ""] = [evidence[tenant], read[tenant]]
            for *place, rows, content in spill.memory[tenant or ""][1]:
                found[TenantYear(*place)] = Found(rows, fingerprint=content)
                self._pieces[table.name][TenantYear(*place)] = group
        self._in_rows |= {key.tenant for key in found if key.tenant}
        return found

    def _read_each(
        self, table: Table, groups: Iterable[list[Piece]], spill: TableSpill
    ) -> list[DdsError | None]:
        """Each group holds slices of its own, so the order of their rows does not vary."""
        return side_by_side(
            lambda group: self._read_all(table, group, spill), groups, self._threads
        )

    def _read_all(self, table: Table, pieces: list[Piece], spill: TableSpill) -> DdsError | None:
        try:
            with _in_words():
                batches = chain.from_iterable(self._read(table, piece, spill) for piece in pieces)
                for batch in _gathered(batches):
                    values = batch.select(range(2, batch.num_columns))
                    with self._spilling:
                        spill_batch(spill, values, batch[0], batch[1], _summed(table, spill))
                    del batch, values  # A large row must be gone before the next is read.
        except Cancelled:
            raise
        except DdsError as error:
            return error
        return None

    def _read(self, table: Table, piece: Piece, spill: TableSpill) -> Iterator[pa.RecordBatch]:
        """Its rows, after a column of their tenants and one of their years."""
        count, expected = 0, piece.rows
        for rows in self._connector.read(table, piece):
            self._context.check_cancelled()
            count += rows.data.num_rows
            expected = expected if rows.expected_rows is None else rows.expected_rows
            with self._spilling:
                batch = _noted(table, rows, spill)
            if batch.num_rows:
                tenants, years = self._placements[table.name].place(piece, rows, batch)
                yield batch.add_column(0, "", years).add_column(0, "", tenants)
            del rows, batch
        if expected not in (None, count):
            raise BadData(f"The source announced {expected:,} rows, but delivered {count:,}.")


@contextmanager
def _in_words() -> Iterator[None]:
    """A connector may be anyone's code."""
    try:
        yield
    except DdsError:
        raise
    except Exception as error:
        raise BadData(f"The connector failed: {describe(error)}") from error


def _described(table: Table) -> Table:
    """The connector's table, with the types and the key that the gateway's file decides."""
    columns, declared = [_exact(table, column) for column in table.columns], table.spec.key
    key = list(table.key if declared is None else declared)
    names = [*(column.name for column in columns), TENANT, *[FISCAL_YEAR] * table.by_year]
    if columns and not table.error and (absent := [n for n in key if n not in names]):
        remedy = suggest(absent[0], names)
        error = TableUnfit(f'{table.name} has no column "{absent[0]}" for its `key`. {remedy}')
        error.shows_data = True  # the names may be the first row of a file that has no header
        return replace(table, columns=columns, error=error)
    key = [name for name in key if name != TENANT]
    return replace(table, columns=columns, key=key and key + [TENANT] * table.by_tenant)


def _summed(table: Table, spill: TableSpill) -> list[str]:
    """Also the integers that the rows brought, since later rows may turn them into decimals."""
    columns = list(spill.columns.values())
    late = [c.name for c in columns[len(table.columns) :] if is_exact_number(c.sql_type)]
    return [*replace(table, columns=columns).summed, *late]


def _gathered(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Spilling has a fixed cost for each batch, which small pages and files would multiply."""
    for _, alike in groupby(batches, lambda batch: batch.schema):
        yield from map(_joined, gathered(alike, _measured, _ENOUGH_ROWS, _ENOUGH_BYTES))


def _measured(batch: pa.RecordBatch) -> tuple[int, int]:
    return len(batch), batch.get_total_buffer_size()


def _joined(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return pa.concat_batches(batches) if len(batches) > 1 else batches[0]


def _noted(table: Table, rows: Rows, spill: TableSpill) -> pa.RecordBatch:
    """The batch under its columns' names, once the spill file knows those columns."""
    for given, values in zip(rows.columns, rows.data.columns, strict=True):
        column = _exact(table, given)
        known = spill.columns.setdefault(column.name, column)
        if known.sql_type != column.sql_type:
            wide = widest(known.sql_type, column.sql_type)
            # Any value can be written as text.
            if known.sql_type == "text" or _fits_float(known.sql_type, column.sql_type, values):
                continue
            lacks_sums = wide == "numeric" != known.sql_type and known in table.columns
            if wide is None or lacks_sums:
                raise BadData(
                    f'The column "{column.name}" of {table.name} is {known.sql_type} in one place '
                    f"and {column.sql_type} in another. Declare its type."
                )
            spill.columns[column.name] = SqlColumn(column.name, wide)
    return named(rows)


def _fits_float(known: str, other: str, values: pa.Array) -> bool:
    if (known, other) != ("double precision", "bigint"):
        return False
    return all(
        abs(end or 0) <= 2**53 for end in pc.min_max(values.cast(pa.int64())).as_py().values()
    )


def _exact(table: Table, column: Column | SqlColumn) -> Column | SqlColumn:
    is_money = is_float(column.sql_type) and column.name in table.spec.exact
    return Column(column.name, "decimal") if is_money else column


def _total_rows(pieces: list[Piece]) -> int | None:
    counts = [piece.rows for piece in pieces if piece.rows is not None]
    return sum(counts) if len(counts) == len(pieces) else None


def _fingerprint(pieces: list[Piece]) -> str | None:
    if any(piece.fingerprint is None for piece in pieces):
        return None
    return digest(*((piece.tenant, piece.year, piece.fingerprint) for piece in pieces))
