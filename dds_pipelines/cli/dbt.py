"""Commands for teams that model the results with dbt."""

from pathlib import Path
from typing import Annotated

import typer

from dds_pipelines.cli.common import command_group, invocation

app = command_group("For dbt projects that build on the results.")


@app.command()
def sources(
    context: typer.Context,
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="Default: standard output.")
    ] = None,
    key_prefix: Annotated[str, typer.Option(help="The one given to build_definitions.")] = "",
) -> None:
    """Write the staging and history tables as dbt sources, under the keys of their assets."""
    from dds_pipelines.config.drafts import write_lines
    from dds_pipelines.defs.dbt import dbt_sources
    from dds_pipelines.project import load_project

    call = invocation(context)
    text = dbt_sources(load_project(call.project_folder), key_prefix).rstrip()
    if file:
        write_lines(file, [text])
    call.answer({"file": file, "sources": text}, f"Wrote {file}." if file else text)
