"""Checks a delivery's files and headers against the layout, before anything is written."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import pyarrow as pa

from dds_pipelines.core.errors import BadData
from dds_pipelines.core.wording import counted
from dds_pipelines.importers.config.spec import MOST_COLUMNS, FileSpec, member_key
from dds_pipelines.importers.errors import BadDelivery, BadHeaders
from dds_pipelines.sources.archives.member import Archive, Member, shown
from dds_pipelines.sources.archives.opening import open_member
from dds_pipelines.sources.csv.table import CsvTable
from dds_pipelines.sources.table import Batch, TabularFile
from dds_pipelines.tabular.validation import header_failures

_MOST_LISTED = 30

Warn = Callable[[str], None]


@dataclass(frozen=True)
class DeliveredFile:
    """A file of a delivery, matched to its entry in the layout, with its header checked."""

    spec: FileSpec
    member: Member
    table: TabularFile
    # Each header that is loaded, with its name in this file. None for an absent optional one.
    sources: Mapping[str, str | None]
    unexpected_headers: int

    @property
    def headers(self) -> list[str]:
        return list(self.sources)

    @property
    def names(self) -> list[str]:
        """The columns to read, as the file calls them."""
        return [name for name in self.sources.values() if name]


def by_header(batch: Batch, sources: Mapping[str, str | None]) -> Batch:
    """The batch under the layout's headers, given the column for each."""
    empty = pa.nulls(len(batch), pa.string())
    columns = [batch.data[name] if name else empty for name in sources.values()]
    return Batch(batch.file, pa.record_batch(columns, list(sources)), batch.lines)


def delivered_files(
    archive: Archive,
    files: Mapping[str, FileSpec],
    fixed: Mapping[str, Sequence[str]],
    scratch: Path,
    warn: Warn,
) -> list[DeliveredFile]:
    """Find and check each file of the layout. `fixed` has each table's latest headers."""
    members = _members(archive, files, warn)
    delivered, errors = [], []
    for name, spec in files.items():
        try:
            table = open_file(members[name], spec, spec.expected(fixed[spec.table]), scratch)
            sources, unexpected = match_headers(table, spec, fixed[spec.table], warn)
            delivered.append(DeliveredFile(spec, members[name], table, sources, unexpected))
        except (BadData, BadHeaders) as error:
            errors.append((spec.table, str(error)))
    if errors:
        raise BadHeaders("\n".join(message for _, message in errors), errors[0][0])
    return delivered


def matching(
    archive: Archive, files: Mapping[str, FileSpec], *, alone: bool = False
) -> dict[str, list[Member]]:
    """The members that go by each file's name, or by one of its other names.

    With `alone`, a file outside a ZIP may have any name, if it can fill the layout by itself.
    """
    if alone and not archive.is_zip and (len(files) == 1 or all(f.sheet for f in files.values())):
        return {name: list(archive.members) for name in files}
    names = {name: set(map(member_key, (name, *spec.also_named))) for name, spec in files.items()}
    exact = set[str]().union(*names.values())

    def fits(member: Member, name: str) -> bool:
        if (key := member_key(member.name)) in exact:
            return key in names[name]
        # Only `*` is special.
        patterns = (re.sub(r"[?[]", r"[\g<0>]", written) for written in names[name])
        return any(fnmatchcase(key, pattern) for pattern in patterns)

    return {name: [member for member in archive.members if fits(member, name)] for name in files}


def open_file(
    member: Member, spec: FileSpec, expected: Sequence[str], scratch: Path | None = None
) -> TabularFile:
    """Read the header of a member, with the file options of `spec`."""
    known = [*expected, *spec.other_names, *spec.retired]
    # The reader numbers a repeated header, and refuses the repeat of one that it is told to find.
    distinct = [name for name in known if f"{name} (2)" not in known]
    return open_member(member, spec, distinct, scratch)


def _members(archive: Archive, files: Mapping[str, FileSpec], warn: Warn) -> dict[str, Member]:
    found = matching(archive, files, alone=True)
    if missing := [name for name, members in found.items() if not members]:
        held = f"It holds {_listed(map(shown, archive.members)) or 'no files'}"
        raise BadDelivery(
            f"{archive.name} lacks {_listed(missing)}. "
            f"{held if archive.is_zip else 'It is a single file, and no ZIP'}. Have the sender "
            "include every file. If one has a new name or has ended, change the layout."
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


def source_of(header: str, spec: FileSpec, names: Collection[str]) -> str | None:
    """Which of a file's columns holds this header."""
    return next((name for name in (header, *spec.column(header).also_named) if name in names), None)


def match_headers(
    table: TabularFile, spec: FileSpec, fixed: Sequence[str], warn: Warn
) -> tuple[dict[str, str | None], int]:
    """Each header to load with its name in the file, and the number of unexpected columns."""
    place = f"{table.file}, line {table.header_line}" if isinstance(table, CsvTable) else table.file
    if len(table.names) > MOST_COLUMNS:
        raise BadHeaders(f"{place}: it has over {MOST_COLUMNS} columns, more than a table holds.")
    found = dict.fromkeys(name for name in table.names if name not in spec.retired)
    sources = {header: source_of(header, spec, found) for header in spec.expected(fixed)}
    expected = [n or h for h, n in sources.items() if n or not spec.column(h).optional]
    # With the expected names, the file can be read while pandera is still loading.
    failures = header_failures(list(found), expected) if found.keys() != set(expected) else []
    if missing := [f.column for f in failures if f.check == "missing_column"]:
        remedy = "list it under `retired`" if spec.incomplete else "remove it from the layout"
        raise BadHeaders(
            f"{place}: the header lacks {_listed(missing)}. It has {_listed(table.names)}. "
            f"Have the sender include every field. If one is no longer delivered, {remedy}. "
            "If it has another name, use `also_named`; if older files lack it, `optional: true`."
        )
    extra = [f.column for f in failures if f.check == "extra_column"]
    if spec.incomplete and not fixed:
        headers = {name: header for header, name in sources.items()}
        return {headers.get(name, name): name for name in found} | sources, 0
    if extra:
        warn(
            f"{place}: skipped {counted(len(extra), 'unexpected header')}: {_listed(extra)}. "
            "List a header under `columns` to import it, or under `retired` to end this warning."
        )
    return sources, len(extra)


def _listed(names: Iterable[str]) -> str:
    quoted = [f'"{name[:200]}"' for name in names]
    rest = len(quoted) - _MOST_LISTED
    return ", ".join(quoted[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")
