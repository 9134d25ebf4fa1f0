"""Turns the fields of an audit export into typed values, by the formats that index.xml states."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, partial

import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData
from dds_pipelines.gateways.sources.gdpdu.index import IndexField, RecordFormat
from dds_pipelines.gateways.sources.gdpdu.records import text_batches
from dds_pipelines.sources.folders import File
from dds_pipelines.sources.table import Batch
from dds_pipelines.tabular.arrays import first_row, keep, map_distinct, matches, tidy
from dds_pipelines.tabular.columns import Column, Notation
from dds_pipelines.tabular.parsing import ColumnParser

_ISO = "YYYY-MM-DD"
_CLOCK = r"(?:[ T](?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d))?)?"
# How producers write a date that is not set.
_NO_DATE = r"^[0\W]*$"


def typed_batches(
    file: File, layout: RecordFormat, columns: Sequence[Column], warn: Callable[[str], None]
) -> Iterator[Batch]:
    """The values of these columns. The first that does not fit its type is an error."""
    fields = {field.column.name: field for field in layout.fields}
    notation = Notation.model_validate({"decimal": layout.decimal})
    parsers = [ColumnParser(column, notation) for column in columns]
    for batch in text_batches(file, layout):
        values = [_values(batch, fields[p.column.name], layout, p) for p in parsers]
        yield Batch(file.name, pa.record_batch(values, [c.name for c in columns]), batch.lines)
    if changed := sum(parser.nul_values for parser in parsers):
        warn(f"{file.name}: NUL characters were removed from {changed} values.")


def _values(
    batch: Batch, field: IndexField, layout: RecordFormat, parser: ColumnParser
) -> pa.Array:
    name, kind = parser.column.name, parser.column.type
    written = text = batch.data[name]

    def refuse(rows: pa.Array, reason: str) -> None:
        if (row := first_row(rows)) is not None:
            place = f'{batch.file}, record {batch.lines[row]}, column "{name}"'
            remedy = "If index.xml is wrong, give the column another type under `columns`."
            raise BadData(f'{place}: "{written[row].as_py()[:80]}" is not {reason}. {remedy}')

    if kind != "text" and field.column.type in ("date", "timestamp"):
        text = tidy(text)
        text = keep(text, pc.invert(matches(text, _NO_DATE)))
        is_day = kind == "date"
        dates = map_distinct(text, partial(_iso, field.date_format, layout.epoch, is_day))
        refuse(pc.and_(text.is_valid(), dates.is_null()), f"a date like {field.date_format}")
        text = dates
    elif kind != "text" and field.implied_places:
        text = tidy(text)
        refuse(pc.invert(pc.match_substring_regex(text, r"^[+-]?\d+$|^\d+[+-]$")), "plain digits")
        text = _with_mark(text, field.implied_places, layout.decimal)
    elif kind in ("decimal", "integer", "float"):
        if (other := ".,".replace(layout.decimal, "")) != layout.grouping:
            refuse(pc.match_substring(text, other), f'a number with the mark "{layout.decimal}"')
        text = pc.replace_substring_regex(text, r"\+\s*$", "")
    values, invalid = parser.parse(text)
    refuse(invalid, f'a number with the mark "{layout.decimal}"' if kind == "decimal" else kind)
    return values


def _with_mark(digits: pa.Array, places: int, mark: str) -> pa.Array:
    padded = pc.replace_substring_regex(digits, r"^([+-]?)(\d+)\+?", rf"\1{'0' * places}\2")
    return pc.replace_substring_regex(padded, rf"(\d{{{places}}})(-?)$", rf"{mark}\1\2")


def _iso(date_format: str, epoch: int, is_day: bool, text: str) -> str | None:
    for pattern in (_pattern(date_format), _pattern(_ISO)):
        if not (match := pattern.fullmatch(text)):
            continue
        parts = {name: int(digits) for name, digits in match.groupdict().items() if digits}
        if len(match["year"]) == 2:
            parts["year"] += 2000 if parts["year"] < epoch else 1900
        with suppress(ValueError):
            moment = datetime(**{"month": 1, "day": 1} | parts)  # type: ignore[arg-type]
            # A day must not lose a time.
            if not is_day or not (moment.hour or moment.minute or moment.second):
                return moment.isoformat()
    return None


@cache
def _pattern(date_format: str) -> re.Pattern[str]:
    """Between separators, zeros may be left out, and a year may have two digits or four."""
    tokens = re.findall(r"Y+|J+|M+|D+|TT|H+|N+|S+|.", date_format)
    names = {"Y": "year", "J": "year", "D": "day", "T": "day", "H": "hour", "S": "second"}
    is_packed = bool(re.search("[YJ][MD]|M[DTYJ]|[DT]M", date_format))
    expression = ""
    for token in tokens:
        name = names.get(token[0]) if token != "T" else None
        if token[0] in "MN":
            name = "minute" if "<hour>" in expression else "month"
        if not name or f"<{name}>" in expression:
            expression += re.escape(token)
        elif is_packed or date_format == _ISO:
            expression += rf"(?P<{name}>\d{{{len(token)}}})"
        else:
            expression += rf"(?P<{name}>\d{{4}}|\d\d)" if name == "year" else rf"(?P<{name}>\d\d?)"
    if "<year>" not in expression:
        return re.compile("(?!)")
    return re.compile(expression + ("" if "<hour>" in expression else _CLOCK), re.A)
