"""The package as users get it: in a new environment, away from this checkout."""

import subprocess
import sys

import httpx
import pytest

from dds_pipelines_tests.conftest import REPOSITORY, SampleProject
from dds_pipelines_tests.live import eventually, live_platform
from dds_pipelines_tests.server.test_up import ALL_FLOWS, SUCCEEDED


def wheel(folder):
    """By way of the source archive, so that a file missing there shows too."""
    build = [sys.executable, "-m", "build", "--outdir", folder / "dist", REPOSITORY]
    subprocess.run(build, check=True, capture_output=True, cwd=folder)
    return next(folder.glob("dist/*.whl"))


def git_url(folder):
    return f"git+file://{REPOSITORY}"


@pytest.mark.services
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("origin", [wheel, git_url])
def test_an_installed_package_runs_the_demo(tmp_path, monkeypatch, origin):
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-m", "venv", "venv"], check=True)
    constraints = ["--constraint", REPOSITORY / "constraints.txt"]
    subprocess.run(["venv/bin/pip", "install", "-qq", *constraints, origin(tmp_path)], check=True)
    subprocess.run(["venv/bin/dds", "init", "demo", "--demo"], check=True)
    demo = SampleProject(tmp_path / "demo", "")
    demo.url = demo.project_folder.cluster.url
    with live_platform(demo.root, program=[tmp_path / "venv/bin/dds"]) as platform:
        eventually(lambda: demo.sql(SUCCEEDED) == ALL_FLOWS)
        assert "sor2importer" in httpx.get(f"{platform.url}/dds/", headers=platform.headers).text
