"""`dds import layout` and `adopt`"""

import logging
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from dds_pipelines.cli.common import Invocation, invocation, user_name
from dds_pipelines.cli.import_changes import Name, TableName, conclude
from dds_pipelines.core.errors import BadData, UsageError

log = logging.getLogger(__name__)

Encoding = Annotated[str | None, typer.Option(help="The encoding, if not UTF-8.")]
Delimiter = Annotated[str | None, typer.Option(help="The mark between fields.")]
Sheet = Annotated[str | None, typer.Option(help="The worksheet, if several hold data.")]
Decimal = Annotated[str | None, typer.Option(metavar=".|,", help="The decimal mark.")]
DateOrder = Annotated[str | None, typer.Option(metavar="dmy|mdy", help="Day or month first.")]
Missing = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="A text that stands for no value.")
]


class EndUnit(StrEnum):
    """The unit of an inclusive end."""

    DAY = "day"
    SECOND = "second"
    MILLISECOND = "millisecond"
    MICROSECOND = "microsecond"
    NONE = "none"


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def layout(
    context: typer.Context,
    delivery: Annotated[
        Path, typer.Argument(metavar="FILE", help="A delivery: ZIP, gzip, CSV, xlsx or Parquet.")
    ],
    write: Annotated[
        str | None, typer.Option(metavar="NAME", help="Save the draft as this importer's layout.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="With --write: replace the present layout.")
    ] = False,
    dated: Annotated[
        bool, typer.Option("--dated", help="Take ValidFrom from the date in the name.")
    ] = False,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    quoting: Annotated[
        bool | None, typer.Option(help="Whether quotes enclose fields, or are plain text.")
    ] = None,
    sheet: Sheet = None,
    header_line: Annotated[int | None, typer.Option(help="The line of the column names.")] = None,
    names: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="The columns of a file without a header.")
    ] = None,
    footer_rows: Annotated[int | None, typer.Option(help="Rows to leave out at the end.")] = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
    missing: Missing = None,
) -> None:
    """Draft a complete layout.yaml, with types and keys, from a delivery."""
    from dds_pipelines.config.drafts import write_lines
    from dds_pipelines.importers import draft_layout, load_importer, load_importers

    call = invocation(context)
    path = None if write is None else _layout_path(call, write, force)
    try:
        importers, broken = load_importers(call.project_folder)
    except UsageError:
        importers, broken = {}, {}
    for name in broken.keys() & {write} if write else broken:
        # As after `dds import layout FILE > layout.yaml`, which empties the file first.
        log.warning(
            "The config of %s is empty or broken, so the draft cannot keep its table names. "
            "If it has a history, compare them before you import.",
            name,
        )
    options = _given(encoding=encoding, delimiter=delimiter, quoting=quoting, sheet=sheet)
    options |= _given(header_line=header_line, footer_rows=footer_rows, missing=missing or None)
    options |= _given(decimal=decimal, date_order=date_order)
    options |= _given(names=names and [name.strip() for name in names.split(",")])
    candidates, owner = ([], importers.get(write)) if write else (list(importers.values()), None)
    try:
        text = draft_layout(delivery, candidates, options, owner=owner, is_dated=dated)
    except BadData as error:
        raise BadData(
            f"{error} This command takes such settings as options: see `dds import layout --help`."
        ) from error
    if path and write:
        write_lines(path, [text])
        log.info("Wrote %s.", call.project_folder.label(path))
        load_importer(call.project_folder, write)
    call.answer({"layout": text, "file": path}, text)


def _layout_path(call: Invocation, name: str, may_replace: bool) -> Path:
    from dds_pipelines.config.drafts import new_file
    from dds_pipelines.config.folder import ENDINGS

    folder = new_file(call.project_folder.config / "importers", name).with_suffix("")
    paths = [folder / f"layout{ending}" for ending in ENDINGS]
    present = next(filter(Path.exists, paths), None)
    if present and not (may_replace and present.suffix != ".json"):
        raise UsageError(
            f"{call.project_folder.label(present)} exists already. With --force, a YAML file is "
            "replaced by a draft that keeps its tables, keys and settings, but not its comments."
        )
    return present or paths[0]


def adopt(
    context: typer.Context,
    name: Name,
    table_name: TableName,
    file: Annotated[
        Path | None,
        typer.Argument(metavar="[FILE]", help="The SCD2 table as CSV, xlsx or Parquet."),
    ] = None,
    from_table: Annotated[
        str | None, typer.Option(metavar="SCHEMA.NAME", help="The SCD2 table in a database.")
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="That database, or '${NAME}'. Default: the platform's.")
    ] = None,
    valid_from_column: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The start of each version.")
    ] = None,
    valid_to_column: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The end of each version.")
    ] = None,
    deleted_column: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="True in rows that only mark a deletion.")
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="HEADER=COLUMN", help="The source's column for one of the layout."),
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="A column to leave out.")
    ] = None,
    open_ends: Annotated[
        list[str] | None,
        typer.Option("--open", metavar="TEXT", help="An end that means open, as written."),
    ] = None,
    inclusive_end: Annotated[
        EndUnit | None, typer.Option(help="An end names the last day or second that a row held.")
    ] = None,
    timezone: Annotated[
        str | None, typer.Option(help="Of times without an offset. Default: the layout's.")
    ] = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    sheet: Sheet = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
    missing: Missing = None,
) -> None:
    """Take over an existing SCD2 table. With no FILE or --from-table, the one in TABLE's place."""
    from dds_pipelines.config.variables import expand
    from dds_pipelines.importers import Adoption, adopt_table, load_importer, table_named

    call = invocation(context)
    importer = load_importer(call.project_folder, name)
    if (file and from_table) or (url and not from_table):
        raise UsageError("Name either a FILE, or a table with --from-table and perhaps --url.")
    if any("=" not in pair for pair in column or ()):
        raise UsageError("Write --column as HEADER=COLUMN.")
    url, unset = expand(url, call.project_folder.variable)
    for _, variable in unset:
        raise UsageError(f"The variable {variable} is not set.")
    options = _given(timezone=timezone, encoding=encoding, delimiter=delimiter, sheet=sheet)
    adoption = Adoption(
        table=table_named(importer, table_name),
        file=file,
        source_table=from_table,
        url=url,
        valid_from=valid_from_column,
        valid_to=valid_to_column,
        deleted=deleted_column,
        columns={h: c or None for h, _, c in (pair.rpartition("=") for pair in column or ())},
        skipped=skip or (),
        open_ends=open_ends or (),
        inclusive_end=inclusive_end,
        options=options | _given(decimal=decimal, date_order=date_order, missing=missing),
    )
    conclude(call, name, adopt_table(importer, adoption, user_name()))
