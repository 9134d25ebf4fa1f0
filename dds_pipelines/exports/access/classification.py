"""How confidential a past export is, judged by what its sources say today."""

import hashlib
import json
import zipfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TypeAlias

import yaml

from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import DdsError
from dds_pipelines.exports.config.files import ConfigFiles
from dds_pipelines.exports.config.job_config import JobConfig
from dds_pipelines.exports.config.source_spec import Classified, FileSource, PointSpec, Source
from dds_pipelines.exports.sources.catalog import Block, Series, level_of, search
from dds_pipelines.exports.sources.readers import Sources
from dds_pipelines.runs.model import Run, State
from dds_pipelines.storage.connections import Connection, fetch_value

# Source, point and variety.
SeriesName: TypeAlias = tuple[str, str, str]


def record_read(
    connection: Connection, run: Run, job: JobConfig, series: Sequence[Series] = ()
) -> None:
    """Store which sources and series an attempt has read, since the job may select others later."""
    names = json.dumps([(one.source, one.point, one.variety) for one in series])
    digest = hashlib.sha256(names.encode()).digest() if series else None
    known = "SELECT true FROM dds.series_sets WHERE digest = %s"
    if digest and not fetch_value(connection, known, [digest]):
        insert = "INSERT INTO dds.series_sets VALUES (%s, %s::jsonb) ON CONFLICT DO NOTHING"
        connection.execute(insert, [digest, names])
    sources = {block.spec.source: block.source for block in job.blocks}
    connection.execute(
        """INSERT INTO dds.export_reads AS old VALUES (%s, %s, %s, %s) ON CONFLICT (run_id)
           DO UPDATE SET sources = ARRAY(SELECT DISTINCT unnest(old.sources || excluded.sources)),
               source_level = greatest(old.source_level, excluded.source_level),
               series_set = excluded.series_set""",
        [run.id, list(sources), str(max(map(_declared_level, sources.values()))), digest],
    )


class Catalogs:
    """Looks up the present levels of series. An unreadable database source raises DdsError."""

    def __init__(self, loader: ConfigFiles) -> None:
        self._loader, self._sources = loader, Sources(loader)
        self._failures: dict[str, DdsError] = {}

    def of_sources(self, names: Iterable[str]) -> Confidentiality:
        """The highest level of anything in them, selected or not."""
        levels = {Confidentiality.PUBLIC}
        for name in set(names):
            spec = self._loader.sources.get(name)
            levels.add(_declared_level(spec))
            if not isinstance(spec, FileSource):
                levels.update(one.confidentiality for one in self._catalog(name))
        return max(levels)

    def of_blocks(self, blocks: Sequence[Block]) -> Confidentiality:
        """The highest level that they match. Unlike a run, it does not mind one that is empty."""
        found = (
            s for block in blocks for s in search(self._catalog(block.spec.source), block.spec)
        )
        return max({one.confidentiality for one in found}, default=Confidentiality.PUBLIC)

    def of_series(self, names: Sequence[SeriesName]) -> dict[SeriesName, Confidentiality]:
        """Leaves out the series that their source no longer has."""
        levels: dict[SeriesName, Confidentiality] = {}
        for source in {name[0] for name in names} & set(self._loader.sources.names):
            spec = self._loader.sources.get(source)
            if isinstance(spec, FileSource):
                # The config alone classifies files, so they need not be read, or even be there.
                levels |= {n: _file_level(spec, *n[1:]) for n in names if n[0] == source}
            else:
                catalog = self._catalog(source)
                levels |= {(source, s.point, s.variety): s.confidentiality for s in catalog}
        # A calculated series with a name of its own has the source SOURCE/BLOCK.
        for origin in {name[0] for name in names}:
            if (block := origin.partition("/")[2]) in self._loader.blocks.names:
                level = self.of_blocks([self._loader.block(block)])
                levels |= {name: level for name in names if name[0] == origin}
        return {name: levels[name] for name in names if name in levels}

    def _catalog(self, source: str) -> Sequence[Series]:
        """A source that has failed is not waited for again, as for each run of a batch."""
        if source not in self._failures:
            try:
                return self._sources.catalog(source)
            except DdsError as error:
                self._failures[source] = error
        raise self._failures[source]


class RunClassifier:
    """Classifies runs. A run never counts as less confidential than when it ran."""

    def __init__(self, loader: ConfigFiles, connection: Connection, job: JobConfig | None) -> None:
        """`job` stands in for what a run of it has not recorded."""
        self._loader, self._connection, self._job = loader, connection, job
        self._catalogs = Catalogs(loader)

    def of_results(self, run: Run) -> Confidentiality:
        names = self._series_of(run)
        if not names and run.state is not State.SUCCESS:
            return self.of_errors(run)
        present = self._catalogs.of_series(names)
        levels = {*present.values(), _recorded_level(run)}
        # A series that is gone may have been renamed.
        if (not names or len(present) < len(names)) and (blocks := self._blocks_of(run)):
            levels.add(self._catalogs.of_blocks(blocks))
        return max(levels)

    def of_errors(self, run: Run) -> Confidentiality:
        query = "SELECT sources, source_level::text FROM dds.export_reads WHERE run_id = %s"
        present = [block.spec.source for block in self._blocks_of(run)]
        unrecorded = (present or self._loader.sources.names, Confidentiality.PUBLIC)
        sources, then = self._connection.execute(query, [run.id]).fetchone() or unrecorded
        return max(self._catalogs.of_sources(sources), Confidentiality(then), _recorded_level(run))

    def _blocks_of(self, run: Run) -> Sequence[Block]:
        return self._job.blocks if self._job and self._job.id == run.job else ()

    def _series_of(self, run: Run) -> list[SeriesName]:
        query = """SELECT series FROM dds.export_reads JOIN dds.series_sets ON digest = series_set
                   WHERE run_id = %s"""
        if names := fetch_value(self._connection, query, [run.id]):
            return [(source, point, variety) for source, point, variety in names]
        # A run from before such records has the list in its file.
        with (
            suppress(KeyError, OSError, zipfile.BadZipFile),
            zipfile.ZipFile(self._loader.project_folder.spool / run.result["file"]) as archive,
        ):
            listed = yaml.safe_load(archive.read("varieties.yaml"))
            return [(entry["source"], entry["point"], entry["variety"]) for entry in listed]
        return []


def _recorded_level(run: Run) -> Confidentiality:
    return Confidentiality(run.result.get("confidentiality", Confidentiality.PUBLIC))


def _declared_level(spec: Source) -> Confidentiality:
    """The highest level that a source's config states. A file's unlisted columns count too."""
    parts: list[Classified | None] = []
    if isinstance(spec, FileSource):
        parts += spec.varieties.values()
        for point in spec.points.values():
            parts += [point, *point.varieties.values()]
    stated = [part.confidentiality for part in parts if part]
    return level_of(level_of(spec.confidentiality), *stated)


def _file_level(spec: FileSource, point_name: str, variety: str) -> Confidentiality:
    point = spec.points.get(point_name) or PointSpec()
    parts = (spec, point, spec.varieties.get(variety), point.varieties.get(variety))
    return level_of(*(part.confidentiality for part in parts if part))
