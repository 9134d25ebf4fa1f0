"""Reads the source's rows as a delivery's would be read, each with its period."""

from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData
from dds_pipelines.importers.adoption.mapping import ColumnMap
from dds_pipelines.importers.config.spec import FileSpec
from dds_pipelines.importers.delivery.contents import by_header
from dds_pipelines.importers.delivery.rows import RowMaker
from dds_pipelines.importers.history.table import KEY, LINE, UNRELIABLE, stored_name
from dds_pipelines.sources.table import Batch, TabularFile
from dds_pipelines.tabular.arrays import first_row, keep, matches
from dds_pipelines.tabular.cells import as_text
from dds_pipelines.tabular.columns import Column
from dds_pipelines.tabular.parsing import ColumnParser

# Each time as its clock reading and its offset. The server applies the zone where that is null.
PERIOD_COLUMNS = {
    " from": "timestamp",
    " from offset": "bigint",
    " to": "timestamp",
    " to offset": "bigint",
}
_OPEN = r"(?i)^\s*(|\+?infinity|null|none|nat|\\N|0000-00-00.*|\d{5}-\d\d-\d\d.*)\s*$"
_SINCE_EVER = r"(?i)^\s*-infinity\s*$"


class SourceRows:
    """The source's rows, with the values and keys that a delivery would give them."""

    def __init__(
        self,
        table: TabularFile,
        columns: ColumnMap,
        spec: FileSpec,
        defaults: Mapping[str, str],
        open_ends: Sequence[str],
    ) -> None:
        self.table, self.columns, self._open_ends = table, columns, pa.array(open_ends, pa.string())
        self.deleted = 0
        # The past is not refused for a mandatory field.
        lenient = {
            name: column.model_copy(update={"on_error": "empty"})
            for name, column in spec.columns.items()
            if column.on_error == "fail"
        }
        spec = spec.model_copy(update={"columns": spec.columns | lenient})
        parsers = {
            header: self._parser(Column(header, spec.column(header).type), name)
            for header, name in columns.values.items()
        }
        self.maker = RowMaker(spec, parsers, defaults)
        self._times = {
            name: table.parser(Column(name, "timestamp"))
            for name in (columns.valid_from, columns.valid_to)
        }

    def _parser(self, column: Column, name: str | None) -> ColumnParser:
        def look_ahead() -> Iterator[pa.Array]:
            return (batch.data[name] for batch in self.table.batches([name])) if name else iter(())

        return ColumnParser(column, self.table.options, look_ahead)

    def batches(self) -> Iterator[pa.RecordBatch]:
        columns = self.columns
        names = [*map(stored_name, columns.values), UNRELIABLE, " marks", KEY, LINE]
        for batch in map(self._without_deleted, self.table.batches(columns.names)):
            marks = self._marks(batch)
            rows = self.maker.rows(by_header(batch, columns.values), marks)
            arrays = [*rows.values, rows.unreliable, marks, rows.key, pa.array(batch.lines)]
            period = [*self._time(batch, columns.valid_from), *self._time(batch, columns.valid_to)]
            yield pa.record_batch([*arrays, *period], [*names, *PERIOD_COLUMNS])

    def _without_deleted(self, batch: Batch) -> Batch:
        """Such a row only marks the time in which its key did not exist."""
        if not (name := self.columns.deleted):
            return batch
        deleted = batch.values(self.table.parser(Column(name, "boolean"))).fill_null(False)
        self.deleted += deleted.true_count
        kept = pc.invert(deleted)
        return Batch(batch.file, batch.data.filter(kept), batch.lines[kept.to_numpy(False)])

    def _marks(self, batch: Batch) -> pa.Array:
        """The source's Unreliable, where it has our format."""
        if not (name := self.columns.unreliable):
            return pa.nulls(len(batch), pa.string())
        marks = ColumnParser(Column(name, "json")).parse(batch.text(name)).values
        return keep(marks, matches(marks, r'^\{"'))

    def _time(self, batch: Batch, name: str) -> tuple[pa.Array, pa.Array]:
        """An open end is null. One that lies in the future is left to the caller."""
        text, is_end = as_text(batch.data[name]).fill_null(""), name == self.columns.valid_to
        times, _ = self._times[name].parse_times(batch.data[name])
        local = times.local
        if is_end:
            is_known = pc.or_(matches(text, _OPEN), pc.is_in(text, self._open_ends))
            local = keep(local, pc.invert(is_known))
        else:
            is_known = matches(text, _SINCE_EVER)
            local = pc.if_else(is_known, pa.scalar("0001-01-01").cast(local.type), local)
        if (row := first_row(pc.and_not(local.is_null(), is_known))) is not None:
            remedy = "If it means that the row is open, name it with --open." * is_end
            raise BadData(f'{batch.place(row, name)}: "{text[row]}" is not a time. {remedy}')
        return local, times.offset
