"""The exports' part of `dds check`: it tries sources and targets, and evaluates the blocks."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from dds_pipelines.core.calendars import Calendar, microseconds
from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import DdsError, InvalidConfig, Problem, Unreachable, describe
from dds_pipelines.exports.access.permission import require_clearance, require_exportable
from dds_pipelines.exports.calculation.plan import plan_export
from dds_pipelines.exports.config.loader import ConfigLoader
from dds_pipelines.exports.series.findings import Findings
from dds_pipelines.exports.series.prefetch import author_in_words
from dds_pipelines.exports.sources.readers import Sources
from dds_pipelines.exports.sources.request import Request
from dds_pipelines.exports.targets.kinds import open_target
from dds_pipelines.runs.clearance import clearance_of

_CHECK_ACCESS = "Check the address, the names and the rights."


def probe_all(loader: ConfigLoader) -> Iterator[Problem]:
    """The problems found by trying every source, target, block and job."""
    probe = _Probe(loader)
    for folder, check in (
        (loader.sources, probe.source),
        (loader.targets, probe.target),
        (loader.blocks, probe.block),
        (loader.exports, probe.job),
    ):
        for name in folder.names:
            yield from _problems(partial(check, name), folder.label(name))


def _problems(check: Callable[[], None], file: str) -> Iterator[Problem]:
    try:
        check()
    except InvalidConfig as error:
        yield from error.problems
    except DdsError as error:
        remedy = _CHECK_ACCESS if isinstance(error, Unreachable) else ""
        yield from (Problem(file, "", line, remedy) for line in describe(error).splitlines())


class _Probe:
    """Runs the checks. It skips what depends on a failed source, so each fault is listed once."""

    def __init__(self, loader: ConfigLoader) -> None:
        self._loader, self._project_folder, self._sources = (
            loader,
            loader.project_folder,
            Sources(loader),
        )
        self._answering: set[str] = set()
        self._matching: set[str] = set()

    def source(self, name: str) -> None:
        series, zone = self._sources.catalog(name), self._project_folder.zone
        self._answering.add(name)
        span = Calendar("daily", zone).last_full(utc_now())
        findings = Findings(series, np.array(list(map(microseconds, span))), zone)
        self._sources.reader(name).probe(Request(series, 0, span, findings))

    def target(self, name: str) -> None:
        open_target(self._project_folder, self._loader.targets.get(name)).probe()

    def block(self, name: str) -> None:
        block = self._loader.block(name)
        if block.spec.source in self._answering:
            plan_export(self._sources, [block])
            self._matching.add(name)

    def job(self, name: str) -> None:
        job = self._loader.job(name)
        if not all(block.name in self._matching for block in job.blocks):
            return
        series = plan_export(self._sources, job.blocks).selection.series
        require_exportable(job, series)
        if job.spec.author:
            with suppress(Unreachable), self._project_folder.connect() as connection:
                level = clearance_of(connection, job.spec.author)
                require_clearance(series, level, author_in_words(job, connection))
