import pytest

from dds_pipelines.project import load_project
from dds_pipelines_tests.stored.small_project import FILES


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("daily", "exports/daily.yaml"),
        ("daily", "sources/meters.yaml"),
        ("daily", "metadata.yaml"),
        ("erp", "gateways/erp.yaml"),
        ("register", "importers/register/layout.yaml"),
        ("register", "importers/register/config.properties"),
    ],
)
def test_a_jobs_hash_is_that_of_its_files_as_they_were_loaded(project, name, file):
    def loaded():
        return next(job for job in load_project(project.project_folder).jobs if job.name == name)

    for relative, text in FILES.items():
        project.write(f"config/{relative}", text)
    before, job = loaded().config_hash, loaded()
    with (project.root / "config" / file).open("a") as edited:
        edited.write("\n# edited\n")
    assert job.config_hash == before != loaded().config_hash
