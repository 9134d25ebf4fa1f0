"""The metadata of the exported points and varieties, and the manifest."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from dds_pipelines.exports.config.calculation_spec import Calculating
from dds_pipelines.exports.config.target_spec import CsvFormat
from dds_pipelines.exports.formats.csv_text import CsvText
from dds_pipelines.exports.series.extraction import Extract

_to_json = json.JSONEncoder(ensure_ascii=False).encode
# What JSON leaves as it is, but YAML forbids or takes for a line break.
_UNSAFE_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


class MetadataTable:
    """Points or varieties: the fields that name each, and its metadata that is flagged."""

    def __init__(self, names: Sequence[str], captions: Mapping[str, str]) -> None:
        self.names, self._captions = names, captions
        self.entries: dict[tuple[str, ...], dict[str, str]] = {}

    def add(self, key: tuple[str, ...], metadata: Mapping[str, str]) -> None:
        flagged = {field: value for field, value in metadata.items() if field in self._captions}
        self.entries[key] = flagged | self.entries.get(key, {})

    def rows(self) -> list[tuple[str, ...]]:
        used = {field for metadata in self.entries.values() for field in metadata}
        fields = [field for field in self._captions if field in used]
        rows = [(*key, *(m.get(f, "") for f in fields)) for key, m in self.entries.items()]
        return [(*self.names, *(self._captions[f] for f in fields)), *rows]

    def as_yaml(self) -> bytes:
        """JSON's strings are YAML's too. PyYAML would take a second for 10,000 series."""
        entries = (
            "- "
            + "".join(f"{n}: {_to_json(v)}\n  " for n, v in zip(self.names, key, strict=True) if v)
            + f"metadata: {_to_json(metadata)}\n"
            for key, metadata in self.entries.items()
        )
        return _UNSAFE_IN_YAML.sub(lambda sign: f"\\u{ord(sign[0]):04x}", "".join(entries)).encode()


def describe_series(extract: Extract) -> dict[str, MetadataTable]:
    """The exported metadata, under the keys "points" and "varieties"."""
    points = MetadataTable(("source", "point"), extract.job.captions)
    varieties = MetadataTable(("source", "point", "variety", "label"), extract.job.captions)
    for series in extract.series:
        point = (series.source, series.point)
        points.add(point, series.point_metadata)
        varieties.add((*point, series.variety, series.label or ""), series.variety_metadata)
    return {"points": points, "varieties": varieties}


def metadata_files(extract: Extract, csv: CsvFormat) -> dict[str, bytes]:
    """The contents of the ZIP's metadata files, by name."""
    text = CsvText(csv)
    files: dict[str, bytes] = {}
    for name, described in describe_series(extract).items():
        files |= {
            f"{name}.csv": text.document(described.rows()),
            f"{name}.yaml": described.as_yaml(),
        }
    return files


def metadata_of(extract: Extract) -> dict[str, bytes]:
    """The exported metadata as YAML, under the keys "points" and "varieties"."""
    return {name: described.as_yaml() for name, described in describe_series(extract).items()}


def summary(extract: Extract, now: datetime, about: Mapping[str, Any]) -> dict[str, Any]:
    """What a file says of itself: its run, range, calculations, counts and warnings."""
    fields = set(Calculating.model_fields)
    calculations = {
        block.name: block.spec.model_dump(mode="json", include=fields, exclude_none=True)
        for block in extract.job.blocks
    }
    for part in extract.plan.parts:
        if part.block.spec.sum_as:
            calculations[part.block.name]["summed"] = [series.name for series in part.inputs]
    return {
        "job": extract.job.name,
        **about,
        "created_at": now.astimezone(extract.zone).isoformat(timespec="seconds"),
        "from": extract.window.start.astimezone(extract.zone).isoformat(),
        "to": extract.window.end.astimezone(extract.zone).isoformat(),
        "timezone": extract.zone.key,
        "timestamp_marks": "end" if extract.job.target.shape.marks_end else "start",
        "confidentiality": str(extract.selection.confidentiality),
        "calculations": {name: settings for name, settings in calculations.items() if settings},
        "counts": extract.counts,
        "qualities": extract.qualities,
        "warnings": extract.warnings,
    }


def manifest(extract: Extract, now: datetime, about: Mapping[str, Any], **more: Any) -> bytes:
    """The manifest as JSON, with the format's own fields in `more`."""

    def local(moment: datetime) -> str:
        return moment.astimezone(extract.zone).isoformat()

    head = summary(extract, now, about) | more
    gaps = (
        {"point": series.point, "variety": series.variety, "from": local(start), "to": local(end)}
        for series, start, end in extract.tally.listed_gaps()
    )
    opening = json.dumps(head, ensure_ascii=False, indent=2).removesuffix("\n}")
    lists = f'"series": {_line_each(extract.tally.by_series())},\n  "gaps": {_line_each(gaps)}'
    return f"{opening},\n  {lists}\n}}\n".encode()


def _line_each(entries: Iterable[object]) -> str:
    lines = ",\n    ".join(map(_to_json, entries))
    return f"[\n    {lines}\n  ]" if lines else "[]"
