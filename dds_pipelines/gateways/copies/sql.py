"""A copy as tables in another database."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy.dialects import mssql, mysql

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import PermanentError
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.copies.columns import (
    INSTANT,
    TEXT,
    TIME,
    TIMESTAMP,
    CopiedColumn,
    CopiedTable,
)
from dds_pipelines.gateways.copies.destination import CopyDestination, check, total_of
from dds_pipelines.gateways.copies.inserts import insert
from dds_pipelines.gateways.copies.spec import SqlCopy
from dds_pipelines.gateways.staging.names import FISCAL_YEAR, SOURCE_ID, TENANT, digest
from dds_pipelines.gateways.staging.rows import Totals
from dds_pipelines.sources.sql.database import SqlDatabase

SqlType = sa.types.TypeEngine[Any]
# Its types have no annotations.
_mssql: Any = mssql

_CELLS_AT_ONCE = 100_000
_TENANT_LENGTH, _LONGEST_NVARCHAR, _MOST_MYSQL_PLACES = 255, 4000, 30
_TYPES: dict[str, SqlType] = {
    "smallint": sa.SmallInteger(),
    "integer": sa.Integer(),
    "bigint": sa.BigInteger(),
    "real": sa.REAL().with_variant(sa.Double(), "mysql", "mariadb"),
    "double precision": sa.Double(),
    "boolean": sa.Boolean(),
    "uuid": sa.Uuid().with_variant(sa.CHAR(36), "mysql", "mariadb", "sqlite"),
    "bytea": sa.LargeBinary()
    .with_variant(_mssql.VARBINARY(), "mssql")
    .with_variant(mysql.LONGBLOB(), "mysql", "mariadb"),
    "date": sa.DATE(),
    TIME: sa.Time()
    .with_variant(_mssql.TIME(precision=6), "mssql")
    .with_variant(mysql.TIME(fsp=6), "mysql", "mariadb"),
    TIMESTAMP: sa.DateTime()
    .with_variant(_mssql.DATETIME2(precision=6), "mssql")
    .with_variant(mysql.DATETIME(fsp=6), "mysql", "mariadb"),
    INSTANT: sa.DateTime(timezone=True)
    .with_variant(_mssql.DATETIMEOFFSET(precision=6), "mssql")
    .with_variant(mysql.DATETIME(fsp=6), "mysql", "mariadb"),
    TEXT: sa.UnicodeText()
    .with_variant(_mssql.NVARCHAR(), "mssql")
    .with_variant(mysql.LONGTEXT(), "mysql", "mariadb"),
}


class SqlDestination(CopyDestination):
    """Tables of the staging tables' names and columns. A slice is replaced in one transaction."""

    def __init__(self, spec: SqlCopy, home: ProjectFolder) -> None:
        self._database = SqlDatabase(spec.url.get_secret_value(), home.root, writable=True)
        self._connection, self._dialect = self._database.connection, self._database.dialect
        self._schema = spec.schema_name
        # The driver's own executemany. SQL Server is slow to compile one INSERT of many rows.
        self._connection.dialect.use_insertmanyvalues_wo_returning = False
        self.holds_nan = self._dialect == "postgresql"
        with self._transaction():
            if self._dialect == "mysql":
                # Otherwise the server may cut a value to fit, and only warn.
                self._connection.exec_driver_sql("SET SESSION sql_mode = 'STRICT_ALL_TABLES'")
            elif self._dialect == "sqlite":
                # Otherwise the values of a column that became private stay in its free pages.
                self._connection.exec_driver_sql("PRAGMA secure_delete = ON")

    def probe(self) -> None:
        with self._transaction():
            if sa.inspect(self._connection).has_table("_dds_slices", self._schema):
                raise PermanentError("It is a staging schema. Give the copy a `schema` of its own.")

    def interrupt(self) -> None:
        self._database.interrupt()

    def close(self) -> None:
        self._database.close()

    def prepare(self, table: CopiedTable, before: Mapping[str, str]) -> None:
        with self._transaction():
            if not (present := self._present(table)):
                self._create(table)
                return
            types = table.types
            changed = [c for c in table.columns if before.get(c.name, str(c)) != str(c)]
            operations = Operations(MigrationContext.configure(self._connection))
            with (
                # Alembic warns that SQL Server lets a changed column be NULL, which ours all are.
                warnings.catch_warnings(action="ignore", category=UserWarning),
                operations.batch_alter_table(table.name, self._schema) as alter,
            ):
                for name in before.keys() - types.keys():
                    if name.casefold() in present:
                        alter.drop_column(name)
                        present.remove(name.casefold())
                for column in table.columns:
                    kind = self._type(column)
                    if column.name.casefold() not in present:
                        alter.add_column(sa.Column(column.name, kind))
                    elif column in changed:
                        using = sa.cast(sa.column(column.name), kind).compile(self._connection)
                        alter.alter_column(column.name, type_=kind, postgresql_using=str(using))

    def address(self, table: CopiedTable, key: TenantYear) -> str:
        return str(key)

    def stamps(self, table: CopiedTable) -> dict[str, str]:
        with self._transaction():
            if not (present := self._present(table)):
                return {}
            tenant, year = sa.column(TENANT, sa.Unicode), sa.column(FISCAL_YEAR, sa.Integer)
            parts = {TENANT: _closed(tenant).label(TENANT), FISCAL_YEAR: year}
            fields = [field for name, field in parts.items() if name in present]
            query = (
                sa.select(sa.func.count().label("found"), *fields)
                .select_from(sa.table(table.name, schema=self._schema))
                .where(sa.column(SOURCE_ID) == table.source_id)
                .group_by(*fields)
            )
            rows = self._connection.execute(query).mappings().all()
        return {
            str(TenantYear((row.get(TENANT) or "")[:-1] or None, row.get(FISCAL_YEAR))): str(count)
            for row in rows
            if (count := row["found"])
        }

    def replace(
        self,
        table: CopiedTable,
        key: TenantYear,
        batches: Iterable[pa.RecordBatch],
        expected: Totals,
    ) -> str:
        stored, step = self._table(table), max(_CELLS_AT_ONCE // len(table.columns), 1)
        with self._transaction():
            self._connection.execute(stored.delete().where(*_holds(stored, table, key)))
            for batch in batches:
                for start in range(0, len(batch), step):
                    insert(self._database, stored, batch[start : start + step])
            check(self._totals(stored, table, key, list(expected.sums)), expected)
        return str(expected.rows)

    def remove(self, table: CopiedTable, key: TenantYear) -> None:
        stored = self._table(table)
        with self._transaction():
            if self._present(table):
                self._connection.execute(stored.delete().where(*_holds(stored, table, key)))

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._database.explained():
            try:
                if self._dialect == "sqlite":
                    self._connection.exec_driver_sql("BEGIN")
                yield
                self._connection.commit()
            except BaseException:
                with suppress(Exception):
                    self._connection.rollback()
                raise

    def _present(self, table: CopiedTable) -> set[str]:
        """The names of the columns that the table has there, without case."""
        if not sa.inspect(self._connection).has_table(table.name, self._schema):
            return set()
        every = sa.select(sa.text("*")).select_from(sa.table(table.name, schema=self._schema))
        result = self._connection.execute(every.where(sa.false()))
        names = {name.casefold() for name in result.keys()}  # noqa: SIM118
        result.close()
        if SOURCE_ID.casefold() not in names:
            raise PermanentError(
                f"There is a table {table.name} without {SOURCE_ID}, so it is no copy. "
                "Give the copy a `schema` of its own."
            )
        return names

    def _create(self, table: CopiedTable) -> None:
        if self._schema and not sa.inspect(self._connection).has_schema(self._schema):
            self._connection.execute(sa.schema.CreateSchema(self._schema))
        stored = self._table(table)
        keys = [column for column in stored.c if column.name in (SOURCE_ID, TENANT, FISCAL_YEAR)]
        sa.Index(f"dds_slice_{digest(table.name)[:16]}", *keys)
        stored.create(self._connection)

    def _table(self, table: CopiedTable) -> sa.Table:
        # Keys of our own, since a name may hold what a parameter's name cannot.
        columns = [
            sa.Column(column.name, self._type(column), key=f"c{number}")
            for number, column in enumerate(table.columns)
        ]
        options = {"engine": "InnoDB", "charset": "utf8mb4"} if self._dialect == "mysql" else {}
        named: Any = {f"{self._connection.dialect.name}_{k}": v for k, v in options.items()}
        return sa.Table(table.name, sa.MetaData(), *columns, schema=self._schema, **named)

    def _type(self, column: CopiedColumn) -> SqlType:
        if column.name == TENANT:
            # By default these servers would take the tenants "a" and "A" for one.
            collation = {"mssql": "Latin1_General_BIN2", "mysql": "utf8mb4_bin"}.get(self._dialect)
            return sa.Unicode(_TENANT_LENGTH, collation=collation)
        if column.kind == "numeric":
            return _TYPES[TEXT] if self._is_text(column) else sa.Numeric(column.size, column.scale)
        if column.kind == TEXT and column.size and self._dialect != "mysql":
            # SQL Server counts some characters twice. MySQL limits the sum of a row's lengths.
            length = column.size * (2 if self._dialect == "mssql" else 1)
            return sa.Unicode(length) if length <= _LONGEST_NVARCHAR else _TYPES[TEXT]
        return _TYPES[column.kind]

    def _is_text(self, column: CopiedColumn) -> bool:
        """Whether the database keeps the column's numbers as text, for lack of an exact type."""
        has_too_many_places = self._dialect == "mysql" and column.scale > _MOST_MYSQL_PLACES
        return self._dialect == "sqlite" or has_too_many_places

    def _totals(
        self, stored: sa.Table, table: CopiedTable, key: TenantYear, summed: list[str]
    ) -> Totals:
        holds, sums, added = _holds(stored, table, key), {}, {}
        for column, there in zip(table.columns, stored.c, strict=True):
            if column.name not in summed:
                continue
            if column.kind == TEXT or self._is_text(column):
                values = self._connection.execute(sa.select(there).where(*holds)).scalars()
                sums[column.name] = total_of(values)
            else:
                # SQL Server adds integers up in their own type.
                exact = there if column.kind == "numeric" else sa.cast(there, sa.Numeric(38, 0))
                added[column.name] = sa.func.sum(exact)
        query = sa.select(sa.func.count(), *added.values()).select_from(stored).where(*holds)
        rows, *totals = self._connection.execute(query).one()
        return Totals(rows, sums | {n: total_of([t]) for n, t in zip(added, totals, strict=True)})


def _closed(text: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    """The text with a last sign, since some servers ignore trailing spaces when they compare."""
    return text.concat(sa.literal_column("'|'", sa.Unicode))


def _holds(stored: sa.Table, table: CopiedTable, key: TenantYear) -> list[sa.ColumnElement[bool]]:
    own = {SOURCE_ID: table.source_id, TENANT: key.tenant, FISCAL_YEAR: key.year}
    conditions = [column == own[column.name] for column in stored.c if column.name in own]
    tenants = (column for column in stored.c if column.name == TENANT and key.tenant)
    return conditions + [_closed(column) == f"{key.tenant}|" for column in tenants]
