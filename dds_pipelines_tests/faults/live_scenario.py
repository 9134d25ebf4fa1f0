"""A project with all three flows, whose data shows which round it belongs to."""

import io
import zipfile
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import httpx

from dds_pipelines.storage.connections import connect, fetch_value
from dds_pipelines_tests.conftest import SampleProject

START = datetime(2024, 1, 1, tzinfo=UTC)
WINDOWS_PER_ROUND = 3
SERIES, VALUES_PER_SERIES = 6, 3600
TENANTS, YEARS, POSTINGS = 2, 2, 40_000
ENTITIES = 12_000
RETRY = {"max_attempts": 50, "interval_seconds": 2}
NOTIFY = ["desk@example.org"]

SOURCE_TABLES = f"""
    CREATE TABLE series AS SELECT id FROM generate_series(1, {SERIES}) id;
    CREATE TABLE readings (series_id int, ts timestamptz, value numeric);
    CREATE INDEX ON readings (series_id, ts);
    CREATE TABLE postings (tenant int, booked date, round int, amount numeric);
    CREATE TABLE batches (tenant int, booked date, round int)"""


class Scenario(SampleProject):
    def __init__(self, root, source_url, database_url=""):
        super().__init__(root, database_url)
        self.source_url, self.round = source_url, 0
        if cluster := self.project_folder.cluster:
            self.url = cluster.url
        self.spool, self.inbox = root / "var/spool/out", root / "var/inbox/register"
        self.set_variables(SOURCE_URL=source_url)
        with connect(source_url) as source:
            source.execute(SOURCE_TABLES)
        self.configure()

    def configure(self, description=""):
        values = {"series_column": "series_id", "time_column": "ts", "value_column": "value"}
        catalog = "SELECT id AS series, 'p' || id AS point, 'power' AS variety FROM series"
        supervised = {"description": description, "retry": RETRY, "notify": NOTIFY}
        by_year = {"date_column": "booked"}
        files = {
            "sources/scada": {
                "kind": "sql",
                "url": "${SOURCE_URL}",
                "values": values | {"table": "readings"},
                "catalog": {"query": catalog},
            },
            "blocks/all": {"source": "scada"},
            "templates/all": {"blocks": ["all"]},
            "targets/out": {"kind": "files", "directory": "out"},
            "exports/meters": {
                **{"template": "all", "target": "out", "period": "hourly", "timezone": "UTC"},
                **{"start": "2099-01-01", "backfill_from": START, "active": True},
                **supervised,
            },
            "gateways/erp": {
                "source_id": 1,
                "source": {"kind": "sql", "url": "${SOURCE_URL}"},
                "tenants": {"column": "tenant"},
                "datasets": {"books": {"postings": by_year, "batches": by_year}},
                **supervised,
            },
            "importers/register/layout": {
                "description": description,
                "files": {
                    f"{table}.csv": {
                        "table": table,
                        "key": ["id"],
                        "columns": {"id": {"type": "integer"}, "round": {"type": "integer"}},
                    }
                    for table in ("units", "owners")
                },
            },
        }
        for name, content in files.items():
            self.write(f"config/{name}.new", content).rename(self.root / f"config/{name}.yaml")
        self.write("config/importers/register/config.properties", "sdm.stabilizationPeriod=0")

    @property
    def span(self):
        """Of this round's windows."""
        hours = (WINDOWS_PER_ROUND * (self.round - 1), WINDOWS_PER_ROUND * self.round)
        return [(START + timedelta(hours=hour)).isoformat() for hour in hours]

    def next_round(self):
        # As a collector would, which also keeps the checks quick.
        for file in self.spool.glob("*.zip"):
            file.unlink()
        self.round += 1
        start, end = self.span
        with connect(self.source_url) as source:
            source.execute(f"""
                INSERT INTO readings SELECT id, ts, 1.25 FROM series, generate_series(
                    '{start}', '{end}'::timestamptz - interval '1 s', '1 s') ts;
                TRUNCATE postings, batches;
                INSERT INTO postings SELECT n % {TENANTS},
                    make_date(2023 + n / {TENANTS} % {YEARS}, 1, 1), {self.round}, 0.01
                FROM generate_series(1, {POSTINGS}) n;
                INSERT INTO batches SELECT DISTINCT tenant, booked, round FROM postings""")

    def start_work(self, platform):
        def post(path, **body):
            url = f"{platform.url}/dds/api/{path}"
            answer = httpx.post(url, json=body, headers=platform.headers, timeout=60)
            assert answer.status_code == 202, answer.text

        post("exports/meters/backfills", **dict(zip(("from", "to"), self.span, strict=True)))
        post("gateways/erp/runs")
        self.deliver()

    def deliver(self):
        """Every entity changes, a hundred go and a hundred come."""
        ids = range(self.round * 100, self.round * 100 + ENTITIES)
        text = "id;round\n" + "".join(f"{id};{self.round}\n" for id in ids)
        self.inbox.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(self.inbox / ".upload", "w") as delivery:
            delivery.writestr("units.csv", text)
            delivery.writestr("owners.csv", text)
        (self.inbox / ".upload").rename(self.inbox / f"delivery_{self.round:03}.zip")

    def states(self):
        """Flow and state of the runs that have not ended."""
        return set(self.sql("SELECT flow, state FROM dds.runs WHERE finished_at IS NULL"))

    # What must hold at every moment

    def check_nothing_is_half_visible(self):
        for path in self.spool.glob("*.zip"):
            with (
                suppress(FileNotFoundError),
                zipfile.ZipFile(io.BytesIO(path.read_bytes())) as file,
            ):
                assert file.read("data.csv").count(b"\n") == SERIES * VALUES_PER_SERIES + 1
        slices = self.sql("""
            SELECT count(*), count(DISTINCT round) FROM (
                SELECT _tenant, _fiscal_year, round FROM staging.postings UNION ALL
                SELECT _tenant, _fiscal_year, round FROM staging.batches) AS staged
            GROUP BY _tenant, _fiscal_year""")
        assert slices == [(POSTINGS // TENANTS // YEARS + 1, 1)] * TENANTS * YEARS
        assert self.sql("""
            SELECT count(*), count(DISTINCT round) FROM (
                SELECT round, "ValidTo" FROM register.units UNION ALL
                SELECT round, "ValidTo" FROM register.owners) AS history
            WHERE "ValidTo" > now() + interval '1 day'""") == [(2 * ENTITIES, 1)]

    # What must hold once the round's work has ended

    def check_round_is_whole(self):
        self.check_nothing_is_half_visible()
        windows = WINDOWS_PER_ROUND * self.round
        assert self.sql("""SELECT count(*), count(DISTINCT range_start) FROM dds.runs
                           WHERE flow = 'export' AND state = 'success'""") == [(windows, windows)]
        files = sorted(self.spool.iterdir())
        assert [file.name[-9:] for file in files] == ["_r001.zip"] * len(files)
        assert self.sql("SELECT count(*) FROM dds.export_publications") == [(windows,)]
        assert len(files) == WINDOWS_PER_ROUND
        assert self.sql("SELECT DISTINCT round FROM staging.postings") == [(self.round,)]
        self.check_history()
        assert [path for path in self.root.rglob("*") if _is_temporary(path)] == []

    def check_history(self):
        with connect(self.url) as platform:
            by_round = "SELECT count(*) FROM register.units GROUP BY round"
            assert platform.execute(by_round).fetchall() == [(ENTITIES,)] * self.round
            assert not fetch_value(
                platform,
                """SELECT count(*) FROM (
                    SELECT "ValidFrom" < lag("ValidTo") OVER (PARTITION BY id ORDER BY "ValidFrom")
                        OR "ValidFrom" >= "ValidTo" AS wrong FROM register.units) AS periods
                   WHERE wrong""",
            )


def _is_temporary(path):
    if "postgres" in path.parts[-5:] or not path.is_file():
        return False
    return path.suffix in (".part", ".tmp", ".new") or path.parent.name in ("tmp", "scratch")
