import csv
import email
import email.policy
import io
import json
import zipfile
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
import yaml

from dds_pipelines.core.calendars import parse_time
from dds_pipelines.exports.config.loader import ConfigLoader

VIENNA = ZoneInfo("Europe/Vienna")
DAY = ("--from", "2024-05-01", "--to", "2024-05-02")
COLUMNS = {"series_column": "series_id", "time_column": "ts", "value_column": "value"}


def at(text):
    return parse_time(text, VIENNA)


class Export:
    """A published ZIP."""

    def __init__(self, path):
        self.path = Path(path)
        with zipfile.ZipFile(path) as archive:
            self.files = {name: archive.read(name) for name in archive.namelist()}
        self.manifest = json.loads(self.files["manifest.json"])

    @property
    def lines(self):
        return self.files["data.csv"].decode().splitlines()[1:]

    def rows(self, variety=None):
        rows = csv.DictReader(io.StringIO(self.files["data.csv"].decode()))
        return [row for row in rows if variety in (None, row.get("variety"))]

    @property
    def values(self):
        return [row["value"] for row in self.rows()]


class Setup:
    """A project whose job `meters` exports all of the source `plant`. Each part can be changed."""

    def __init__(self, project, dds):
        self.project, self.dds, self.fields = project, dds, {}
        self.block()
        self.target()
        self.job()
        project.write("config/templates/all.yaml", {"blocks": ["all"]})

    def job(self, **fields):
        self.fields |= fields
        job = {"template": "all", "target": "out", "period": "daily", "timezone": "Europe/Vienna"}
        job |= {"start": "2024-01-02T06:00", "active": True, "retry": {"max_attempts": 1}}
        self.project.write("config/exports/meters.yaml", job | self.fields)

    def loaded(self):
        return ConfigLoader(self.project.project_folder).job("meters")

    def block(self, **fields):
        self.project.write("config/blocks/all.yaml", {"source": "plant"} | fields)

    def source(self, **fields):
        if fields.get("kind") == "file":
            fields.setdefault("still_seconds", 0)
        self.project.write("config/sources/plant.yaml", yaml.safe_dump(fields))

    def target(self, **fields):
        files = {"kind": "files", "directory": "out"}
        self.project.write(
            "config/targets/out.yaml", fields if "kind" in fields else files | fields
        )

    def csv(self, text, **fields):
        """By default, the series A/load is the column `load`."""
        self.project.write("data/readings.csv", text)
        source = {"kind": "file", "path": "data/*.csv", "time_column": "time"}
        source |= {"timezone": "Europe/Vienna", "points": {"A": {"varieties": {"load": {}}}}}
        self.source(**source | fields)

    def postgres(self, *rows, value="numeric", time="timestamptz", **fields):
        """Series 1 is A/load, and 2 is B/load."""
        self.project.sql(f"""
            CREATE TABLE series AS SELECT * FROM (VALUES (1, 'A'), (2, 'B')) s (id, station);
            CREATE TABLE readings (series_id integer, ts {time}, value {value})""")
        self.insert(*rows)
        self.sql_source("${DDS_DATABASE_URL}", **fields)

    def sql_source(self, url, **fields):
        query = "SELECT id AS series, station AS point, 'load' AS variety FROM series"
        source = {"kind": "sql", "url": url, "catalog": {"query": query}}
        self.source(**source | {"values": {"table": "readings", **COLUMNS}} | fields)

    def insert(self, *rows):
        for row in rows:
            self.project.sql("INSERT INTO readings VALUES (%s, %s, %s)", row)

    def run(self, *arguments):
        return self.dds("export", "run", "meters", *(arguments or DAY), "--json")

    def export(self, *arguments):
        result = self.run(*arguments)
        assert result.code == 0, result.err
        return Export(result.json["runs"][0]["file"])

    def failure(self, *arguments):
        result = self.run(*arguments)
        assert result.code == 1, result.err
        assert "Traceback" not in result.err
        return result.json["runs"][0]["error"]

    def backfill(self, start, end, *options):
        return self.dds(
            "export", "backfill", "meters", "--from", start, "--to", end, "--json", *options
        )

    def spooled(self):
        return spooled(self.project.root)


def spooled(root):
    return sorted(path for path in (root / "var/spool").rglob("*") if path.is_file())


def mails(root):
    paths = sorted((root / "var/mail").glob("*.eml"))
    return [email.message_from_bytes(p.read_bytes(), policy=email.policy.default) for p in paths]


@pytest.fixture
def setup(project, dds):
    return Setup(project, dds)
