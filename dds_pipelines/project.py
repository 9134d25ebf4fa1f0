"""config/ read into one Project. A broken file takes down only what depends on it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dds_pipelines.config.documents import parse_document, read_text
from dds_pipelines.config.folder import ENDINGS, config_version
from dds_pipelines.config.platform import PlatformSpec
from dds_pipelines.config.project_folder import PLATFORM_FILE, ProjectFolder
from dds_pipelines.config.validation import validate
from dds_pipelines.core.errors import InvalidConfig, Problem, UsageError, suggest
from dds_pipelines.exports import FLOW as EXPORTS
from dds_pipelines.gateways import FLOW as GATEWAYS
from dds_pipelines.importers import FLOW as IMPORTERS
from dds_pipelines.runs.flow import Job

FLOWS = (EXPORTS, GATEWAYS, IMPORTERS)


@dataclass(frozen=True)
class BrokenJob:
    """A job that cannot run, and the config problems that stop it."""

    flow: str
    name: str
    problems: Sequence[Problem]
    # As far as its file still tells them.
    id: str
    author: str | None
    health_check: bool


@dataclass(frozen=True)
class Project:
    """A project's config as it was read: its valid jobs, its broken jobs and all problems."""

    project_folder: ProjectFolder
    jobs: Sequence[Job]
    broken: Sequence[BrokenJob]
    # Every problem of every file, each once.
    problems: Sequence[Problem]

    def job(self, flow: str, name: str) -> Job:
        jobs = {job.name: job for job in self.jobs if job.flow == flow}
        if name in jobs:
            return jobs[name]
        for broken in self.broken:
            if (broken.flow, broken.name) == (flow, name):
                raise InvalidConfig(*broken.problems)
        raise UsageError(f'There is no {flow} "{name}". {suggest(name, jobs)}')


def config_models() -> dict[str, Any]:
    """The model of each kind of file, by its pattern under config/."""
    return {"platform": PlatformSpec} | {k: m for flow in FLOWS for k, m in flow.models.items()}


def load_project(project_folder: ProjectFolder) -> Project:
    """Read the config of all flows. Problems are collected, not raised."""
    jobs: list[Job] = []
    broken: list[BrokenJob] = []
    problems = _platform_problems(project_folder)
    for flow in FLOWS:
        loaded = flow.load(project_folder)
        distinct, clashing = _without_clashes(loaded.jobs)
        jobs += distinct
        broken += clashing
        broken += [_broken(project_folder, flow.name, *entry) for entry in loaded.broken.items()]
        problems += loaded.problems
    problems += [problem for job in broken for problem in job.problems]
    return Project(project_folder, jobs, broken, list(dict.fromkeys(problems)))


def salvage(project_folder: ProjectFolder, path: Path, field: str, kind: Any = str) -> Any:
    """A top-level field of a file that may be broken, or None if it cannot be made out."""
    with suppress(InvalidConfig):
        text = read_text(path, "")
        # If the whole does not parse, the field's own line still may.
        for part in (text, *(line for line in text.splitlines() if line.startswith(f"{field}:"))):
            with suppress(InvalidConfig):
                document = parse_document(part, path, "")
                written = document.get(field) if isinstance(document, dict) else None
                return validate(kind | None, written, "", project_folder.variable)
    return None


def _broken(
    project_folder: ProjectFolder, flow: str, name: str, problems: Sequence[Problem]
) -> BrokenJob:
    [pattern] = (p for p in config_models() if p.startswith(f"{flow}s/*"))
    paths = [project_folder.config / (pattern.replace("*", name) + end) for end in ENDINGS]
    path = next(filter(Path.exists, paths), paths[0])
    author = salvage(project_folder, path, "author") if flow == "export" else None
    job_id = salvage(project_folder, path, "id") or name
    is_flagged = bool(salvage(project_folder, path, "health_check", bool))
    return BrokenJob(flow, name, problems, job_id, author and author.strip().lower(), is_flagged)


_latest: dict[Path, tuple[int, Project]] = {}


def current_project(root: Path) -> Project:
    """For long-lived processes: the project as it is now, read again only after a change."""
    project_folder = ProjectFolder(root)
    version = config_version(project_folder)
    if root not in _latest or _latest[root][0] != version:
        _latest[root] = (version, load_project(project_folder))
    return _latest[root][1]


def _without_clashes(jobs: Sequence[Job]) -> tuple[list[Job], list[BrokenJob]]:
    """Set apart jobs that share a history or, as `a-b` and `a_b` would, a name in Dagster."""
    distinct: list[Job] = []
    clashing: list[BrokenJob] = []
    taken: dict[tuple[str, str], Job] = {}
    # A job that goes by its own name comes first: it has the older claim.
    for job in sorted(jobs, key=lambda job: job.id != job.name):
        keys = [("id", job.id), ("name", job.name.replace("-", "_"))]
        if clash := next((key for key in keys if key in taken), None):
            message = f'Its {clash[0]} clashes with that of the {job.flow} "{taken[clash].name}"'
            problem = Problem(f"config/{job.flow}s/{job.name}", clash[0], message, "Change one.")
            broken = _broken(job.project_folder, job.flow, job.name, [problem])
            # The history under a clashing id is the other job's.
            clashing.append(replace(broken, id=job.name) if clash[0] == "id" else broken)
        else:
            taken |= dict.fromkeys(keys, job)
            distinct.append(job)
    return sorted(distinct, key=lambda job: job.name), clashing


def _platform_problems(project_folder: ProjectFolder) -> list[Problem]:
    try:
        if project_folder.has_optional(project_folder.path(PLATFORM_FILE)):
            project_folder.load(project_folder.path(PLATFORM_FILE), PlatformSpec)
    except InvalidConfig as error:
        return list(error.problems)
    return []
