"""What every command shares: the chosen project, and the two ways to answer."""

import getpass
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from dds_pipelines.config.project_folder import ProjectFolder
    from dds_pipelines.storage.connections import Connection


@dataclass
class Invocation:
    """One call of `dds`: its global options, and whether it has printed its result."""

    project: str | None
    as_json: bool
    answered: bool = False

    @cached_property
    def project_folder(self) -> "ProjectFolder":
        from dds_pipelines.config.project_folder import ProjectFolder

        return ProjectFolder.find(self.project)

    def answer(self, data: Mapping[str, Any], text: str = "") -> None:
        """Print the command's one result: `data` under --json, else `text`."""
        self.answered = True
        if self.as_json:
            print(json.dumps(data, default=_json_value), flush=True)
        elif text:
            print(text, flush=True)


def invocation(context: typer.Context) -> Invocation:
    """Return the Invocation of the running command."""
    found: Invocation = context.obj
    return found


def command_group(summary: str) -> typer.Typer:
    """Create a group of commands with plain help and plain errors."""
    return typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns that are never cut, so that they survive a pipe. Counts align right."""
    body = [list(row) for row in rows]
    counts = {i for row in body for i, value in enumerate(row) if type(value) is int}
    cells = [list(headers), *([_cell(value) for value in row] for row in body)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(widths[i]) if i in counts else cell.ljust(widths[i])
            for i, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )


def printable(text: str) -> str:
    """Make text safe to print, so that users' data cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def _cell(value: object) -> str:
    return "" if value is None else printable(" ".join(str(value).split()))


def _json_value(value: object) -> str:
    return value.isoformat() if isinstance(value, date) else str(value)


def user_name() -> str:
    """Who runs the command."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under an id that has no name.
        return "unknown"


def record_audit(connection: "Connection", action: str, subject: str, detail: str = "") -> None:
    """Record in the audit trail what the command has done."""
    from dds_pipelines.web.access.audit import record

    record(connection, user_name(), "command line", action, subject, detail)
