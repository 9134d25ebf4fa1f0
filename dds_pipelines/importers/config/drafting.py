"""`dds import layout`: a complete layout, drafted from one delivery."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import BaseModel

from dds_pipelines.config.drafts import as_yaml, settings
from dds_pipelines.config.validation import validate
from dds_pipelines.importers.config.profiling import Profile, profile
from dds_pipelines.importers.config.spec import LONGEST_TABLE_NAME, ColumnSpec, FileSpec
from dds_pipelines.importers.delivery.contents import matching, open_file, source_of
from dds_pipelines.importers.delivery.name_format import guess_format
from dds_pipelines.importers.errors import BadDelivery
from dds_pipelines.importers.importer import Importer
from dds_pipelines.sources.archives.member import Archive, Limits, Member, shown
from dds_pipelines.sources.archives.opening import open_archive

log = logging.getLogger(__name__)

_TABLE_ENDINGS = (".csv", ".tsv", ".xlsx", ".xlsm", ".parquet", ".pq")


def draft_layout(
    path: Path,
    importers: Sequence[Importer],
    options: Mapping[str, Any],
    *,
    owner: Importer | None = None,
    is_dated: bool = False,
) -> str:
    """Draft a layout as YAML, reading every file with the given file options.

    The draft keeps the tables and settings of `owner`, or else of the importer that fits best.
    """
    with open_archive(path, path.name, Limits()) as archive:
        fitting = [importer for importer in importers if _fits(archive, importer)]
        owner = owner or max(fitting, key=lambda importer: len(importer.files), default=None)
        lines = [f"# Drafted from {as_yaml(path.name)}. One delivery proves no key: check each."]
        if owner:
            log.info("Building on %s.", owner.project_folder.label(owner.layout_path))
            lines += settings(_written(owner.layout, "files"))
        if not (owner and owner.layout.delivery_date):
            lines += _date_lines(path.name, is_dated)
        lines += [*settings({} if owner else options), "files:"]
        for name, member, spec in _files(archive, owner):
            own = _written(owner.layout.files[name]) if owner and name in owner.files else {}
            if options:
                spec = validate(FileSpec, {**_written(spec), **options}, "", lambda name: None)
                own |= options if owner else {}
            table = open_file(member, spec, spec.listed)
            found = profile(table, [header for header in table.names if header not in spec.retired])
            lines += _file_lines(name, spec, own, found)
    return "\n".join(lines)


def _date_lines(name: str, is_dated: bool) -> list[str]:
    name_format = guess_format(_stem(name))
    if is_dated and not name_format:
        raise BadDelivery(
            f"{name} holds no date that can be read in just one way. Leave --dated out, and write "
            "`delivery_date` into the layout yourself."
        )
    lines = settings({"delivery_date": {"name_format": name_format}}) if name_format else []
    if is_dated or not lines:
        return lines
    log.info("The name holds a date. To make that the ValidFrom of its rows, add --dated.")
    return ["# Without the next line, rows are valid from their load time.", f"# {lines[0]}"]


def _stem(name: str) -> str:
    return re.sub(r"(?i)(\.[a-z][a-z0-9]{1,6})?(\.gz)?$", "", name, count=1)


def _fits(archive: Archive, importer: Importer) -> bool:
    return all(matching(archive, importer.files).values())


def _files(archive: Archive, owner: Importer | None) -> Iterator[tuple[str, Member, FileSpec]]:
    others = list(archive.members)
    for name, members in matching(archive, owner.files, alone=True).items() if owner else ():
        if not (owner and members):
            raise BadDelivery(f"{archive.name} lacks {name}, which the present layout lists.")
        others = [member for member in others if member is not members[0]]
        yield name, members[0], owner.files[name]
    tables = [m for m in others if not archive.is_zip or m.name.lower().endswith(_TABLE_ENDINGS)]
    tables = tables or ([] if owner else [m for m in others if m.name.lower().endswith(".txt")])
    if not tables and not owner:
        held = ", ".join(map(shown, others[:30])) or "no files"
        raise BadDelivery(f"{archive.name} holds no CSV, xlsx or Parquet file. It holds {held}.")
    taken = {spec.table for spec in owner.files.values()} if owner else set()
    names = [PurePosixPath(member.name.replace("\\", "/")).name for member in tables]
    patterns = list(map(_pattern, names))
    for member, name, pattern in zip(tables, names, patterns, strict=True):
        name = pattern if patterns.count(pattern) == 1 else name
        table = next(table for table in _table_names(_stem(name)) if table not in taken)
        taken.add(table)
        yield name, member, FileSpec(table=table, incomplete=True)


def _pattern(name: str) -> str:
    """The name with `*` for its date, which will be another in the next delivery."""
    stem = _stem(name)
    dated = guess_format(stem, even_if_ambiguous=True)
    if not dated:
        return name
    return re.sub(r"%[^%].*%[^%]", "*", dated).replace("%%", "%") + name.removeprefix(stem)


def _table_names(stem: str) -> Iterator[str]:
    name = re.sub(r"\W+", "_", re.sub(r"^\*[\W_]*|[\W_]*\*", "", stem)).encode() or b"rows"
    for number in count(1):
        suffix = f"_{number}" if number > 1 else ""
        yield name[: LONGEST_TABLE_NAME - len(suffix)].decode(errors="ignore") + suffix


def _headers(spec: FileSpec, names: Sequence[str]) -> dict[str, tuple[str, ColumnSpec | None]]:
    """For each of the file's columns, its header in the draft and what the layout says of it."""
    known = {name: h for h in spec.columns if (name := source_of(h, spec, names))}
    headers = {n: (known.get(n, n), spec.columns.get(known.get(n, ""))) for n in names}
    for place, (former, column) in enumerate(spec.columns.items()):
        # A new name in the very place of one that is gone.
        name = names[place] if place < len(names) and not spec.incomplete else None
        if name and name not in known and not column.optional and former not in known.values():
            log.warning('"%s" is taken for the new name of "%s". Check that.', name, former)
            renamed = column.model_copy(update={"also_named": (former, *column.also_named)})
            headers[name] = (name, renamed)
    return headers


def _file_lines(name: str, spec: FileSpec, own: dict[str, Any], found: Profile) -> Iterator[str]:
    headers = _headers(spec, list(found.types))
    renamed = {old: new for new, column in headers.values() if column for old in column.also_named}
    keys = [[headers[part][0] for part in key] for key in found.keys]
    key = [renamed.get(part, part) for part in spec.key] or next(iter(keys), [])
    yield f"  {as_yaml(name, is_key=True)}:  # {found.rows:,} rows"
    yield f"    table: {as_yaml(spec.table)}"
    settled = ("table", "key", "columns", "incomplete")
    yield from settings({k: v for k, v in own.items() if k not in settled}, "    ")
    others = [as_yaml(other) for other in keys if set(other) != set(key)][:3]
    remark = f"  # also unique: {', '.join(others)}" if others else ""
    remark = remark if key else "  # none was found, so the whole row is the key"
    yield f"    key: {as_yaml(key)}{remark}"
    yield "    columns:"
    columns: dict[str, Any] = {}
    for source, kind in found.types.items():
        header, listed = headers[source]
        # As decimals, the keys 1.1 and 1.10 would be one.
        columns[header] = {"type": "text" if kind == "decimal" and header in key else kind}
        if listed:
            columns[header] |= _written(listed)
        elif header in key and source in found.never_empty:
            columns[header]["on_error"] = "fail"
    absent = {h: _written(c) for h, c in spec.columns.items() if c.optional and h not in columns}
    yield from settings(columns | absent, "      ")


def _written(model: BaseModel, *without: str) -> dict[str, Any]:
    return model.model_dump(by_alias=True, exclude_unset=True, exclude=set(without))
