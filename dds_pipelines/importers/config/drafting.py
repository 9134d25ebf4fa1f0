"""`dds import layout`: a complete layout, drafted from one delivery."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import BaseModel

from dds_pipelines.config.validation import validate
from dds_pipelines.config.variables import escape_variables
from dds_pipelines.importers.config.profiling import Profile, profile
from dds_pipelines.importers.config.spec import LONGEST_TABLE_NAME, FileSpec
from dds_pipelines.importers.delivery.contents import matching, open_csv
from dds_pipelines.importers.errors import BadDelivery
from dds_pipelines.importers.importer import Importer
from dds_pipelines.sources.archives.member import Archive, Limits, Member, shown
from dds_pipelines.sources.archives.opening import open_archive

log = logging.getLogger(__name__)

_PLAIN = re.compile(r"(?!null$)[^\W\d]([\w .-]*\w)?", re.IGNORECASE)


def draft_layout(path: Path, importers: Sequence[Importer], options: Mapping[str, Any]) -> str:
    """Draft a layout as YAML, reading every file with the given file options.

    If the delivery fits one of the importers, the draft keeps that layout's tables and settings.
    """
    with open_archive(path, path.name, Limits()) as archive:
        owner = max(importers, key=lambda importer: _fit(archive, importer), default=None)
        owner = owner if owner and _fit(archive, owner) else None
        lines = [f"# Drafted from {_yaml(path.name)}. One delivery proves no key: check each."]
        if owner:
            log.info("Building on %s.", owner.project_folder.label(owner.layout_path))
            lines += _settings(_written(owner.layout, "files"), "")
        lines += _settings({} if owner else options, "")
        lines.append("files:")
        for name, member, spec in _files(archive, owner):
            own = _written(owner.layout.files[name]) if owner and name in owner.files else {}
            if options:
                spec = validate(FileSpec, {**_written(spec), **options}, "", lambda name: None)
                own |= options if owner else {}
            csv = open_csv(member, spec, spec.listed)
            found = profile(csv, [header for header in csv.names if header not in spec.retired])
            lines += _file_lines(name, spec, own, found)
    return "\n".join(lines)


def _fit(archive: Archive, importer: Importer) -> int:
    """The number of its files, if the delivery has them all."""
    has_all = all(matching(archive, name, spec) for name, spec in importer.files.items())
    return len(importer.files) * has_all


def _files(archive: Archive, owner: Importer | None) -> Iterator[tuple[str, Member, FileSpec]]:
    others = list(archive.members)
    for name, spec in owner.files.items() if owner else ():
        member = matching(archive, name, spec)[0]
        others.remove(member)
        yield name, member, spec
    tables = [m for m in others if m.name.lower().endswith((".csv", ".tsv"))]
    tables = tables or ([] if owner else [m for m in others if m.name.lower().endswith(".txt")])
    if not tables and not owner:
        held = ", ".join(map(shown, others[:30])) or "no files"
        raise BadDelivery(f"{archive.name} holds no CSV file. It holds {held}.")
    taken = {spec.table for spec in owner.files.values()} if owner else set()
    for member in tables:
        path = PurePosixPath(member.name.replace("\\", "/"))
        table = next(name for name in _table_names(path.stem) if name not in taken)
        taken.add(table)
        yield path.name, member, FileSpec(table=table, incomplete=True)


def _table_names(stem: str) -> Iterator[str]:
    name = re.sub(r"\W+", "_", stem).encode()
    for number in count(1):
        suffix = f"_{number}" if number > 1 else ""
        yield name[: LONGEST_TABLE_NAME - len(suffix)].decode(errors="ignore") + suffix


def _file_lines(name: str, spec: FileSpec, own: dict[str, Any], found: Profile) -> Iterator[str]:
    key = spec.key or next(iter(found.keys), ())
    yield f"  {_yaml(name, is_key=True)}:  # {found.rows:,} rows"
    yield f"    table: {_yaml(spec.table)}"
    settled = ("table", "key", "columns", "incomplete")
    yield from _settings({k: v for k, v in own.items() if k not in settled}, "    ")
    others = [_yaml(other) for other in found.keys if set(other) != set(key)][:3]
    remark = f"  # also unique: {', '.join(others)}" if others else ""
    remark = remark if key else "  # none was found, so the whole row is the key"
    yield f"    key: {_yaml(key)}{remark}"
    yield "    columns:"
    for header, kind in found.types.items():
        # As decimals, the keys 1.1 and 1.10 would be one.
        column: dict[str, Any] = {"type": "text" if kind == "decimal" and header in key else kind}
        if header in spec.columns:
            column |= _written(spec.columns[header])
        elif header in key and header in found.never_empty:
            column["on_error"] = "fail"
        yield f"      {_yaml(header, is_key=True)}: {_yaml(column)}"


def _written(model: BaseModel, *without: str) -> dict[str, Any]:
    return model.model_dump(by_alias=True, exclude_unset=True, exclude=set(without))


def _settings(values: Mapping[str, Any], indent: str) -> list[str]:
    return [f"{indent}{name}: {_yaml(value)}" for name, value in values.items()]


def _yaml(value: Any, is_key: bool = False) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(_settings(value, "")) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_yaml, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    # Variables are expanded in values only.
    text = value if is_key else escape_variables(value)
    return text if _PLAIN.fullmatch(text) else json.dumps(text, ensure_ascii=not text.isprintable())
