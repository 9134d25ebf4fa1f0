"""Reads series from CSV, xlsx and Parquet files, where they stand in columns or in rows."""

import glob
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import BadData, Unreachable
from dds_pipelines.exports.config.source_spec import (
    FileSource,
    PointSpec,
    VarietySpec,
    read_interval,
)
from dds_pipelines.exports.series.readings import Mask, Numbers, Readings
from dds_pipelines.exports.sources.catalog import Series, level_of, matcher
from dds_pipelines.exports.sources.known_series import RowName, known_names, remember_names
from dds_pipelines.exports.sources.local_times import Extent
from dds_pipelines.exports.sources.request import Request, Watch
from dds_pipelines.exports.sources.still_files import state_of, while_still
from dds_pipelines.exports.sources.time_checks import SeriesOfRows, TimeChecks
from dds_pipelines.exports.sources.timeline import Timeline
from dds_pipelines.exports.sources.value_rules import RowIndex, float_text
from dds_pipelines.sources.files import open_table
from dds_pipelines.sources.table import Batch, Table
from dds_pipelines.tabular.arrays import first_row, tidy
from dds_pipelines.tabular.columns import Column
from dds_pipelines.tabular.evidence import Ambiguous
from dds_pipelines.tabular.parsing import ColumnParser
from dds_pipelines.tabular.times import Times

# Joins a row's point and variety. The parsers remove it from all text.
_JOINT = "\0"
_PLAIN_POINT, _PLAIN_VARIETY = PointSpec(), VarietySpec()


class FileReader:
    """The `Reader` of a source whose values are in files."""

    def __init__(
        self,
        project_folder: ProjectFolder,
        name: str,
        file: str,
        spec: FileSource,
        watch: Watch,
        *,
        remember: bool,
    ) -> None:
        self.project_folder, self.name, self.file, self.spec, self.watch = (
            project_folder,
            name,
            file,
            spec,
            watch,
        )
        self.naming = [column for column in (spec.point_column, spec.variety_column) if column]
        self._remember = remember

    def catalog(self) -> list[Series]:
        """What the config declares, and for series in rows also what the files name or named."""
        if not self.naming:
            return self._catalog_of(())
        present = self._names_in_files()
        known = known_names(self.project_folder, self.name, self.naming)
        if self._remember:
            remember_names(self.project_folder, self.name, self.naming, present - known)
        found = self._catalog_of(present)
        if known <= present:
            return found
        listed, today = {(s.point, s.variety) for s in found}, utc_now().date()
        return found + [
            replace(series, has_vanished=True)
            for series in self._catalog_of(known - present)
            if (series.point, series.variety) not in listed
            and (series.retired_on is None or series.retired_on > today)
        ]

    def probe(self, request: Request) -> None:
        scan = _FileScan(self, request)
        for table in self._tables(self._paths(), scan.columns):
            scan.try_times(table)

    def read(self, request: Request) -> Iterator[Readings]:
        scan, paths = _FileScan(self, request), self._paths()
        by_age = sorted(paths, key=lambda path: state_of(path).modified_ns)
        origins = request.findings.add_files(list(map(self.project_folder.label, by_age)))
        for table in self._tables(paths, scan.columns):
            yield from scan.read(table, origins[table.file])

    def row_names(self, batch: Batch, table: Table) -> pa.Array:
        """Each row's point, variety or both. Null where one is empty."""
        names = [batch.values(table.parser(Column(column))) for column in self.naming]
        return pc.binary_join_element_wise(*names, _JOINT)

    def row_name(self, series: Series) -> str:
        spec = self.spec
        parts = [(spec.point_column, series.point), (spec.variety_column, series.variety)]
        return _JOINT.join(name for column, name in parts if column)

    def _names_in_files(self) -> set[RowName]:
        found: set[str] = set()
        for table in self._tables(self._paths(), [*self.naming, self.spec.time_column]):
            for batch in table.batches(self.naming):
                self.watch.check_cancelled()
                found.update(self.row_names(batch, table).unique().drop_null().to_pylist())
        return {tuple(name.split(_JOINT)) for name in found}

    def _catalog_of(self, row_names: Iterable[RowName]) -> list[Series]:
        spec = self.spec
        found: dict[str, set[str]] = defaultdict(set, {point: set() for point in spec.points})
        for parts in row_names:
            point = parts[0] if spec.point_column else next(iter(spec.points))
            found[point].update(parts[-1:] if spec.variety_column else ())
        return [series for point in found for series in self._series_of(point, found[point])]

    def _retired_on(self, point: str, variety: str) -> date | None:
        retired, names = self.spec.retired, (point, f"{point}/{variety}")
        days = [retired[name] for name in names if name in retired]
        days += [day for fits, day in self._retired_patterns if any(map(fits, names))]
        return min(days, default=None)

    @cached_property
    def _retired_patterns(self) -> list[tuple[Callable[[str], bool], date]]:
        return [(matcher([name]), day) for name, day in self.spec.retired.items() if "*" in name]

    def _series_of(self, name: str, in_files: Iterable[str]) -> Iterator[Series]:
        spec, point = self.spec, self.spec.points.get(name, _PLAIN_POINT)
        varieties = {*in_files, *point.varieties, *spec.varieties}
        if not varieties and spec.value_column and not spec.variety_column:
            varieties = {spec.value_column}
        for variety in varieties:
            shared = spec.varieties.get(variety) or _PLAIN_VARIETY
            own = point.varieties.get(variety) or _PLAIN_VARIETY
            interval = own.interval or shared.interval or spec.interval
            yield Series(
                self.name,
                name,
                variety,
                own.column or shared.column or spec.value_column or variety,
                level_of(*(part.confidentiality for part in (spec, point, shared, own))),
                read_interval(interval) if interval else None,
                _stated(point.metadata),
                _stated(shared.metadata | own.metadata),
                retired_on=self._retired_on(name, variety),
            )

    def _tables(self, paths: Iterable[Path], columns: Sequence[str]) -> Iterator[Table]:
        columns = list(dict.fromkeys(columns))
        for path in paths:
            name = self.project_folder.label(path)
            with while_still(path, name, self.spec.still_seconds, self.watch):
                table = open_table(path, self.spec, columns, name=name)
                table.require(columns)
                yield table

    def _paths(self) -> list[Path]:
        # Only * is special, since names such as "load [MWh].csv" are common.
        pattern = "*".join(map(glob.escape, self.spec.path.split("*")))
        names = glob.glob(pattern, root_dir=self.project_folder.root, recursive=True)  # noqa: PTH207
        paths = [self.project_folder.path(name) for name in sorted(names)]
        # Excel keeps a ~$ file beside each open workbook.
        if files := [path for path in paths if not path.is_dir() and path.name[:2] != "~$"]:
            return files
        raise Unreachable(f'The source "{self.name}" finds no file at {self.spec.path}.')


def _stated(metadata: Mapping[str, str | None]) -> dict[str, str]:
    return {field: value for field, value in metadata.items() if value is not None}


class _FileScan:
    """One request, file after file. Only the values that it asks for have to be readable."""

    def __init__(self, reader: FileReader, request: Request) -> None:
        self._reader, self._time = reader, reader.spec.time_column
        self._timeline = Timeline(reader.spec, reader.file, request)
        self._extent: Extent | None = None
        self._series: dict[str, list[tuple[int, str]]] = defaultdict(list)
        for place, series in enumerate(request.series, request.first):
            self._series[series.key].append((place, reader.row_name(series)))
        self._indexes = {column: RowIndex(named) for column, named in self._series.items()}
        self.columns = list(dict.fromkeys([self._time, *reader.naming, *self._series]))

    def read(self, table: Table, origin: int) -> Iterator[Readings]:
        """`origin` is the file's number from `Findings.add_files`."""
        parsers = {name: table.parser(Column(name, "decimal")) for name in self._series}
        for batch, written in self._timed_batches(table):
            for rows, times, local in self._timeline.wanted(written):
                for readings in self._readings(table, _rows(batch, rows), times, parsers, origin):
                    yield self._timeline.in_utc(readings, local)
        yield from self._timeline.rest(self._extent)

    def try_times(self, table: Table) -> None:
        for _, written in self._timed_batches(table):
            list(self._timeline.wanted(written))

    def _timed_batches(self, table: Table) -> Iterator[tuple[Batch, Times]]:
        """Each batch with its checked timestamps. After the last, `_extent` describes the file."""
        reader, parser = self._reader, table.parser(Column(self._time, "timestamp"))
        checks = TimeChecks(reader.spec, reader.file, self._timeline, table.file)
        extremes: list[int] = []
        direction = 0
        for batch in table.batches(self.columns):
            reader.watch.check_cancelled()
            written = self._times(batch, parser)
            if len(local := np.asarray(written.local.drop_null().view(pa.int64()))):
                extremes += [int(local.min()), int(local.max())]
                direction += np.sign(np.diff(local)).sum()
                series = partial(self._series_of_rows, batch, table)
                checks.batch(batch.data[self._time], written, series)
            yield batch, written
        if extremes:
            self._extent = Extent(min(extremes), max(extremes), newest_first=direction < 0)
            checks.whole_file(self._extent)

    def _series_of_rows(self, batch: Batch, table: Table) -> SeriesOfRows:
        names = pa.repeat("", len(batch))
        if self._reader.naming:
            names = self._reader.row_names(batch, table)
        return (found for index in self._indexes.values() for found in index.find(names))

    def _times(self, batch: Batch, parser: ColumnParser) -> Times:
        try:
            written, invalid = parser.parse_times(batch.data[self._time])
        except Ambiguous as error:
            raise Ambiguous(f"{batch.place(error.row, self._time)}: {error}") from None
        if (row := first_row(invalid)) is not None:
            why = parser.explain(batch.text(self._time)[row].as_py())
            raise BadData(f"{batch.place(row, self._time)}: {why}")
        self._refuse_values_in(batch, np.asarray(written.local.is_null()), self._time)
        return written

    def _readings(
        self,
        table: Table,
        batch: Batch,
        times: Numbers,
        parsers: Mapping[str, ColumnParser],
        origin: int,
    ) -> Iterator[Readings]:
        origins = batch.lines.astype(np.int64) + origin
        if not self._reader.naming:
            for column, named in self._series.items():
                values = _numbers(batch, parsers[column])
                for place, _ in named:
                    yield Readings(np.full(len(batch), place, np.int32), times, values, origins)
            return
        names = self._reader.row_names(batch, table)
        self._refuse_values_in(batch, np.asarray(names.is_null()), *self._reader.naming)
        for column, index in self._indexes.items():
            for rows, series in index.find(names):
                values = _numbers(_rows(batch, rows), parsers[column])
                yield Readings(series, times[rows], values, origins[rows])

    def _refuse_values_in(self, batch: Batch, rows: Mask, *lacking: str) -> None:
        if not rows.any():
            return
        batch = _rows(batch, rows)
        for column in self._series:
            if (row := first_row(tidy(batch.text(column)).is_valid())) is not None:
                names = " or ".join(f'"{name}"' for name in lacking)
                raise BadData(f"{batch.place(row, column)}: this value's row has no {names}.")


def _rows(batch: Batch, mask: Mask) -> Batch:
    return batch if mask.all() else Batch(batch.file, batch.data.filter(mask), batch.lines[mask])


def _numbers(batch: Batch, parser: ColumnParser) -> pa.Array:
    cells = batch.data[parser.column.name]
    if pa.types.is_floating(cells.type):
        return float_text(parser.without_missing_numbers(parser.without_missing(cells)))
    return batch.values(parser).fill_null("")
