"""Another process gets on with a window just while we claim, read or publish it."""

import pytest

from dds_pipelines.core.calendars import Window
from dds_pipelines.core.clock import utc_now
from dds_pipelines.exports.run import Exporter, export_in_foreground
from dds_pipelines.exports.schedule import claims
from dds_pipelines.exports.schedule.claims import request_runs
from dds_pipelines.exports.schedule.late_data import Recheck
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.worker import Worker
from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.exports.conftest import Export, at
from dds_pipelines_tests.interleaving import interleave

DAYS = [Window(at(f"2024-05-0{day}"), at(f"2024-05-0{day + 1}")) for day in (1, 2)]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("owner", "name"), [(claims, "lock_claims"), (Ledger, "unfinished"), (claims, "coverage")]
)
def test_a_window_that_ends_meanwhile_is_not_missing(
    setup, project, monkeypatch, owner, name, when
):
    setup.csv("time,load\n2024-05-01 00:00,1\n")
    job = setup.loaded()
    with Worker(job.project_folder) as other:
        runs = request_runs(job, other.ledger, DAYS[:1], utc_now(), worker=other.id)
        with Exporter(job, other, runs) as exporter:
            interleave(monkeypatch, owner, name, lambda: other.finish(runs, exporter), when)
            assert setup.backfill("2024-05-01", "2024-05-03", "--missing").code == 0
    assert project.sql("SELECT range_start, state FROM dds.runs ORDER BY id") == [
        (day.start, "success") for day in DAYS
    ]


@pytest.mark.parametrize("has_ended", [True, False])
def test_late_data_that_a_user_exports_meanwhile_gets_no_further_revision(
    setup, project, ledger, monkeypatch, has_ended
):
    setup.postgres((1, "2024-05-01 09:45+02", 1))
    setup.job(look_back_windows=1)
    job = setup.loaded()
    export_in_foreground(job, DAYS[:1], "adhoc")
    setup.insert((1, "2024-05-01 09:55+02", 2))

    def ask_again():
        request_runs(job, ledger, DAYS[:1], utc_now())
        if has_ended:
            export_in_foreground(job, DAYS[:1], "adhoc")

    interleave(monkeypatch, Recheck, "read", ask_again, "after")
    export_in_foreground(job, DAYS[1:], "adhoc", look_back=True)
    assert project.sql("SELECT trigger FROM dds.runs") == [("adhoc",)] * 3


@pytest.mark.parametrize("target", ["platform", "elsewhere"])
def test_older_values_do_not_replace_newer_ones_in_a_database(
    setup, project, server, monkeypatch, target
):
    setup.postgres((1, "2024-05-01 12:00Z", 1))
    url = project.url if target == "platform" else server.new_database()
    setup.target(kind="database", schema="out", **({"url": url} if url != project.url else {}))
    job = setup.loaded()

    def correct_and_export_some_hours():
        project.sql("UPDATE readings SET value = 2")
        hours = Window(at("2024-05-01 10:00"), at("2024-05-01 18:00"))
        assert export_in_foreground(job, [hours], "adhoc")[0].state == "success"

    interleave(monkeypatch, Exporter, "_publish", correct_and_export_some_hours)
    [slow] = export_in_foreground(job, DAYS[:1], "adhoc")
    assert (slow.state, slow.attempt) == ("success", 1)
    with connect(url) as database:
        assert database.execute("SELECT value FROM out.export_values").fetchall() == [(2,)]


def test_a_later_revision_never_holds_older_values(setup, project, monkeypatch):
    setup.postgres((1, "2024-05-01 12:00Z", 1))
    job = setup.loaded()

    def correct_and_export_on_schedule():
        project.sql("UPDATE readings SET value = 2")
        with Worker(job.project_folder) as worker:
            runs = worker.claim([claims.claim_for(job, DAYS[0], "schedule")])
            with Exporter(job, worker, runs) as exporter:
                worker.finish(runs, exporter)

    interleave(monkeypatch, Exporter, "_publish", correct_and_export_on_schedule)
    export_in_foreground(job, DAYS[:1], "adhoc")
    assert [Export(file).values for file in setup.spooled()] == [["2"], ["2"]]


@pytest.mark.parametrize(("asks_again", "value"), [(True, "2"), (False, "1")])
def test_values_that_were_read_ahead_lapse_when_their_window_is_asked_for_again(
    setup, project, ledger, asks_again, value
):
    setup.postgres((1, "2024-05-01 12:00Z", 1), (1, "2024-05-02 12:00Z", 1))
    job = setup.loaded()
    with Worker(job.project_folder) as worker:
        runs = request_runs(job, worker.ledger, DAYS, utc_now(), worker=worker.id)
        with Exporter(job, worker, runs) as exporter:
            worker.attempt(runs[0], exporter)
            project.sql("UPDATE readings SET value = 2")
            if asks_again:
                assert request_runs(job, ledger, DAYS[1:], utc_now())[0].id == runs[1].id
            worker.attempt(runs[1], exporter)
    assert [Export(file).values for file in setup.spooled()] == [["1"], [value]]


@pytest.mark.parametrize(
    ("kind", "state", "overtakes"), [("files", "success", 1), ("database", "failed", 5)]
)
def test_a_range_that_is_overtaken_again_and_again_comes_to_an_end(
    setup, monkeypatch, kind, state, overtakes
):
    setup.postgres((1, "2024-05-01 12:00Z", 1))
    if kind == "database":
        setup.target(kind=kind)
    job, both, publish = setup.loaded(), Window(DAYS[0].start, DAYS[1].end), Exporter._publish
    others = []

    def overtaken(exporter, extract, attempt):
        if extract.window == both:
            others.extend(export_in_foreground(job, DAYS[:1], "adhoc"))
        return publish(exporter, extract, attempt)

    monkeypatch.setattr(Exporter, "_publish", overtaken)
    [slow] = export_in_foreground(job, [both], "adhoc")
    assert (slow.state, len(others)) == (state, overtakes)
