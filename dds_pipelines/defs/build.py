"""A project's Dagster definitions. Each job is built on its own, so none can fail the others."""

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import dagster as dg

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import InvalidConfig, Problem, describe
from dds_pipelines.defs import exports, gateways, importers
from dds_pipelines.defs.dispatch import Dispatcher
from dds_pipelines.defs.late_data import LATE_DATA_JOB, late_data_definitions
from dds_pipelines.defs.upkeep import upkeep_sensors
from dds_pipelines.defs.wiring import Wiring
from dds_pipelines.orchestration.bulk_events import report_in_bulk
from dds_pipelines.orchestration.internals import not_in_previews
from dds_pipelines.project import Project, current_project
from dds_pipelines.runs.dagster_names import (
    dagster_name,
    prefixed,
    prefixed_key,
    register_guest,
    slug,
    stem,
)
from dds_pipelines.runs.flow import Job

_WIRE: dict[str, Callable[[ProjectFolder, Any], Wiring]] = {
    "export": exports.wire,
    "gateway": gateways.wire,
    "importer": importers.wire,
}


def build_definitions(
    project: str | os.PathLike[str], key_prefix: str | Sequence[str] | None = None
) -> dg.Definitions:
    """A project's definitions, to merge with your own in a deployment of your own.

    `key_prefix` goes before every asset key and every name, and keeps several projects apart.
    """
    project_folder = ProjectFolder.find(os.fspath(project))
    prefix = key_prefix.split("/") if isinstance(key_prefix, str) else key_prefix
    register_guest(project_folder, prefix or ())
    return _definitions(project_folder)


def own_definitions(project_folder: ProjectFolder, for_job: str = "") -> dg.Definitions:
    """The definitions of our own code location, or at least those that `for_job` needs."""
    _ignore_previews()
    # A process per step would double the cost of a small run.
    executor = dg.Definitions(executor=dg.in_process_executor)
    return dg.Definitions.merge(_definitions(project_folder, for_job), executor)


def _definitions(project_folder: ProjectFolder, for_job: str = "") -> dg.Definitions:
    with warnings.catch_warnings():
        project = current_project(project_folder.root)
        wirings, unwired = wire_project(project, for_job)
        dispatcher = Dispatcher(project_folder, wirings, unwired)
        upstream = {spec.key: spec for wiring in wirings for spec in wiring.upstream}
        return dg.Definitions.merge(
            *(wiring.definitions for wiring in wirings),
            dg.Definitions(assets=upstream.values()),
            dispatcher.definitions(),
            upkeep_sensors(project_folder, dispatcher.wirings),
            late_data_definitions(project_folder),
            _config_errors(project_folder, _problems(project, unwired)),
        )


def _ignore_previews() -> None:
    """Dagster is pinned, so its warnings that an API may change are of no use to users."""
    for category in (dg.BetaWarning, dg.PreviewWarning):
        warnings.simplefilter("ignore", category)


def wire_project(
    project: Project, for_job: str = ""
) -> tuple[list[Wiring], list[tuple[Job, Exception]]]:
    """The definitions of each job that can be built, and the other jobs with their errors."""
    _ignore_previews()
    wirings, unwired = [], []
    needed = [job for job in project.jobs if dagster_name(job) == stem(for_job)]
    for job in () if for_job == LATE_DATA_JOB else needed or project.jobs:
        try:
            wirings.append(_WIRE[job.flow](project.project_folder, job))
        except Exception as error:
            unwired.append((job, error))
    return wirings, unwired


def _problems(project: Project, unwired: Sequence[tuple[Job, Exception]]) -> list[Problem]:
    problems = list(project.problems)
    for job, error in unwired:
        own = [Problem(dagster_name(job), "", describe(error))]
        problems += error.problems if isinstance(error, InvalidConfig) else own
    return [problem.public for problem in problems]


def _config_errors(project_folder: ProjectFolder, problems: Sequence[Problem]) -> dg.Definitions:
    """One asset with a failing check per broken file, and a sensor that fails too."""
    if not problems:
        return dg.Definitions()
    by_key: dict[dg.AssetKey, list[str]] = {}
    for problem in problems:
        key = dg.AssetKey(prefixed_key(project_folder, "broken_config", slug(problem.file)))
        by_key.setdefault(key, []).append(str(problem))
    everything = "\n".join(map(str, problems))

    @dg.sensor(
        name=prefixed(project_folder, "dds_config_errors"),
        minimum_interval_seconds=60,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    @not_in_previews
    def dds_config_errors(context: dg.SensorEvaluationContext) -> None:
        """Fails for as long as a config file is broken."""
        for key, lines in by_key.items():
            _report_once(context.instance, key, "\n".join(lines))
        raise dg.Failure(everything)

    return dg.Definitions(
        assets=[_broken_file(key, "\n".join(lines)) for key, lines in by_key.items()],
        sensors=[dds_config_errors],
    )


def _broken_file(key: dg.AssetKey, text: str) -> dg.AssetsDefinition:
    @dg.asset(
        key=key,
        group_name="broken_config",
        # Indented, so that Markdown shows it as it is.
        description="This file is broken:\n\n    " + text.replace("\n", "\n    "),
        check_specs=[dg.AssetCheckSpec("valid", asset=key)],
    )
    def broken_file() -> dg.MaterializeResult:  # type: ignore[type-arg]
        raise dg.Failure(text, allow_retries=False)

    return broken_file


def _report_once(instance: dg.DagsterInstance, key: dg.AssetKey, text: str) -> None:
    latest = instance.get_latest_asset_check_evaluation_record(dg.AssetCheckKey(key, "valid"))
    if getattr(latest and latest.evaluation, "description", None) != text:
        failure = dg.AssetCheckEvaluation(key, "valid", passed=False, description=text)
        report_in_bulk(instance, [failure])
