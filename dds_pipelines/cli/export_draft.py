"""`dds export draft`"""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from dds_pipelines.cli.common import invocation, printable
from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import BadData, UsageError
from dds_pipelines.core.wording import counted


def _option(metavar: str, summary: str) -> Any:
    return typer.Option(metavar=metavar, help=summary)


def draft(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="Of the job and its other files.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A CSV, xlsx or Parquet file.")],
    timezone: Annotated[
        str | None, _option("ZONE", "Of the job, and of times without an offset.")
    ] = None,
    timestamp_marks: Annotated[
        str | None, _option("start|end", "Which end of its interval a time names.")
    ] = None,
    day_start: Annotated[
        str | None, _option("HH:MM", "When the file's date changes, as for gas days.")
    ] = None,
    interval: Annotated[str | None, _option("LENGTH", "Such as 15min, 1h, 1d or 1mo.")] = None,
    time_column: Annotated[
        list[str] | None, _option("NAME", "Give it twice for a date and a time.")
    ] = None,
    time_format: Annotated[str | None, _option("FORMAT", "strptime codes, or unix.")] = None,
    date_order: Annotated[str | None, _option("dmy|mdy", "Day or month first.")] = None,
    decimal: Annotated[str | None, _option("MARK", "The decimal mark.")] = None,
    encoding: Annotated[str | None, _option("NAME", "If the file is not UTF-8.")] = None,
    delimiter: Annotated[str | None, _option("MARK", "The mark between fields.")] = None,
    quoting: Annotated[
        bool | None, typer.Option(help="Whether quotes enclose fields, or are plain text.")
    ] = None,
    sheet: Annotated[str | None, _option("NAME", "The worksheet.")] = None,
    header_line: Annotated[int | None, _option("LINE", "The line of the column names.")] = None,
    names: Annotated[str | None, _option("A,B,...", "For a file without a header.")] = None,
    disregard: Annotated[
        list[str] | None, _option("unit|timezone", "What the file states wrongly.")
    ] = None,
) -> None:
    """Write a source, block, template, target and inactive job for a file of meter data."""
    from dds_pipelines.exports import draft_export

    call = invocation(context)
    options = {key: value for key, value in context.params.items() if key not in ("name", "file")}
    stated = {key: value for key, value in options.items() if value not in (None, (), [])}
    if names:
        stated["names"] = [column.strip() for column in names.split(",")]
    try:
        found = draft_export(call.project_folder, name, file, stated, utc_now())
    except (BadData, UsageError) as error:
        settings = dict.fromkeys(re.findall(r"`(\w+)`", str(error)))
        flags = ", ".join(f"--{key.replace('_', '-')}" for key in settings if key in options)
        remedy = f" This command takes that as {flags}." if flags else ""
        raise type(error)(f"{error}{remedy}") from None
    project = f" --project {shlex.quote(call.project)}" if call.project else ""
    preview = f"dds{project} export preview {name} --from {found.first_day} --to {found.end_day}"
    lines = [
        *(f"Wrote {call.project_folder.label(path)}" for path in found.files),
        f"The source reads {counted(found.values, 'value')} of {found.series:,} series.",
        *found.notes,
        f"See them with: {preview}",
    ]
    data = {"job": name, "files": found.files, "series": found.series, "values": found.values}
    days = {"from": found.first_day, "to": found.end_day}
    call.answer(data | days | {"notes": found.notes}, printable("\n".join(lines)))
