"""Commands about the project as a whole."""

import sys
from dataclasses import asdict
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Annotated

import typer

from dds_pipelines.cli.common import command_group, invocation, printable, table
from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.wording import counted

if TYPE_CHECKING:
    from dds_pipelines.health.rules import Health
    from dds_pipelines.runs.flow import Concern

app = command_group("")


@app.command()
def init(
    context: typer.Context,
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Created if need be.")],
    demo: Annotated[bool, typer.Option("--demo", help="With jobs and generated data.")] = False,
) -> None:
    """Create a project."""
    from dds_pipelines.demo import DEMO
    from dds_pipelines.demo.upkeep import top_up
    from dds_pipelines.operations.scaffold import create_project

    project_folder = create_project(directory, DEMO if demo else None)
    top_up(project_folder, utc_now())
    text = f"Created {project_folder.root}. Start it with: dds --project {quote(str(directory))} up"
    invocation(context).answer({"project": project_folder.root}, text)


@app.command()
def check(context: typer.Context) -> None:
    """List every problem of the config, and try each connection and folder."""
    from dds_pipelines.operations.check import check_project

    call = invocation(context)
    found = check_project(call.project_folder)
    problems = [problem for problem in found if not problem.is_warning]
    warnings = [problem for problem in found if problem.is_warning]
    lines = [*map(str, problems), *(f"Warning: {warning}" for warning in warnings)]
    lines.append(f"{counted(len(problems), 'problem')}." if problems else "No problems.")
    answer = {"problems": list(map(asdict, problems)), "warnings": list(map(asdict, warnings))}
    call.answer(answer, "\n".join(map(printable, lines)))
    raise typer.Exit(2 if problems else 0)


@app.command()
def schemas(context: typer.Context) -> None:
    """Write the JSON Schemas by which editors complete the config files."""
    from dds_pipelines.config.schemas import write_schemas
    from dds_pipelines.project import config_models

    call = invocation(context)
    files = write_schemas(call.project_folder.root, config_models())
    call.answer({"files": files}, "\n".join(map(str, files)))


@app.command()
def up(
    context: typer.Context,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 3000,
) -> None:
    """Run the platform until Ctrl-C or SIGTERM."""
    from dds_pipelines.cli.users import first_login
    from dds_pipelines.demo.upkeep import top_up
    from dds_pipelines.server.supervisor import Platform

    call = invocation(context)

    def announce(url: str) -> None:
        login = first_login(call.project_folder)
        lines = [f"Dagster: {url}/", f"Health:  {url}/dds/"]
        if login:
            lines.append(f"Log in as {login['email']} with the password {login['password']}")
            lines.append("It is shown only this once.")
        call.answer({"url": url, "login": login}, "\n".join(lines))
        print("Ctrl-C stops the platform.", file=sys.stderr)

    Platform(call.project_folder, host, port).run(
        lambda: top_up(call.project_folder, utc_now()), announce
    )


@app.command()
def worker(
    context: typer.Context,
    concurrency: Annotated[int, typer.Option(min=1, help="How many runs at once.")] = 2,
) -> None:
    """Carry out the platform's runs on this machine. Needs DDS_BROKER_URL."""
    from dds_pipelines.operations.dagster_home import prepare_worker

    prepare_worker(invocation(context).project_folder)
    from dds_pipelines.orchestration.celery import run_worker

    run_worker(concurrency)


@app.command()
def backup(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The new archive, a .tar file.")],
    wait_minutes: Annotated[
        int, typer.Option(min=0, help="How long to wait for the runs under way to end.")
    ] = 60,
) -> None:
    """Save the whole project and its database. The platform may keep running."""
    from dds_pipelines.operations.backup import back_up

    call = invocation(context)
    back_up(call.project_folder, file, wait_minutes * 60)
    call.answer({"file": file.resolve()}, f"Saved {file}. It holds the project's secrets.")


@app.command()
def restore(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="An archive of `dds backup`.")],
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
) -> None:
    """Make a project from a backup."""
    from dds_pipelines.operations.backup import restore_project

    project_folder = restore_project(file, directory)
    invocation(context).answer({"project": project_folder.root}, f"Restored {project_folder.root}.")


@app.command()
def status(context: typer.Context) -> None:
    """Show how every job is doing, worst first. Exits with 1 if something failed or is overdue."""
    from dds_pipelines.health.rules import assess
    from dds_pipelines.project import load_project
    from dds_pipelines.runs.flow import Level

    call = invocation(context)
    health = assess(load_project(call.project_folder), utc_now())
    jobs = [
        {
            "flow": job.flow,
            "name": job.name,
            "state": job.level.name.lower(),
            "health_check": job.flagged,
            "latest_run": job.latest and job.latest.id,
            "concerns": [_concern(concern) for concern in job.concerns],
        }
        for job in health.jobs
    ]
    platform = {"healthy": health.is_healthy, "database": health.database_up}
    platform["daemon"] = health.daemon_up
    data = {**platform, "concerns": [_concern(c) for c in health.concerns], "jobs": jobs}
    call.answer(data, _status_text(health))
    levels = [concern.level for concern in health.concerns] + [job.level for job in health.jobs]
    raise typer.Exit(1 if max(levels, default=Level.OK) >= Level.OVERDUE else 0)


def _concern(concern: "Concern") -> dict[str, object]:
    return asdict(concern) | {"level": concern.level.name.lower()}


def _status_text(health: "Health") -> str:
    rows = [
        (
            job.level.name.lower(),
            job.flow,
            job.name,
            len(job.unfinished) or None,
            job.latest and f"{job.latest.finished_at:%Y-%m-%d %H:%M}",
            job.latest and f"{job.latest.state}: {job.latest.title}",
        )
        for job in health.jobs
    ]
    parts = [table(("STATE", "FLOW", "NAME", "OPEN", "FINISHED (UTC)", "LATEST RUN"), rows)]
    notes = [("Platform", concern) for concern in health.concerns]
    notes += [(job.name, concern) for job in health.jobs for concern in job.concerns]
    parts += [
        "\n  ".join(filter(None, (f"{name}: {note.reason}", note.detail, note.next_step)))
        for name, note in notes
    ]
    return printable("\n\n".join(parts))
