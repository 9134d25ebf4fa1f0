"""Empty and incomplete windows, and the revisions that follow them."""

from contextlib import closing
from datetime import timedelta

import pytest

from dds_pipelines.cli.main import run as dds
from dds_pipelines.core.calendars import Window
from dds_pipelines.core.clock import utc_now
from dds_pipelines.defs.late_data import claim_revisions
from dds_pipelines.exports.run import Exporter, export_in_foreground
from dds_pipelines.exports.schedule.claims import claim_for
from dds_pipelines.health.rules import assess
from dds_pipelines.project import current_project
from dds_pipelines.runs import launches
from dds_pipelines.runs.flow import Level
from dds_pipelines.runs.worker import Worker
from dds_pipelines_tests.exports.conftest import DAY, Export, at, mails
from dds_pipelines_tests.stored.small_project import WINDOW
from dds_pipelines_tests.stored.test_backups import STORED, restored
from dds_pipelines_tests.web.conftest import Web

FIRST, SECOND, THIRD = (Window(at(f"2024-05-0{d}"), at(f"2024-05-0{d + 1}")) for d in (1, 2, 3))


def hours(*ranges, day=1):
    """A file in which each of these hours of a day in May has its number as its value."""
    return "time,load\n" + "".join(f"2024-05-0{day} {h:02}:00,{h}\n" for r in ranges for h in r)


def spooled_counts(setup):
    """Each file's day, revision and number of values."""
    exports = map(Export, setup.spooled())
    return [(int(e.manifest["from"][8:10]), e.manifest["revision"], len(e.values)) for e in exports]


def health(project, days=0):
    return assess(current_project(project.root), utc_now() + timedelta(days=days)).jobs[0]


@pytest.fixture
def platform(setup, project, ledger):
    """What the running platform does about late data, this long from now."""

    def check(**later):
        now = utc_now() + timedelta(**later)
        claim_revisions(current_project(project.root), ledger, now)
        with Worker(project.project_folder, clock=lambda: now) as worker:
            runs = worker.adopt(launches.launchable(ledger, now))
            with Exporter(setup.loaded(), worker, runs) as exporter:
                return worker.finish(runs, exporter)

    return check


@pytest.mark.parametrize("text", ["time,load\n", "time,load\n2024-05-01 03:00,\n"])
def test_an_empty_window_fails_at_once_and_stays_missing(setup, project, text):
    setup.csv(text, interval="1h")
    setup.job(retry={"max_attempts": 3, "interval_seconds": 0}, notify=["a@example.org"])
    result = setup.run()
    assert (result.code, result.json["runs"][0]["attempt"], setup.spooled()) == (1, 1, [])
    assert "allow_empty: true" in result.json["runs"][0]["error"]
    assert mails(project.root)[0]["Subject"].startswith("[dds] Failed")
    setup.csv(hours(range(24)), interval="1h")
    assert setup.backfill("2024-05-01", "2024-05-02", "--missing").code == 0
    assert spooled_counts(setup) == [(1, 1, 24)]


def test_a_scheduled_empty_window_is_retried_and_sent_once_its_values_come(
    setup, project, platform
):
    setup.csv(hours(), interval="1h")
    setup.job(retry={"max_attempts": 3, "interval_seconds": 0})
    with Worker(project.project_folder) as worker:
        runs = worker.claim([claim_for(setup.loaded(), FIRST, "schedule")])
        with Exporter(setup.loaded(), worker, runs) as exporter:
            (run,) = worker.finish(runs, exporter)
    assert (run.state, run.attempt, health(project).level) == ("failed", 3, Level.FAILED)
    assert platform(hours=1) == []
    setup.csv(hours(range(24)), interval="1h")
    platform(hours=3)
    assert (spooled_counts(setup), health(project).level) == ([(1, 1, 24)], Level.OK)


@pytest.mark.parametrize(
    ("source", "job"),
    [({}, {}), ({"interval": "1h"}, {"allow_empty": True})],
    ids=["no interval", "allowed"],
)
def test_an_empty_window_that_is_published_still_gets_its_late_data(setup, platform, source, job):
    setup.csv(hours(), **source)
    setup.job(**job)
    setup.export()
    setup.csv(hours(range(24)), **source)
    platform(minutes=2)
    assert spooled_counts(setup) == [(1, 1, 0), (1, 2, 24)]


def test_an_hour_in_which_no_daily_value_is_due_is_not_empty(setup):
    setup.csv(hours(range(1)), interval="1d")
    setup.job(period="hourly")
    assert setup.backfill("2024-05-01", "2024-05-01T03:00").code == 0


def test_gaps_are_named_in_the_subject_and_warn_for_seven_days(setup, project):
    setup.csv(hours(range(20)), interval="1h")
    project.write("data/next.csv", hours(range(24), day=2))
    setup.job(notify=["a@example.org"], health_check=True)
    setup.export()
    setup.export("--from", "2024-05-02", "--to", "2024-05-03")
    assert ["ncomplete" in mail["Subject"] for mail in mails(project.root)] == [True, False]
    levels = [health(project, days).level for days in (0, 6.9, 7.1)]
    assert levels == [Level.WARNING, Level.WARNING, Level.OK]


def test_the_platform_sends_late_values_once_and_then_the_warning_ends(setup, project, platform):
    setup.csv(hours(range(20)), interval="1h")
    setup.export()
    assert platform(minutes=2) == []
    setup.csv(hours(range(22)), interval="1h")
    platform(minutes=10)
    assert platform(hours=1) == [] and health(project).level == Level.WARNING
    setup.csv(hours(range(24)), interval="1h")
    platform(days=6.9)
    assert spooled_counts(setup) == [(1, 1, 20), (1, 2, 22), (1, 3, 24)]
    assert health(project).level == Level.OK
    assert project.sql("SELECT count(*) FROM dds.runs") == [(3,)]


def test_after_seven_days_missing_sends_only_what_has_gained_values(setup, project, platform):
    setup.csv(hours(range(20)), interval="1h")
    project.write("data/second.csv", hours(range(20), day=2))
    setup.job(notify=["a@example.org"])
    setup.backfill("2024-05-01", "2024-05-03")
    project.write("data/late.csv", hours(range(20, 24), day=2))
    project.write("data/third.csv", hours(range(24), day=3))
    assert platform(days=7.1) == []
    planned = setup.backfill("2024-05-01", "2024-05-04", "--missing", "--dry-run").json["runs"]
    assert [run["from"][:10] for run in planned] == ["2024-05-02", "2024-05-03"]
    assert setup.backfill("2024-05-01", "2024-05-04", "--missing").code == 0
    assert spooled_counts(setup) == [(1, 1, 20), (2, 1, 20), (2, 2, 24), (3, 1, 24)]
    assert setup.backfill("2024-05-01", "2024-05-04", "--missing").json == {"runs": []}
    assert len(mails(project.root)) == 2


def test_missing_does_not_pass_over_an_incomplete_window_that_it_cannot_read(setup):
    setup.csv(hours(range(20)), interval="1h")
    setup.export()
    setup.csv(hours(range(20)) + "2024-05-01 21:00,oops\n", interval="1h")
    assert setup.backfill("2024-05-01", "2024-05-02", "--missing").code == 1


def test_bad_data_in_one_window_is_reported_and_holds_back_no_other(setup, project, platform):
    setup.csv(hours(range(20)), interval="1h")
    project.write("data/second.csv", hours(range(20), day=2))
    setup.backfill("2024-05-01", "2024-05-03")
    project.write("data/late.csv", hours([20], day=2) + "2024-05-01 21:00,oops\n")
    assert [run.range_start for run in platform(minutes=2)] == [SECOND.start]
    reasons = " ".join(concern.reason for concern in health(project).concerns)
    assert "The check for late data failed" in reasons and "oops" not in reasons


def test_a_command_without_a_range_sends_late_data_too(setup):
    setup.csv(hours(range(20)), interval="1h")
    setup.export()
    setup.csv(hours(range(24)), interval="1h")
    setup.dds("export", "run", "meters")
    assert spooled_counts(setup) == [(1, 1, 20), (1, 2, 24)]


@pytest.mark.parametrize("case", ["any range", "inactive", "paused", "moved away", "wider block"])
def test_what_the_platform_leaves_alone(setup, project, ledger, platform, case):
    points = {"points": {"A": {"varieties": {"load": {}, "copy": {"column": "load"}}}}}
    setup.csv(hours(range(20)), interval="1h", **points)
    setup.block(varieties=["load"])
    setup.export(*DAY[:3], "2024-05-01T23:00" if case == "any range" else "2024-05-02")
    count = {"moved away": 0, "wider block": 20}.get(case, 24)
    setup.csv(hours(range(count)), interval="1h", **points)
    setup.job(active=case != "inactive")
    if case == "paused":
        launches.store_pauses(ledger, [("export", "meters", "schedule")])
    if case == "wider block":
        setup.block()
    assert platform(hours=1) == []


def test_the_page_and_the_api_know_an_incomplete_window(setup, project):
    setup.csv(hours(range(20)), interval="1h")
    setup.export()
    project.write("data/late.csv", hours(range(20, 24)))
    with closing(Web(project)) as web:
        assert "is incomplete" in web.user("a@example.org").get("/dds/jobs/meters").text
        asked = {"from": "2024-05-01", "to": "2024-05-02", "missing": True}
        web.script("b@example.org", "admin").post("/dds/api/exports/meters/backfills", json=asked)
    assert project.sql("SELECT trigger FROM dds.runs WHERE state = 'pending'") == [("revision",)]


def look_back(setup, window):
    return export_in_foreground(setup.loaded(), [window], "adhoc", look_back=True)[1:]


def test_a_source_file_that_is_moved_away_publishes_no_empty_revision(setup, project):
    setup.csv(hours(range(24), day=2) + hours(range(24), day=3)[10:], interval="1h")
    old = project.write("data/old.csv", hours(range(24)))
    setup.job(look_back_windows=3, health_check=True, notify=["a@example.org"])
    setup.export()
    old.unlink()
    (held,) = look_back(setup, SECOND)
    assert "lost 24 of the 24 values" in held.error
    assert any("held back" in mail.get_content() for mail in mails(project.root))
    assert look_back(setup, THIRD) == [] and health(project).level == Level.WARNING
    assert spooled_counts(setup) == [(1, 1, 24), (2, 1, 24), (3, 1, 24)]
    project.write("data/old.csv", hours(range(24)))
    assert look_back(setup, THIRD) == [] and health(project).level == Level.OK


@pytest.mark.parametrize(("left", "code"), [(18, 0), (17, 1)])
def test_a_file_may_lose_a_tenth_of_its_values_and_more_with_replace(setup, left, code):
    setup.csv(hours(range(20)))
    setup.export()
    setup.csv(hours(range(left)))
    assert setup.run().code == code
    assert len(setup.export(*DAY, "--replace").values) == left


def test_late_values_do_not_make_up_for_lost_ones(setup, platform):
    setup.csv(hours(range(6)), interval="1h")
    setup.export()
    setup.csv(hours(range(6, 24)), interval="1h")
    (held,) = platform(minutes=2)
    assert "lost 6 of the 6 values" in held.error and spooled_counts(setup) == [(1, 1, 6)]


def test_a_narrower_block_is_no_loss(setup):
    setup.postgres((1, "2024-05-01 12:00Z", 1), (2, "2024-05-01 12:00Z", 2))
    setup.export()
    setup.block(points=["A"])
    assert setup.export().values == ["1"]


def test_an_export_of_the_first_release_is_guarded_too(tmp_path, empty_database):
    project = restored(STORED[0], tmp_path / "restored", empty_database)
    codes = []
    for hour in ("20:00", "21:00"):
        project.sql(
            "DELETE FROM readings; INSERT INTO readings SELECT 1, ts, 1 FROM generate_series("
            f"'2024-10-27 00:00+02'::timestamptz, '2024-10-27 {hour}+01', '1 hour') ts"
        )
        codes.append(dds(["--project", str(project.root), "export", "run", "daily", *WINDOW]))
    assert codes == [1, 0]


@pytest.fixture
def table(setup, project):
    """A database target that holds 30 values of A and one of B on the first day."""
    setup.postgres((2, "2024-05-01 12:00Z", 100), (1, "2024-05-02 12:00Z", 200))
    project.sql("""INSERT INTO readings SELECT 1, timestamptz '2024-05-01 00:00Z'
        + n * interval '10 min', n FROM generate_series(1, 30) n""")
    setup.target(kind="database", schema="out")
    setup.job(look_back_windows=1)
    assert setup.run().code == 0
    return lambda: {value for (value,) in project.sql("SELECT value FROM out.export_values")}


def test_a_revision_replaces_its_window_in_a_database(setup, project, table):
    project.sql("""DELETE FROM readings WHERE value = 1; DELETE FROM series WHERE id = 2;
        UPDATE readings SET value = NULL WHERE value = 2;
        UPDATE readings SET value = 50 WHERE value = 3""")
    (revision,) = look_back(setup, SECOND)
    assert revision.state == "success" and table() == {None, 50, *range(4, 31), 200}


@pytest.mark.parametrize("empty", ["NULL", "'NaN'"])
def test_a_repeat_deletes_and_empties_nothing_in_a_database(setup, project, table, empty):
    project.sql(f"DELETE FROM readings WHERE value < 9; UPDATE readings SET value = {empty}")
    result = setup.run()
    assert table() == {*range(1, 31), 100} and "The table keeps them" in result.err


def test_a_revision_is_judged_by_what_the_table_holds(setup, project, table):
    project.sql("DELETE FROM readings WHERE value < 20")
    assert setup.run().code == 0
    project.sql("UPDATE readings SET value = 50 WHERE value = 30")
    (held,) = look_back(setup, SECOND)
    assert "lost 19 of the 31 values" in held.error and table() == {*range(1, 31), 100, 200}
