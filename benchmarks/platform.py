"""The platform around the flows: Dagster runs, backfills, and a large project with a long past.

BENCH_PARTS=runs,backfill,large chooses among the parts.
"""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.harness import ROUNDS, Bench, bench, dds, measure, scaled
from dds_pipelines.demo.scaffold import STARTER
from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.live import LivePlatform, eventually, live_platform

DAY = datetime(2024, 1, 1, tzinfo=UTC)
KEYS = [f"{DAY + timedelta(minutes=15 * n):%Y-%m-%dT%H:%M%z}" for n in range(96)]
LAUNCH = """mutation($p: ExecutionParams!) { launchRun(executionParams: $p) {
    ... on LaunchRunSuccess { run { id } } ... on Error { message } } }"""
BACKFILL = """mutation($p: LaunchBackfillParams!) { launchPartitionBackfill(backfillParams: $p) {
    ... on LaunchBackfillSuccess { backfillId } ... on Error { message } } }"""
SOURCES = """
    CREATE TABLE readings AS SELECT id, ts, round(random()::numeric, 3) AS value
    FROM generate_series(1, 20) id,
         generate_series('2024-01-01 00:00+00'::timestamptz, '2024-01-02 00:00+00', '1 min') ts;
    CREATE INDEX ON readings (id, ts);
    CREATE TABLE postings AS SELECT 'a' AS tenant, date '2024-01-01' AS booked, n / 100.0 AS amount
    FROM generate_series(1, 1000) n"""
JOB = """{template: all, target: out, period: quarter_hourly, timezone: UTC, active: true,
          start: 2099-01-01, backfill_from: 2024-01-01}"""


def new_project(stage: Bench, name: str, jobs: int) -> tuple[Path, str]:
    source, url = stage.new_database(f"{name}_source"), stage.new_database(name)
    with connect(source) as connection:
        connection.execute(SOURCES)
    catalog = "SELECT n AS series, n::text AS point, 'kW' AS variety FROM generate_series(1, 20) n"
    files = {
        "sources/scada": f"""{{kind: sql, url: "{source}", catalog: {{query: "{catalog}"}},
            values: {{table: readings, series_column: id, time_column: ts,
                      value_column: value}}}}""",
        "blocks/all": "source: scada",
        "templates/all": "blocks: [all]",
        "targets/out": "{kind: files, directory: out}",
        "gateways/erp": f"""{{source_id: 1, source: {{kind: sql, url: "{source}"}},
            tenants: {{column: tenant}},
            datasets: {{all: {{postings: {{date_column: booked}}}}}}}}""",
        **{f"exports/job{number}": JOB for number in range(jobs)},
    }
    return stage.project(name, {f"config/{n}.yaml": text for n, text in files.items()}, url), url


def launch(platform: LivePlatform, job: str, partition: str | None = None) -> None:
    selector = {"repositoryLocationName": "dds_pipelines", "repositoryName": "__repository__"}
    tags = [{"key": "dagster/partition", "value": partition}] if partition else []
    parameters = {"selector": selector | {"jobName": job}, "executionMetadata": {"tags": tags}}
    answer = platform.graphql(LAUNCH, p=parameters)["launchRun"]
    assert "run" in answer, answer


def until_finished(url: str, start: Callable[[], object], runs: int = 1) -> float:
    """Seconds from the request until Dagster has recorded that many more successes."""
    count = "SELECT count(*) FILTER (WHERE status = 'SUCCESS'), bool_or(status = 'FAILURE')"
    with connect(url) as connection:

        def successes() -> int:
            [(succeeded, failed)] = connection.execute(f"{count} FROM dagster.runs").fetchall()
            assert not failed
            return int(succeeded)

        wanted, began = successes() + runs, time.perf_counter()
        start()
        while successes() < wanted:
            time.sleep(0.02)
    return time.perf_counter() - began


def median_run(url: str, start: Callable[[], object]) -> float:
    """The queue is polled once a second, so the requests are spread over that second."""
    samples = []
    for step in range(2 * ROUNDS + 1):
        time.sleep(1 + step / (2 * ROUNDS + 1))
        samples.append(until_finished(url, start))
    return statistics.median(samples)


@contextmanager
def empty_dagster(stage: Bench) -> Iterator[tuple[LivePlatform, str]]:
    """With our own storage and queue settings, and nothing but an empty job."""
    url = stage.new_database("empty")
    job = Path(__file__).parent / "peers" / "empty_job.py"
    workspace = f"load_from: [python_file: {{relative_path: {job}, location_name: dds_pipelines}}]"
    root = stage.project("empty", {"workspace.yaml": workspace}, url)
    shutil.copy(STARTER / "dagster.yaml", root)
    platform = LivePlatform(root, [])

    def answers() -> bool:
        with suppress(httpx.TransportError):
            return httpx.get(f"{platform.url}/server_info").is_success
        return False

    line = [sys.executable, "-m", "dagster", "dev", "--port", str(platform.port)]
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(line, cwd=root, **quiet) as process:
        try:
            eventually(answers)
            time.sleep(5)
            yield platform, url
        finally:
            process.terminate()


def small_runs(stage: Bench) -> None:
    with empty_dagster(stage) as (platform, url):
        empty = median_run(url, partial(launch, platform, "empty"))
    root, url = new_project(stage, "small", jobs=1)
    with live_platform(root) as platform:
        time.sleep(15)
        export = median_run(url, partial(launch, platform, "export_job0", KEYS[0]))
        gateway = median_run(url, partial(launch, platform, "gateway_erp__tenant_year", "2024|a"))
    rows = {"An empty Dagster run": empty, "One export window": export, "One tenant-year": gateway}
    _print("A small job through Dagster, launch to finish", rows, against=empty)


def backfill(stage: Bench) -> None:
    root, url = new_project(stage, "backfill", jobs=1)
    keys = KEYS[: scaled(len(KEYS))]
    selection = {"assetSelection": [{"path": ["exports", "job0"]}], "partitionNames": keys}
    with live_platform(root) as platform:
        time.sleep(10)
        single = statistics.median(
            until_finished(url, lambda: platform.graphql(BACKFILL, p=selection))
            for _ in range(ROUNDS)
        )
        apart = until_finished(
            url, lambda: [launch(platform, "export_job0", key) for key in keys], len(keys)
        )
    assert len(list(root.glob("var/spool/out/*.zip"))) == (ROUNDS + 1) * len(keys)
    rows = {"As one backfill": single, f"As {len(keys)} runs (one round)": apart}
    _print(f"{len(keys)} windows through Dagster", rows, against=single)


def large_project(stage: Bench) -> None:
    columns = {}
    for title, jobs, past in (("1 job", 1, 1), ("500 jobs", scaled(500), scaled(35_040))):
        root, url = new_project(stage, f"large{past}", jobs)
        window = ("--from", "2024-01-01T00:00", "--to", "2024-01-01T00:15")
        measure(dds(root, "export", "run", "job0", *window))
        _lengthen_past(url, past)
        commands = (["--help"], ["status"], ["check"], ["export", "run", "job0", *window])
        figures = {
            f"`dds {' '.join(call[:2])}`": _median(partial(measure, dds(root, *call)))
            for call in commands
        }
        columns[f"{title}, {past:,} past runs"] = figures | _live_figures(root, url)
    print(f"\n### Seconds, as a project grows\n\n| | {' | '.join(columns)} |\n|---|---:|---:|")
    for name in figures | next(iter(columns.values())):
        print(f"| {name} | {' | '.join(f'{column[name]:.2f}' for column in columns.values())} |")


def _live_figures(root: Path, url: str) -> dict[str, float]:
    began = time.perf_counter()
    with live_platform(root) as platform:
        figures = {"`dds up`, until the URL": time.perf_counter() - began}
        time.sleep(30)
        with httpx.Client(base_url=platform.url, headers=platform.headers, timeout=60) as client:
            for path in ("/dds/", "/dds/jobs", "/dds/jobs/job0", "/dds/api/runs", "/system/health"):
                figures[f"`{path}`"] = _median(lambda p=path: client.get(p).raise_for_status())
        start = partial(launch, platform, "export_job0", KEYS[1])
        figures["One window through Dagster"] = median_run(url, start)
        before = _cpu_seconds(platform)
        time.sleep(60)
        return figures | {"CPU in an idle minute": _cpu_seconds(platform) - before}


def _lengthen_past(url: str, runs: int) -> None:
    """Copies of the first run, a quarter-hour apart."""
    kept = "flow, job, trigger, title, scope, parameters, retry, notify, state, attempt, result"
    moved = ("range_start", "range_end", "created_at", "due_at", "started_at", "finished_at")
    with connect(url) as connection:
        connection.execute(f"""
            INSERT INTO dds.runs ({kept}, {", ".join(moved)}, shown_in_dagster)
            SELECT {kept}, {", ".join(f"{c} + n * interval '15 min'" for c in moved[:2])},
                   {", ".join(moved[2:])}, true
            FROM dds.runs, generate_series(2, {runs}) n WHERE id = 1;
            ANALYZE""")


def _cpu_seconds(platform: LivePlatform) -> float:
    processes = [psutil.Process(platform.process.pid), *platform.processes()]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def _median(work: Callable[[], object]) -> float:
    samples = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        work()
        samples.append(time.perf_counter() - began)
    return statistics.median(samples)


def _print(title: str, rows: dict[str, float], against: float) -> None:
    print(f"\n### {title}\n\n| | seconds | against the first |\n|---|---:|---:|")
    for name, seconds in rows.items():
        print(f"| {name} | {seconds:.2f} | {seconds / against:.2f} |", flush=True)


def main() -> None:
    parts = {"runs": small_runs, "backfill": backfill, "large": large_project}
    with bench() as stage:
        for name in os.environ.get("BENCH_PARTS", ",".join(parts)).split(","):
            parts[name](stage)


if __name__ == "__main__":
    main()
