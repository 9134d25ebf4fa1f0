"""The type that each staged column has in a copy."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from dds_pipelines.gateways.staging.names import digest, quote
from dds_pipelines.storage.connections import Connection

# What a column's values have turned out to need: so many decimal places, or "text".
Need: TypeAlias = int | str
TEXT = "text"

# Parquet's usual readers and SQL Server hold no more.
MOST_DIGITS = 38
TIMESTAMP, INSTANT, TIME = (
    "timestamp without time zone",
    "timestamp with time zone",
    "time without time zone",
)
_FLOATS = ("real", "double precision")
_KEPT = ("smallint", "integer", "bigint", "boolean", "bytea", "uuid", "date", *_FLOATS)
_MODIFIERS = re.compile(r"\((\d+)(?:,(-?\d+))?\)")


class Misfit(Exception):
    """A value does not fit the type that its column has in the copy."""


@dataclass(frozen=True)
class CopiedColumn:
    """A column of a copy. Its `kind` is a PostgreSQL type without modifiers."""

    name: str
    kind: str
    # The digits of a number, or the characters of a text that has a limit.
    size: int | None = None
    scale: int = 0

    def __str__(self) -> str:
        return f"{self.kind}({self.size},{self.scale})" if self.size else self.kind


@dataclass(frozen=True)
class CopiedTable:
    """A staging table as it is copied, for one DatenquellenID."""

    name: str
    source_id: int
    columns: Sequence[CopiedColumn]

    @cached_property
    def types(self) -> dict[str, str]:
        return {column.name: str(column) for column in self.columns}

    @cached_property
    def digest(self) -> str:
        """Of the columns' names, order and types."""
        return digest(list(self.types.items()))


def copied_column(name: str, staged_type: str, need: Need | None) -> CopiedColumn:
    """The column that holds every value of that type. Where no other type does, it is text."""
    kind = _MODIFIERS.sub("", staged_type)
    size, scale = _modifiers(staged_type)
    if kind in ("character varying", "character"):
        return CopiedColumn(name, TEXT, size)
    if need == TEXT or kind not in (*_KEPT, "numeric", TIMESTAMP, INSTANT, TIME):
        return CopiedColumn(name, TEXT)
    if kind != "numeric":
        return CopiedColumn(name, kind)
    if lacks_scale(staged_type):
        return CopiedColumn(name, kind, MOST_DIGITS, int(need or 0))
    return CopiedColumn(name, kind, size, scale)


def lacks_scale(staged_type: str) -> bool:
    """Whether it is a decimal type whose values decide how many places the copy needs."""
    size, scale = _modifiers(staged_type)
    is_plain = size is not None and 0 <= scale <= size <= MOST_DIGITS
    return _MODIFIERS.sub("", staged_type) == "numeric" and not is_plain


def _modifiers(staged_type: str) -> tuple[int | None, int]:
    match = _MODIFIERS.search(staged_type)
    return (int(match[1]), int(match[2] or 0)) if match else (None, 0)


def widest(*needs: Mapping[str, Need]) -> dict[str, Need]:
    """For each column the greatest of its needs. Text is greater than any number of places."""
    pairs = [pair for some in needs for pair in some.items()]
    return dict(sorted(pairs, key=lambda pair: (pair[1] == TEXT, pair[1])))


def measure_needs(
    target: Connection, table: str, types: Mapping[str, str], *, holds_nan: bool
) -> dict[str, Need]:
    """What the values of these columns need. `table` is SQL for the rows to look at."""
    measures = dict(_measures(types, holds_nan))
    if not measures:
        return {}
    [row] = target.execute(f"SELECT {', '.join(measures.values())} FROM {table}").fetchall()
    found = zip(measures, row, strict=True)
    return {name: TEXT if need < 0 else need for name, need in found if need is not None}


def _measures(types: Mapping[str, str], holds_nan: bool) -> Iterator[tuple[str, str]]:
    """For each column an aggregate that gives its places, -1 for text, or NULL for no need."""
    for name, staged_type in types.items():
        c, kind = quote(name), _MODIFIERS.sub("", staged_type)
        if lacks_scale(staged_type):
            room = f"{MOST_DIGITS} - length(ltrim(trunc(max(abs({c})))::text, '0'))"
            misfit = f"max(abs({c})) >= 1e{MOST_DIGITS} OR max(min_scale({c})) > {room}"
            places = f"least(coalesce(max(scale({c})), 0), {room})"
            yield name, f"CASE WHEN {misfit} THEN -1 ELSE {places} END"
            continue
        if kind == "numeric":
            misfit = f"max({c}) = 'NaN'"
        elif kind in ("date", TIMESTAMP, INSTANT):
            misfit = f"min({c}) < '0001-01-01' OR max({c}) >= '10000-01-01'"
        elif kind == TIME:
            misfit = f"max({c}) = '24:00'"
        elif kind in _FLOATS and not holds_nan:
            misfit = f"max(abs({c})) >= 'Infinity'"
        else:
            continue
        yield name, f"CASE WHEN {misfit} THEN -1 END"
