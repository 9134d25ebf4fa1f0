"""The real sources that hold the model's rows. A new kind of source needs only a class here."""

import csv
import sqlite3
from contextlib import closing

from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.gateways.model.erp import COLUMNS


class SqlDatabase:
    tables = tuple(COLUMNS)
    has_keys = True
    url: str
    placeholder: str

    def execute(self, statements):
        """Run pairs of a statement and its parameters in one transaction."""
        raise NotImplementedError

    def spec(self):
        return {"kind": "sql", "url": self.url}

    def entry(self, table, types, settings):
        # A dropped table vanishes where a pattern names it, and fails elsewhere.
        return {"post*" if table == "postings" else table: settings}

    def create(self, table, types, rows):
        sql_types = {c: kind.replace("decimal", "numeric(12,2)") for c, kind in types.items()}
        columns = ", ".join(f"{column} {kind}" for column, kind in sql_types.items())
        self.drop(table)
        self.execute([(f"CREATE TABLE {table} ({columns}, PRIMARY KEY (id))", None)])
        self.write({table: {}}, {table: rows})

    def drop(self, table):
        self.execute([(f"DROP TABLE IF EXISTS {table}", None)])

    def write(self, before, after):
        """Only the rows that differ are written, so that the others keep their versions."""
        self.execute([s for t in after for s in self._statements(t, before[t], after[t])])

    def _statements(self, table, before, after):
        mark = self.placeholder
        for key in before.keys() - after.keys():
            yield f"DELETE FROM {table} WHERE id = {mark}", [key]
        for key, row in after.items():
            values = [None if row[c] is None else str(row[c]) for c in COLUMNS[table]]
            if key not in before:
                yield f"INSERT INTO {table} VALUES ({', '.join([mark] * len(values))})", values
            elif row != before[key]:
                columns = ", ".join(f"{column} = {mark}" for column in COLUMNS[table])
                yield f"UPDATE {table} SET {columns} WHERE id = {mark}", [*values, key]


class Postgres(SqlDatabase):
    placeholder = "%s"

    def __init__(self, request):
        self.url = request.getfixturevalue("empty_database")

    def execute(self, statements):
        with connect(self.url) as connection, connection.transaction():
            for statement in statements:
                connection.execute(*statement)


class Sqlite(SqlDatabase):
    placeholder = "?"

    def __init__(self, request):
        self.path = request.getfixturevalue("tmp_path") / "erp.db"
        self.url = f"sqlite:///{self.path}"
        self.execute([("PRAGMA journal_mode = WAL", None)])

    def execute(self, statements):
        with closing(sqlite3.connect(self.path)) as connection, connection:
            connection.execute("PRAGMA synchronous = OFF")
            for statement, parameters in statements:
                connection.execute(statement, parameters or ())


class Files:
    """A CSV file for each table. Files know no `via`, so there are no lines."""

    tables = tuple(table for table in COLUMNS if table != "lines")
    # A file declares no key, so a gateway cannot tell two rows that trade places from two edits.
    has_keys = False

    def __init__(self, request):
        self.folder = request.getfixturevalue("tmp_path") / "files"
        self.folder.mkdir(exist_ok=True)

    def spec(self):
        return {"kind": "files", "path": str(self.folder)}

    def entry(self, table, types, settings):
        return {table: settings | {"columns": types}}

    def create(self, table, types, rows):
        with (self.folder / f"{table}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, COLUMNS[table])
            writer.writeheader()
            writer.writerows(rows.values())

    def drop(self, table):
        (self.folder / f"{table}.csv").unlink()

    def write(self, before, after):
        for table, rows in after.items():
            if rows != before[table]:
                self.create(table, None, rows)
