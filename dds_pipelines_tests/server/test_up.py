import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from dds_pipelines_tests.conftest import SampleProject
from dds_pipelines_tests.live import command, eventually, free_port, live_platform

SUCCEEDED = "SELECT DISTINCT flow FROM dds.runs WHERE state = 'success' ORDER BY 1"
ALL_FLOWS = [("export",), ("gateway",), ("importer",)]
BROKEN = """{ assetNodes(group: {groupName: "broken_config", repositoryName: "__repository__",
    repositoryLocationName: "dds_pipelines"}) { description } }"""
LOCATIONS = """{ workspaceOrError { ... on Workspace {
    locationEntries { name locationOrLoadError { __typename } } } } }"""
TICKS_OF_REPORTS = """SELECT id FROM dagster.job_ticks WHERE timestamp > %s
    AND strpos(tick_body, '"job_name": "reports"') > 0 AND status <> 'STARTED'"""
DEBIT = "SELECT sum(debit) FROM demo_erp.journal"
CORRECTION = """INSERT INTO demo_erp.journal VALUES (100, 'K1', 1, current_date, '2800', 5, 0, ''),
    (100, 'K1', 2, current_date, '2000', 0, 5, '')"""


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def new_project(root, *options):
    command(root, "init", root, *options, check=True)
    project = SampleProject(root, "")
    project.url = project.project_folder.cluster.url
    return project


def test_a_port_in_use_gets_a_clear_message(dds):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = dds("up", "--port", port)
    assert result.code == 2
    assert f"port {port} of 127.0.0.1: Address already in use" in result.err


@pytest.mark.services
def test_the_demo_runs_all_flows_by_itself_and_outlives_a_broken_file(tmp_path):
    demo = new_project(tmp_path / "demo", "--demo")
    with live_platform(demo.root) as platform:
        eventually(lambda: demo.sql(SUCCEEDED) == ALL_FLOWS)
        second = command(demo.root, "up", "--port", free_port())
        assert second.returncode == 2
        assert f"already running: {platform.url}" in second.stderr
        ours = {process.pid for process in platform.processes()}
        listening = {
            connection.laddr.ip
            for connection in psutil.net_connections()
            if connection.pid in ours and connection.status == psutil.CONN_LISTEN
        }
        assert listening == {"127.0.0.1"}

        demo.write("config/exports/typo.yaml", "period: dayly")
        [asset] = eventually(lambda: platform.graphql(BROKEN)["assetNodes"])
        assert 'Did you mean "daily"?' in asset["description"]
        status = command(demo.root, "status")
        assert status.returncode == 1 and "config/exports/typo.yaml: period" in status.stdout
        eventually(lambda: not demo.sql("SELECT FROM dds.runs WHERE state <> 'success'"))


@pytest.mark.services
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_signal_leaves_no_process_behind(tmp_path, number):
    project = new_project(tmp_path / "project")
    with live_platform(project.root) as platform:
        processes = platform.processes()
        assert platform.processes("postgres") and platform.processes("code-server")
        assert platform.stop(number) == 0
    eventually(lambda: all(map(is_gone, processes)), seconds=1)


@pytest.mark.services
def test_services_end_with_a_supervisor_that_was_killed(project):
    with live_platform(project.root) as platform:
        processes = platform.processes()
        assert not platform.processes("bin/postgres"), "it uses DDS_DATABASE_URL"
        platform.stop(signal.SIGKILL)
    eventually(lambda: all(map(is_gone, processes)), seconds=30)
    schemas = "SELECT DISTINCT schemaname FROM pg_tables WHERE tablename = 'runs' ORDER BY 1"
    assert project.sql(schemas) == [("dagster",), ("dds",)]


@pytest.mark.services
def test_plain_dagster_dev_needs_no_step(tmp_path):
    demo = new_project(tmp_path / "demo", "--demo")
    port, programs = free_port(), Path(sys.executable).parent

    def answers():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/server_info").is_success

    with subprocess.Popen(
        [programs / "dagster", "dev", "--port", str(port)],
        cwd=demo.root,
        env=os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"},
    ) as dev:
        try:
            eventually(answers)
            eventually(lambda: demo.sql(SUCCEEDED) == ALL_FLOWS, seconds=200)
        finally:
            dev.terminate()
    eventually(lambda: not demo.project_folder.cluster.is_running(), seconds=60)


@pytest.mark.services
def test_a_later_step_follows_changes_beside_locations_that_are_broken(tmp_path):
    def balance():
        is_there = demo.sql("SELECT to_regclass('reports.trial_balance')") != [(None,)]
        return is_there and demo.sql("SELECT sum(debit) FROM reports.trial_balance")

    def reports():
        return demo.sql("SELECT status FROM dagster.runs WHERE run_body LIKE '%trial_balance%'")

    def is_evaluated_since_the_last_run():
        eventually(lambda: demo.sql("SELECT bool_and(shown_in_dagster) FROM dds.runs")[0][0])
        [(since,)] = demo.sql("SELECT now() AT TIME ZONE 'UTC'")
        return eventually(lambda: demo.sql(TICKS_OF_REPORTS, [since]))

    demo = new_project(tmp_path / "demo", "--demo")
    for folder in ("exports", "importers"):
        shutil.rmtree(demo.root / "config" / folder)
    (demo.root / "config/gateways/bookkeeping.yaml").unlink()
    demo.write("broken.py", "import dagster\nraise ValueError('a typo')")
    demo.write("hanging.py", "import time\ntime.sleep(1000)")
    with (demo.root / "workspace.yaml").open("a") as file:
        file.write("  - python_file: broken.py\n  - python_file: hanging.py\n  - python: 1\n")
    assert '"python" is no kind of location' in command(demo.root, "check").stdout

    with live_platform(demo.root) as platform:
        eventually(lambda: balance() == demo.sql(DEBIT) and reports()[-1] == ("SUCCESS",))
        entries = platform.graphql(LOCATIONS)["workspaceOrError"]["locationEntries"]
        assert {e["name"]: e["locationOrLoadError"]["__typename"] for e in entries} == {
            "dds_pipelines": "RepositoryLocation",
            "demo": "RepositoryLocation",
            "broken.py": "PythonError",
            "hanging.py": "PythonError",
        }
        assert is_evaluated_since_the_last_run()
        before = len(reports())
        command(demo.root, "gateway", "run", "erp", check=True)
        assert is_evaluated_since_the_last_run() and len(reports()) == before

        demo.sql(CORRECTION)
        command(demo.root, "gateway", "run", "erp", check=True)
        eventually(lambda: balance() == demo.sql(DEBIT))
