"""The platform around the flows: each way to start them, backfills, and large projects.

`python -m benchmarks.platform [interfaces] [slices] [backfill] [large]`
"""

import shutil
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.harness import ROUNDS, Bench, bench, dds, measure, scaled
from benchmarks.live_runs import (
    KEYS,
    REPOSITORY,
    await_idle,
    launch,
    median_run,
    median_seconds,
    new_project,
    until_finished,
)
from dds_pipelines.operations.scaffold import STARTER
from dds_pipelines.storage.connections import connect, fetch_value
from dds_pipelines_tests.live import LivePlatform, eventually, live_platform

BACKFILL = """mutation($p: LaunchBackfillParams!) { launchPartitionBackfill(backfillParams: $p) {
    ... on LaunchBackfillSuccess { backfillId } ... on Error { message } } }"""
SENSOR = """query($s: SensorSelector!) { sensorOrError(sensorSelector: $s) {
    ... on Sensor { sensorState { id } } } }"""
STOP_SENSOR = "mutation($id: String!) { stopSensor(id: $id) { __typename } }"
FIRST_WINDOW = ("--from", "2024-01-01T00:00", "--to", "2024-01-01T00:15")
PAGES = ("/dds/", "/dds/jobs", "/dds/jobs/job0", "/dds/api/runs", "/system/health")


def interfaces(stage: Bench) -> None:
    """The pages' buttons call what the API calls. An import has neither, only its inbox."""
    empty = _empty_run(stage)
    rows = _flows(stage, "small", series=20, until="2024-01-01T00:15", rows=1000, rounds=ROUNDS)
    large = {"series": scaled(1400), "until": "2024-01-02T00:00", "rows": scaled(1_000_000)}
    rows |= _flows(stage, "large", **large, rounds=1)
    print(f"\nAn empty Dagster run takes {empty:.2f} s. Large work is timed once.")
    ways = ["command line", "Dagster", "API or inbox", "Dagster against an empty run"]
    table = {name: [*seconds, seconds[1] / empty] for name, seconds in rows.items()}
    _print("Seconds from request to finish, by interface", ways, table)


def _empty_run(stage: Bench) -> float:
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
            start = partial(launch, platform, "empty")
            until_finished(url, start)
            return median_run(url, start, 2 * ROUNDS - 1)
        finally:
            process.terminate()


def _flows(
    stage: Bench, size: str, series: int, until: str, rows: int, rounds: int
) -> dict[str, list[float]]:
    root, url = new_project(stage, size, series=series, rows=rows)
    values = series * (15 if size == "small" else 1440)
    deliveries = iter([_delivery(root, number, rows // 5) for number in range(4 * rounds)])
    span = {"start": "2024-01-01T00:00", "end": until}
    measure(dds(root, "import", "run", "register", next(deliveries)))
    measure(dds(root, "gateway", "run", "erp"))

    with live_platform(root) as platform, _client(platform) as api:

        def times(command: Callable[[], list[str]], *starts: Callable[[], object]) -> list[float]:
            dagster, *others = starts
            return [
                median_seconds(lambda: measure(command()), rounds),
                median_run(url, dagster, 2 * rounds - 1),
                *(median_run(url, start, rounds) for start in others),
            ]

        def post(path: str, body: Mapping[str, object]) -> Callable[[], object]:
            return lambda: api.post(f"/dds/api/{path}/runs", json=body).raise_for_status()

        def deliver() -> None:
            delivery = next(deliveries)
            delivery.rename(root / "var/inbox/register" / delivery.name)

        await_idle(url)
        exported = times(
            lambda: dds(root, "export", "run", "job0", "--from", span["start"], "--to", until),
            partial(launch, platform, "export_job0", KEYS[0])
            if size == "small"
            else partial(launch, platform, "export_job0__adhoc", export_job0__range=span),
            post("exports/job0", {"from": span["start"], "to": until}),
        )
        loaded = times(
            lambda: dds(root, "gateway", "run", "erp", "--force"),
            partial(launch, platform, "gateway_erp", gateway_erp__refresh={"force": True}),
            post("gateways/erp", {"force": True}),
        )
        sensed = median_run(url, deliver, rounds)
        _stop_sensor(platform, "importer_register__inbox")
        imported = times(
            lambda: dds(root, "import", "run", "register", next(deliveries)),
            lambda: (deliver(), launch(platform, "importer_register")),
        )
    _verify(url, values, rows, imports=4 * rounds)
    return {
        f"Export, {values:,} values": exported,
        f"Gateway, {rows:,} rows": loaded,
        f"Import, {rows // 5:,} changed rows": [*imported, sensed],
    }


def _delivery(root: Path, number: int, rows: int) -> Path:
    """Each differs from all others in every row."""
    path = root / f"units-{number:02}.zip"
    with zipfile.ZipFile(path, "w") as archive:
        lines = "".join(f"{n},Ward {n},{number}\n" for n in range(rows))
        archive.writestr("units.csv", f"id,name,beds\n{lines}")
    return path


def _stop_sensor(platform: LivePlatform, name: str) -> None:
    found = platform.graphql(SENSOR, s=REPOSITORY | {"sensorName": name})
    platform.graphql(STOP_SENSOR, id=found["sensorOrError"]["sensorState"]["id"])


def _verify(url: str, values: int, rows: int, imports: int) -> None:
    expected = {
        "SELECT array_agg(DISTINCT state) FROM dds.runs": ["success"],
        "SELECT array_agg(DISTINCT result->'rows') FROM dds.runs WHERE flow = 'export'": [values],
        "SELECT count(*) FROM staging.postings": rows,
        "SELECT count(*) FROM register.units": imports * (rows // 5),
    }
    with connect(url) as connection:
        for query, value in expected.items():
            assert fetch_value(connection, query) == value, query


def slices(stage: Bench) -> None:
    root, url = new_project(stage, "slices", rows=1)
    tenants = scaled(200)
    with connect(stage.url("slices_source")) as source:
        source.execute("DROP TABLE postings")
        for number in range(30):
            source.execute(f"""CREATE TABLE postings_{number} AS
                SELECT tenant, make_date(year, 6, n) AS booked, n / 4.0 AS amount
                FROM generate_series(1, 10) n, generate_series(2020, 2024) year,
                     generate_series(1, {tenants}) tenant""")
    count, shown = tenants * 5 * 30, "SELECT bool_and(shown_in_dagster) FROM dds.runs"
    measure(dds(root, "gateway", "inventory", "erp"))
    with live_platform(root) as platform, connect(url) as connection:
        await_idle(url)
        began = time.perf_counter()
        loaded = until_finished(url, partial(launch, platform, "gateway_erp"))
        eventually(lambda: fetch_value(connection, shown), seconds=900)
        rows = {"The run": [loaded], "Until all are on the assets": [time.perf_counter() - began]}
        assert (
            fetch_value(connection, "SELECT count(*) FROM dagster.asset_check_executions") == count
        )
    _print(f"{count:,} gateway slices through Dagster", ["seconds, once"], rows)


def backfill(stage: Bench) -> None:
    root, url = new_project(stage, "backfill")
    keys = KEYS[: scaled(len(KEYS))]
    selection = {"assetSelection": [{"path": ["exports", "job0"]}], "partitionNames": keys}
    with live_platform(root) as platform:
        await_idle(url)
        single = median_run(url, lambda: platform.graphql(BACKFILL, p=selection), ROUNDS)
        apart = until_finished(
            url, lambda: [launch(platform, "export_job0", key) for key in keys], len(keys)
        )
    assert len(list(root.glob("var/spool/out/*.zip"))) == (ROUNDS + 1) * len(keys)
    rows = {"As one backfill": [single, 1], f"As {len(keys)} runs, once": [apart, apart / single]}
    _print(f"{len(keys)} windows through Dagster", ["seconds", "against the first"], rows)


def large(stage: Bench) -> None:
    sizes = [(1, 1), (scaled(500), scaled(35_040))]
    projects = [new_project(stage, f"large{past}", jobs) for jobs, past in sizes]
    columns, platforms = [], []
    with ExitStack() as running:
        # One after the other, so that only the idle minute is shared.
        for (root, url), (_, past) in zip(projects, sizes, strict=True):
            figures = _command_figures(root, url, past)
            began = time.perf_counter()
            platforms.append(running.enter_context(live_platform(root)))
            figures["`dds up`, until the URL, once"] = time.perf_counter() - began
            columns.append(figures | _live_figures(platforms[-1], url))
        eventually(lambda: not any(platform.processes("spawn_main") for platform in platforms))
        before = list(map(_cpu_seconds, platforms))
        time.sleep(60)
        for figures, platform, earlier in zip(columns, platforms, before, strict=True):
            figures["CPU in an idle minute, once"] = _cpu_seconds(platform) - earlier
    titles = [f"{jobs} job(s), {past:,} past run(s)" for jobs, past in sizes]
    _print("Seconds, as a project grows", titles, {n: [c[n] for c in columns] for n in columns[0]})


def _command_figures(root: Path, url: str, past: int) -> dict[str, float]:
    export = ["export", "run", "job0", *FIRST_WINDOW]
    measure(dds(root, *export))
    _lengthen_past(url, past)
    return {
        f"`dds {' '.join(call[:2])}`": median_seconds(partial(measure, dds(root, *call)), ROUNDS)
        for call in (["--help"], ["status"], ["check"], export)
    }


def _live_figures(platform: LivePlatform, url: str) -> dict[str, float]:
    await_idle(url)
    start = partial(launch, platform, "export_job0", KEYS[1])
    until_finished(url, start)
    with _client(platform) as client:
        figures = {
            f"`{path}`": median_seconds(lambda p=path: client.get(p).raise_for_status(), ROUNDS)
            for path in PAGES
        }
    return figures | {"One window through Dagster": median_run(url, start, ROUNDS)}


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


def _client(platform: LivePlatform) -> httpx.Client:
    return httpx.Client(base_url=platform.url, headers=platform.headers, timeout=60)


def _cpu_seconds(platform: LivePlatform) -> float:
    """Without the database server's."""
    processes = [psutil.Process(platform.process.pid), *platform.processes()]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def _print(title: str, columns: Sequence[str], rows: Mapping[str, Sequence[float]]) -> None:
    print(f"\n### {title}\n\n| | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
    for name, figures in rows.items():
        print(f"| {name} | {' | '.join(f'{figure:.2f}' for figure in figures)} |", flush=True)


def main(*names: str) -> None:
    parts = {part.__name__: part for part in (interfaces, slices, backfill, large)}
    for name in names or parts:
        with bench() as stage:
            parts[name](stage)


if __name__ == "__main__":
    main(*sys.argv[1:])
