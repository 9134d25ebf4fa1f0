"""Exports against `psql | zip -1` and DuckDB, and on shapes that nothing was tuned to.

`python -m benchmarks.exports [PART...]`: files, parquet, database, shapes, year, ten_times.
"""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import dataclass, replace
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from benchmarks.harness import Bench, Contender, bench, dds, peer_python, scaled
from dds_pipelines.storage.connections import connect

RANGE = ("--from", "2020-01-01", "--to", "2035-01-01")
DUCKDB = Path(__file__).parent / "peers" / "export_duckdb.py"
STAMP = """to_char(ts, 'YYYY-MM-DD"T"HH24:MI:SSTZH:TZM')"""
QUARTER_HOURS = "timestamptz '2024-01-01 00:00+01' + step * interval '15 min'"


@dataclass(frozen=True)
class Shape:
    """A table of readings."""

    title: str
    series: int = 200
    values: int = 10_000_000
    time: str = QUARTER_HOURS
    value: str = "(random() * 2000000 - 200000)::integer * 0.001"
    kind: str = "numeric(12, 3)"
    in_time_order: bool = False
    indexed: bool = True


STANDARD = Shape("200 series")
AWKWARD = (
    Shape("Stored in time order", in_time_order=True),
    Shape("No index", indexed=False),
    Shape("20,000 short series", series=20_000),
    Shape("Nine tenths NULL", value=f"CASE WHEN random() < 0.1 THEN {STANDARD.value} END"),
    Shape("Floats", kind="double precision", value="round(random() * 2000000) / 1000"),
    Shape("Irregular timestamps", time=f"{QUARTER_HOURS} + random() * interval '14 min'"),
)


class Workload:
    def __init__(self, stage: Bench, shape: Shape, name: str = "meters") -> None:
        self.stage, self.shape, self.url = stage, shape, stage.new_database(name)
        # Whole hours.
        steps = max(scaled(shape.values) // shape.series // 4, 1) * 4
        loops = [f"generate_series(0, {shape.series - 1}) AS series_id"]
        loops.append(f"generate_series(0, {steps - 1}) AS step")
        outer, inner = reversed(loops) if shape.in_time_order else loops
        with connect(self.url) as source:
            # An unlogged table is quicker to fill, and is read like any other.
            source.execute(f"""
                SELECT setseed(0.42);
                CREATE TABLE series AS
                    SELECT id, 'UW-' || lpad((id / 4)::text, 5, '0') AS station,
                           (ARRAY['current', 'energy', 'power', 'voltage'])[id % 4 + 1] AS code
                    FROM generate_series(0, {shape.series - 1}) AS id;
                CREATE UNLOGGED TABLE readings AS
                    SELECT series_id, {shape.time} AS ts, ({shape.value})::{shape.kind} AS value
                    FROM (SELECT *, {inner} FROM {outer}) AS grid""")
            if shape.indexed:
                source.execute("ALTER TABLE readings ADD PRIMARY KEY (series_id, ts)")
            source.execute("VACUUM ANALYZE")
            totals = "SELECT count(*), count(value), sum(value::numeric) FROM readings"
            self.rows, *self.totals = source.execute(totals).fetchall()[0]
        os.sync()
        self.platform = stage.new_database(f"{name}_platform")
        self.project = stage.project(name, _config(self.url), self.platform)
        self.output = self.project / "var" / "spool" / "out"

    def ours(self, layout: str, name: str = "dds") -> Contender:
        return self._zipping(name, dds(self.project, "export", "run", layout, *RANGE), layout)

    def peers(self, layout: str) -> list[Contender]:
        query = f"""SELECT station AS point, code AS variety, {STAMP} AS timestamp, value
                    FROM readings JOIN series ON id = series_id ORDER BY series_id, ts"""
        if layout == "wide":
            # It relies on every series having every timestamp, which makes it the fastest way.
            query = f"""SELECT {STAMP} || ',' || string_agg(value::text, ',' ORDER BY series_id)
                        FROM readings GROUP BY ts ORDER BY ts"""
        script = self.stage.folder / "export.sql"
        options = "(FORMAT csv, HEADER)" if layout == "long" else ""
        header = ",".join(["timestamp", *map(str, range(self.shape.series))])
        script.write_text(
            "SET TimeZone = 'Europe/Vienna'; SET work_mem = '256MB';\n"
            + (f"\\echo {header}\n" if layout == "wide" else "")
            + f"COPY ({query}) TO STDOUT {options};"
        )
        into_zip = f"| zip -q1 {self.output}/peer.zip -"
        duckdb = f"{peer_python()} {DUCKDB} {self.url} {layout} {into_zip}"
        return [
            self._zipping("psql \\| zip -1", f"psql -qX {self.url} -f {script} {into_zip}", layout),
            self._zipping("DuckDB \\| zip -1", duckdb, layout),
        ]

    def to_parquet(self, job: str, rows: int) -> list[Contender]:
        """All write the same rows of decimal(38, 18), sorted by series and time."""
        types = [pa.string(), pa.string(), pa.timestamp("us", "UTC"), pa.decimal128(38, 18)]
        schema = pa.schema(zip(["point", "variety", "timestamp", "value"], types, strict=True))
        tables: list[pa.Table] = []

        def verify() -> str:
            (path,) = self.output.glob("*.parquet")
            tables[1:] = [table := pyarrow.parquet.read_table(path).cast(schema)]
            assert [len(table), pc.sum(table["value"]).as_py()] == [rows, self.totals[1]]
            assert table.equals(tables[0])
            return f"{path.stat().st_size / 1e6:.0f} MB"

        peer = [peer_python(), DUCKDB, self.url, job, self.output / "peer.parquet"]
        commands: dict[str, Any] = {
            "dds": dds(self.project, "export", "run", job, *RANGE),
            "DuckDB": peer,
            "DuckDB, unchecked": [*peer, "unchecked"],
        }
        return [Contender(name, line, self.clear, verify) for name, line in commands.items()]

    def floor(self) -> Contender:
        """Two sessions pack the values in the cheapest way that we know, and send nothing."""
        with connect(self.url) as source:
            [(blocks,)] = source.execute("SELECT pg_relation_size('readings') / 8192")
        query = """SELECT min(series_id), length(string_agg(timestamptz_send(ts), NULL)),
            length(string_agg(numeric_send(value), NULL)) FROM readings
            WHERE ctid >= '({},0)' AND ctid < '({},0)';"""
        queries = [query.format(first, first + 500) for first in range(0, blocks, 500)]
        scripts = [self.stage.folder / f"floor{number}.sql" for number in range(2)]
        for number, script in enumerate(scripts):
            script.write_text("\n".join(queries[number::2]))
        one, other = (f"psql -qX {self.url} -v ON_ERROR_STOP=1 -f {script}" for script in scripts)
        return Contender("the server's packing alone", f"{one} & {other} && wait $!")

    def clear(self) -> None:
        shutil.rmtree(self.output, ignore_errors=True)
        self.output.mkdir(parents=True)

    def verify(self, first_value_column: int) -> str:
        """The count and the exact sum of the values in all files."""
        count, total, files = 0, Decimal(0), sorted(self.output.glob("*.zip"))
        for path in files:
            with zipfile.ZipFile(path) as archive, archive.open(archive.namelist()[0]) as data:
                names = data.readline().decode().strip().split(",")
                if not data.peek(1):
                    continue
                types = dict.fromkeys(names[first_value_column:], pa.decimal128(18, 3))
                batches = pyarrow.csv.open_csv(
                    data,
                    pyarrow.csv.ReadOptions(column_names=names, block_size=2**26),
                    convert_options=pyarrow.csv.ConvertOptions(
                        column_types=types, include_columns=list(types)
                    ),
                )
                for column in (column for batch in batches for column in batch.columns):
                    count += len(column) - column.null_count
                    total += pc.sum(column, min_count=0).as_py()
        assert [count, total] == self.totals, (count, total, self.totals)
        return f"{sum(path.stat().st_size for path in files) / 1e6:.0f} MB in {len(files)} file(s)"

    def _zipping(self, name: str, command: object, layout: str) -> Contender:
        first = 3 if layout == "long" else 1
        return Contender(name, command, self.clear, lambda: self.verify(first))


def _config(url: str) -> dict[str, str]:
    columns = {"series_column": "series_id", "time_column": "ts", "value_column": "value"}
    query = "SELECT id AS series, station AS point, code AS variety FROM series"
    job = {"template": "all", "period": "daily", "timezone": "Europe/Vienna", "active": True}
    job["start"] = "2024-01-02"
    files = {
        "sources/meters": {
            "kind": "sql",
            "url": url,
            "interval": "15min",
            "values": {"table": "readings", **columns},
            "catalog": {"query": query},
        },
        "sources/file": {
            "kind": "file",
            "path": "readings.csv",
            "still_seconds": 0,
            "interval": "15min",
            **{f"{name}_column": name for name in ("point", "variety", "value", "time")},
        },
        "blocks/all": {"source": "meters"},
        "blocks/file": {"source": "file"},
        "blocks/hours": {"source": "meters", "resample": {"interval": "1h", "function": "sum"}},
        "templates/hours": {"blocks": ["hours"]},
        "targets/parquet": {"kind": "files", "directory": "out", "format": "parquet"},
        "exports/parquet": job | {"target": "parquet"},
        "exports/hours": job | {"target": "parquet", "template": "hours"},
        "templates/all": {"blocks": ["all"]},
        "templates/file": {"blocks": ["file"]},
        "targets/long": {"kind": "files", "directory": "out"},
        "targets/wide": {"kind": "files", "directory": "out", "csv": {"layout": "wide"}},
        "targets/staging": {"kind": "database"},
        **{f"exports/{name}": job | {"target": name} for name in ("long", "wide", "staging")},
        "exports/file": job | {"target": "long", "template": "file"},
    }
    return {f"config/{name}.yaml": json.dumps(content) for name, content in files.items()}


def files(stage: Bench) -> None:
    work = Workload(stage, STANDARD)
    for layout in ("long", "wide"):
        title = f"Export, {work.rows:,} values of 200 series, {layout}"
        stage.compare(title, [work.ours(layout), *work.peers(layout)])


def parquet(stage: Bench) -> None:
    work = Workload(stage, STANDARD)
    title = f"Export, {work.rows:,} values of 200 series"
    stage.compare(f"{title}, to Parquet", work.to_parquet("parquet", work.rows))
    contenders = [*work.to_parquet("hours", work.rows // 4), work.floor()]
    stage.compare(f"{title}, as hourly sums to Parquet", contenders)


def database(stage: Bench) -> None:
    work = Workload(stage, replace(STANDARD, values=4_000_000))
    ours = dds(work.project, "export", "run", "staging", *RANGE)
    rows = """SELECT 'staging', 'meters', station, code, ts, value
              FROM readings JOIN series ON id = series_id ORDER BY series_id, ts"""
    pipe = (
        f'psql -qX {work.url} -c "COPY ({rows}) TO STDOUT" | '
        f'psql -qX {work.platform} -c "COPY exports.export_values FROM STDIN"'
    )

    def clear() -> None:
        with connect(work.platform) as target:
            if target.execute("SELECT to_regclass('exports.export_values')").fetchall()[0][0]:
                target.execute("TRUNCATE exports.export_values")

    def verify() -> None:
        with connect(work.platform) as target:
            found = target.execute("SELECT count(value), sum(value) FROM exports.export_values")
            assert list(found.fetchall()[0]) == work.totals

    contenders = [
        Contender("dds", ours, clear, verify),
        Contender("psql \\| psql", pipe, clear, verify),
    ]
    title = f"Export, {work.rows:,} values to a database"
    stage.compare(title, contenders)
    stage.compare(f"{title} that has them", [Contender("dds", ours, verify=verify)], rounds=1)
    with connect(work.url) as source:
        source.execute("UPDATE readings SET value = value + 1")
        source.execute("VACUUM FULL ANALYZE readings")
        work.totals[1] += work.totals[0]
    changed = [Contender("dds", ours, verify=verify)]
    stage.compare(f"{title} in which each has changed", changed, rounds=1)


def shapes(stage: Bench) -> None:
    for shape in AWKWARD:
        work = Workload(stage, replace(shape, values=4_000_000))
        contenders = [work.ours("long"), work.peers("long")[0]]
        # With timestamps of their own, the series would leave the wide layout almost all empty.
        if shape.time == QUARTER_HOURS:
            contenders.append(work.ours("wide", "dds, wide"))
        stage.compare(f"Export, {work.rows:,} values: {shape.title}", contenders, rounds=1)


def year(stage: Bench) -> None:
    work = Workload(stage, Shape("A year", series=100, values=100 * 366 * 96, in_time_order=True))
    rows = f"""SELECT station AS point, code AS variety, {STAMP} AS time, value
               FROM readings JOIN series ON id = series_id ORDER BY ts, series_id"""
    copy = ["psql", "-qX", work.url, "-c", f"COPY ({rows}) TO STDOUT (FORMAT csv, HEADER)"]
    subprocess.run([*copy, "-o", work.project / "readings.csv"], check=True)
    days = -(-work.rows // (100 * 96))
    span = ("--from", "2024-01-01", "--to", date(2024, 1, 1) + timedelta(days))
    contenders = [
        Contender(
            name, dds(work.project, "export", verb, job, *span), work.clear, lambda: work.verify(3)
        )
        for name, verb, job in (
            ("from a CSV file, by day", "backfill", "file"),
            ("from a CSV file, in one", "run", "file"),
            ("from PostgreSQL, by day", "backfill", "long"),
            ("from PostgreSQL, in one", "run", "long"),
        )
    ]
    title = f"Export, {days} daily windows of {work.rows:,} values in all"
    stage.compare(title, contenders, rounds=1)


def ten_times(stage: Bench) -> None:
    # A table that is exported whole is scanned, with or without an index.
    sizes = [replace(STANDARD, values=n, indexed=False) for n in (5_000_000, 50_000_000)]
    works = [Workload(stage, shape, f"meters{shape.values}") for shape in sizes]
    for layout in ("long", "wide"):
        contenders = [work.ours(layout, f"{work.rows:,} values") for work in works]
        stage.compare(f"Export at ten times the size, {layout}", contenders, rounds=1)


def main(*names: str) -> None:
    parts = {part.__name__: part for part in (files, parquet, database, shapes, year, ten_times)}
    for name in names or parts:
        with bench() as stage:
            parts[name](stage)


if __name__ == "__main__":
    main(*sys.argv[1:])
