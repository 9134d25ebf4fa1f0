"""A night's changes to a ledger, against dlt's cursor merge.

`python -m benchmarks.nightly [postgres|mariadb]...`

Each round is another night: 5,000 new rows, 500 edited and 100 deleted ones at random places in the
latest year, and one edit in the oldest.
"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from random import Random

import sqlalchemy as sa

from benchmarks.gateways import COLUMNS, ROWS
from benchmarks.harness import Bench, Contender, bench, dds, measure, peer_python, scaled
from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.mariadb import mariadb_server

PEER = __file__.replace("nightly", "peers/dlt_merge")
NEW, EDITED, DELETED = scaled(5000), scaled(500), scaled(100)
CHANGED = NEW + EDITED + DELETED + 1
NAMES = "id, tenant, posted, document, line, account, contra, centre, amount, tax, rate, currency"
NAMES += ", narrative, created, version"
TOTALS = "SELECT count(*), sum(amount), sum(version), sum(length(narrative)) FROM {}"
WRITTEN = "SELECT sum(n_tup_ins + n_tup_upd + n_tup_del) FROM pg_stat_user_tables WHERE relid = "


class Ledger:
    """A source whose rows each have a version, and the nights that pass in it."""

    def __init__(self, url: str, rows: int) -> None:
        self.url, self.rows, self.last_id, self.version = url, rows, rows, rows
        self._engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
        self._chance = Random(15)

    def sql(self, *statements: str) -> tuple:
        with self._engine.begin() as connection:
            results = [connection.exec_driver_sql(statement) for statement in statements]
            return tuple(results[-1].one()) if results[-1].returns_rows else ()

    def pass_night(self) -> None:
        ids = self._chance.sample(range(self.rows * 4 // 5 + 99, self.rows), EDITED + DELETED)
        edited = [*ids[:EDITED], self._chance.randrange(1, self.rows // 6)]
        copied = NAMES.replace("id,", f"id + {self.last_id},").replace("posted", "'2024-12-31'")
        self.version += self.rows
        self.sql(
            f"""INSERT INTO ledger SELECT {copied.replace("version", f"{self.version} + id")}
                FROM ledger WHERE id <= {NEW}""",
            f"""UPDATE ledger SET amount = amount + 1, version = {self.version} + id
                WHERE id IN ({", ".join(map(str, edited))})""",
            f"DELETE FROM ledger WHERE id IN ({', '.join(map(str, ids[EDITED:]))})",
        )
        self.last_id += NEW


class Nights:
    """The contenders, each with a target of its own that has had its first load."""

    def __init__(self, stage: Bench, ledger: Ledger, sent: Callable[[], int] | None = None) -> None:
        self.stage, self.ledger, self.sent = stage, ledger, sent
        self._first = ""

    def ours(self, name: str, title: str, **settings: str) -> Contender:
        target = self.stage.new_database(name)
        gateway = {
            "source_id": 1,
            "source": {"kind": "sql", "url": self.ledger.url},
            "tenants": {"column": "tenant"},
            "datasets": {"books": {"ledger": {"date_column": "posted", **settings}}},
        }
        root = self.stage.project(name, {"config/gateways/erp.json": json.dumps(gateway)}, target)
        command, before = dds(root, "gateway", "run", "erp"), self._counters(target)
        seconds, _, peak = measure(command)
        print(f"\nFirst load for {title}: {seconds:.2f} s, {peak:.0f} MB")
        whole = self._counters(target)[1] - before[1]
        is_first, self._first = not self._first, self._first or target
        self._settle(target)

        def prepare() -> None:
            if is_first:
                self.ledger.pass_night()
            before[:] = self._counters(target)

        def verify() -> str:
            written, sent = (
                now - old for now, old in zip(self._counters(target), before, strict=True)
            )
            with connect(target) as connection:
                staged = connection.execute(TOTALS.format("staging.ledger")).fetchone()
            assert staged == self.ledger.sql(TOTALS.format("ledger"))
            share = (
                f"; fetched {sent / 1e6:.1f} MB, {sent / whole:.2%} of a first load"
                if whole
                else ""
            )
            return f"exact; {written / CHANGED:.2f} rows written per changed row{share}"

        return Contender(title, command, prepare, verify)

    def dlt(self) -> Contender:
        """Its first load would take minutes, so all but the newest rows are copied from ours."""
        target, loaded = self._first, self.ledger.rows - 10
        work = self.stage.folder / "dlt"
        command = [peer_python(), PEER, self.ledger.url, target, work, loaded]
        measure(command)
        with connect(target) as connection:
            connection.execute(f"""INSERT INTO dlt.ledger ({NAMES})
                SELECT {NAMES} FROM staging.ledger WHERE version <= {loaded}""")
        self._settle(target)

        def verify() -> str:
            with connect(target) as connection:
                [(rows,)] = connection.execute("SELECT count(*) FROM dlt.ledger")
            assert rows == self.ledger.last_id
            return "keeps the deleted rows"

        return Contender("dlt merge", command, verify=verify)

    def _settle(self, target: str) -> None:
        with connect(target) as connection:
            connection.execute("VACUUM ANALYZE")

    def _counters(self, target: str) -> list[int]:
        """Rows written to the staging table, and bytes that the source has sent."""
        with connect(target) as connection:
            [(written,)] = connection.execute(f"{WRITTEN} to_regclass('staging.ledger')")
        return [int(written or 0), self.sent() if self.sent else 0]


def generate(stage: Bench, rows: int) -> str:
    url = stage.new_database("ledger")
    with connect(url) as source:
        columns = COLUMNS.format(rate="numeric(18,6)", timestamp="timestamp")
        source.execute(f"CREATE TABLE ledger ({columns}, version bigint)")
        generated = ROWS.format(rows=rows, places=6)
        source.execute(f"INSERT INTO ledger SELECT *, n FROM ({generated}) AS generated")
    return url


def postgres(stage: Bench) -> None:
    rows = scaled(5_000_000)
    ledger = Ledger(generate(stage, rows), rows)
    with connect(ledger.url) as source:
        source.execute("CREATE INDEX ON ledger (version)")
        source.execute("VACUUM ANALYZE ledger")
    nights = Nights(stage, ledger)
    contenders = [nights.ours("target", "dds"), nights.dlt()]
    stage.compare(f"A night's changes from PostgreSQL, {rows:,} rows", contenders)


@contextmanager
def mariadb_ledger(stage: Bench, rows: int) -> Iterator[Ledger]:
    folder = stage.folder / "mariadb"
    folder.mkdir()
    with (
        connect(generate(stage, rows)) as connection,
        (folder / "ledger.tsv").open("wb") as file,
        connection.cursor().copy("COPY ledger TO STDOUT") as copy,
    ):
        file.writelines(copy)
    with mariadb_server(folder) as new_database:
        ledger = Ledger(new_database(), rows)
        columns = COLUMNS.format(rate="numeric(18,6)", timestamp="datetime")
        ledger.sql(
            # The default of 128 MB would have every scan read from disk.
            "SET GLOBAL innodb_buffer_pool_size = 1073741824",
            f"CREATE TABLE ledger ({columns}, version bigint, INDEX (version))",
            f"LOAD DATA INFILE '{file.name}' INTO TABLE ledger",
        )
        yield ledger


def mariadb(stage: Bench) -> None:
    rows = scaled(3_000_000)
    with mariadb_ledger(stage, rows) as ledger:
        nights = Nights(
            stage, ledger, lambda: int(ledger.sql("SHOW GLOBAL STATUS LIKE 'Bytes_sent'")[1])
        )
        contenders = [
            nights.ours("versioned", "dds, version_column", version_column="version"),
            nights.ours("hashed", "dds, hashes"),
            nights.dlt(),
        ]
        stage.compare(f"A night's changes from MariaDB, {rows:,} rows", contenders)


def main(*names: str) -> None:
    parts = {part.__name__: part for part in (postgres, mariadb)}
    for name in names or parts:
        with bench() as stage:
            parts[name](stage)


if __name__ == "__main__":
    main(*sys.argv[1:])
