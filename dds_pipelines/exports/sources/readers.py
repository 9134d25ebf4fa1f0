"""A project's sources: their catalogues, and a reader for each."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import InvalidConfig, Problem
from dds_pipelines.exports.config.files import ConfigFiles
from dds_pipelines.exports.config.source_spec import FileSource
from dds_pipelines.exports.config.spec import Search
from dds_pipelines.exports.sources.catalog import Block, Series, SeriesSelection, search, select
from dds_pipelines.exports.sources.request import Request, Unwatched, Watch
from dds_pipelines.exports.sources.slow_catalogs import catalog_in_time
from dds_pipelines.storage.connections import is_postgres

if TYPE_CHECKING:
    from dds_pipelines.exports.series.readings import Readings


class Reader(Protocol):
    """Reads one source's catalogue and values. `Sources.reader` chooses the kind."""

    def catalog(self) -> list[Series]:
        """All series of the source, in any order."""

    def probe(self, request: Request) -> None:
        """Raise if the values cannot be reached, without reading them all."""

    def read(self, request: Request) -> Iterator["Readings"]:
        """The requested values in batches, with their times in UTC."""


class Sources:
    """A project's sources. It asks each for its catalogue only once."""

    def __init__(
        self, loader: ConfigFiles, watch: Watch | None = None, *, remember: bool = False
    ) -> None:
        """With `remember`, series that are found in files stay in their catalogue from now on."""
        self._loader, self._watch, self._remember = loader, watch or Unwatched(), remember
        self._catalogs: dict[str, list[Series]] = {}

    def reader(self, name: str) -> Reader:
        project_folder, spec = self._loader.project_folder, self._loader.sources.get(name)
        file = self._loader.sources.label(name)
        if isinstance(spec, FileSource):
            from dds_pipelines.exports.sources.files.reader import FileReader

            return FileReader(
                project_folder, name, file, spec, self._watch, remember=self._remember
            )
        if is_postgres(spec.url.get_secret_value()):
            from dds_pipelines.exports.sources.postgres import PostgresReader

            return PostgresReader(name, file, spec, self._watch)
        from dds_pipelines.exports.sources.sql import SqlReader

        return SqlReader(project_folder, name, file, spec, self._watch)

    def catalog(self, name: str) -> list[Series]:
        """The source's series, sorted by point and variety."""
        if name not in self._catalogs:
            root, spec = self._loader.project_folder.root, self._loader.sources.get(name)
            found = catalog_in_time(root, name, spec, self.reader(name).catalog)
            self._require_intervals(name, found)
            self._catalogs[name] = sorted(found, key=lambda series: (series.point, series.variety))
        return self._catalogs[name]

    def search(
        self, wanted: Search, source: str | None = None, clearance: Confidentiality | None = None
    ) -> list[Series]:
        """Search in one source, or in all whose files are valid."""
        found = search(self.catalog(source) if source else self._everything(), wanted)
        return [s for s in found if clearance is None or s.confidentiality <= clearance]

    def select(self, blocks: Sequence[Block]) -> SeriesSelection:
        return select(blocks, self.catalog)

    def _require_intervals(self, name: str, found: Sequence[Series]) -> None:
        marks_end = self._loader.sources.get(name).timestamp_marks == "end"
        if marks_end and found and not any(series.interval for series in found):
            message, remedy = "No series has an interval that could end", "Set `interval`."
            file = self._loader.sources.label(name)
            raise InvalidConfig(Problem(file, "timestamp_marks", message, remedy))

    def _everything(self) -> Iterator[Series]:
        for name in self._loader.sources.names:
            with suppress(InvalidConfig):
                yield from self.catalog(name)
