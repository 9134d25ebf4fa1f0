"""Turns a file's fields into typed rows with their key, under the three field policies."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.wording import counted
from dds_pipelines.importers.config.properties import DEFAULT_PREFIX
from dds_pipelines.importers.config.spec import FileSpec
from dds_pipelines.importers.errors import BadRows
from dds_pipelines.importers.history.keys import key_of_parts, key_of_row, key_text
from dds_pipelines.sources.table import Batch
from dds_pipelines.tabular.arrays import amend, keep, map_distinct, matches, tidy, without_nul
from dds_pipelines.tabular.columns import Column
from dds_pipelines.tabular.evidence import Ambiguous
from dds_pipelines.tabular.parsing import ColumnParser, Parsed
from dds_pipelines.tabular.validation import Validator

_MOST_ERRORS_LISTED = 10
_EXAMPLES = 3


class TypedRows(NamedTuple):
    """A batch of parsed rows, with their keys and their marks."""

    values: list[pa.Array]
    key: pa.Array
    # JSON from each replaced field to its original text; null for a sound row.
    unreliable: pa.Array


class ParseCounts(NamedTuple):
    """How many of a column's filled fields failed to parse, and how many parsed."""

    failed: int = 0
    parsed: int = 0


@dataclass
class _Replaced:
    count: int = 0
    examples: list[str] = field(default_factory=list)


def parse_default(file: FileSpec, name: str, text: str) -> pa.Scalar:
    """Parse a column's default value, or raise ValueError with the reason."""
    parser = ColumnParser(Column(name, file.column(name).type), file)
    try:
        values, invalid = parser.parse(pa.array([text]))
    except Ambiguous as error:
        raise ValueError(str(error)) from None
    if values.null_count:
        raise ValueError(parser.explain(text) if invalid.true_count else "It is empty.")
    return values[0]


class RowMaker:
    """Works through one file, batch by batch, and keeps count of its soft errors."""

    def __init__(
        self, spec: FileSpec, parsers: Mapping[str, ColumnParser], defaults: Mapping[str, str]
    ) -> None:
        self.spec, self._parsers, self._defaults = spec, parsers, defaults
        self._replaced: dict[str, _Replaced] = {}
        self.parse_counts = dict.fromkeys(parsers, ParseCounts())
        self._types: list[pa.DataType] = []
        self._checked = [
            Column(name, column.type, required=column.on_error == "fail")
            for name, column in spec.columns.items()
            if name in parsers and (column.type != "text" or column.on_error == "fail")
        ]

    def rows(self, batch: Batch, marked: pa.Array | None = None) -> TypedRows:
        """`marked` is the Unreliable of rows that were stored before."""
        parsed = {name: batch.parse(parser) for name, parser in self._parsers.items()}
        self._validate(batch, parsed)
        values, marks = {}, []
        for name, (column, invalid) in parsed.items():
            failed, sound = self.parse_counts[name]
            sound += len(column) - column.null_count
            self.parse_counts[name] = ParseCounts(failed + invalid.true_count, sound)
            by_default = self.spec.column(name).on_error == "default"
            replaced = column.is_null() if by_default else invalid
            if replaced.true_count:
                self._note(batch, name, replaced)
                marks.append(_mark(name, batch.text(name), replaced))
                if by_default:
                    column = column.fill_null(self._default(batch, name, replaced))
            values[name] = column
        parts = {
            name: self._key_part(batch, name, values[name], parsed[name].invalid)
            for name in self.spec.key or parsed
        }
        if marked is not None and marked.null_count < len(marked):
            parts = {
                name: pc.coalesce(self._unparseable(name, marked), part)
                for name, part in parts.items()
            }
        key = key_of_parts(list(parts.values())) if self.spec.key else key_of_row(parts)
        return TypedRows(list(values.values()), key, _json_object(marks, len(batch)))

    def warnings(self, file: str) -> Iterator[str]:
        """One line per column, however many values it concerns."""
        for name, replaced in self._replaced.items():
            by = "NULL"
            if self.spec.column(name).on_error == "default":
                by = f'the default "{self._defaults[name]}"'
            yield (
                f'{file}, column "{name}": {counted(replaced.count, "value")} replaced by {by} and '
                f"marked in Unreliable. {' '.join(replaced.examples)} Tell the sender."
            )
        for name, parser in self._parsers.items():
            if count := parser.nul_values:
                values = counted(count, "value")
                yield f'{file}, column "{name}": removed NUL characters from {values}.'

    @cached_property
    def _mandatory(self) -> Validator:
        return Validator(column for column in self._checked if column.required)

    def _validate(self, batch: Batch, parsed: Mapping[str, Parsed]) -> None:
        """An unparseable value is null by now, so one check covers it and the empty one."""
        if not self._checked:
            return
        frame = pa.record_batch({c.name: parsed[c.name].values for c in self._checked})
        # pandera costs most for each column, and types that have passed once would pass again.
        is_known, self._types = frame.schema.types == self._types, frame.schema.types
        validator = self._mandatory if is_known else Validator(self._checked)
        frame = frame.select(list(validator.schema.columns))
        if failures := sorted(validator.failures(frame), key=lambda f: f.row or 0):
            lines = [
                f"{batch.place(f.row, f.column)}: {self._fault(batch, f.column, f.row or 0)}"
                for f in failures[:_MOST_ERRORS_LISTED]
            ]
            lines += ["There are more."] * (len(failures) > len(lines))
            lines.append(
                "These fields are mandatory (`on_error: fail`). Correct the values, or have the "
                "sender deliver the file again."
            )
            raise BadRows("\n".join(lines), self.spec.table)

    def _fault(self, batch: Batch, name: str, row: int) -> str:
        text = _tidied(batch.text(name)[row : row + 1])[0].as_py()
        if text is None or text in self.spec.missing:
            return "the value is empty."
        return self._parsers[name].explain(text)

    def _note(self, batch: Batch, name: str, replaced: pa.Array) -> None:
        noted = self._replaced.setdefault(name, _Replaced())
        noted.count += replaced.true_count
        if wanted := _EXAMPLES - len(noted.examples):
            for row in pc.indices_nonzero(replaced)[:wanted].to_pylist():
                noted.examples.append(
                    f"At line {batch.lines[row]}, {self._fault(batch, name, row)}"
                )

    def _default(self, batch: Batch, name: str, replaced: pa.Array) -> pa.Scalar:
        try:
            return parse_default(self.spec, name, self._defaults[name])
        except ValueError as error:
            row = pc.index(replaced, True).as_py()
            raise BadRows(
                f"{batch.place(row, name)}: {self._fault(batch, name, row)} Its default is invalid "
                f"too: {error} Correct {DEFAULT_PREFIX}{self.spec.table}.{name} in "
                "config.properties.",
                self.spec.table,
            ) from None

    def _key_part(self, batch: Batch, name: str, values: pa.Array, invalid: pa.Array) -> pa.Array:
        """An unparseable value counts as written, or two such rows would become one."""
        text = key_text(values, self._parsers[name].column.type)
        return pc.if_else(invalid, _tidied(batch.text(name)), text) if invalid.true_count else text

    def _unparseable(self, name: str, marked: pa.Array) -> pa.Array:
        """What was written in a replaced field, unless it stood for no value."""
        written = _tidied(map_distinct(marked, lambda marks: json.loads(marks).get(name)))
        return keep(written, pc.invert(pc.is_in(written, pa.array(self.spec.missing, pa.string()))))


def _tidied(text: pa.Array) -> pa.Array:
    return tidy(without_nul(text)[0])


def _mark(name: str, original: pa.Array, replaced: pa.Array) -> pa.Array:
    text = without_nul(original.filter(replaced).fill_null(""))[0]
    escaped = amend(
        text,
        matches(text, r'["\\\x00-\x1f]'),
        lambda odd: map_distinct(odd, lambda value: json.dumps(value)[1:-1]),
    )
    members = pc.binary_join_element_wise(f',{json.dumps(name)}:"', escaped, '"', "")
    return pc.replace_with_mask(pa.nulls(len(original), pa.string()), replaced, members)


def _json_object(marks: list[pa.Array], length: int) -> pa.Array:
    if not marks:
        return pa.nulls(length, pa.string())
    joined = pc.binary_join_element_wise(*marks, "}", "", null_handling="replace")
    return keep(pc.binary_replace_slice(joined, 0, 1, "{"), pc.not_equal(joined, "}"))
