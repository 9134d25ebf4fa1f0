"""Inserts a batch into a copy's table, in the quickest exact way that the driver offers."""

from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
from psycopg import sql

from dds_pipelines.sources.sql.database import SqlDatabase
from dds_pipelines.sources.sql.values import plain_batch
from dds_pipelines.storage.copy import text_rows
from dds_pipelines.tabular.arrays import bytes_of
from dds_pipelines.tabular.cells import as_text


def insert(database: SqlDatabase, table: sa.Table, batch: pa.RecordBatch) -> None:
    """Append the batch, whose columns are the table's, within the open transaction."""
    if database.connection.dialect.driver == "psycopg":
        database.call(_copy, database.driver, table, batch)
    elif database.dialect in ("sqlite", "mysql"):
        _insert_plain(database.connection, table, batch)
    else:
        _insert_typed(database, table, batch)


def _copy(connection: Any, table: sa.Table, batch: pa.RecordBatch) -> None:
    name = sql.Identifier(*filter(None, [table.schema, table.name]))
    columns = sql.SQL(", ").join(sql.Identifier(column.name) for column in table.c)
    statement = sql.SQL("COPY {} ({}) FROM STDIN (ENCODING 'UTF8')").format(name, columns)
    with connection.cursor().copy(statement) as copy:
        copy.write(memoryview(bytes_of(text_rows(batch.columns))).cast("B"))


def _insert_plain(connection: sa.Connection, table: sa.Table, batch: pa.RecordBatch) -> None:
    """Past SQLAlchemy's own handling of each row, which would take half of the time."""
    names = connection.dialect.identifier_preparer
    columns = ", ".join(map(names.format_column, table.c))
    marks = ", ".join(["?" if connection.dialect.paramstyle == "qmark" else "%s"] * len(table.c))
    rows = list(zip(*map(_plain_values, plain_batch(batch).columns), strict=True))
    statement = f"INSERT INTO {names.format_table(table)} ({columns}) VALUES ({marks})"
    connection.exec_driver_sql(statement, rows)


def _plain_values(array: pa.Array) -> list[Any]:
    """Times and UUIDs as text, which SQLite stores and MySQL converts. Instants are in UTC."""
    if pa.types.is_timestamp(array.type):
        array = array.cast(pa.timestamp("us"))
    is_text = pa.types.is_temporal(array.type) or array.type == pa.uuid()
    values: list[Any] = (as_text(array) if is_text else array).to_pylist()
    return values


def _insert_typed(database: SqlDatabase, table: sa.Table, batch: pa.RecordBatch) -> None:
    keys, columns = table.c.keys(), map(_typed_values, batch.columns)
    rows = [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)]
    # SQL Server's driver guesses a parameter's type from its values, and from NULL too.
    casts = {
        column.key: sa.cast(sa.bindparam(column.key, type_=column.type), column.type)
        for column, values in zip(table.c, batch.columns, strict=True)
        if database.dialect == "mssql" and values.type != pa.string()
    }
    database.connection.execute(table.insert().values(casts), rows)


def _typed_values(array: pa.Array) -> list[Any]:
    if pa.types.is_timestamp(array.type) and array.type.tz:
        # Arrow's own way to a time with a zone is slow, and fails at the ends of the calendar.
        times: list[datetime | None] = array.cast("timestamp[us]").to_pylist()
        return [time and time.replace(tzinfo=UTC) for time in times]
    values: list[Any] = array.to_pylist()
    return values
