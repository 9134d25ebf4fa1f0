"""Makes a `Connector` the source that the engine works with."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import groupby

import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData, Cancelled, DdsError, describe, suggest
from dds_pipelines.gateways.config.selection import Selection, TenantYear
from dds_pipelines.gateways.connector import IN_ROWS, Connector, InRows, Piece, Rows
from dds_pipelines.gateways.refresh.routing import implausible_year, spill_batch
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
from dds_pipelines.gateways.staging.names import digest
from dds_pipelines.gateways.staging.widening import is_float, widest
from dds_pipelines.tabular.arrays import keep, matches
from dds_pipelines.tabular.cells import as_text
from dds_pipelines.tabular.columns import Column

_ENOUGH_ROWS, _ENOUGH_BYTES = 5000, 2**20
_LEADING_YEAR, _WRITTEN_DATE = r"^(?P<n>[1-9]\d{3})", r"^\d{4}[-/.]\d\d?[-/.]\d"
_DOTTED = r"^(\d\d?)\.(\d\d?)\.(\d{4})"


class ConnectorSource(Source):
    """Adapts a `Connector` to the engine's `Source` interface."""

    def __init__(self, connector: Connector) -> None:
        self._connector, self._context = connector, connector.context
        self._pieces: dict[str, dict[TenantYear, list[Piece]]] = {}
        self._in_rows: set[str] = set()
        # By table, once it is surveyed: what kept its rows from telling their tenants.
        self._surveyed: dict[str, DdsError | None] = {}

    def tables(self) -> Sequence[Table]:
        return self._tables

    @cached_property
    def _tables(self) -> Sequence[Table]:
        with _in_words():
            return [
                replace(table, columns=[_exact(table, column) for column in table.columns])
                for table in self._connector.tables()
            ]

    @cached_property
    def _listed(self) -> Sequence[Tenant]:
        with _in_words():
            return self._connector.tenants()

    def named_tenants(self) -> Sequence[Tenant]:
        return self._listed

    def tenants(self) -> Sequence[Tenant]:
        listed = {tenant.key for tenant in self._listed}
        # Before a run, a list without any tenants is understood to leave them to the rows.
        for table in self._tables if listed or self._surveyed else ():
            if table.by_tenant and self._tenant_column(table):
                self._learn_tenants(table)
        return [*self._listed, *map(Tenant, sorted(self._in_rows - listed))]

    def _learn_tenants(self, table: Table) -> None:
        """Those of a table that the run leaves out, or cannot read, have not vanished."""
        if error := table.error or self._surveyed.get(table.name):
            raise error
        if table.name in self._surveyed:
            return
        with _in_words():
            for piece in self._connector.pieces(table, self._listed):
                for rows in self._connector.read(table, piece) if piece.tenant is IN_ROWS else ():
                    self._context.check_cancelled()
                    tenants = self._tenants_of(table, piece, _named(rows))
                    self._in_rows.update(tenants.drop_null().unique().to_pylist())
        self._surveyed[table.name] = None

    def _tenant_column(self, table: Table) -> str | None:
        return table.spec.tenant_column or self._context.spec.tenants.column

    def close(self) -> None:
        self._connector.close()

    def survey(
        self, table: Table, selection: Selection, spill: TableSpill
    ) -> dict[TenantYear, Found]:
        self._surveyed[table.name] = None
        try:
            with _in_words():
                return self._survey(table, selection, spill)
        except DdsError as error:
            self._surveyed[table.name] = error
            raise

    def _survey(
        self, table: Table, selection: Selection, spill: TableSpill
    ) -> dict[TenantYear, Found]:
        chosen = [t for t in self._listed if not table.by_tenant or selection.has_tenant(t.key)]
        pieces = list(self._connector.pieces(table, chosen))
        by_slice = self._pieces[table.name] = defaultdict(list)
        if any(IN_ROWS in (piece.tenant, piece.year) for piece in pieces):
            return self._survey_by_reading(table, pieces, selection, spill)
        for piece in pieces:
            by_slice[_known_key(table, piece)].append(piece)
        found = {}
        for key, group in by_slice.items():
            # It may hide any of the tenant's years, so a failure must be known beforehand.
            is_undated = table.by_year and key.year is None and selection.has_tenant(key.tenant)
            error = self._read_all(table, group, spill) if is_undated else None
            found[key] = Found(_total_rows(group), fingerprint=_fingerprint(group), error=error)
        return found

    def extract(self, table: Table, keys: Collection[TenantYear], spill: TableSpill) -> None:
        # Pieces that hold several slices may have been read by the survey.
        for key in sorted(keys, key=lambda key: key.order):
            if key in spill.slices or key in spill.errors:
                continue
            pieces = self._pieces[table.name][key]
            if error := self._read_all(table, pieces, spill):
                for other, same in self._pieces[table.name].items():
                    if same is pieces:
                        spill.fail(other, error)

    def _survey_by_reading(
        self, table: Table, pieces: list[Piece], selection: Selection, spill: TableSpill
    ) -> dict[TenantYear, Found]:
        """Only the rows tell the slices, so they are remembered while the pieces stay the same."""
        per_tenant = table.by_tenant and all(piece.tenant is not IN_ROWS for piece in pieces)
        groups: defaultdict[str | None, list[Piece]] = defaultdict(list)
        for piece in pieces:
            groups[_known_key(table, piece).tenant if per_tenant else None].append(piece)
        found = {}
        for tenant, group in groups.items():
            if per_tenant and not selection.has_tenant(tenant):
                continue
            evidence, remembered = _fingerprint(group), spill.memory.get(tenant or "")
            if evidence is None or remembered is None or remembered[0] != evidence:
                before = set(spill.slices)
                if error := self._read_all(table, group, spill):
                    if not per_tenant:
                        raise error
                    found[TenantYear(tenant, None)] = Found(error=error)
                    continue
                read = [(key, s) for key, s in spill.slices.items() if key not in before]
                listing = [[*key, s.rows, spill.content_hash(key)] for key, s in read]
                remembered = spill.memory[tenant or ""] = [evidence, listing]
            for *key, rows, content in remembered[1]:
                found[TenantYear(*key)] = Found(rows, fingerprint=content)
                self._pieces[table.name][TenantYear(*key)] = group
        self._in_rows |= {key.tenant for key in found if key.tenant}
        return found

    def _read_all(self, table: Table, pieces: list[Piece], spill: TableSpill) -> DdsError | None:
        try:
            with _in_words():
                batches = (batch for piece in pieces for batch in self._read(table, piece, spill))
                for batch in _gathered(batches):
                    values = batch.select(range(2, batch.num_columns))
                    spill_batch(spill, values, batch[0], batch[1], _summed(table, spill))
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
            batch = _noted(table, rows, spill)
            if batch.num_rows:
                tenants = self._tenants_of(table, piece, batch)
                years = self._years_of(table, piece, batch, tenants, rows)
                yield batch.add_column(0, "", years).add_column(0, "", tenants)
        if expected not in (None, count):
            raise BadData(f"The source announced {expected:,} rows, but delivered {count:,}.")

    def _tenants_of(self, table: Table, piece: Piece, batch: pa.RecordBatch) -> pa.Array:
        if not table.by_tenant or piece.tenant is not IN_ROWS:
            return pa.repeat(pa.scalar(_known_key(table, piece).tenant, pa.string()), len(batch))
        text = as_text(_column(table, batch, self._tenant_column(table)))
        return keep(text, pc.not_equal(text, ""))

    def _years_of(
        self, table: Table, piece: Piece, batch: pa.RecordBatch, tenants: pa.Array, rows: Rows
    ) -> pa.Array:
        if not table.by_year or piece.year is not IN_ROWS:
            return pa.repeat(pa.scalar(_known_key(table, piece).year, pa.int64()), len(batch))
        values = _column(table, batch, table.spec.year_source)
        if not pa.types.is_temporal(values.type):
            _refuse_implausible_years(table, as_text(values))
        if not table.spec.date_column:
            return _number_in(as_text(values), _LEADING_YEAR)
        encoded = pc.dictionary_encode(tenants, null_encoding="encode")
        starts = [self._context.year_start(tenant) for tenant in encoded.dictionary.to_pylist()]
        start = pa.array([int(start.replace("-", "")) for start in starts]).take(encoded.indices)
        zone = self._context.chosen_timezone or rows.timezone
        days = _day_numbers(values if zone or rows.days is None else rows.days, zone or "UTC")
        return pc.divide(pc.subtract(days, start), 10_000)


@contextmanager
def _in_words() -> Iterator[None]:
    """A connector may be anyone's code."""
    try:
        yield
    except DdsError:
        raise
    except Exception as error:
        raise BadData(f"The connector failed: {describe(error)}") from error


def _summed(table: Table, spill: TableSpill) -> list[str]:
    """Also the integers that the rows brought, since later rows may turn them into decimals."""
    columns = list(spill.columns.values())
    late = [c.name for c in columns[len(table.columns) :] if is_exact_number(c.sql_type)]
    return [*replace(table, columns=columns).summed, *late]


def _gathered(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Spilling has a fixed cost for each batch, which small pages and files would multiply."""
    for _, alike in groupby(batches, lambda batch: batch.schema):
        waiting, rows, size = [], 0, 0
        for batch in alike:
            waiting.append(batch)
            rows, size = rows + len(batch), size + batch.get_total_buffer_size()
            if rows >= _ENOUGH_ROWS or size >= _ENOUGH_BYTES:
                yield _joined(waiting)
                waiting, rows, size = [], 0, 0
        if waiting:
            yield _joined(waiting)


def _joined(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return pa.concat_batches(batches) if len(batches) > 1 else batches[0]


def _refuse_implausible_years(table: Table, values: pa.Array) -> None:
    values, (first, last) = values.unique(), table.spec.plausible_years
    if table.spec.date_column:
        values = keep(values, pc.invert(matches(values, _WRITTEN_DATE)))
    for year in pc.min_max(_number_in(values, _LEADING_YEAR)).as_py().values():
        if year is not None and not first <= year <= last:
            raise implausible_year(table, year)


def _day_numbers(values: pa.Array, zone: str) -> pa.Array:
    """20240630 for 30 June 2024."""
    if not pa.types.is_temporal(values.type):
        text = pc.replace_substring_regex(as_text(values), _DOTTED, r"\3-0\2-0\1")
        digits = pc.replace_substring_regex(text, r"-0?(\d\d)", r"\1")
        return _number_in(digits, r"^(?P<n>\d{4}(?:0[1-9]|1[0-2])[0-3]\d)")
    if getattr(values.type, "tz", None):
        values = values.cast(pa.timestamp("us", zone))
    month_and_day = pc.add(pc.multiply(pc.month(values), 100), pc.day(values))
    return pc.add(pc.multiply(pc.year(values), 10_000), month_and_day)


def _number_in(text: pa.Array, pattern: str) -> pa.Array:
    return pc.extract_regex(text, pattern).flatten()[0].cast(pa.int64())


def _column(table: Table, batch: pa.RecordBatch, name: str | None) -> pa.Array:
    if name in batch.schema.names:
        return batch[name]
    if any(column.name == name for column in table.columns):
        return pa.nulls(len(batch), pa.string())
    remedy = suggest(name or "", batch.schema.names)
    error = TableUnfit(f'{table.name} has no column "{name}". {remedy}')
    error.shows_data = True  # the names may be the first row of a file that has no header
    raise error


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
    return _named(rows)


def _named(rows: Rows) -> pa.RecordBatch:
    return rows.data.rename_columns([column.name for column in rows.columns])


def _fits_float(known: str, other: str, values: pa.Array) -> bool:
    if (known, other) != ("double precision", "bigint"):
        return False
    return all(
        abs(end or 0) <= 2**53 for end in pc.min_max(values.cast(pa.int64())).as_py().values()
    )


def _exact(table: Table, column: Column | SqlColumn) -> Column | SqlColumn:
    is_money = is_float(column.sql_type) and column.name in table.spec.exact
    return Column(column.name, "decimal") if is_money else column


def _known_key(table: Table, piece: Piece) -> TenantYear:
    tenant = None if not table.by_tenant or isinstance(piece.tenant, InRows) else piece.tenant
    year = None if not table.by_year or isinstance(piece.year, InRows) else piece.year
    return TenantYear(tenant or None, year)


def _total_rows(pieces: list[Piece]) -> int | None:
    counts = [piece.rows for piece in pieces if piece.rows is not None]
    return sum(counts) if len(counts) == len(pieces) else None


def _fingerprint(pieces: list[Piece]) -> str | None:
    if any(piece.fingerprint is None for piece in pieces):
        return None
    return digest(*((piece.tenant, piece.year, piece.fingerprint) for piece in pieces))
