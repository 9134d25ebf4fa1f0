"""Gateways from SQL databases against dlt and a psql pipe, then shapes without a peer.

`python -m benchmarks.gateways [postgres|reloads|mariadb|sqlite|indexes|shapes]...`
"""

import json
import shutil
import sqlite3
import sys
from collections.abc import Callable
from contextlib import closing
from itertools import islice
from pathlib import Path

import sqlalchemy as sa

from benchmarks.harness import Bench, Contender, bench, dds, measure, peer_python, scaled
from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.mariadb import mariadb_server

PEER = Path(__file__).parent / "peers" / "dlt_gateway.py"
COLUMNS = """id bigint PRIMARY KEY, tenant integer, posted date, document varchar(20),
    line smallint, account varchar(10), contra varchar(10), centre integer, amount numeric(18,2),
    tax numeric(18,2), rate {rate}, currency varchar(3), narrative varchar(80),
    created {timestamp}"""
# Four tenants by five years. Tenants alternate from row to row, and no index finds a slice.
ROWS = """SELECT n::bigint, 1 + n % 4,
        date '2020-01-01' + ((n - 1)::bigint * 1827 / {rows})::integer,
        'RE-' || n / 3, n % 3, (1000 + h % 8000)::text, (10000 + h % 60000)::text,
        NULLIF(h % 40, 0), h % 2000000 / 100.0 - 10000, h % 380000 / 100.0,
        round(h / 1000000000.0, {places}), 'EUR', 'Rechnung ' || md5(n::text),
        timestamp '2020-01-01' + n * interval '31 s'
    FROM generate_series(1, {rows}) n, LATERAL (SELECT hashint4(n) & 2147483647 AS h) seeded"""
TOTALS = "SELECT count(*), sum(amount::numeric), sum(rate::numeric), sum(length(narrative)) FROM {}"
LEDGER = {"ledger": {"date_column": "posted"}}


class Case:
    """One source, and a target that each contender fills in turn."""

    def __init__(self, stage: Bench, name: str, source: str, expected: tuple) -> None:
        self.stage, self.name, self.source, self.expected = stage, name, source, expected
        self.target = stage.new_database(f"{name}_target")

    def sql(self, query: str) -> list:
        with connect(self.target) as connection:
            cursor = connection.execute(query)
            return cursor.fetchall() if cursor.description else []

    def ours(self, title="dds", *options, tables=LEDGER, index="none", prepare=None) -> Contender:
        gateway = {
            "source_id": 1,
            "source": {"kind": "sql", "url": self.source},
            "target": {"index": index},
            "tenants": {"column": "tenant"},
            "datasets": {"books": tables},
        }
        files = {"config/gateways/erp.json": json.dumps(gateway)}
        root = self.stage.project(f"{self.name}-{index}", files, self.target)
        command = dds(root, "gateway", "run", "erp", *options)
        return Contender(title, command, prepare or self.empty, self.verify)

    def dlt(self, title="dlt") -> Contender:
        def prepare() -> None:
            self.empty()
            shutil.rmtree(work, ignore_errors=True)

        work = self.stage.folder / "dlt"
        command = [peer_python(), PEER, self.source, self.target, work]
        return Contender(title, command, prepare, self.remark)

    def pipe(self, reader: str, options: str, rate: str = "numeric") -> Contender:
        """The limit: it writes the same columns, and checks nothing."""
        columns = COLUMNS.format(rate=rate, timestamp="timestamp").replace(" PRIMARY KEY", "")
        columns = f'"DatenquellenID" integer, {columns}, _tenant text, _fiscal_year integer'
        create = f"CREATE SCHEMA staging; CREATE TABLE staging.ledger ({columns})"
        command = (
            f'{reader} | psql -qX {self.target} -c "COPY staging.ledger FROM STDIN ({options})"'
        )
        return Contender(
            "pipe into psql", command, lambda: (self.empty(), self.sql(create)), self.remark
        )

    def remark(self) -> str | None:
        return None if self.is_exact() else "loses digits"

    def empty(self) -> None:
        self.sql("DROP SCHEMA IF EXISTS staging CASCADE")

    def is_exact(self) -> bool:
        [found] = self.sql(TOTALS.format("staging.ledger"))
        assert found[0] == self.expected[0], found
        return found == self.expected

    def verify(self) -> None:
        assert self.is_exact()

    def loaded(self, contender: Contender, change: Callable[[], object] = lambda: None):
        """A preparation that leaves the target as that contender's last run did, a night ago."""

        def prepare() -> None:
            self.empty()
            measure(contender.command)
            self.sql("VACUUM ANALYZE")
            change()

        return prepare


def generate(stage: Bench, name: str, rows: int, places: int = 18) -> tuple[str, tuple]:
    url = stage.new_database(name)
    with connect(url) as source:
        source.execute(
            f"CREATE TABLE ledger ({COLUMNS.format(rate='numeric', timestamp='timestamp')})"
        )
        source.execute(f"INSERT INTO ledger {ROWS.format(rows=rows, places=places)}")
        source.execute("VACUUM ANALYZE ledger")
        return url, source.execute(TOTALS.format("ledger")).fetchone()


def postgres(stage: Bench) -> None:
    rows = scaled(5_000_000)
    case = Case(stage, "postgres", *generate(stage, "ledger", rows))
    select = "SELECT 1, *, tenant::text, date_part('year', posted)::integer FROM ledger"
    reader = f'psql -qX {case.source} -c "COPY ({select}) TO STDOUT (FORMAT binary)"'
    pipe = case.pipe(reader, "FORMAT binary")
    stage.compare(f"Gateway from PostgreSQL, {rows:,} rows", [case.ours(), case.dlt(), pipe])


def reloads(stage: Bench) -> None:
    rows = scaled(5_000_000)
    case = Case(stage, "postgres", *generate(stage, "ledger", rows))

    def edit() -> None:
        with connect(case.source) as source:
            source.execute(
                "UPDATE ledger SET line = 9 - line WHERE id = (SELECT max(id) FROM ledger)"
            )

    changed = case.ours(prepare=case.loaded(case.ours(), edit))
    unchanged = case.ours("dds, nothing changed", prepare=lambda: None)
    stage.compare(
        "Gateway, one of twenty slices changed", [changed, unchanged, case.dlt("dlt reload")]
    )
    tenth = Case(stage, "tenth", *generate(stage, "a_tenth", rows // 10))
    stage.compare(f"Gateway from PostgreSQL, {rows // 10:,} rows", [tenth.ours(), tenth.dlt()])


def copy_to(source: str, insert: Callable[[list], object]) -> None:
    """Decimals go as floats, as from a program: SQLite's own parser is off by a bit at times."""
    with connect(source) as connection, connection.cursor().copy("COPY ledger TO STDOUT") as copy:
        copy.set_types(["text"] * 8 + ["float8"] * 3 + ["text"] * 3)
        rows = copy.rows()
        while batch := list(islice(rows, 20_000)):
            insert(batch)


def sqlite(stage: Bench) -> None:
    rows, path = scaled(1_000_000), stage.folder / "ledger.db"
    source, expected = generate(stage, "for_sqlite", rows, places=6)
    with closing(sqlite3.connect(path)) as file, file:
        columns = COLUMNS.format(rate="numeric(18,6)", timestamp="datetime")
        file.execute(f"CREATE TABLE ledger ({columns.replace('bigint', 'integer')})")
        copy_to(
            source,
            lambda batch: file.executemany(f"INSERT INTO ledger VALUES (?{', ?' * 13})", batch),
        )
    case = Case(stage, "sqlite", f"sqlite:///{path}", expected)
    select = "SELECT 1, *, tenant, substr(posted, 1, 4) FROM ledger"
    pipe = case.pipe(f'sqlite3 -readonly {path} "{select}"', "DELIMITER '|', NULL ''")
    stage.compare(f"Gateway from SQLite, {rows:,} rows", [case.ours(), case.dlt(), pipe])


def mariadb(stage: Bench) -> None:
    rows, folder = scaled(1_000_000), stage.folder / "mariadb"
    source, expected = generate(stage, "for_mariadb", rows, places=6)
    folder.mkdir()
    with mariadb_server(folder) as new_database:
        url, dump = new_database(), folder / "ledger.tsv"
        with (
            connect(source) as connection,
            dump.open("wb") as file,
            connection.cursor().copy("COPY ledger TO STDOUT") as copy,
        ):
            file.writelines(copy)
        with sa.create_engine(url, poolclass=sa.NullPool).begin() as maria:
            columns = COLUMNS.format(rate="numeric(18,6)", timestamp="datetime")
            maria.exec_driver_sql(f"CREATE TABLE ledger ({columns})")
            maria.exec_driver_sql(f"LOAD DATA INFILE '{dump}' INTO TABLE ledger")
        case = Case(stage, "mariadb", url, expected)
        client = f"mariadb --no-defaults -u root -S {folder}/socket --quick --batch -N"
        select = f"SELECT 1, l.*, tenant, YEAR(posted) FROM {sa.make_url(url).database}.ledger l"
        pipe = case.pipe(f'{client} -e "{select}"', "NULL 'NULL'", "numeric(18,6)")
        stage.compare(f"Gateway from MariaDB, {rows:,} rows", [case.ours(), case.dlt(), pipe])


def indexes(stage: Bench) -> None:
    rows = scaled(2_000_000)
    case = Case(stage, "indexes", *generate(stage, "for_indexes", rows))
    contenders, one = [], ("--force", "--tenant", "2", "--year", "2022")
    for index in ("none", "slice", "rowkey"):
        contenders += [
            case.ours(f"{index}: first load", index=index),
            case.ours(f"{index}: one slice", *one, index=index, prepare=lambda: case.sql("VACUUM")),
            case.ours(
                f"{index}: all again", "--force", index=index, prepare=lambda: case.sql("VACUUM")
            ),
        ]
    stage.compare(f"Gateway by index, {rows:,} rows", contenders, rounds=1)


def shapes(stage: Bench) -> None:
    tenants, url = scaled(200), stage.new_database("many")
    body = f"""SELECT tenant, make_date(year, 6, n) AS posted, n / 4.0 AS amount, n * 1.5 AS rate,
        'Beleg ' || n AS narrative
        FROM generate_series(1, 10) n, generate_series(2020, 2024) year,
            generate_series(1, {tenants}) tenant"""
    wide = ", ".join(
        f"n + {k} AS i{k}, (n / 8.0)::numeric(12,3) AS d{k}, 'v' || n AS t{k}" for k in range(99)
    )
    with connect(url) as source:
        for name in ["ledger", *(f"ledger_{number}" for number in range(29))]:
            source.execute(f"CREATE TABLE {name} AS {body}")
        expected = source.execute(TOTALS.format("ledger")).fetchone()
    case, tables = Case(stage, "many", url, expected), {"ledger*": LEDGER["ledger"]}
    first = case.ours("first load", tables=tables)
    later = {
        "nothing changed": (),
        "all again": ("--force",),
        "one tenant-year": ("--force", "--tenant", "1", "--year", "2022"),
    }
    others = [
        case.ours(title, *options, tables=tables, prepare=lambda: None)
        for title, options in later.items()
    ]
    stage.compare(f"Gateway, {tenants} tenants by 5 years by 30 tables", [first, *others], rounds=1)

    rows, url = scaled(100_000), stage.new_database("wide")
    with connect(url) as source:
        source.execute(f"""CREATE TABLE ledger AS SELECT n % 4 AS tenant,
            date '2024-01-01' AS posted, 1.5::numeric(9,2) AS amount, 2.5 AS rate,
            'x' AS narrative, {wide}
            FROM generate_series(1, {rows}) n""")
        expected = source.execute(TOTALS.format("ledger")).fetchone()
    case = Case(stage, "wide", url, expected)
    stage.compare(f"Gateway, {rows:,} rows of 302 columns", [case.ours(), case.dlt()], rounds=1)


def main(*names: str) -> None:
    parts = {part.__name__: part for part in (postgres, reloads, mariadb, sqlite, indexes, shapes)}
    for name in names or parts:
        with bench() as stage:
            parts[name](stage)


if __name__ == "__main__":
    main(*sys.argv[1:])
