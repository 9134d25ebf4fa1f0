from datetime import timedelta
from typing import get_args

import dagster as dg
import pytest

from dds_pipelines.core.calendars import Period, Window
from dds_pipelines.core.clock import utc_now
from dds_pipelines.defs.exports import partition_key, partitions_of, wire
from dds_pipelines.exports.schedule.claims import request_runs
from dds_pipelines_tests.exports.conftest import at

pytestmark = pytest.mark.filterwarnings("ignore::dagster.PreviewWarning")


@pytest.fixture
def execute(setup):
    setup.csv("time,load\n2024-05-01 00:00,1\n2024-05-02 00:00,oops\n", interval="1d")

    def execute(name, **arguments):
        definitions = wire(setup.project.project_folder, setup.loaded()).definitions
        job = definitions.resolve_job_def(name)
        return job.execute_in_process(raise_on_error=False, **arguments)

    return execute


def any_range(start, end):
    return {"ops": {"export_meters__range": {"config": {"start": start, "end": end}}}}


@pytest.mark.parametrize("period", get_args(Period))
@pytest.mark.parametrize(
    ("zone", "since"),
    [
        ("Europe/Vienna", "2024-10-26"),
        ("America/Havana", "2024-03-09"),
        ("America/Havana", "2024-11-02"),
        ("America/Santiago", "2024-04-06"),
        ("America/Santiago", "2024-09-07"),
        ("Asia/Kathmandu", "2024-01-01"),
    ],
)
def test_dagsters_partitions_are_our_windows(setup, period, zone, since):
    setup.csv("")
    setup.job(period=period, timezone=zone, start=f"{since}T12:00")
    job = setup.loaded()
    end = job.calendar.containing(job.earliest + timedelta(days=3 if "hour" in period else 400)).end
    windows = job.calendar.pieces(job.earliest, end)
    keys = [partition_key(job, window.start) for window in windows]
    assert partitions_of(job).get_partition_keys(current_time=end) == keys


def test_a_range_of_partitions_gives_one_result_each_and_shows_no_data(execute, setup):
    setup.job(allow_empty=True)
    tags = {
        "dagster/asset_partition_range_start": "2024-05-01T00:00+0200",
        "dagster/asset_partition_range_end": "2024-05-03T00:00+0200",
    }
    result = execute("export_meters", tags=tags)
    done = [event.partition[:10] for event in result.get_asset_materialization_events()]
    assert not result.success and done == ["2024-05-01", "2024-05-03"]
    assert [check.passed for check in result.get_asset_check_evaluations()] == [True, False, False]
    assert "oops" not in str(result.all_events)


def test_the_check_alone_exports_nothing(execute, setup):
    setup.export()
    job = wire(setup.project.project_folder, setup.loaded()).definitions.resolve_job_def(
        "export_meters"
    )
    check = dg.AssetCheckKey(dg.AssetKey(["exports", "meters"]), "complete")
    alone = job.get_subset(asset_selection=set(), asset_check_selection={check})
    result = alone.execute_in_process(partition_key="2024-05-01T00:00+0200")
    assert [check.passed for check in result.get_asset_check_evaluations()] == [True]
    assert len(setup.spooled()) == 1


def test_an_unaligned_key_is_refused(execute, setup):
    result = execute("export_meters", tags={"dagster/partition": "2024-05-01T02:07+0200"})
    assert not result.success and setup.spooled() == []
    assert "No daily window starts at" in str(result.all_events)


@pytest.mark.parametrize(
    ("period", "name"), [("daily", "export_meters__adhoc"), ("adhoc", "export_meters")]
)
def test_any_range_runs_unless_the_job_is_inactive(execute, setup, period, name):
    config = any_range("2024-04-30T17:03", "2024-05-01T08:00")
    setup.job(period=period, active=False)
    assert "is inactive" in str(execute(name, run_config=config).all_events)
    setup.job(active=True)
    assert execute(name, run_config=config).success
    assert len(setup.spooled()) == 1


def test_windows_in_a_row_are_launched_together(execute, setup, ledger):
    days = [Window(at(f"2024-05-0{day}"), at(f"2024-05-0{day + 1}")) for day in (1, 2, 4)]
    job = setup.loaded()
    runs = request_runs(job, ledger, [*days, Window(at("2024-05-06"), at("2024-05-08"))], utc_now())
    launches = wire(job.project_folder, job).launches(runs, None)
    found = {(launch.request.job_name, *(run.id for run in launch.runs)) for launch in launches}
    assert found == {("export_meters", 1, 2), ("export_meters", 3), ("export_meters__adhoc", 4)}
