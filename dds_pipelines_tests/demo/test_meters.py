import pytest

from dds_pipelines.project import load_project


@pytest.mark.services
def test_the_exports_offer_only_time_that_has_readings(project, dds):
    assert dds("init", project.root, "--demo").code == 0
    loaded = load_project(project.project_folder)
    starts = [job.earliest for job in loaded.jobs if job.flow == "export" and job.is_periodic]
    [(first,)] = project.sql("SELECT min(ts) FROM demo_meters.readings")
    assert loaded.problems == [] and len(starts) == 5 and min(starts) >= first
