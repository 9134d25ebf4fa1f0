"""The metadata of the exported points and varieties, and the manifest."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dds_pipelines.exports.config.target_spec import CsvFormat
from dds_pipelines.exports.formats.csv_text import CsvText
from dds_pipelines.exports.series.extraction import Extract

_to_json = json.JSONEncoder(ensure_ascii=False).encode
# What JSON leaves as it is, but YAML forbids or takes for a line break.
_UNSAFE_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


class Described:
    """Points or varieties: the fields that name each, and its metadata that is flagged."""

    def __init__(self, names: Sequence[str], captions: Mapping[str, str]) -> None:
        self.names, self._captions = names, captions
        self.entries: dict[tuple[str, ...], dict[str, str]] = {}

    def add(self, key: tuple[str, ...], metadata: Mapping[str, str]) -> None:
        flagged = {field: value for field, value in metadata.items() if field in self._captions}
        self.entries[key] = flagged | self.entries.get(key, {})

    def as_csv(self, text: CsvText) -> bytes:
        used = {field for metadata in self.entries.values() for field in metadata}
        fields = [field for field in self._captions if field in used]
        rows = [(*key, *(m.get(f, "") for f in fields)) for key, m in self.entries.items()]
        return text.document([(*self.names, *(self._captions[f] for f in fields)), *rows])

    def as_yaml(self) -> bytes:
        """JSON's strings are YAML's too. PyYAML would take a second for 10,000 series."""
        entries = (
            "- "
            + "".join(f"{n}: {_to_json(v)}\n  " for n, v in zip(self.names, key, strict=True) if v)
            + f"metadata: {_to_json(metadata)}\n"
            for key, metadata in self.entries.items()
        )
        return _UNSAFE_IN_YAML.sub(lambda sign: f"\\u{ord(sign[0]):04x}", "".join(entries)).encode()


def describe_series(extract: Extract) -> dict[str, Described]:
    """The exported metadata, under the keys "points" and "varieties"."""
    points = Described(("source", "point"), extract.job.captions)
    varieties = Described(("source", "point", "variety", "label"), extract.job.captions)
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
        files |= {f"{name}.csv": described.as_csv(text), f"{name}.yaml": described.as_yaml()}
    return files


def manifest(
    extract: Extract, csv: CsvFormat, about: Mapping[str, Any], files: Mapping[str, Any]
) -> bytes:
    """The content of manifest.json. `files` holds the other files' sizes and checksums."""

    def local(moment: Any) -> str:
        return str(moment.astimezone(extract.zone).isoformat())

    head = {
        "job": extract.job.name,
        **about,
        "from": local(extract.window.start),
        "to": local(extract.window.end),
        "timezone": extract.zone.key,
        "confidentiality": str(extract.selection.confidentiality),
        "csv": csv.model_dump(),
        "counts": extract.counts,
        "warnings": extract.warnings,
        "files": files,
    }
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
