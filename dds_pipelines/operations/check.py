"""`dds check`: every problem of the config, its connections and its folders, in one go."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from dds_pipelines.config.folder import ENDINGS
from dds_pipelines.config.project_folder import PLATFORM_FILE, Home
from dds_pipelines.core.errors import DdsError, InvalidConfig, Problem, describe, suggest
from dds_pipelines.project import FLOWS, config_models, load_project
from dds_pipelines.runs.mail import mail_server


def check_project(home: Home) -> list[Problem]:
    problems = [*_database(home), *load_project(home).problems]
    named = {problem.file for problem in problems}
    problems += [stray for stray in _stray_files(home) if stray.file not in named]
    probes = [_folders, _mail, *(flow.probe for flow in FLOWS)]
    # Side by side, since each server that does not answer costs a time-out.
    with ThreadPoolExecutor(len(probes)) as pool:
        for future in [pool.submit(lambda probe: list(probe(home)), probe) for probe in probes]:
            try:
                problems += future.result()
            except InvalidConfig as error:
                problems += error.problems
    return list(dict.fromkeys(problems))


def _database(home: Home) -> Iterator[Problem]:
    try:
        home.connect().close()
    except DdsError as error:
        remedy = "Correct the URL, or unset it to use the private server."
        if home.cluster:
            yield Problem("var/postgres", "", describe(error), "See its server.log.")
        else:
            yield Problem("environment", "DDS_DATABASE_URL", describe(error), remedy)


def _folders(home: Home) -> Iterator[Problem]:
    for name in ("inbox", "spool", "logs"):
        remedy = "Grant the right, or choose another folder."
        try:
            if not os.access(folder := getattr(home, name), os.W_OK | os.X_OK):
                yield Problem(PLATFORM_FILE, f"folders.{name}", f"Cannot write to {folder}", remedy)
        except InvalidConfig:
            raise
        except DdsError as error:
            yield Problem(PLATFORM_FILE, f"folders.{name}", describe(error), remedy)


def _mail(home: Home) -> Iterator[Problem]:
    if home.settings.mail.host:
        try:
            with mail_server(home):
                pass
        except OSError as error:
            message = f"Cannot use the mail server: {describe(error)}"
            yield Problem(PLATFORM_FILE, "mail", message, "Check host, port, security and login.")


def _stray_files(home: Home) -> Iterator[Problem]:
    """A job in `config/export/` would otherwise just never run."""
    known = {p.split("/")[0] if "/" in p else f"{p}.yaml" for p in config_models()}
    for path in sorted(home.config.glob("[!.]*")):
        is_config = path.suffix.lower() in ENDINGS or any(path.glob("*.y*ml"))
        if is_config and path.name not in known:
            yield Problem(home.label(path), "", "Nothing reads this", suggest(path.name, known))
    for folder in (p.removesuffix("/*") for p in config_models() if p.endswith("/*")):
        for path in sorted(home.config.glob(f"{folder}/[!.]*/**/[!.]*")):
            if path.suffix.lower() in ENDINGS:
                yield Problem(home.label(path), "", "Nothing reads this", f"Move it to {folder}/.")
