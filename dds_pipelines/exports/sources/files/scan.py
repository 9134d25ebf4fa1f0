"""Reads the values that one request asks for, from one file after another."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.calendars import microseconds
from dds_pipelines.core.errors import BadData
from dds_pipelines.exports.config.source_spec import FileSource
from dds_pipelines.exports.series.clocks import DAY
from dds_pipelines.exports.series.readings import Mask, Numbers, Readings
from dds_pipelines.exports.sources.catalog import Series
from dds_pipelines.exports.sources.files.dated_clocks import DatedClocks
from dds_pipelines.exports.sources.files.midnights import Midnights, SeriesNumbers, Wraps
from dds_pipelines.exports.sources.files.rows import FileRows
from dds_pipelines.exports.sources.files.stated_units import KnownUnits, UnitGuard
from dds_pipelines.exports.sources.files.statements import Statements, StatingColumns
from dds_pipelines.exports.sources.files.time_columns import RowTimes, lengths_of
from dds_pipelines.exports.sources.local_times import Extent
from dds_pipelines.exports.sources.request import Request, Watch
from dds_pipelines.exports.sources.time_checks import SeriesOfRows, TimeChecks
from dds_pipelines.exports.sources.timeline import Timeline
from dds_pipelines.exports.sources.value_rules import RowIndex, flag_text, float_text
from dds_pipelines.sources.table import Batch, TabularFile
from dds_pipelines.tabular.arrays import first_row, tidy
from dds_pipelines.tabular.columns import Column
from dds_pipelines.tabular.evidence import Ambiguous
from dds_pipelines.tabular.parsing import ColumnParser

# Joins a row's point and variety. The parsers remove it from all text.
JOINT = "\0"


class _ValueColumns(NamedTuple):
    numbers: str
    flags: str | None


class _Timed(NamedTuple):
    batch: Batch
    stamps: RowTimes  # with the times on their calendar dates
    lengths: Numbers | None  # of the rows that state their end


def row_names(batch: Batch, table: TabularFile, spec: FileSource) -> pa.Array:
    """Each row's point, variety or both. Null where one is empty."""

    def name_in(columns: tuple[str, ...]) -> pa.Array:
        cells = [batch.values(table.parser(Column(column))) for column in columns]
        return pc.binary_join_element_wise(*cells, " ") if cells[1:] else cells[0]

    names = map(name_in, filter(None, (spec.point_column, spec.variety_column)))
    return pc.binary_join_element_wise(*names, JOINT)


class FileScan:
    """One request, file after file. Only the rows that it asks for have to be sound."""

    def __init__(
        self, spec: FileSource, file: str, request: Request, watch: Watch, known: KnownUnits = dict
    ) -> None:
        self._spec, self._file, self._watch = spec, file, watch
        self.units = UnitGuard(request, file, known)
        self._job_zone = request.findings.zone
        # By header, since an archive may hold thousands of files that are alike.
        self._stating: dict[tuple[str, ...], StatingColumns] = {}
        self._timeline = Timeline(spec, file, request)
        self._extent: Extent | None = None
        # No clock is further from UTC than a day, and 00:00 may stand for 24:00.
        start, end = map(microseconds, self._timeline.span)
        self._near = start - DAY, end + 2 * DAY
        self._series: dict[_ValueColumns, list[tuple[int, str]]] = defaultdict(list)
        for place, series in enumerate(request.series, request.first):
            columns = _ValueColumns(series.key, series.quality_column)
            self._series[columns].append((place, self._row_name(series)))
        self._indexes = {columns: RowIndex(named) for columns, named in self._series.items()}
        self.columns = [*spec.naming, *(name for both in self._series for name in both if name)]
        # All but the span that decides whether a file passes the checks of a reading.
        intervals = sorted(set(self._timeline.intervals.tolist()) - {0})
        self.demands = repr((sorted(self.columns), intervals, self._timeline.clock.zone.key))

    @property
    def extremes(self) -> list[int]:
        """The earliest and latest clock reading of the file that was read last, if it has rows."""
        return [self._extent.first, self._extent.last] if self._extent else []

    def may_need(self, extremes: Sequence[int] | None) -> bool:
        """Whether a file with these extremes may hold wanted values. None stands for unknown."""
        if not extremes:
            return extremes is None
        return extremes[0] < self._near[1] and extremes[1] >= self._near[0]

    def read(self, table: TabularFile, origin: int) -> Iterator[Readings]:
        """`origin` is the file's number from `Findings.add_files`."""
        parsers = {name: table.parser(Column(name, "decimal")) for name, _ in self._series}
        spec, timeline, file_rows = self._spec, self._timeline, FileRows(table, self._spec)
        if (stating := self._stating.get(table.names)) is None:
            stating = self._stating[table.names] = StatingColumns.find(
                file_rows, spec, self.columns
            )
        statements = Statements(file_rows, spec, [*spec.value_columns, *parsers], stating)
        checks = TimeChecks(spec, self._file, timeline, table.file)
        columns = [*self.columns, *stating.units, *stating.zones]
        for batch, stamps, lengths in self._timed_batches(file_rows, columns, checks):
            for rows, times, local in timeline.wanted(stamps.times):
                wanted = batch.where(rows)
                wanted.refuse_faults()
                checks.spacing(stamps.times)
                if local:
                    statements.require_zone(batch, stamps, rows, timeline.clock, self._job_zone)
                for own, readings in self._readings(
                    table, wanted, times, parsers, origin, statements
                ):
                    stated = None if lengths is None else lengths[rows][own]
                    yield timeline.in_utc(readings, local, stated)
        yield from timeline.rest(self._extent)

    def try_times(self, table: TabularFile) -> None:
        checks = TimeChecks(self._spec, self._file, self._timeline, table.file)
        for timed in self._timed_batches(FileRows(table, self._spec), self.columns, checks):
            for rows, *_ in self._timeline.wanted(timed.stamps.times):
                timed.batch.where(rows).refuse_faults()

    def _row_name(self, series: Series) -> str:
        spec = self._spec
        parts = [(spec.point_column, series.point), (spec.variety_column, series.variety)]
        return JOINT.join(name for columns, name in parts if columns)

    def _timed_batches(
        self, rows: FileRows, columns: Sequence[str], checks: TimeChecks, by_series: bool = False
    ) -> Iterator[_Timed]:
        """Each batch with its checked timestamps. After the last, `_extent` describes the file."""
        spec, table, intervals = self._spec, rows.table, self._timeline.intervals
        clocks, midnights = DatedClocks(spec, self._timeline.clock.zone), Midnights()
        wraps, numbers = Wraps(clocks.first, spec.time_column[-1]), SeriesNumbers()
        is_short, is_split = ((intervals > 0) & (intervals < DAY)).any(), bool(spec.time_column[1:])
        by_series |= is_split or not spec.naming
        extremes: list[int] = []
        direction, self._extent = 0, None
        for batch in rows.batches(columns):
            self._watch.check_cancelled()
            if is_short and is_split:
                clocks.refuse_hour_25(batch)
            cells, written, ends, _ = stamps = rows.stamps(batch)
            self._refuse_values_in(batch, np.asarray(written.local.is_null()), *spec.time_column)
            series = numbers(row_names(batch, table, spec)) if by_series and spec.naming else None
            lengths = None if ends is None else lengths_of(written, ends)
            as_ends = written = clocks.by_calendar(cells, written)
            if lengths is not None:
                checks.ranges(lengths)
            elif is_split and spec.timestamp_marks != "start" and not spec.day_start:
                as_ends = midnights.moved_to_next_day(written, series)
            if len(local := np.asarray(as_ends.local.drop_null().view(pa.int64()))):
                extremes += [int(local.min()), int(local.max())]
                direction += np.sign(np.diff(local)).sum()
                checks.batch(cells, written, partial(self._series_of_rows, batch, table))
            times = as_ends if spec.timestamp_marks == "end" else written
            if is_short:
                wraps.watch(batch, times, series)
            if is_short and is_split:
                clocks.watch(batch, times)
            yield _Timed(batch, stamps._replace(times=times), lengths)
        if wraps.doubt and by_series:
            raise Ambiguous(wraps.doubt)
        if wraps.doubt:
            # Telling the series apart takes time, so it waits until the file as a whole is suspect.
            deque(self._timed_batches(rows, columns, checks, by_series=True), maxlen=0)
        if extremes:
            self._extent = Extent(min(extremes), max(extremes), newest_first=direction < 0)
            checks.whole_file(self._extent)
        clocks.refuse_counted_hours(table.file)

    def _series_of_rows(self, batch: Batch, table: TabularFile) -> SeriesOfRows:
        names = pa.repeat("", len(batch))
        if self._spec.naming:
            names = row_names(batch, table, self._spec)
        return (found for index in self._indexes.values() for found in index.find(names))

    def _readings(
        self,
        table: TabularFile,
        batch: Batch,
        times: Numbers,
        parsers: Mapping[str, ColumnParser],
        origin: int,
        statements: Statements,
    ) -> Iterator[tuple[Mask | slice, Readings]]:
        """The batch's readings, each with the rows that they come from."""
        origins = batch.lines.astype(np.int64) + origin

        def of_rows(rows: Mask | slice, series: Numbers, columns: _ValueColumns) -> Readings:
            own = batch if isinstance(rows, slice) else batch.where(rows)
            values = _numbers(own, parsers[columns.numbers])
            flags = flag_text(own.data[columns.flags]) if columns.flags else None
            readings = Readings(series, times[rows], values, origins[rows], flags)
            if (units := statements.units(columns.numbers, own)) is not None:
                self.units.check(readings, units, own, columns.numbers)
            return readings

        if not self._spec.naming:
            for columns, named in self._series.items():
                for place, _ in named:
                    series = np.full(len(batch), place, np.int32)
                    yield slice(None), of_rows(slice(None), series, columns)
            return
        names = row_names(batch, table, self._spec)
        self._refuse_values_in(batch, np.asarray(names.is_null()), *self._spec.naming)
        for columns, index in self._indexes.items():
            for rows, places in index.find(names):
                yield rows, of_rows(rows, places, columns)

    def _refuse_values_in(self, batch: Batch, rows: Mask, *lacking: str) -> None:
        if not rows.any():
            return
        batch = batch.where(rows)
        for column, _ in self._series:
            if (row := first_row(tidy(batch.text(column)).is_valid())) is not None:
                names = " or ".join(f'"{name}"' for name in lacking)
                raise BadData(f"{batch.place(row, column)}: this value's row has no {names}.")


def _numbers(batch: Batch, parser: ColumnParser) -> pa.Array:
    cells = batch.data[parser.column.name]
    if pa.types.is_floating(cells.type):
        return float_text(parser.without_missing_numbers(parser.without_missing(cells)))
    return batch.values(parser).fill_null("")
