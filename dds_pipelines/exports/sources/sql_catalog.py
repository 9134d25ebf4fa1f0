"""The rows of a catalogue query as series."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import BadData, InvalidConfig, Problem, suggest
from dds_pipelines.exports.config.source_spec import DatabaseSource, read_interval
from dds_pipelines.exports.sources.catalog import Series, level_of

_REQUIRED = ("series", "point", "variety")


def catalog_of_rows(
    name: str,
    file: str,
    spec: DatabaseSource,
    columns: Sequence[str],
    rows: Iterable[Sequence[Any]],
) -> list[Series]:
    """The series that the rows of a catalogue query describe."""
    names, query = [column.lower() for column in columns], spec.catalog
    wanted = (*_REQUIRED, *query.point_fields, *query.variety_fields)
    if absent := [column for column in wanted if column.lower() not in names]:
        raise InvalidConfig(
            *(
                Problem(file, "catalog.query", f'It gives no column "{c}"', suggest(c, columns))
                for c in absent
            )
        )
    found: dict[tuple[str, str], Series] = {}
    for row in rows:
        cells = {n: str(v) for n, v in zip(names, row, strict=True) if v is not None and v != ""}
        try:
            series = _series(name, spec, cells)
            if found.setdefault((series.point, series.variety), series) != series:
                raise ValueError(f"Another row is also named {series.name}. Make them differ.")
        except ValueError as error:
            which = f'series "{cells["series"]}"' if "series" in cells else "a row"
            raise BadData(f'The catalogue of the source "{name}", {which}: {error}') from None
    return list(found.values())


def _series(name: str, spec: DatabaseSource, cells: dict[str, str]) -> Series:
    if empty := [column for column in _REQUIRED if column not in cells]:
        raise ValueError(f"Its {empty[0]} is empty. Fill it in, or leave the row out.")
    interval, level = cells.get("interval", spec.interval), cells.get("confidentiality")
    return Series(
        name,
        cells["point"],
        cells["variety"],
        cells["series"],
        level_of(spec.confidentiality, _level(level) if level else None),
        read_interval(interval) if interval else None,
        _metadata(cells, spec.catalog.point_fields),
        _metadata(cells, spec.catalog.variety_fields),
        quality_column=spec.values.quality_column,
    )


def _metadata(cells: dict[str, str], fields: Iterable[str]) -> dict[str, str]:
    """Without the blanks that pad a char(n). Names keep theirs, as keys of published rows."""
    return {field: cells[field.lower()].rstrip(" ") for field in fields if field.lower() in cells}


@cache
def _level(text: str) -> Confidentiality:
    try:
        return Confidentiality("_".join(text.lower().replace("-", " ").split()))
    except ValueError:
        remedy = suggest(text, map(str, Confidentiality))
        raise ValueError(f'"{text}" is no confidentiality level. {remedy}') from None
