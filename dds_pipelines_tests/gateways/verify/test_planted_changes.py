"""Verify finds every change of a single value, in every type, and nothing else."""

import os
import sqlite3
from contextlib import closing
from itertools import permutations
from random import Random

import pytest
import sqlalchemy as sa

from dds_pipelines.storage.connections import connect

SEEDS = range(int(os.environ.get("VERIFY_SEEDS", "1")))
TEXTS = ["", " ", "a", "a ", "A", "ä", "a\u0308", "NULL", "\\N", "a,b", '"', "\n", "x" * 3000]
# Neighbours that a careless hash or comparison takes for equal. NULL is added to each.
POSTGRES = {
    "smallint": ["0", "1", "-1"],
    "integer": ["0", "-2147483648", "2147483647"],
    "bigint": ["0", "4294967297", "-1", "9007199254740992", "9007199254740993"],
    "numeric": ["5.10", "-5.10", "5.1", "51000", "0", "NaN", "0.1" + "0" * 40 + "1", "0.1"],
    "numeric(12,2)": ["5.10", "-5.10", "0.00"],
    "real": ["0", "-0", "0.1", "0.10000001", "NaN", "Infinity"],
    "double precision": ["0", "-0", "0.3", "0.30000000000000004", "5e-324", "-Infinity"],
    "money": ["1.00", "-1.00", "1.01"],
    "boolean": ["true", "false"],
    "text": TEXTS,
    "varchar(4)": ["a", "a ", ""],
    "char(3)": ["a", " a", ""],
    "text COLLATE loose": ["a", "A", "ä"],
    "bytea": ["\\x", "\\x00", "\\x0000", "\\xff"],
    "date": ["2024-01-02", "2024-02-01", "0044-03-15", "0044-03-15 BC", "infinity"],
    "time": ["00:00", "24:00", "00:00:00.000001"],
    "timetz": ["12:00+01", "11:00+00"],
    "timestamp": ["2024-01-01", "2024-01-01 00:00:00.000001", "-infinity"],
    "timestamptz": ["2024-10-27 02:30+02", "2024-10-27 02:30+01"],
    "interval": ["1 day", "24 hours", "1 mon", "30 days"],
    "uuid": ["0" * 32, "0" * 31 + "1"],
    "json": ['{"a":1}', '{"a": 1}', "null"],
    "jsonb": ["1.0", "1.00", "null", '"null"', "[]", "{}"],
    "xml": ["<a/>", "<a></a>"],
    "inet": ["10.0.0.1", "10.0.0.1/8"],
    "macaddr": ["08:00:2b:01:02:03", "08:00:2b:01:02:04"],
    "varbit": ["", "0", "00", "1"],
    "point": ["(1,2)", "(2,1)"],
    "daterange": ["empty", "[2024-01-01,)", "(,)"],
    "tsvector": ["a", "a:1"],
    "integer[]": ["{}", "{NULL}", "{1,2}", "{2,1}", "{{1,2}}", "[0:1]={1,2}"],
    "text[]": ['{""}', "{NULL}", '{"NULL"}', '{"a,b"}', "{a,b}"],
    "mood": ["open", "paid"],
    "pair": ["(1,)", '(1,"")', "(,1)"],
    "code": ["0800", "800"],
}
SQLITE = {
    "integer": [0, 1, 2**53, 2**53 + 1],
    "real": [0.3, 0.30000000000000004, -0.3],
    "decimal(12,2)": [5.1, -5.1, 0],
    "text COLLATE NOCASE": TEXTS,
    "blob": [b"", b"\0", b"\0\0"],
    "boolean": [0, 1],
    "date": ["2024-01-02", "2024-02-01"],
    "datetime": ["2024-01-01 00:00:00", "2024-01-01 00:00:00.000001"],
}
MARIADB = {
    "tinyint": [0, 1, 2],
    "bigint unsigned": [0, 2**64 - 1, 2**64 - 2],
    "decimal(38,20)": ["5.1", "-5.1", "5.10000000000000000001"],
    "float": [0.1, 0.10000001, 1234567.0, 1234568.0],
    "double": [0.3, 0.30000000000000004],
    "text": TEXTS,
    "varbinary(4)": [b"", b"\0", b"\0\0"],
    "bit(3)": [0, 1, 4],
    "date": ["2024-01-02", "2024-02-01"],
    "datetime(6)": ["2024-01-01", "2024-01-01 00:00:00.000001"],
    "time(6)": ["00:00:00", "24:00:00", "-00:00:00.000001"],
    "year": [2023, 2024],
    "enum('a','b')": ["a", "b"],
    "set('a','b')": ["", "a", "a,b"],
    "json": ["null", "1.0", "1.00"],
}


class Plan:
    """Random rows, each with one value that will change, for every pair of a type's values."""

    def __init__(self, types, seed):
        chance, options = Random(seed), [[None, *values] for values in types.values()]
        self.columns = ", ".join(f"c{n} {kind}" for n, kind in enumerate(types))
        changes = [(n, *pair) for n, one in enumerate(options) for pair in permutations(one, 2)]
        changes += [None] * 100
        chance.shuffle(changes)
        self.before, self.after, self.planted = [], [], {}
        for number, change in enumerate(changes):
            row = [number, number % 3, *map(chance.choice, options)]
            self.before.append(row)
            self.after.append(list(row))
            if change:
                place, row[change[0] + 2], self.after[-1][change[0] + 2] = change
                self.planted[str(number)] = [f"c{place}"]

    def play(self, source, verify, fill, url, table="postings"):
        fill(self.before)
        source.configure({table: {"key": ["id"]}}, source={"kind": "sql", "url": url})
        source.run()
        assert verify() == []
        fill(self.after)
        found = verify()
        assert {key["id"]: list(columns) for _, _, key, _, columns in found} == self.planted
        assert [change for *_, change, _ in found] == ["changed"] * len(self.planted)
        source.run()
        assert verify() == []


@pytest.mark.services
@pytest.mark.parametrize("seed", SEEDS)
def test_postgres(source, verify, seed):
    plan = Plan(POSTGRES, seed)
    source.sql(f"""CREATE TYPE mood AS ENUM ('open', 'paid'); CREATE TYPE pair AS (n int, t text);
        CREATE DOMAIN code AS varchar(4);
        CREATE COLLATION loose (provider = icu, locale = 'und-u-ks-level1', deterministic = false);
        CREATE TABLE postings (id integer PRIMARY KEY, tenant integer, {plan.columns})""")

    def fill(rows):
        with connect(source.url) as connection, connection.cursor() as cursor:
            cursor.execute("DELETE FROM postings")
            with cursor.copy("COPY postings FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)

    plan.play(source, verify, fill, source.url)


@pytest.mark.parametrize("seed", SEEDS)
def test_sqlite(source, verify, tmp_path, seed):
    plan, path = Plan(SQLITE, seed), tmp_path / "erp.db"

    def fill(rows):
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("DROP TABLE IF EXISTS postings")
            database.execute(f"CREATE TABLE postings (id integer, tenant integer, {plan.columns})")
            database.executemany(
                f"INSERT INTO postings VALUES (?{',?' * (len(rows[0]) - 1)})", rows
            )

    plan.play(source, verify, fill, f"sqlite:///{path}")


@pytest.mark.services
@pytest.mark.parametrize("seed", SEEDS)
def test_mariadb(source, verify, mariadb, seed):
    plan, url = Plan(MARIADB, seed), mariadb()
    engine = sa.create_engine(url, poolclass=sa.NullPool)

    def fill(rows):
        with engine.begin() as database:
            database.exec_driver_sql(f"""CREATE OR REPLACE TABLE postings (
                id integer PRIMARY KEY, tenant integer, {plan.columns}) CHARSET utf8mb4""")
            marks = ", ".join(["%s"] * len(rows[0]))
            database.exec_driver_sql(f"INSERT INTO postings VALUES ({marks})", [*map(tuple, rows)])

    plan.play(source, verify, fill, str(url))
