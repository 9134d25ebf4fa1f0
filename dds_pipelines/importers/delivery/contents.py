"""Checks a delivery's files and headers against the layout, before anything is written."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from dds_pipelines.core.errors import BadData
from dds_pipelines.core.wording import counted
from dds_pipelines.importers.config.spec import FileSpec, member_key
from dds_pipelines.importers.errors import BadDelivery, BadHeaders
from dds_pipelines.sources.archives.member import Archive, Member, shown
from dds_pipelines.sources.csv.table import CsvTable
from dds_pipelines.tabular.validation import header_failures

MOST_COLUMNS = 1000
_MOST_LISTED = 30

Warn = Callable[[str], None]


@dataclass(frozen=True)
class DeliveredFile:
    """A file of a delivery, matched to its entry in the layout, with its header checked."""

    spec: FileSpec
    member: Member
    csv: CsvTable
    # Those that are loaded.
    headers: Sequence[str]
    unexpected_headers: int


def delivered_files(
    archive: Archive,
    files: Mapping[str, FileSpec],
    fixed: Mapping[str, Sequence[str]],
    warn: Warn,
) -> list[DeliveredFile]:
    """Find and check each file of the layout. `fixed` has each table's latest headers."""
    members = _members(archive, files, warn)
    delivered, errors = [], []
    for name, spec in files.items():
        try:
            delivered.append(_read_header(members[name], spec, fixed[spec.table], warn))
        except (BadData, BadHeaders) as error:
            errors.append((spec.table, str(error)))
    if errors:
        raise BadHeaders("\n".join(message for _, message in errors), errors[0][0])
    return delivered


def matching(archive: Archive, name: str, spec: FileSpec) -> list[Member]:
    """The members that go by this file's name, or by one of its other names."""
    keys = {member_key(other) for other in (name, *spec.also_named)}
    return [member for member in archive.members if member_key(member.name) in keys]


def open_csv(member: Member, spec: FileSpec, expected: Sequence[str]) -> CsvTable:
    """Read the header of a member, with the file options of `spec`."""
    # The reader numbers a repeated header, and refuses the repeat of one that it is told to find.
    distinct = [name for name in expected if f"{name} (2)" not in expected]
    return CsvTable(member.open, shown(member), spec, distinct)


def _members(archive: Archive, files: Mapping[str, FileSpec], warn: Warn) -> dict[str, Member]:
    found = {name: matching(archive, name, spec) for name, spec in files.items()}
    if missing := [name for name, members in found.items() if not members]:
        raise BadDelivery(
            f"{archive.name} lacks {_listed(missing)}. It holds "
            f"{_listed(map(shown, archive.members)) or 'no files'}. Have the sender include "
            "every file. If one has a new name or is no longer delivered, change the layout."
        )
    for name, members in found.items():
        if len(members) > 1:
            raise BadDelivery(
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


def _read_header(member: Member, spec: FileSpec, fixed: Sequence[str], warn: Warn) -> DeliveredFile:
    expected = spec.expected(fixed)
    csv = open_csv(member, spec, [*expected, *spec.retired])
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
