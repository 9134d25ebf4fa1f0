import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from dds_pipelines.core.calendars import Window
from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import Unreachable
from dds_pipelines.exports import preview_export
from dds_pipelines.exports.run import Exporter, export_in_foreground
from dds_pipelines.exports.schedule.claims import request_runs
from dds_pipelines.runs.worker import Worker
from dds_pipelines_tests.conftest import DDS
from dds_pipelines_tests.exports.conftest import COLUMNS, DAY, Export, at, mails
from dds_pipelines_tests.live import eventually, free_port

READINGS = "time,load\n2024-05-01 00:00,1\n"
MAY_DAY = Window(at("2024-05-01"), at("2024-05-02"))


def test_a_success_is_reported_once_with_link_expiry_and_completeness(setup, project):
    setup.csv(READINGS, interval="1h")
    setup.job(notify=["a@example.org", "A@example.org", "b@example.org"])
    setup.export()
    (mail,) = mails(project.root)
    assert mail["To"] == "a@example.org, b@example.org"
    assert mail["Subject"].strip().startswith("[dds] Incomplete: meters,")
    body = mail.get_content()
    assert "Download: http://127.0.0.1:3000/dds/runs/1/download\n" in body
    expiry = (utc_now() + timedelta(days=14)).astimezone(setup.loaded().zone)
    assert f"expires on {expiry:%Y-%m-%d}" in body
    assert "Completeness: 1 of 24 expected values" in body


def test_one_bad_window_does_not_stop_a_backfill_and_one_mail_covers_it(setup, project):
    days = "".join(f"2024-05-{day:02} 12:00,{'oops' if day == 4 else day}\n" for day in range(1, 8))
    setup.csv("time,load\n" + days)
    setup.job(notify=["a@example.org"])
    result = setup.backfill("2024-05-01", "2024-05-08")
    runs = result.json["runs"]
    assert result.code == 1 and "line 5" in runs[3]["error"]
    assert [run["file"] and Export(run["file"]).values for run in runs] == [
        None if day == 4 else [str(day)] for day in range(1, 8)
    ]
    (mail,) = mails(project.root)
    assert mail["Subject"] == "[dds] Backfill of meters: 6 success, 1 failed"
    setup.csv("time,load\n" + days.replace("oops", "4"))
    planned = setup.backfill("2024-05-01", "2024-05-08", "--missing", "--dry-run").json["runs"]
    assert [run["from"] for run in planned] == ["2024-05-04T00:00:00+02:00"]
    assert len(setup.spooled()) == 6
    assert len(setup.backfill("2024-05-01", "2024-05-08", "--missing").json["runs"]) == 1
    assert setup.backfill("2024-05-01", "2024-05-08", "--missing").json == {"runs": []}


def test_backfills_take_whole_windows_and_go_back_as_far_as_the_job_allows(setup):
    setup.csv(READINGS)
    assert "backfill_from" in setup.backfill("2023-12-30", "2024-01-02").err
    assert "no whole daily window" in setup.backfill("2024-05-01T01:00", "2024-05-02T12:00").err
    setup.job(backfill_from="2023-12-01")
    result = setup.backfill("2023-12-29T12:00", "2024-01-01T12:00", "--dry-run")
    assert [run["from"][:10] for run in result.json["runs"]] == ["2023-12-30", "2023-12-31"]


def test_one_unreachable_source_fails_every_attempt_and_nothing_is_published(setup, project):
    setup.csv(READINGS)
    source = {"kind": "sql", "url": f"postgresql://u:hunter22@127.0.0.1:{free_port()}/x"}
    source |= {"values": {"table": "t", **COLUMNS}, "catalog": {"query": "SELECT 1"}}
    project.write("config/sources/remote.yaml", source)
    project.write("config/blocks/remote.yaml", {"source": "remote"})
    project.write("config/templates/all.yaml", {"blocks": ["all", "remote"]})
    setup.job(retry={"max_attempts": 3, "interval_seconds": 0}, notify=["a@example.org"])
    result = setup.run()
    assert (result.code, result.json["runs"][0]["attempt"], setup.spooled()) == (1, 3, [])
    (mail,) = mails(project.root)
    assert 'The source "remote" cannot be read' in mail.get_content()
    assert "hunter22" not in result.out + result.err + mail.get_content()


def test_several_sources_share_one_file(setup, project):
    setup.csv("time,load\n2024-05-01 00:00,1\n", points={"C": {"varieties": {"load": {}}}})
    (project.root / "config/sources/plant.yaml").rename(project.root / "config/sources/other.yaml")
    setup.postgres((2, "2024-05-01 00:00+02", 2))
    project.write("config/blocks/other.yaml", {"source": "other"})
    project.write("config/templates/all.yaml", {"blocks": ["all", "other"]})
    setup.target(csv={"layout": "wide"})
    assert setup.export().rows() == [
        {"timestamp": "2024-05-01T00:00:00+02:00", "C/load": "1", "A/load": "", "B/load": "2"}
    ]


def test_a_retry_reads_again_and_a_deactivation_stops_it(setup, project):
    setup.csv("time,load\n2024-05-01 00:00,oops\n")
    setup.job(retry={"max_attempts": 5})
    job, windows = setup.loaded(), [MAY_DAY, Window(at("2024-04-01"), at("2024-06-01"))]
    with Worker(job.project_folder) as worker:
        runs = request_runs(job, worker.ledger, windows, utc_now(), worker=worker.id)
        with Exporter(job, worker, runs) as exporter:
            first, second = (worker.attempt(run, exporter) for run in runs)
            assert (first.state, second.state) == ("retry", "retry")
            setup.csv(READINGS)
            assert worker.attempt(first, exporter).state == "success"
            setup.job(active=False)
            stopped = worker.attempt(second, exporter)
    assert stopped.state == "failed" and "inactive" in stopped.error


@pytest.fixture
def slow_source(setup, project):
    """A query that takes a minute. Call the result to wait until it runs."""
    setup.postgres((1, "2024-05-01 12:00Z", 1))
    query = "SELECT readings.* FROM readings, pg_sleep(60)"
    setup.sql_source("${DDS_DATABASE_URL}", values={"query": query, **COLUMNS})
    setup.job(retry={"max_attempts": 3})
    asleep = """SELECT 1 FROM pg_stat_activity
        WHERE wait_event = 'PgSleep' AND datname = current_database()"""
    return lambda: project.sql(asleep)


def test_cancel_stops_a_long_query_and_no_retry_follows(setup, ledger, slow_source):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(export_in_foreground, setup.loaded(), [MAY_DAY], "adhoc")
        eventually(slow_source)
        ledger.cancel(1, utc_now())
        (run,) = running.result(timeout=20)
    assert (run.state, run.attempt, setup.spooled(), slow_source()) == ("cancelled", 1, [], [])


@pytest.mark.services
def test_the_same_range_is_not_started_twice_and_a_killed_run_is_taken_over(
    setup, project, ledger, slow_source
):
    command = [*DDS, "--project", project.root, "export", "run", "meters", *DAY]
    with subprocess.Popen(command) as process, ThreadPoolExecutor() as pool:
        eventually(slow_source)
        assert request_runs(setup.loaded(), ledger, [MAY_DAY], utc_now())[0].id == 1
        setup.sql_source("${DDS_DATABASE_URL}")
        process.send_signal(signal.SIGKILL)
        eventually(lambda: not slow_source())
        again = pool.submit(export_in_foreground, setup.loaded(), [MAY_DAY], "adhoc")
        (run,) = again.result(timeout=30)
    assert (run.id, run.state, run.attempt, len(setup.spooled())) == (1, "success", 2, 1)
    assert list((project.root / "var/tmp").iterdir()) == []


def test_a_cancel_that_comes_too_late_leaves_success(setup, dds):
    setup.csv(READINGS)
    path = setup.export().path
    assert dds("export", "cancel", 1, "--json").json["state"] == "success"
    assert dds("export", "runs", "meters", "--json").json["runs"][0]["file"] == str(path)


def test_late_data_is_exported_again_once_as_a_new_revision(setup, project):
    setup.postgres((1, "2024-05-01 09:45+02", 1))
    setup.job(period="quarter_hourly", look_back_windows=3)

    def tick(time):
        job = setup.loaded()
        window = job.calendar.last_full(at(f"2024-05-01T{time}"))
        return export_in_foreground(job, [window], "adhoc", look_back=True)[1:]

    assert tick("10:00") == []
    setup.insert((1, "2024-05-01 09:55+02", 2))
    (revised,) = tick("10:15")
    assert (revised.trigger, revised.result["revision"]) == ("revision", 2)
    assert Export(project.project_folder.spool / revised.result["file"]).values == ["1", "2"]
    setup.target(csv={"layout": "wide"})
    assert tick("10:30") == []
    setup.block(points=["B"])
    assert tick("10:45") == []


def test_inactive_jobs_and_drafts_do_not_run(setup, project, dds):
    setup.csv(READINGS)
    assert dds("export", "deactivate", "meters").code == 0
    for result in (setup.run(), setup.backfill("2024-05-01", "2024-05-02")):
        assert result.code == 2 and "is inactive" in result.err
    assert dds("export", "activate", "meters").code == 0
    assert setup.run().code == 0
    setup.job(draft=True, active=False)
    assert "cannot be activated" in dds("export", "activate", "meters").err
    setup.job(active=True)
    assert "A draft cannot be active" in setup.run().err
    assert project.sql("SELECT count(*) FROM dds.runs") == [(1,)]


def test_each_attempt_records_the_config_that_it_used(setup, project):
    setup.csv(READINGS)
    job, windows = setup.loaded(), [MAY_DAY, Window(at("2024-05-02"), at("2024-05-03"))]
    before = job.config_hash
    with Worker(project.project_folder) as worker:
        runs = request_runs(job, worker.ledger, windows, utc_now(), worker=worker.id)
        project.write("config/exports/meters.yaml", "half: [typed")
        with Exporter(job, worker, runs) as exporter:
            worker.attempt(runs[0], exporter, job.config_hash)
            setup.job(description="Edited")
            worker.attempt(runs[1], exporter, job.config_hash)
    recorded = project.sql("SELECT config_hash FROM dds.attempts ORDER BY run_id")
    assert recorded == [(before,), (after := setup.loaded().config_hash,)] and before != after


def test_a_file_that_breaks_during_a_backfill_fails_no_window(setup, project):
    setup.csv(READINGS)
    setup.job()
    job, windows = setup.loaded(), [MAY_DAY, Window(at("2024-05-02"), at("2024-05-03"))]
    with Worker(project.project_folder) as worker:
        runs = request_runs(job, worker.ledger, windows, utc_now(), worker=worker.id)
        with Exporter(job, worker, runs) as exporter:
            project.write("config/exports/meters.yaml", "half: [typed")
            assert [run.state for run in worker.finish(runs, exporter)] == ["success"] * 2


@pytest.mark.parametrize("name", ["platform", "metadata"])
def test_settings_under_another_ending_are_not_passed_over(setup, project, name):
    setup.csv(READINGS)
    (project.root / f"config/{name}.yaml").unlink(missing_ok=True)
    project.write(f"config/{name}.yml", "{}")
    result = setup.run()
    assert result.code != 0 and f"Rename it to {name}.yaml" in result.out + result.err


def test_a_preview_gives_up_on_a_locked_table(setup, project):
    setup.postgres((1, "2024-05-01 12:00Z", 1))
    job = setup.loaded()
    with project.project_folder.connect() as other, other.transaction():
        other.execute("LOCK readings")
        preview = preview_export(job, job.read_range("2024-05-01", "2024-05-02"), seconds=0.3)
        with pytest.raises(Unreachable, match=r"not answered within 0\.3 s"), preview:
            pass
