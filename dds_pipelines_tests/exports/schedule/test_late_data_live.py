import pytest

from dds_pipelines_tests.exports.conftest import mails
from dds_pipelines_tests.exports.schedule.test_late_data import hours, spooled_counts
from dds_pipelines_tests.live import eventually, live_platform

pytestmark = pytest.mark.services


def test_the_running_platform_sends_late_values_as_a_revision(setup, project):
    setup.csv(hours(range(20)), interval="1h")
    setup.job(start="2099-01-01", backfill_from="2024-01-01", notify=["a@example.org"])
    setup.export()
    project.write("data/late.csv", hours(range(20, 24)))
    with live_platform(project.root):
        eventually(lambda: len(mails(project.root)) == 2, 240)
    assert spooled_counts(setup) == [(1, 1, 20), (1, 2, 24)]
