"""Another process gets on with a window just while we decide whether to claim it."""

import pytest

from dds_pipelines.core.calendars import Window
from dds_pipelines.core.clock import utc_now
from dds_pipelines.exports import claims, run
from dds_pipelines.exports.claims import request_runs
from dds_pipelines.exports.run import Exporter, export_in_foreground
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.worker import Worker
from dds_pipelines_tests.exports.conftest import at

DAYS = [Window(at(f"2024-05-0{day}"), at(f"2024-05-0{day + 1}")) for day in (1, 2)]


def interleave(monkeypatch, owner, name, other_work, when):
    """The other work happens once, just before or after the next call of the function."""
    function = getattr(owner, name)

    def interleaved(*arguments):
        monkeypatch.setattr(owner, name, function)
        if when == "before":
            other_work()
        result = function(*arguments)
        if when == "after":
            other_work()
        return result

    monkeypatch.setattr(owner, name, interleaved)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("owner", "name"), [(claims, "lock_claims"), (Ledger, "unfinished"), (claims, "runs_within")]
)
def test_a_window_that_ends_meanwhile_is_not_missing(
    setup, project, monkeypatch, owner, name, when
):
    setup.csv("time,load\n2024-05-01 00:00,1\n")
    job = setup.loaded()
    with Worker(job.home) as other:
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

    interleave(monkeypatch, run, "fingerprint", ask_again, "after")
    export_in_foreground(job, DAYS[1:], "adhoc", look_back=True)
    assert project.sql("SELECT trigger FROM dds.runs") == [("adhoc",)] * 3
