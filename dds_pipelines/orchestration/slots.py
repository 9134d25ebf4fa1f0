"""Shares the run queue's slots, so that the runs of one dead source cannot hold them all.

Dagster's own limits go by a run's tags. A run from an asset's page has none of ours, and a tag
cannot name the several sources of an export.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import parse_qs, urlsplit

import dagster as dg
from dagster._utils.tags import TagConcurrencyLimitsCounter
from pydantic import SecretStr

from dds_pipelines.exports import ExportJob
from dds_pipelines.gateways import Gateway
from dds_pipelines.orchestration.own_runs import JobIndex, is_our_run
from dds_pipelines.orchestration.patches import overrides
from dds_pipelines.runs.dagster_names import LOCATION
from dds_pipelines.runs.flow import Job

_OTHER_LOCATIONS = object()
_DEFAULT_PORTS = {
    "postgres": 5432,
    "postgresql": 5432,
    "mysql": 3306,
    "mariadb": 3306,
    "mssql": 1433,
    "http": 80,
    "https": 443,
}


@overrides(but=["_limits"])
class SourceLimits(TagConcurrencyLimitsCounter):
    """Dagster's tag limits and three more, for one pass over the queue.

    Runs that read the same sources get half of the slots, and those of one server all but one.
    The runs of the users' own code locations get half of them together.
    """

    def __init__(
        self,
        tag_limits: Sequence[Mapping[str, Any]],
        in_progress: Sequence[dg.DagsterRun],
        *,
        jobs: Sequence[Job],
        slots: int,
    ) -> None:
        self._index, self._slots = JobIndex(jobs), slots
        self._taken: Counter[object] = Counter()
        super().__init__(tag_limits, in_progress)

    def is_blocked(self, item: Any) -> bool:
        is_full = any(self._taken[name] >= limit for name, limit in self._limits(item).items())
        return is_full or super().is_blocked(item)

    def update_counters_with_launched_item(self, item: Any) -> None:
        self._taken.update(self._limits(item).keys())
        super().update_counters_with_launched_item(item)

    def _limits(self, run: dg.DagsterRun) -> dict[object, int]:
        if self._slots < 2:
            return {}
        if not is_our_run(run, [LOCATION]):
            return {_OTHER_LOCATIONS: self._slots // 2}
        jobs = self._index.jobs_of(run)
        sources = frozenset(source for job in jobs for source in _sources(job))
        # A job that looks at every source, or one whose config is broken, goes by its name.
        limits: dict[object, int] = {sources or run.job_name: self._slots // 2}
        limits.update((server, self._slots - 1) for server, _ in sources)
        return limits


def _sources(job: Job) -> set[tuple[str, str]]:
    """The server and the database or path of everything that the job reads."""
    specs: list[Any] = []
    urls: list[SecretStr | str] = []
    if isinstance(job, ExportJob):
        specs = [block.source for block in job.blocks]
    elif isinstance(job, Gateway):
        specs, urls = [job.spec.source], list(getattr(job.spec.tenants, "databases", {}).values())
    urls += [url for spec in specs if (url := getattr(spec, "url", None))]
    paths = {str(path) for spec in specs if (path := getattr(spec, "path", None))}
    own = f"{job.flow} {job.id}"
    return {*map(_split, urls), *((_folder(path), path) for path in paths)} or {(own, "")}


def _split(url: SecretStr | str) -> tuple[str, str]:
    text = url.get_secret_value() if isinstance(url, SecretStr) else str(url)
    try:
        parts = urlsplit(text)
        query = {name: values[-1] for name, values in parse_qs(parts.query).items()}
        port = parts.port or query.get("port") or _DEFAULT_PORTS.get(parts.scheme.split("+")[0])
    except ValueError:
        return text, ""
    host = parts.hostname or query.get("host")
    return f"{host}:{port}" if host else _folder(parts.path), parts.path


def _folder(path: str) -> str:
    """Its first two parts, such as `mnt/erp`, which stand in for the file server."""
    return "/".join(path.strip("/").split("/")[:2])
