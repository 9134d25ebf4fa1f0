"""`dds import diff`, `history` and `undo`"""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Self

import typer

from dds_pipelines.cli.common import (
    Invocation,
    invocation,
    printable,
    record_audit,
    table,
    user_name,
)
from dds_pipelines.core.errors import PermanentError, UsageError
from dds_pipelines.core.wording import counted

if TYPE_CHECKING:
    from dds_pipelines.importers import Diff, RowChange, Version
    from dds_pipelines.runs.model import Run

Name = Annotated[str, typer.Argument(metavar="NAME", help="The folder under config/importers/.")]
TableName = Annotated[str, typer.Argument(metavar="TABLE", help="A table of the layout.")]
Limit = Annotated[
    int | None,
    typer.Option(min=0, help="Changed rows to show per table. Default: 200, or all with --json."),
]
_SHOWN_AS_TEXT = 200
_SIGNS = {"added": "+", "changed": "~", "removed": "-"}


class ChangeOutput:
    """Collects changes in a file and not in memory, since every row may have changed."""

    def __init__(self, call: Invocation, limit: int | None) -> None:
        self._call, self._comma = call, ""
        self._limit = _SHOWN_AS_TEXT if limit is None and not call.as_json else limit

    def __enter__(self) -> Self:
        self._file = tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace")
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def say(self, text: str) -> None:
        """Add a paragraph to the answer as text."""
        if not self._call.as_json:
            print(printable(text), end="\n\n", file=self._file)

    def add(self, diffs: Sequence["Diff"], **labels: str) -> None:
        for diff in diffs:
            if not self._call.as_json:
                self.say("\n".join(self._lines(diff)))
                continue
            for change in diff.changes(self._limit):
                fields = {name: {"from": a, "to": b} for name, (a, b) in change.fields.items()}
                data = change._asdict() | {"fields": fields} | labels
                self._file.write(self._comma + json.dumps(data))
                self._comma = ", "

    def _lines(self, diff: "Diff") -> Iterator[str]:
        added, changed, removed = counts = diff.counts()
        yield f"{diff.history.name}: {added:,} added, {changed:,} changed, {removed:,} removed"
        for change in diff.changes(self._limit) if any(counts) else ():
            yield from _change_lines(change)
        if (rest := sum(counts) - (self._limit or 0)) > 0:
            yield f"... and {counted(rest, 'more row')}. Raise --limit, or add --json."

    def answer(self, data: Mapping[str, Any]) -> None:
        """Print the command's result. Under --json, that is `data` with the changes."""
        self._call.answered = True
        self._file.seek(0)
        if not self._call.as_json:
            print(self._file.read().rstrip("\n"), flush=True)
            return
        print(json.dumps(data, default=str)[:-1], end=', "changes": [')
        shutil.copyfileobj(self._file, sys.stdout)
        print("]}", flush=True)


def _value(text: str | None) -> str:
    return "NULL" if text is None else json.dumps(text, ensure_ascii=False)


def _change_lines(change: "RowChange") -> Iterator[str]:
    yield f"{_SIGNS[change.change]} {' '.join(change.unique_key.splitlines())}"
    for name, (old, new) in change.fields.items():
        values = [old, new] if change.change == "changed" else [new if old is None else old]
        yield f"    {name}: {' -> '.join(map(_value, values))}"


def diff(
    context: typer.Context,
    name: Name,
    since: Annotated[
        str | None,
        typer.Option("--from", metavar="TIME", help="Inclusive. Default: one delivery's date."),
    ] = None,
    until: Annotated[
        str | None, typer.Option("--to", metavar="TIME", help="Exclusive. Default: no end.")
    ] = None,
    only: Annotated[
        str | None, typer.Option("--table", metavar="TABLE", help="Default: all tables.")
    ] = None,
    limit: Limit = None,
) -> None:
    """What the deliveries of a period have changed. Default: the last imported delivery."""
    from dds_pipelines.core.calendars import format_time, parse_time
    from dds_pipelines.importers import load_importer, read_history, table_named

    call = invocation(context)
    importer = load_importer(call.project_folder, name)
    start, end = (None if t is None else parse_time(t, importer.zone) for t in (since, until))
    if start and end and start >= end:
        raise UsageError("The period is empty: `--to` is exclusive, and must lie after `--from`.")
    only = only and table_named(importer, only)
    with (
        call.project_folder.connect() as connection,
        read_history(connection, importer) as reader,
        ChangeOutput(call, limit) as output,
    ):
        delivery, diffs, notes = None, [], list[str]()
        standing = reader.standing()
        loads = [load for load in standing if not end or load.valid_from < end]
        if start:
            loads = [load for load in loads if load.valid_from >= start]
            diffs = reader.diffs(start, end)
        elif end and (loads := loads[-1:]):
            delivery, diffs = loads[0].name, reader.diffs_at(loads[0].valid_from)
        elif not end and (last := reader.last_delivery()):
            delivery, loads = last.load.name, [last.load]
            notes, diffs = reader.undo_preview(last)
        for load in (load for load in standing if load.valid_from == end):
            notes.append(f"{load.name} is left out, because `--to` is exclusive.")
        named = [f"{n.name}, valid from {format_time(n.valid_from, importer.zone)}" for n in loads]
        if len(named) > 1:
            named = [f"{len(named):,} deliveries. First: {named[0]}. Last: {named[-1]}."]
        none = f"{name} has no delivery{' in that period' * bool(start or end)}."
        output.say("\n".join([*(named or [none]), *notes]))
        output.add([diff for diff in diffs if only in (None, diff.history.name)])
        times = {"from": start and start.isoformat(), "to": end and end.isoformat()}
        output.answer({"delivery": delivery, "notes": notes, **times})


def history(
    context: typer.Context,
    name: Name,
    table_name: TableName,
    parts: Annotated[
        list[str],
        typer.Argument(metavar="KEY...", help="The UniqueCurrentKey, or each key column's value."),
    ],
) -> None:
    """The versions of one row, each with the fields that it changed."""
    from dds_pipelines.core.calendars import format_time
    from dds_pipelines.importers import load_importer, read_history, table_named, unique_key

    call = invocation(context)
    importer = load_importer(call.project_folder, name)
    table_name, key = table_named(importer, table_name), unique_key(parts)
    with call.project_folder.connect() as connection, read_history(connection, importer) as reader:
        if not (versions := reader.versions(table_name, key)):
            similar = ", ".join(reader.keys_starting_with(table_name, key, 10))
            hint = f" Keys that start like it: {similar}." if similar else ""
            call.answer({"table": table_name, "key": key, "versions": []})
            raise PermanentError(f'{table_name} has never had the key "{key}".{hint}')
    rows = []
    for before, version in zip([None, *versions], versions, strict=False):
        end = format_time(version.valid_to, importer.zone) if version.valid_to else "open"
        period = [format_time(version.valid_from, importer.zone), end, version.delivery]
        for field in _new_fields(before, version) or ["(as before)"]:
            rows.append([*period, field])
            period = [""] * len(period)
    data = {"table": table_name, "key": key, "versions": [one._asdict() for one in versions]}
    call.answer(data, table(["VALID FROM", "VALID TO", "DELIVERY", "FIELDS"], rows))


def _new_fields(before: "Version | None", version: "Version") -> list[str]:
    old = before.fields if before else {}
    return [
        f"{name}: {f'{_value(old[name])} -> ' if old else ''}{_value(value)}"
        for name, value in version.fields.items()
        if value != old.get(name)
    ]


def undo(
    context: typer.Context,
    name: Name,
    yes: Annotated[bool, typer.Option("--yes", help="Without it, nothing is changed.")] = False,
) -> None:
    """Take the last imported delivery back, as if it had never come."""
    from dds_pipelines.core.calendars import format_time
    from dds_pipelines.importers import load_importer, read_history, undo_delivery

    call = invocation(context)
    importer = load_importer(call.project_folder, name)
    with call.project_folder.connect() as connection, read_history(connection, importer) as reader:
        last = reader.last_delivery()
    if last is None:
        raise PermanentError(f"{name} has no delivery to undo.")
    if not yes:
        raise UsageError(
            f"This would take back {last.load.name}, valid from "
            f"{format_time(last.load.valid_from, importer.zone)}. `dds import diff {name}` shows "
            "its changes. Add --yes to do it."
        )
    conclude(call, name, undo_delivery(importer, last.load.run_id, user_name()))


def conclude(call: Invocation, name: str, run: "Run") -> None:
    """Print how an undo or an adoption has ended, and add it to the audit trail."""
    # The log has told of an error already.
    data = {"run": run.id, "state": run.state, **run.result, "report": run.report}
    call.answer(
        data | {"warnings": run.warnings, "error": run.error}, printable("\n".join(run.report))
    )
    if run.state != "success":
        raise typer.Exit(2 if run.error_type == UsageError.__name__ else 1)
    with call.project_folder.connect() as connection:
        action, subject = run.parameters["mode"], run.parameters["delivery"]
        record_audit(connection, action, f"importer {name}", subject)
