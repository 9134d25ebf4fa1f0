"""Commands on the platform's database."""

import logging
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from dds_pipelines.cli.common import command_group, invocation
from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import Unreachable, UsageError

if TYPE_CHECKING:
    from dds_pipelines.storage.cluster import Cluster

log = logging.getLogger(__name__)

app = command_group("The platform's database.")


@app.command()
def reader(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The login's name.")],
    schema: Annotated[
        list[str] | None, typer.Option(help="Only this result schema. May be repeated.")
    ] = None,
    clearance: Annotated[
        Confidentiality, typer.Option(help="It sees no exported series above this level.")
    ] = Confidentiality.INTERNAL,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the login instead.")] = False,
) -> None:
    """Make a login for BI tools that reads the results and nothing else, and print its URL.

    Run it again for a new password, or after adding a result schema. The private server is
    opened on 127.0.0.1 for it, and keeps running until `dds db stop`.
    """
    from dds_pipelines.operations.readers import create_reader, remove_reader

    call = invocation(context)
    if remove:
        remove_reader(call.project_folder, name)
        call.answer({"removed": name}, f"Removed {name}.")
        return
    login = create_reader(call.project_folder, name, schema or (), clearance)
    if clearance < Confidentiality.CONFIDENTIAL:
        log.info("It sees exported series up to %s. --clearance chooses another level.", clearance)
    if cluster := call.project_folder.cluster:
        cluster.keep_running(True)
    call.answer(asdict(login), login.url)


@app.command()
def reclassify(context: typer.Context) -> None:
    """Apply the series' present confidentiality to the readers now, and not within the hour."""
    from dds_pipelines.exports import reclassify as reclassify_exports

    call = invocation(context)
    with call.project_folder.connect() as connection:
        if problem := reclassify_exports(call.project_folder, connection, utc_now()):
            raise Unreachable(problem)
    call.answer({"reclassified": True}, "Readers see the series by their present levels.")


@app.command()
def start(context: typer.Context) -> None:
    """Keep the private server running between commands, and print its URL for psql."""
    cluster = _private(context)
    invocation(context).project_folder.connect().close()
    cluster.keep_running(True)
    invocation(context).answer({"url": cluster.url}, cluster.url)


@app.command()
def stop(context: typer.Context) -> None:
    """Undo `start`: the private server stops as soon as no dds process needs it."""
    cluster = _private(context)
    if cluster.is_running():
        cluster.acquire()
    cluster.keep_running(False)
    cluster.release()
    running = cluster.is_running()
    text = "It stops with the last dds process that uses it." if running else "Stopped."
    invocation(context).answer({"running": running}, text)


@app.command()
def listen(
    context: typer.Context,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 5433,
) -> None:
    """Choose where readers reach the private server. This restarts it."""
    from dds_pipelines.operations.readers import open_to_network

    open_to_network(_private(context), host, port)
    invocation(context).answer({"host": host, "port": port}, f"Readers reach it at {host}:{port}.")


def _private(context: typer.Context) -> "Cluster":
    if cluster := invocation(context).project_folder.cluster:
        return cluster
    raise UsageError("This project has no private server: DDS_DATABASE_URL names another.")
