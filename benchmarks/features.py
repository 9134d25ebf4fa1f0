"""Each feature that has no race of its own, once on a small and once on a large input.

`python -m benchmarks.features`
"""

import gzip
import json
import time
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.harness import Bench, bench, dds, measure, scaled
from benchmarks.live_runs import await_first_inventory, launch, until_finished
from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.live import live_platform
from dds_pipelines_tests.s3 import bucket
from dds_pipelines_tests.sshd import sshd

SIZES = (1000, max(scaled(500_000), 2000))
START, END = "2010-01-01T00:00", "2030-01-01T00:00"
FORMATS = ("csv", "xlsx", "parquet")
JOURNAL = """
    CREATE TABLE journal AS SELECT n AS id, n % 3 AS company, date '2022-01-01' + n % 1000 AS day,
        'payee ' || n % 5000 AS payee, md5(n::text) AS note, (n / 7.0)::numeric(12, 2) AS amount
    FROM generate_series(1, {rows}) n;
    ALTER TABLE journal ADD PRIMARY KEY (id); ANALYZE"""
DOWNLOAD = """
    SELECT to_char(timestamp '2010-01-01' + n * interval '15 min', 'DD.MM.YYYY HH24:MI') AS "Zeit",
        replace(round(random()::numeric, 3)::text, '.', ',') AS "Verbrauch (kWh)"
    FROM generate_series(1, {rows}) n"""
SNAPSHOT = """
    SELECT n AS id, 'Ward ' || n AS name, md5(n::text) AS note, (n + {day}) / 50 AS beds
    FROM generate_series(1, {rows}) n"""

BOOKINGS = """
    SELECT n / 2 AS document, to_char(date '2024-01-01' + n / 2 % 300, 'DD.MM.YYYY') AS day,
        n / 2 || ',50' AS amount, CASE n % 2 WHEN 0 THEN 'S' ELSE 'H' END AS side
    FROM generate_series(2, {rows} + 1) n"""
AUDIT_COLUMNS = {"document": "Numeric", "day": "Date", "amount": "Numeric", "side": "AlphaNumeric"}


class Trial:
    """A project with inputs of one size, and the times taken on it."""

    def __init__(self, stage: Bench, rows: int, times: dict[str, list[str]]) -> None:
        self.rows, self.times = rows, times
        self.source, self.url = stage.new_database("source"), stage.new_database("features")
        self.root = stage.project(f"features{rows}", {}, self.url)

    def time(self, title: str, *arguments: object) -> None:
        seconds, _, peak = measure(dds(self.root, *arguments))
        self.times[title].append(f"{seconds:.1f} s, {peak:.0f} MB")

    def write(self, name: str, text: str) -> None:
        (path := self.root / "config" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def sql(self, statement: str) -> None:
        with connect(self.source) as source:
            source.execute(statement)

    def save(self, name: str, query: str) -> Path:
        statement = f"COPY ({query}) TO STDOUT (FORMAT csv, HEADER, DELIMITER ';')"
        with connect(self.source) as source, source.cursor().copy(statement) as lines:
            (path := self.root / name).write_bytes(b"".join(lines))
        return path


def exports(trial: Trial, download: Path) -> None:
    options = ["--timezone", "UTC", "--timestamp-marks", "end"]
    trial.time("`export draft`", "export", "draft", "meter", download, *options)
    job = "period: adhoc, timezone: UTC, active: true, start: 2024-01-01T00:00:00"
    for kind in FORMATS:
        trial.write(f"targets/{kind}.yaml", f"{{kind: files, directory: {kind}, format: {kind}}}")
        trial.write(f"exports/{kind}.yaml", f"{{template: meter, target: {kind}, {job}}}")
        trial.time(f"The download to {kind}", "export", "run", kind, "--from", START, "--to", END)
    trial.write("blocks/days.yaml", "{source: meter, resample: {interval: 1d, function: mean}}")
    trial.write("templates/days.yaml", "blocks: [days]")
    trial.write("exports/days.yaml", f"{{template: days, target: csv, {job}}}")
    trial.time("The download as daily means", "export", "run", "days", "--from", START, "--to", END)


def deliveries(trial: Trial) -> None:
    with (
        contextmanager(sshd.__wrapped__)(trial.root) as server,
        contextmanager(bucket.__wrapped__)() as store,
    ):
        places = {"SFTP": server.send_to(), "S3": {"url": store.url, **store.settings}}
        for name, place in places.items():
            target = {"kind": "files", "directory": "csv", "format": "csv", "send_to": place}
            trial.write("targets/csv.yaml", json.dumps(target))
            span = ["--from", START, "--to", END]
            trial.time(f"The download to csv, sent to {name}", "export", "run", "csv", *span)
    trial.write("targets/csv.yaml", "{kind: files, directory: csv, format: csv}")


def save_bookings(trial: Trial) -> None:
    """As an audit export, and as a packed CSV file."""
    for folder in ("audit", "packed"):
        (trial.root / folder).mkdir()
    path = trial.save("audit/bookings.csv", BOOKINGS.format(rows=trial.rows))
    (trial.root / "packed/bookings.csv.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    columns = "".join(
        f"<VariableColumn><Name>{name}</Name><{kind}/></VariableColumn>"
        for name, kind in AUDIT_COLUMNS.items()
    )
    path.with_name("index.xml").write_text(f"""<DataSet><Media><Table>
        <URL>bookings.csv</URL><Name>bookings</Name><VariableLength>
        <RecordDelimiter>&#10;</RecordDelimiter>{columns}</VariableLength>
        </Table></Media></DataSet>""")


def file_gateways(trial: Trial) -> None:
    table = "date_column: day, balance: [{amount: amount, indicator: side, per: document}]"
    for name, kind, more, title in (
        ("audit", "gdpdu", "", "An audit export, balanced by document"),
        ("packed", "files", ", files: bookings.csv.gz", "The same as CSV in gzip"),
    ):
        settings = f"""
            source_id: 1
            source: {{kind: {kind}, path: {name}}}
            target: {{schema: {name}}}
            datasets: {{books: {{bookings: {{{table}{more}}}}}}}"""
        trial.write(f"gateways/{name}.yaml", settings)
        trial.time(title, "gateway", "run", name)


def gateways(trial: Trial) -> None:
    trial.sql(JOURNAL.format(rows=trial.rows))
    settings = f"""
        source: {{kind: sql, url: "{trial.source}"}}
        tenants: {{column: company}}
        hash_key: a key that guards nothing but a benchmark"""
    kinds = {
        "erp": ("A first load", "", "[]"),
        "hashed": ("The same with a hashed column", ", hash_columns: [payee]", "[]"),
        "lake": ("The same with a Parquet copy", "", "[{kind: parquet, path: lake}]"),
        "mart": ("The same with a SQLite copy", "", '[{kind: sql, url: "sqlite:///mart.db"}]'),
    }
    for name, (title, rule, copies) in kinds.items():
        own = f"""
        source_id: 1
        target: {{schema: {name}}}
        datasets: {{books: {{journal: {{date_column: day{rule}}}}}}}
        copies: {copies}"""
        trial.write(f"gateways/{name}.yaml", settings + own)
        trial.time(title, "gateway", "run", name)
    trial.sql("UPDATE journal SET note = 'edited' WHERE id % 1000 = 1")
    trial.time("`gateway run --dry-run`, 0.1% changed", "gateway", "run", "erp", "--dry-run")
    trial.time("`gateway run`, the same", "gateway", "run", "erp")
    trial.time("`gateway changes`", "gateway", "changes", "erp")
    report = trial.root / "report.html"
    trial.time("`gateway verify --report`", "gateway", "verify", "erp", "--report", report)
    trial.time("`gateway close`", "gateway", "close", "erp", "--year", 2022)
    trial.time("`gateway purge`", "gateway", "purge", "hashed", "--tenant", 1, "--yes")


def importers(trial: Trial, snapshots: list[Path]) -> None:
    trial.time("`import layout`", "import", "layout", snapshots[0])
    layout = """files: {"*.csv": {table: units, key: [id], columns: {id: {type: integer},
        name: {type: text}, note: {type: text}, beds: {type: integer}}}}"""
    for name in ("register", "heir"):
        trial.write(f"importers/{name}/layout.yaml", layout)
    for title, day in (("A first delivery", 0), ("4% changed", 2), ("One slotted in", 1)):
        dated = ["--valid-from", f"2024-01-0{day + 1}"]
        trial.time(title, "import", "run", "register", snapshots[day], *dated)
    trial.time("`import diff --json`", "import", "diff", "register", "--json")
    trial.time("`import undo`", "import", "undo", "register", "--yes")
    trial.time(
        "`import adopt`", "import", "adopt", "heir", "units", "--from-table", "register.units"
    )


def through_dagster(trial: Trial) -> None:
    span = {"start": START, "end": END}
    jobs = {
        "The download to xlsx": ("export_xlsx", {"export_xlsx__range": span}),
        "The daily means": ("export_days", {"export_days__range": span}),
        "A verification": ("gateway_erp", {"gateway_erp__refresh": {"verify": True}}),
        "A refresh with a Parquet copy": ("gateway_lake", {}),
    }
    with live_platform(trial.root) as platform:
        await_first_inventory(trial.url)
        for title, (job, config) in jobs.items():
            seconds = until_finished(trial.url, partial(launch, platform, job, **config))
            trial.times[f"{title}, through Dagster"].append(f"{seconds:.1f} s")


def main() -> None:
    times: dict[str, list[str]] = defaultdict(list)
    with bench() as stage:
        for rows in SIZES:
            trial = Trial(stage, rows, times)
            download = trial.save("download.csv", DOWNLOAD.format(rows=rows))
            snapshots = [
                trial.save(f"{n}.csv", SNAPSHOT.format(rows=rows, day=n)) for n in range(3)
            ]
            save_bookings(trial)
            # A file is read once it has been still for five seconds.
            time.sleep(5)
            exports(trial, download)
            deliveries(trial)
            gateways(trial)
            file_gateways(trial)
            importers(trial, snapshots)
            through_dagster(trial)
    print(f"\n| | {SIZES[0]:,} rows | {SIZES[1]:,} rows |\n|---|---:|---:|")
    for title, cells in times.items():
        print(f"| {title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
