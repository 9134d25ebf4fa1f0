"""Postings from files and from a JSON API into PostgreSQL.

`python -m benchmarks.connectors [csv] [csv_tenfold] [api] [tenants] [shapes]`
"""

import json
import re
import shutil
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import date
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.harness import Bench, Contender, bench, dds, peer_python, scaled
from benchmarks.postings import (
    COLUMNS,
    Posting,
    as_json,
    as_nested_json,
    as_sparse_json,
    in_german,
    postings,
    write_csv,
    write_workbook,
)
from dds_pipelines.storage.connections import connect
from dds_pipelines.tabular.columns import SQL_TYPES

PEERS = Path(__file__).with_name("peers")
PAGE_ROWS = 5000
LISTING = {"path": "postings", "rows": "data", "paging": {"kind": "link", "field": "next"}}


@contextmanager
def served(rows: Sequence[str], page_rows: int = PAGE_ROWS, pause: float = 0) -> Iterator[str]:
    """Its pages are ready beforehand, so that it costs every contender next to nothing."""
    pages: list[bytes] = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self) -> None:
            body = pages[int(self.path.partition("page=")[2] or 0)]
            time.sleep(pause)
            self.send_response(200)
            self.send_header("Content-Type", "application/json; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        for start in range(0, len(rows), page_rows):
            more = start + page_rows < len(rows)
            link = json.dumps(f"{url}/postings?page={len(pages) + 1}" if more else None)
            data = ",".join(rows[start : start + page_rows])
            pages.append(f'{{"data":[{data}],"next":{link}}}'.encode())
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield url
        finally:
            server.shutdown()


class Race:
    """Every contender fills staging.postings in a database that does not have it yet."""

    def __init__(self, stage: Bench, rows: Sequence[Posting]) -> None:
        self.stage, self.url = stage, stage.new_database(f"postings_{len(rows)}")
        self.work = stage.folder / "dlt"
        self.expected = (len(rows), sum(Decimal(row[3]) for row in rows))
        self.days = Counter(date.fromisoformat(row[2]) for row in rows)

    def ours(
        self, name: str, source: dict[str, object], keys: Sequence[str] = (), **table: object
    ) -> Contender:
        datasets = {"accounting": {"postings": {"columns": COLUMNS} | table}}
        tenants = {"tenants": {"keys": keys}} if keys else {}
        gateway = json.dumps({"source_id": 1, "source": source, "datasets": datasets} | tenants)
        folder = re.sub(r"\W", "_", f"{name} {source['kind']}")
        root = self.stage.project(folder, {"config/gateways/g.json": gateway}, self.url)
        command = dds(root, "gateway", "run", "g", "--force")
        return Contender(name, command, self.prepare, self.verify)

    def from_files(self, name: str, folder: Path, **table: object) -> Contender:
        return self.ours(name, {"kind": "files", "path": str(folder)}, **table)

    def from_api(self, name: str, url: str, **table: object) -> Contender:
        return self.ours(name, {"kind": "http", "url": url}, **LISTING, **table)

    def dlt(self, name: str, script: str, source: object, mode: str) -> Contender:
        url = self.url.replace("@", ":unused@")  # dlt insists on a password
        command = [peer_python(), PEERS / script, source, url, self.work, mode]
        return Contender(name, command, self.prepare, self.verify)

    def copy(self, file: Path) -> Contender:
        """The limit: the server reads the file as it is, and nothing is checked."""
        columns = ", ".join(f"{name} {SQL_TYPES[kind]}" for name, kind in COLUMNS.items())
        create = f"CREATE SCHEMA staging; CREATE TABLE staging.postings ({columns})"
        load = "COPY staging.postings FROM STDIN (FORMAT csv, HEADER)"
        command = f'psql -qX {self.url} -c "{create}" -c "{load}" < {file}'
        return Contender("psql alone", command, self.prepare, self.verify)

    def prepare(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)
        with connect(self.url) as connection:
            connection.execute("DROP SCHEMA IF EXISTS staging CASCADE")

    def verify(self) -> str:
        with connect(self.url) as connection:
            found = connection.execute(
                "SELECT day::date, count(*), sum(amount::numeric) FROM staging.postings GROUP BY 1"
            ).fetchall()
        count, total = sum(row[1] for row in found), sum(row[2] for row in found)
        if {day: rows for day, rows, _ in found} != self.days:
            raise AssertionError("the staged days are wrong")
        if count != self.expected[0] or abs(Decimal(total) - self.expected[1]) > 1:
            raise AssertionError(f"staged {count} rows with {total}, expected {self.expected}")
        return "exact" if total == self.expected[1] else "amounts are floats"


def csv(stage: Bench, rows: Sequence[Posting]) -> None:
    race, folder = Race(stage, rows), write_csv(stage.folder / "csv" / "postings.csv", rows)
    stage.compare(
        f"{len(rows):,} rows of 10 columns from a CSV file",
        [
            race.from_files("dds", folder),
            race.dlt("dlt filesystem, read_csv", "dlt_files.py", folder, "pandas"),
            race.dlt("dlt filesystem, read_csv_duckdb to Arrow", "dlt_files.py", folder, "duckdb"),
            race.dlt("dlt filesystem, own pyarrow reader", "dlt_files.py", folder, "own"),
            race.copy(folder / "postings.csv"),
        ],
    )


def csv_tenfold(stage: Bench, rows: Sequence[Posting]) -> None:
    many = [*rows] * 10
    race, folder = Race(stage, many), write_csv(stage.folder / "many" / "postings.csv", many)
    stage.compare(f"{len(many):,} rows from a CSV file", [race.from_files("dds", folder)], rounds=1)


def api(stage: Bench, rows: Sequence[Posting]) -> None:
    race = Race(stage, rows)
    with served(list(map(as_json, rows))) as url:
        stage.compare(
            f"{len(rows):,} rows of 10 fields from a JSON API",
            [
                race.from_api("dds", url),
                race.dlt("dlt REST source", "dlt_rest.py", url, "rows"),
                race.dlt("dlt REST source, pages turned into Arrow", "dlt_rest.py", url, "arrow"),
            ],
        )


def tenants(stage: Bench, rows: Sequence[Posting]) -> None:
    rows, keys = rows[:500], list(map(str, range(40)))
    race, listing = Race(stage, [*rows] * len(keys)), LISTING | {"path": "{tenant}/postings"}
    with served(list(map(as_json, rows)), 100, pause=0.05) as url:
        source = {"kind": "http", "url": url}
        stage.compare(
            "40 tenants of five pages from an API, at 50 ms a page",
            [
                race.ours("dds", source, keys, **listing),
                race.ours("dds, one at a time", source | {"parallel_requests": 1}, keys, **listing),
                race.ours("dds, eight at once", source | {"parallel_requests": 8}, keys, **listing),
                race.dlt("dlt, parallelized", "dlt_rest_tenants.py", url, str(len(keys))),
            ],
        )


def shapes(stage: Bench, rows: Sequence[Posting]) -> None:
    title = f"{10 * len(rows):,} values"
    stage.compare(f"{title} in files of other shapes", file_shapes(stage, rows), rounds=1)
    with ExitStack() as servers:
        contenders = api_shapes(stage, rows, servers)
        stage.compare(f"{len(rows):,} rows from APIs of other shapes", contenders, rounds=1)


def file_shapes(stage: Bench, rows: Sequence[Posting]) -> list[Contender]:
    race, data = Race(stage, rows), stage.folder / "data"
    plain = write_csv(data / "plain" / "postings.csv", rows)
    german = write_csv(data / "german" / "postings.csv", map(in_german, rows), german=True)
    files = scaled(2000)
    for number in range(files):
        write_csv(data / "many" / f"{number}.csv", rows[number::files])
    few = rows[: len(rows) // 30]
    wide = COLUMNS | {f"{name}_{n}": kind for n in range(29) for name, kind in COLUMNS.items()}
    write_csv(data / "wide" / "postings.csv", (row * 30 for row in few), wide)
    types = {"account": pa.string()} | dict.fromkeys(("amount", "tax"), pa.decimal128(18, 2))
    options = pyarrow.csv.ConvertOptions(column_types=types)
    typed = pyarrow.csv.read_csv(plain / "postings.csv", convert_options=options)
    pyarrow.parquet.write_table(typed, data / "postings.parquet")
    tenth, workbook = rows[: len(rows) // 10], data / "workbook" / "postings.xlsx"
    workbook.parent.mkdir()
    write_workbook(workbook, tenth)
    return [
        race.from_files("plain CSV", plain),
        race.from_files("German CSV", german, encoding="windows-1252", timezone="UTC"),
        race.from_files("no column declared", plain, columns={}),
        race.from_files(f"{files:,} small files", data / "many", files="*.csv"),
        Race(stage, few).from_files("300 columns", data / "wide", columns=wide),
        race.from_files("Parquet", data, columns={}),
        Race(stage, tenth).from_files("a tenth in a workbook", workbook.parent, timezone="UTC"),
    ]


def api_shapes(stage: Bench, rows: Sequence[Posting], servers: ExitStack) -> list[Contender]:
    race, flat = Race(stage, rows), list(map(as_json, rows))

    def at(objects: Iterable[str], page_rows: int = PAGE_ROWS) -> str:
        return servers.enter_context(served(list(objects), page_rows))

    nested = COLUMNS | {"lines": "json", "party": "json"}
    return [
        race.from_api(f"pages of {PAGE_ROWS:,} rows", at(flat)),
        race.from_api("pages of 100 rows", at(flat, 100)),
        race.from_api("one response", at(flat, len(flat))),
        race.from_api("two nested values more", at(map(as_nested_json, rows)), columns=nested),
        race.from_api("three of 60 undeclared fields", at(map(as_sparse_json, rows))),
    ]


def main(*names: str) -> None:
    parts = {part.__name__: part for part in (csv, csv_tenfold, api, tenants, shapes)}
    rows = list(postings(scaled(1_000_000)))
    for name in names or parts:
        with bench() as stage:
            parts[name](stage, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
