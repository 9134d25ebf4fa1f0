"""The real sources that hold the model's rows. A new kind of source needs only a class here."""

import csv
import sqlite3
from contextlib import closing, contextmanager
from itertools import count

import sqlalchemy as sa

from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.gateways.model.erp import COLUMNS


class SqlDatabase:
    """Each row has a version too, which the gateway is told of if the source `is_versioned`."""

    tables = tuple(COLUMNS)
    url: str
    placeholder = "%s"
    # What rewrites a table's storage and leaves its rows alone.
    compaction: str

    def __init__(self, request, has_keys=True, is_versioned=False):
        self.has_keys, self.is_versioned, self._versions = has_keys, is_versioned, count(1)
        self.open(request)

    def cursor(self):
        """A context whose statements commit together at its end."""
        raise NotImplementedError

    def execute(self, statements):
        """Run pairs of a statement and its parameters in one transaction."""
        with self.uncommitted(statements):
            pass

    @contextmanager
    def uncommitted(self, statements):
        with self.cursor() as cursor:
            for statement, parameters in statements:
                cursor.execute(statement, parameters or ())
            yield

    def spec(self):
        return {"kind": "sql", "url": self.url}

    def entry(self, table, types, settings):
        settings = settings | ({"version_column": "version"} if self.is_versioned else {})
        # A dropped table vanishes where a pattern names it, and fails elsewhere.
        return {"post*" if table == "postings" else table: settings}

    def create(self, table, types, rows):
        sql_types = {c: kind.replace("decimal", "numeric(12,2)") for c, kind in types.items()}
        columns = [f"{column} {kind}" for column, kind in sql_types.items()]
        columns += ["version integer"] * self.is_versioned + ["PRIMARY KEY (id)"] * self.has_keys
        self.drop(table)
        self.execute([(f'CREATE TABLE "{table}" ({", ".join(columns)})', None)])
        self.write({table: {}}, {table: rows})

    def drop(self, table):
        self.execute([(f'DROP TABLE IF EXISTS "{table}"', None)])

    def compact(self, table):
        self.execute([(self.compaction.format(table), None)])

    def write(self, before, after):
        with self.writing(before, after):
            pass

    def writing(self, before, after):
        """Only the rows that differ are written, so that the others keep their versions."""
        return self.uncommitted(
            [s for t in after for s in self._statements(t, before[t], after[t])]
        )

    def _statements(self, table, before, after):
        mark, names = self.placeholder, [*COLUMNS[table], *["version"] * self.is_versioned]
        name = f'"{table}"'
        for key in before.keys() - after.keys():
            yield f"DELETE FROM {name} WHERE id = {mark}", [key]
        for key, row in after.items():
            values = [None if row[c] is None else str(row[c]) for c in COLUMNS[table]]
            values += [next(self._versions)] * self.is_versioned
            if key not in before:
                yield f"INSERT INTO {name} VALUES ({', '.join([mark] * len(values))})", values
            elif row != before[key]:
                columns = ", ".join(f"{column} = {mark}" for column in names)
                yield f"UPDATE {name} SET {columns} WHERE id = {mark}", [*values, key]


class Postgres(SqlDatabase):
    def open(self, request):
        self.url = request.getfixturevalue("empty_database")

    @contextmanager
    def cursor(self):
        with connect(self.url) as connection, connection.transaction():
            yield connection

    def compact(self, table):
        with connect(self.url) as connection:
            connection.execute(f"VACUUM FULL {table}")


class MariaDb(SqlDatabase):
    compaction = 'OPTIMIZE TABLE "{}"'

    def open(self, request):
        self.url = request.getfixturevalue("mariadb")()
        self._engine = sa.create_engine(self.url, poolclass=sa.NullPool)

    @contextmanager
    def cursor(self):
        with self._engine.begin() as connection:
            connection.exec_driver_sql("SET sql_mode = 'ANSI_QUOTES'")
            yield connection.connection.cursor()


class Sqlite(SqlDatabase):
    placeholder, compaction = "?", "VACUUM"

    def open(self, request):
        self.path = request.getfixturevalue("tmp_path") / "erp.db"
        self.url = f"sqlite:///{self.path}"
        self.execute([("PRAGMA journal_mode = WAL", None)])

    @contextmanager
    def cursor(self):
        with closing(sqlite3.connect(self.path)) as connection, connection:
            connection.execute("PRAGMA synchronous = OFF")
            yield connection


class Files:
    """A CSV file for each table. Files know no `via`, so there are no lines."""

    tables = tuple(table for table in COLUMNS if table != "lines")

    def __init__(self, request, has_keys=False):
        self.has_keys = has_keys
        self.folder = request.getfixturevalue("tmp_path") / "files"
        self.folder.mkdir(exist_ok=True)

    def spec(self):
        return {"kind": "files", "path": str(self.folder)}

    def entry(self, table, types, settings):
        return {table: settings | {"columns": types} | ({"key": ["id"]} if self.has_keys else {})}

    def create(self, table, types, rows):
        with (self.folder / f"{table}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, COLUMNS[table])
            writer.writeheader()
            writer.writerows(rows.values())

    def drop(self, table):
        (self.folder / f"{table}.csv").unlink()

    def compact(self, table):
        path = self.folder / f"{table}.csv"
        header, *lines = path.read_text().splitlines(keepends=True)
        path.write_text("".join([header, *reversed(lines)]))

    @contextmanager
    def writing(self, before, after):
        yield
        self.write(before, after)

    def write(self, before, after):
        for table, rows in after.items():
            if rows != before[table]:
                self.create(table, None, rows)
