"""`dds check`: every problem of the config, its connections and its folders, in one go."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from dds_pipelines.config.folder import ENDINGS
from dds_pipelines.config.project_folder import PLATFORM_FILE, ProjectFolder
from dds_pipelines.core.errors import DdsError, InvalidConfig, Problem, describe, suggest
from dds_pipelines.operations.workspace import other_locations
from dds_pipelines.project import FLOWS, config_models, load_project
from dds_pipelines.runs.channels import open_channel
from dds_pipelines.runs.smtp import mail_server


def check_project(project_folder: ProjectFolder) -> list[Problem]:
    """Return every problem of a project's config, connections and folders."""
    problems = [*_database(project_folder), *load_project(project_folder).problems]
    problems += other_locations(project_folder)[1]
    named = {problem.file for problem in problems}
    problems += [stray for stray in _stray_files(project_folder) if stray.file not in named]
    probes = [_folders, _mail, _alerts, *(flow.probe for flow in FLOWS)]
    # Side by side, since each server that does not answer costs a time-out.
    with ThreadPoolExecutor(len(probes)) as pool:
        for future in [
            pool.submit(lambda probe: list(probe(project_folder)), probe) for probe in probes
        ]:
            try:
                problems += future.result()
            except InvalidConfig as error:
                problems += error.problems
    return list(dict.fromkeys(problems))


def _database(project_folder: ProjectFolder) -> Iterator[Problem]:
    try:
        project_folder.connect().close()
    except DdsError as error:
        remedy = "Correct the URL, or unset it to use the private server."
        if project_folder.cluster:
            yield Problem("var/postgres", "", describe(error), "See its server.log.")
        else:
            yield Problem("environment", "DDS_DATABASE_URL", describe(error), remedy)


def _folders(project_folder: ProjectFolder) -> Iterator[Problem]:
    for name in ("inbox", "spool", "logs"):
        remedy = "Grant the right, or choose another folder."
        try:
            if not os.access(folder := getattr(project_folder, name), os.W_OK | os.X_OK):
                yield Problem(PLATFORM_FILE, f"folders.{name}", f"Cannot write to {folder}", remedy)
        except InvalidConfig:
            raise
        except DdsError as error:
            yield Problem(PLATFORM_FILE, f"folders.{name}", describe(error), remedy)


def _mail(project_folder: ProjectFolder) -> Iterator[Problem]:
    if project_folder.settings.mail.host:
        try:
            with mail_server(project_folder):
                pass
        except OSError as error:
            message = f"Cannot use the mail server: {describe(error)}"
            yield Problem(PLATFORM_FILE, "mail", message, "Check host, port, security and login.")


def _alerts(project_folder: ProjectFolder) -> Iterator[Problem]:
    for name, url in project_folder.settings.alerts.items():
        try:
            open_channel(url)
        except DdsError as error:
            yield Problem(PLATFORM_FILE, f"alerts.{name}", describe(error))


def _stray_files(project_folder: ProjectFolder) -> Iterator[Problem]:
    """Find config files that nothing reads, such as a job in `config/export/`."""
    known = {p.split("/")[0] if "/" in p else f"{p}.yaml" for p in config_models()}
    for path in sorted(project_folder.config.glob("[!.]*")):
        is_config = path.suffix.lower() in ENDINGS or any(path.glob("*.y*ml"))
        if is_config and path.name not in known:
            yield Problem(
                project_folder.label(path), "", "Nothing reads this", suggest(path.name, known)
            )
    for folder in (p.removesuffix("/*") for p in config_models() if p.endswith("/*")):
        for path in sorted(project_folder.config.glob(f"{folder}/[!.]*/**/[!.]*")):
            if path.suffix.lower() in ENDINGS:
                yield Problem(
                    project_folder.label(path), "", "Nothing reads this", f"Move it to {folder}/."
                )
