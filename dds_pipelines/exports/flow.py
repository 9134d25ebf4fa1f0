"""The export flow, as the project sees it."""

from collections.abc import Iterable
from contextlib import suppress

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import InvalidConfig, Problem
from dds_pipelines.exports.config.files import MODELS, problems_of
from dds_pipelines.exports.config.loader import ConfigLoader
from dds_pipelines.runs.flow import Flow, Loaded


def load(project_folder: ProjectFolder) -> Loaded:
    """The project's export jobs, and the problems of all their config files."""
    loader, jobs, broken = ConfigLoader(project_folder), [], {}
    for name in loader.exports.names:
        try:
            jobs.append(loader.job(name))
        except InvalidConfig as error:
            broken[name] = error.problems
    problems = [*loader.sources.problems(), *loader.targets.problems()]
    problems += problems_of(lambda: loader.captions)
    problems += [p for name in loader.blocks.names for p in problems_of(loader.block, name)]
    problems += [p for name in loader.templates.names for p in problems_of(loader.template, name)]
    return Loaded(jobs, broken, problems)


def probe(project_folder: ProjectFolder) -> Iterable[Problem]:
    """The problems that `dds check` finds by trying sources and targets."""
    from dds_pipelines.exports.check import probe_all

    return probe_all(ConfigLoader(project_folder))


def result_schemas(project_folder: ProjectFolder) -> Iterable[str]:
    """The schemas of the platform's database that targets write to."""
    targets = ConfigLoader(project_folder).targets
    for name in targets.names:
        with suppress(InvalidConfig):
            if schema := targets.get(name).platform_schema(project_folder):
                yield schema


FLOW = Flow("export", load, probe, MODELS, result_schemas)
