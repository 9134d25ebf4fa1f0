"""A backfill of three windows to each kind of target. The model is each state of the readings."""

import csv
import io
import zipfile
from collections import Counter
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pyarrow.parquet as pq

from dds_pipelines_tests.faults.scenario import Scenario

START, HOURS, SERIES = datetime(2024, 1, 1, tzinfo=UTC), range(3), range(1, 6)


def hour_of(moment):
    return (moment - START) // timedelta(hours=1)


class ExportToSpool(Scenario):
    command = ("export", "backfill", "meters", "--missing")
    command += ("--from", "2024-01-01T00:00", "--to", "2024-01-01T03:00")

    def prepare(self):
        self.sql(f"""
            CREATE TABLE readings AS SELECT id, ts, id + extract(minute FROM ts) / 100 AS value
            FROM generate_series(1, {len(SERIES)}) id, generate_series(
                '{START}', '{START}'::timestamptz + interval '179 min', '1 min') ts""")
        self.states = 1
        values = {"series_column": "id", "time_column": "ts", "value_column": "value"}
        catalog = "SELECT DISTINCT id AS series, 'p' || id AS point, 'kW' AS variety FROM readings"
        files = {
            "sources/scada": {
                "kind": "sql",
                "url": self.relayed("source", self.url),
                "values": values | {"table": "readings"},
                "catalog": {"query": catalog},
            },
            "blocks/all": {"source": "scada"},
            "templates/all": {"blocks": ["all"]},
            "targets/out": self.target(),
            "exports/meters": {
                **{"template": "all", "target": "out", "period": "hourly", "timezone": "UTC"},
                **{"start": "2099-01-01", "backfill_from": START, "active": True},
                "retry": {"max_attempts": 2, "interval_seconds": 0},
            },
        }
        for name, content in files.items():
            self.write(f"config/{name}.yaml", content)

    def target(self):
        return {"kind": "files", "directory": "out", "file_name": "{start:%F_%H}_{revision}.zip"}

    def change(self):
        self.sql("UPDATE readings SET value = value + 100")
        self.states += 1

    def model(self, hour, state):
        start = START + timedelta(hours=hour)
        return [
            (f"p{n}", start + timedelta(minutes=minute), n + Decimal(minute) / 100 + 100 * state)
            for n in SERIES
            for minute in range(60)
        ]

    def files(self):
        return {path.name: path.read_bytes() for path in self.root.glob("var/spool/out/*")}

    def results(self):
        """The rows of each result that the receiver can see."""
        files = self.files().items()
        return [_rows(name, content) for name, content in files if not name.startswith(".")]

    def judge(self):
        health, arrived = self.health(), Counter()
        for rows in self.results():
            hour = hour_of(rows[0][1])
            assert any(rows == self.model(hour, state) for state in range(self.states)), hour
            arrived[hour] += 1
        for hour in HOURS:
            states = Counter(run.state for run in self.runs() if hour_of(run.range_start) == hour)
            assert self.has_exited_well <= states["success"] <= min(arrived[hour], 1), (
                hour,
                states,
            )
            # Only a run that has ended otherwise may leave a further revision.
            assert arrived[hour] <= states.total(), (hour, states)
            assert states["success"] or health != "ok" or states.keys() <= {"pending", "cancelled"}
        return health

    def recover(self):
        self.dds(*self.command)
        done = [hour_of(run.range_start) for run in self.runs() if run.state == "success"]
        assert sorted(done) == list(HOURS)
        assert self.judge() == "ok"
        assert [name for name in self.files() if name.startswith(".")] == []


class ExportBySftp(ExportToSpool):
    def target(self):
        sshd = self.fixture("sshd")
        self.folder, send_to = sshd.folder / self.root.name, sshd.send_to()
        self.folder.mkdir()
        send_to["url"] = self.relayed("sshd", f"{send_to['url']}/{self.root.name}")
        return super().target() | {"send_to": send_to}

    def files(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir()}


class ExportToS3(ExportToSpool):
    def target(self):
        self.bucket = self.fixture("bucket")
        endpoint = self.relayed("s3", self.bucket.settings["endpoint_url"])
        place = {"url": f"{self.bucket.url}/{self.root.name}", "endpoint_url": endpoint}
        send_to = self.bucket.settings | place
        return {"kind": "files", "directory": "out", "format": "parquet", "send_to": send_to}

    def files(self):
        return self.bucket.files(f"{self.root.name}/")


class ExportToDatabase(ExportToSpool):
    def target(self):
        return {"kind": "database", "url": self.relayed("warehouse", self.url)}

    def results(self):
        if self.sql("SELECT to_regclass('exports.export_values')") == [(None,)]:
            return []
        rows = self.sql("SELECT point, timestamp, value FROM exports.export_values ORDER BY 1, 2")
        hours = {hour_of(row[1]) for row in rows}
        return [[row for row in rows if hour_of(row[1]) == hour] for hour in hours]


def _rows(name, content):
    if name.endswith(".parquet"):
        table = pq.ParquetFile(io.BytesIO(content)).read(["point", "timestamp", "value"])
        return [tuple(row.values()) for row in table.to_pylist()]
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        rows = csv.DictReader(io.StringIO(archive.read("data.csv").decode()))
    return [(r["point"], datetime.fromisoformat(r["timestamp"]), Decimal(r["value"])) for r in rows]
