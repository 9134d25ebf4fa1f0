"""Checks a delivery's files and headers against the layout, before anything is written."""

import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from dds_pipelines.core.errors import BadData
from dds_pipelines.core.wording import counted
from dds_pipelines.importers.config.spec import FileSpec, member_key
from dds_pipelines.importers.delivery.zip import Zip, shown
from dds_pipelines.importers.errors import BadHeaders, BadZip
from dds_pipelines.sources.csv.table import CsvTable
from dds_pipelines.tabular.validation import header_failures

MOST_COLUMNS = 1000
_MOST_LISTED = 30

Warn = Callable[[str], None]


@dataclass(frozen=True)
class DeliveredFile:
    spec: FileSpec
    member: zipfile.ZipInfo
    csv: CsvTable
    # Those that are loaded.
    headers: Sequence[str]
    unexpected_headers: int

    @property
    def modified_at(self) -> datetime | None:
        """The member's time by the sender's clock. Programs that give none write 1980."""
        with suppress(ValueError):
            if self.member.date_time[0] > 1980:
                return datetime(*self.member.date_time)
        return None


def delivered_files(
    archive: Zip, files: Mapping[str, FileSpec], fixed: Mapping[str, Sequence[str]], warn: Warn
) -> list[DeliveredFile]:
    """`fixed` holds, by table, the headers that the latest delivery filled."""
    members = _members(archive, files, warn)
    delivered, errors = [], []
    for name, spec in files.items():
        try:
            delivered.append(_read_header(archive, members[name], spec, fixed[spec.table], warn))
        except (BadData, BadHeaders) as error:
            errors.append((spec.table, str(error)))
    if errors:
        raise BadHeaders("\n".join(message for _, message in errors), errors[0][0])
    return delivered


def matching(archive: Zip, name: str, spec: FileSpec) -> list[zipfile.ZipInfo]:
    keys = {member_key(other) for other in (name, *spec.also_named)}
    return [member for member in archive.members if member_key(member.filename) in keys]


def open_csv(
    archive: Zip, member: zipfile.ZipInfo, spec: FileSpec, expected: Sequence[str]
) -> CsvTable:
    # The reader numbers a repeated header, and refuses the repeat of one that it is told to find.
    distinct = [name for name in expected if f"{name} (2)" not in expected]
    return CsvTable(archive.opener(member), shown(member), spec, distinct)


def _members(archive: Zip, files: Mapping[str, FileSpec], warn: Warn) -> dict[str, zipfile.ZipInfo]:
    found = {name: matching(archive, name, spec) for name, spec in files.items()}
    if missing := [name for name, members in found.items() if not members]:
        raise BadZip(
            f"{archive.name} lacks {_listed(missing)}. It holds "
            f"{_listed(map(shown, archive.members)) or 'no files'}. Have the sender include every "
            "file. If one has a new name or is no longer delivered, change the layout."
        )
    for name, members in found.items():
        if len(members) > 1:
            raise BadZip(
                f"{archive.name} holds {name} more than once: {_listed(map(shown, members))}. "
                "Have it sent with one of them."
            )
    chosen = {name: members[0] for name, members in found.items()}
    if unknown := [shown(member) for member in archive.members if member not in chosen.values()]:
        warn(
            f"{archive.name}: skipped {counted(len(unknown), 'unknown file')}: "
            f"{_listed(unknown)}. Only the files that the layout lists are imported."
        )
    return chosen


def _read_header(
    archive: Zip, member: zipfile.ZipInfo, spec: FileSpec, fixed: Sequence[str], warn: Warn
) -> DeliveredFile:
    expected = spec.expected(fixed)
    csv = open_csv(archive, member, spec, [*expected, *spec.retired])
    place = f"{csv.file}, line {csv.header_line}"
    if len(csv.names) > MOST_COLUMNS:
        raise BadHeaders(f"{place}: it has over {MOST_COLUMNS} columns, more than a table holds.")
    found = [name for name in csv.names if name not in spec.retired]
    failures = header_failures(found, expected)
    if missing := [f.column for f in failures if f.check == "missing_column"]:
        remedy = "list it under `retired`" if spec.incomplete else "remove it from the layout"
        raise BadHeaders(
            f"{place}: the header lacks {_listed(missing)}. It has {_listed(csv.names)}. "
            f"Have the sender include every field. If one is no longer delivered, {remedy}."
        )
    extra = [f.column for f in failures if f.check == "extra_column"]
    if spec.incomplete and not fixed:
        return DeliveredFile(spec, member, csv, found, 0)
    if extra:
        warn(
            f"{place}: skipped {counted(len(extra), 'unexpected header')}: {_listed(extra)}. "
            "List a header under `columns` to import it, or under `retired` to end this warning."
        )
    return DeliveredFile(spec, member, csv, expected, len(extra))


def _listed(names: Iterable[str]) -> str:
    quoted = [f'"{name[:200]}"' for name in names]
    rest = len(quoted) - _MOST_LISTED
    return ", ".join(quoted[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")
