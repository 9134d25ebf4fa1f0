"""What the gateway commands share: their options, and finding the gateway."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dds_pipelines.cli.common import invocation

if TYPE_CHECKING:
    from dds_pipelines.gateways import Gateway

Name = Annotated[str, typer.Argument(metavar="NAME|FILE", help="A gateway, or a gateway file.")]
Tenants = Annotated[list[str] | None, typer.Option(help="A key or name; repeatable.")]
Years = Annotated[
    list[str] | None, typer.Option(help="2024, current, previous or 2020..2023; repeatable.")
]
Datasets = Annotated[list[str] | None, typer.Option(help="Repeatable.")]


def gateway_of(context: typer.Context, name: str) -> "Gateway":
    """The gateway that the command names."""
    from dds_pipelines.config.project_folder import ProjectFolder
    from dds_pipelines.gateways import find_gateway

    call = invocation(context)
    # A file and its variables are enough, as in a container: this folder then serves as project.
    if Path(name).is_file() and not (call.project or os.environ.get("DDS_PROJECT")):
        call.project_folder = ProjectFolder(Path())
    return find_gateway(call.project_folder, name)
