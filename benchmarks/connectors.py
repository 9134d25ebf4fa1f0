"""A million postings from a CSV file and from a JSON API into PostgreSQL, against dlt."""

import json
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date, timedelta
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from random import Random

from benchmarks.harness import Bench, Contender, bench, dds, peer_python, scaled
from dds_pipelines.storage.connections import connect

PEERS = Path(__file__).with_name("peers")
PAGE_ROWS = 5000
COLUMNS = {
    "id": "integer",
    "account": "text",
    "day": "date",
    "amount": "decimal",
    "tax": "decimal",
    "currency": "text",
    "document": "text",
    "description": "text",
    "cleared": "boolean",
    "entered": "timestamptz",
}
TEXTS = ("Ausgangsrechnung Müller GmbH", "Miete Lager", "Zahlungseingang", "Büromaterial und Porto")

Posting = tuple[str, ...]


def postings(count: int) -> Iterator[Posting]:
    chance = Random(7)
    days = [str(date(2024, 1, 1) + timedelta(n)) for n in range(366)]
    for number in range(count):
        cents, day = chance.randrange(-(10**7), 10**8), chance.choice(days)
        yield (
            *(str(number), f"{chance.randrange(9000):04}", day),
            *(str(Decimal(cents).scaleb(-2)), str(Decimal(cents // 5).scaleb(-2)), "EUR"),
            *(f"RE-{number // 3}", chance.choice(TEXTS), chance.choice(("true", "false"))),
            f"{day}T{number % 24:02}:{number % 60:02}:00Z",
        )


def as_json(row: Posting) -> str:
    bare = ("integer", "decimal", "boolean")
    pairs = zip(COLUMNS.items(), row, strict=True)
    return (
        "{" + ",".join(f'"{n}":{v}' if t in bare else f'"{n}":"{v}"' for (n, t), v in pairs) + "}"
    )


@contextmanager
def api(rows: Sequence[Posting]) -> Iterator[str]:
    """Its pages are ready beforehand, so that it costs every contender next to nothing."""
    pages: list[bytes] = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self) -> None:
            body = pages[int(self.path.partition("page=")[2] or 0)]
            self.send_response(200)
            self.send_header("Content-Type", "application/json; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        for start in range(0, len(rows), PAGE_ROWS):
            more = start + PAGE_ROWS < len(rows)
            link = json.dumps(f"{url}/postings?page={len(pages) + 1}" if more else None)
            data = ",".join(map(as_json, rows[start : start + PAGE_ROWS]))
            pages.append(f'{{"data":[{data}],"next":{link}}}'.encode())
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield url
        finally:
            server.shutdown()


class Race:
    """Every contender fills staging.postings in a database that does not have it yet."""

    def __init__(self, stage: Bench, rows: Sequence[Posting]) -> None:
        self.stage, self.url = stage, stage.new_database("connectors")
        self.work = stage.folder / "dlt"
        self.expected = (len(rows), sum(Decimal(row[3]) for row in rows))

    def ours(self, name: str, source: dict[str, object], table: dict[str, object]) -> Contender:
        datasets = {"accounting": {"postings": table | {"columns": COLUMNS}}}
        gateway = json.dumps({"source_id": 1, "source": source, "datasets": datasets})
        root = self.stage.project(name, {"config/gateways/g.json": gateway}, self.url)
        command = dds(root, "gateway", "run", "g", "--force")
        return Contender("dds", command, self.prepare, self.verify)

    def dlt(self, name: str, script: str, source: object, mode: str) -> Contender:
        url = self.url.replace("@", ":unused@")  # dlt insists on a password
        command = [peer_python(), PEERS / script, source, url, self.work, mode]
        return Contender(name, command, self.prepare, self.verify)

    def prepare(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)
        with connect(self.url) as connection:
            connection.execute("DROP SCHEMA IF EXISTS staging CASCADE")

    def verify(self) -> str:
        with connect(self.url) as connection:
            found = connection.execute("SELECT count(*), sum(amount) FROM staging.postings")
            ((count, total),) = found.fetchall()
        if count != self.expected[0] or abs(Decimal(total) - self.expected[1]) > 1:
            raise AssertionError(f"staged {count} rows with {total}, expected {self.expected}")
        return "exact" if total == self.expected[1] else "amounts are floats"


def main() -> None:
    rows = list(postings(scaled(1_000_000)))
    with bench() as stage, api(rows) as url:
        race, folder = Race(stage, rows), stage.folder / "files"
        folder.mkdir()
        with (folder / "postings.csv").open("w", encoding="utf-8") as file:
            file.writelines(",".join(row) + "\n" for row in [tuple(COLUMNS), *rows])
        stage.compare(
            f"{len(rows):,} rows of 10 columns from a CSV file",
            [
                race.ours("files", {"kind": "files", "path": str(folder)}, {}),
                race.dlt("dlt filesystem, read_csv", "dlt_files.py", folder, "pandas"),
                race.dlt(
                    "dlt filesystem, read_csv_duckdb to Arrow", "dlt_files.py", folder, "duckdb"
                ),
                race.dlt("dlt filesystem, own pyarrow reader", "dlt_files.py", folder, "own"),
            ],
        )
        listing = {"path": "postings", "rows": "data", "paging": {"kind": "link", "field": "next"}}
        stage.compare(
            f"{len(rows):,} rows of 10 fields from a JSON API",
            [
                race.ours("api", {"kind": "http", "url": url}, listing),
                race.dlt("dlt REST source", "dlt_rest.py", url, "rows"),
                race.dlt("dlt REST source, pages turned into Arrow", "dlt_rest.py", url, "arrow"),
            ],
        )


if __name__ == "__main__":
    main()
