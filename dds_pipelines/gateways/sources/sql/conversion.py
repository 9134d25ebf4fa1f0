"""Gives a SQL source's values their declared types and their hashes, on the way to the spill."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.core.errors import BadData
from dds_pipelines.gateways.privacy import hashes_of
from dds_pipelines.gateways.refresh.routing import spill_batch
from dds_pipelines.gateways.refresh.spill_file import TableSpill
from dds_pipelines.gateways.sources.sql.database import Database, Field, Query
from dds_pipelines.gateways.sources.sql.spec import DeclaredColumn
from dds_pipelines.tabular.arrays import first_row, slices
from dds_pipelines.tabular.cells import as_text
from dds_pipelines.tabular.columns import Column
from dds_pipelines.tabular.evidence import Ambiguous
from dds_pipelines.tabular.parsing import ColumnParser


def parsed(field: Field, declared: DeclaredColumn, *, is_private: bool) -> Field:
    """The field, read as the declared type. A private column's values are never quoted."""
    name = field.column.name
    if field.column.kind in ("integer", "decimal", "float"):
        declared = declared.model_copy(update={"decimal": "."})

    def refuse(reason: str) -> NoReturn:
        reason = f"A value cannot be read as {declared.type}." if is_private else reason
        raise BadData(f'The column "{name}" does not fit its entry under `columns`: {reason}')

    def convert(cells: pa.Array) -> pa.Array:
        parser, text = ColumnParser(Column(name, declared.type), declared), as_text(cells)
        try:
            values, invalid = parser.parse(text)
        except Ambiguous as error:
            refuse(str(error))
        if (row := first_row(invalid)) is not None:
            refuse(parser.explain(text[row].as_py()))
        return values

    return replace(field, convert=convert)


def hashed(field: Field, sql_type: str, key: bytes) -> Field:
    """The field, staged as the hashes of the values that it would have had in that type."""
    before = field.convert or as_text
    return replace(field, convert=lambda values: hashes_of(before(values), sql_type, key))


def spill_fields(db: Database, query: Query, spill: TableSpill, arrays: Iterable[pa.Array]) -> None:
    """Convert and spill one batch, which has the tenants, the years and then the fields."""
    db.check_cancelled()
    tenants, years, *values = arrays
    columns, summed, wanted = {}, [], spill.table.summed
    for field, array in zip(query.fields, values, strict=True):
        name = field.column.name
        if field.convert:
            array = field.convert(array)
            if name == spill.table.spec.date_column and years.null_count:
                _refuse_lost_years(name, array.filter(years.is_null()), spill)
        columns[name] = array if array.type == pa.binary() else as_text(array)
        if name in wanted and (field.convert or not db.exact_sum(field)):
            summed.append(name)
    spill_batch(spill, pa.record_batch(columns), as_text(tenants), years.cast(pa.int64()), summed)


def _refuse_lost_years(name: str, days: pa.Array, spill: TableSpill) -> None:
    """The database finds the years, and knows fewer ways to write a date than we do."""
    first, last = spill.table.spec.plausible_years
    years = pc.year(days).drop_null().unique().to_pylist() if len(days) else []
    if any(first < year < last for year in years):
        raise BadData(
            f'The column "{name}" holds a date in which the database finds no fiscal year. '
            'Give the column a `time_format`, such as "%d/%m/%Y", that fits from its first letter.'
        )


def text_columns(data: bytearray, lengths: list[int]) -> Iterator[pa.Array]:
    """The columns of rows in PostgreSQL's binary COPY format, whose fields are all text."""
    sizes = np.ndarray(len(data) - 3, ">i4", data, strides=1)
    ends = np.cumsum([2, *lengths[:-1]])
    for _ in range(int.from_bytes(data[:2])):
        size, starts = sizes[ends], ends + 4
        ends = starts + np.maximum(size, 0)
        yield slices(data, starts, ends, size < 0)
