"""Projects for a live platform, and ways to start and time their runs."""

import statistics
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from benchmarks.harness import Bench, dds, measure
from dds_pipelines.storage.connections import connect, fetch_value
from dds_pipelines_tests.live import LivePlatform, eventually

REPOSITORY = {"repositoryLocationName": "dds_pipelines", "repositoryName": "__repository__"}
DAY = datetime(2024, 1, 1, tzinfo=UTC)
KEYS = [f"{DAY + timedelta(minutes=15 * n):%Y-%m-%dT%H:%M%z}" for n in range(96)]
_LAUNCH = """mutation($p: ExecutionParams!) { launchRun(executionParams: $p) {
    ... on LaunchRunSuccess { run { id } } ... on Error { message } } }"""
_SOURCES = """
    CREATE TABLE readings AS SELECT id, ts, (id + extract(minute FROM ts)) / 8 AS value
    FROM generate_series(1, {series}) id,
         generate_series('2024-01-01 00:00+00'::timestamptz, '2024-01-01 23:59+00', '1 min') ts;
    CREATE INDEX ON readings (id, ts);
    CREATE TABLE postings AS SELECT 'a' AS tenant, date '2024-01-01' AS booked,
        (n / 100.0)::numeric(12, 2) AS amount, 'Beleg ' || n AS narrative
    FROM generate_series(1, {rows}) n;
    ANALYZE"""


def new_project(
    stage: Bench, name: str, jobs: int = 1, series: int = 20, rows: int = 1000
) -> tuple[Path, str]:
    """The export jobs job0, job1 and so on, the gateway erp and the importer register."""
    source, url = stage.new_database(f"{name}_source"), stage.new_database(name)
    with connect(source) as connection:
        connection.execute(_SOURCES.format(series=series, rows=rows))
    catalog = (
        f"SELECT n AS series, n::text AS point, 'kW' AS variety FROM generate_series(1, {series}) n"
    )
    # Nothing is due, and the schedules have just ticked, so no measurement meets their next tick.
    job = f"""{{template: all, target: out, period: quarter_hourly, timezone: UTC, active: true,
        start: "2099-01-01T00:{datetime.now(UTC):%M}", backfill_from: 2024-01-01}}"""
    files = {
        "sources/scada.yaml": f"""{{kind: sql, url: "{source}", catalog: {{query: "{catalog}"}},
            values: {{table: readings, series_column: id, time_column: ts,
                      value_column: value}}}}""",
        "blocks/all.yaml": "source: scada",
        "templates/all.yaml": "blocks: [all]",
        "targets/out.yaml": "{kind: files, directory: out}",
        "gateways/erp.yaml": f"""{{source_id: 1, source: {{kind: sql, url: "{source}"}},
            tenants: {{column: tenant}},
            datasets: {{all: {{"postings*": {{date_column: booked}}}}}}}}""",
        "importers/register/layout.yaml": """files: {units.csv: {table: units, key: [id],
            columns: {id: {type: text}, name: {type: text}, beds: {type: integer}}}}""",
        "importers/register/config.properties": "sdm.stabilizationPeriod=0",
        **{f"exports/job{number}.yaml": job for number in range(jobs)},
    }
    root = stage.project(name, {f"config/{n}": text for n, text in files.items()}, url)
    # Or the platform would find the tables, and reload its definitions in mid-measurement.
    measure(dds(root, "gateway", "inventory", "erp"))
    return root, url


def launch(
    platform: LivePlatform, job: str, partition: str | None = None, **config_by_op: Any
) -> None:
    tags = [{"key": "dagster/partition", "value": partition}] if partition else []
    parameters = {"selector": REPOSITORY | {"jobName": job}, "executionMetadata": {"tags": tags}}
    if config_by_op:
        parameters["runConfigData"] = {"ops": {o: {"config": c} for o, c in config_by_op.items()}}
    answer = platform.graphql(_LAUNCH, p=parameters)["launchRun"]
    assert "run" in answer, answer


def await_idle(url: str, inventories: int = 1) -> None:
    """Until the platform has done what it starts by itself: each gateway's first inventory."""
    is_idle = f"""
        SELECT count(*) FILTER (WHERE status = 'SUCCESS') >= {inventories}
            AND bool_and(status = 'SUCCESS') FROM dagster.runs"""
    with connect(url) as connection:
        eventually(lambda: fetch_value(connection, is_idle), seconds=600)


def until_finished(url: str, start: Callable[[], object], runs: int = 1) -> float:
    """Seconds from the request until Dagster has recorded that many more successes."""
    count = """SELECT count(*) FILTER (WHERE status = 'SUCCESS'), bool_or(status = 'FAILURE')
               FROM dagster.runs WHERE pipeline_name NOT LIKE '%inventory'"""
    with connect(url) as connection:

        def successes() -> int:
            [(succeeded, failed)] = connection.execute(count).fetchall()
            assert not failed
            return int(succeeded)

        wanted, began = successes() + runs, time.perf_counter()
        start()
        while successes() < wanted:
            assert time.perf_counter() - began < 600, "The runs have not ended."
            time.sleep(0.02)
    return time.perf_counter() - began


def median_run(url: str, start: Callable[[], object], rounds: int) -> float:
    """The queue is polled once a second, so the requests are spread over that second."""
    samples = []
    for step in range(rounds):
        time.sleep(0.3 + step / rounds)
        samples.append(until_finished(url, start))
    return statistics.median(samples)


def median_seconds(work: Callable[[], object], rounds: int) -> float:
    samples = []
    for _ in range(rounds):
        began = time.perf_counter()
        work()
        samples.append(time.perf_counter() - began)
    return statistics.median(samples)
