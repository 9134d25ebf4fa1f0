"""The export flow, as the project sees it."""

from collections.abc import Iterable
from contextlib import suppress

from dds_pipelines.config.project_folder import Home
from dds_pipelines.core.errors import InvalidConfig, Problem
from dds_pipelines.exports.config.loader import MODELS, Library, problems_of
from dds_pipelines.exports.config.target_spec import DatabaseTarget
from dds_pipelines.runs.flow import Flow, Loaded


def load(home: Home) -> Loaded:
    library, jobs, broken = Library(home), [], {}
    for name in library.exports.names:
        try:
            jobs.append(library.job(name))
        except InvalidConfig as error:
            broken[name] = error.problems
    problems = [*library.sources.problems(), *library.targets.problems()]
    problems += problems_of(lambda: library.captions)
    problems += [p for name in library.blocks.names for p in problems_of(library.block, name)]
    problems += [p for name in library.templates.names for p in problems_of(library.template, name)]
    return Loaded(jobs, broken, problems)


def probe(home: Home) -> Iterable[Problem]:
    from dds_pipelines.exports.check import probe_all

    return probe_all(Library(home))


def result_schemas(home: Home) -> Iterable[str]:
    targets = Library(home).targets
    for name in targets.names:
        with suppress(InvalidConfig):
            target = targets.get(name)
            if isinstance(target, DatabaseTarget) and target.is_on_platform(home):
                yield target.schema_name


FLOW = Flow("export", load, probe, MODELS, result_schemas)
