"""Reads series from CSV, xlsx and Parquet files, where they stand in columns or in rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from datetime import date
from functools import cached_property
from pathlib import Path

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import Unreachable
from dds_pipelines.exports.config.source_spec import (
    FileSource,
    PointSpec,
    VarietySpec,
    read_interval,
)
from dds_pipelines.exports.series.readings import Readings
from dds_pipelines.exports.sources.catalog import Series, level_of, matcher
from dds_pipelines.exports.sources.files.index import FileIndex, open_index
from dds_pipelines.exports.sources.files.known_series import (
    UNITS,
    RowName,
    known_names,
    remember_names,
)
from dds_pipelines.exports.sources.files.rows import FileRows
from dds_pipelines.exports.sources.files.scan import JOINT, FileScan, row_names
from dds_pipelines.exports.sources.files.stated_units import KnownUnits, UnitKey
from dds_pipelines.exports.sources.files.stillness import state_of, while_still
from dds_pipelines.exports.sources.request import Request, Watch
from dds_pipelines.sources.files import open_table
from dds_pipelines.sources.folders import find_files
from dds_pipelines.sources.table import TabularFile
from dds_pipelines.tabular.headers import Wildcard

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
        self._remember = remember

    def catalog(self) -> list[Series]:
        """What the config declares, and for series in rows also what the files name or named."""
        if not (naming := self.spec.naming):
            return self._catalog_of(())
        present = self._names_in_files()
        known = known_names(self.project_folder, self.name, naming)
        if self._remember:
            remember_names(self.project_folder, self.name, naming, present - known)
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

    def series_in_files(self) -> list[Series]:
        """The catalogue without what only earlier runs have found, so it needs no database."""
        return self._catalog_of(self._names_in_files() if self.spec.naming else ())

    def probe(self, request: Request) -> None:
        scan = FileScan(self.spec, self.file, request, self.watch)
        for path in self._paths():
            with self._table(path, scan.columns) as table:
                scan.try_times(table)

    def read(self, request: Request, known: KnownUnits | None = None) -> Iterator[Readings]:
        """With `known` in place of what runs have recorded, it needs no database."""
        scan = FileScan(self.spec, self.file, request, self.watch, known or self._known_units)
        states = {path: state_of(path) for path in self._paths()}
        with self._index(scan.demands) as index:
            paths = [p for p, state in states.items() if scan.may_need(index.recall(p, state))]
            by_age = sorted(paths, key=lambda path: states[path].modified_ns)
            origins = request.findings.add_files(list(map(self.project_folder.label, by_age)))
            for path in paths:
                with index.learning(path) as extremes, self._table(path, scan.columns) as table:
                    yield from scan.read(table, origins[table.file])
                    extremes += scan.extremes
        if self._remember:
            units = [(*key, unit) for key, unit in scan.units.found.items()]
            remember_names(self.project_folder, self.name, UNITS, units)

    def _known_units(self) -> dict[UnitKey, str]:
        rows = sorted(known_names(self.project_folder, self.name, UNITS))
        return {row[:-1]: row[-1] for row in rows}

    def _names_in_files(self) -> set[RowName]:
        with self._index("names") as index:
            known = {path: index.recall(path, state_of(path)) for path in self._paths()}
            # Files with the same names share one list.
            found = set[str]().union(*{id(names): names or () for names in known.values()}.values())
            for path in (path for path, names in known.items() if names is None):
                with index.learning(path) as names, self._table(path, self.spec.naming) as table:
                    names += self._names_in(table)
                found.update(names)
        return {tuple(name.split(JOINT)) for name in found}

    def _names_in(self, table: TabularFile) -> list[str]:
        found: set[str] = set()
        for batch in FileRows(table, self.spec).batches(self.spec.naming):
            self.watch.check_cancelled()
            # The fields of a bad row may have shifted, so it names no series.
            names = row_names(batch.where(~batch.is_faulty()), table, self.spec)
            found.update(names.unique().drop_null().to_pylist())
        return sorted(found)

    def _index(self, question: str) -> AbstractContextManager[FileIndex]:
        return open_index(self.project_folder, self.name, question, self.spec.model_dump_json())

    def _catalog_of(self, names: Iterable[RowName]) -> list[Series]:
        spec = self.spec
        found: dict[str, set[str]] = defaultdict(set, {point: set() for point in spec.points})
        for parts in names:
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
                quality_column=own.quality_column or shared.quality_column or spec.quality_column,
            )

    @contextmanager
    def _table(self, path: Path, columns: Sequence[str]) -> Iterator[TabularFile]:
        """The file's table, which must have these columns and those of the times."""
        spec, name = self.spec, self.project_folder.label(path)
        needed = dict.fromkeys([*spec.time_column, *spec.end_column, *columns])
        named = dict.fromkeys([*needed, *spec.columns])
        expected = [Wildcard(column) if "*" in column else column for column in named]
        with while_still(path, name, spec.still_seconds, self.watch):
            table = open_table(path, spec, expected, name=name, tolerant=True)
            table.require(needed)
            yield table

    def _paths(self) -> list[Path]:
        if files := find_files(self.project_folder.root, self.spec.path):
            return files
        raise Unreachable(f'The source "{self.name}" finds no file at {self.spec.path}.')


def _stated(metadata: Mapping[str, str | None]) -> dict[str, str]:
    return {field: value for field, value in metadata.items() if value is not None}
