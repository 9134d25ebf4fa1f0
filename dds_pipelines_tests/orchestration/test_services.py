import io
import threading
from types import SimpleNamespace
from unittest.mock import Mock, create_autospec

import dagster as dg
import pytest
from dagster._core.workspace.context import WorkspaceProcessContext
from dagster._core.workspace.load_target import ModuleTarget
from dagster._grpc.client import DagsterGrpcClient
from dagster._grpc.server import DagsterApiServer

from dds_pipelines.orchestration.code_server import fetch_jobs_on_demand, keep_reaping
from dds_pipelines.runs.dagster_names import LOCATION
from dds_pipelines.server.service import Command, Service
from dds_pipelines_tests.stored.small_project import FILES

FETCH_JOB = DagsterGrpcClient.external_job


def test_a_full_disk_loses_log_lines_quietly(tmp_path, capsys):
    (tmp_path / "web.log").symlink_to("/dev/full")
    service = Service("web", Command([], {}, tmp_path), tmp_path / "web.log")
    service._record(io.StringIO("first\nsecond\n"))
    assert service.last_words == "first\nsecond" and capsys.readouterr().err == ""


@pytest.mark.services
def test_a_job_is_fetched_when_needed(project, instance, monkeypatch):
    project.write("config/importers/register/layout.yaml", FILES["importers/register/layout.yaml"])
    fetch_jobs_on_demand()
    fetch = create_autospec(DagsterGrpcClient.external_job, side_effect=FETCH_JOB)
    monkeypatch.setattr(DagsterGrpcClient, "external_job", fetch)
    target = ModuleTarget("dds_pipelines.definitions", None, None, LOCATION)
    with WorkspaceProcessContext(instance, target) as workspace:
        first = workspace.create_request_context().get_code_location(LOCATION)
        assert fetch.call_count == 0
        job = first.get_repository("__repository__").get_full_job("importer_register")
        assert job.node_names == ["importer_register__deliveries"] and fetch.call_count == 1


def test_the_code_server_clears_up_again_after_a_database_error(monkeypatch):
    from_ref = Mock(side_effect=[OSError("The disk is full."), dg.DagsterInstance.ephemeral()])
    monkeypatch.setattr(dg.DagsterInstance, "from_ref", from_ref)
    server = object.__new__(DagsterApiServer)
    server._execution_lock = threading.Lock()
    server._executions = {"run": (SimpleNamespace(is_alive=lambda: False), None)}
    server._termination_events, server._termination_times = {"run": None}, {}
    server._shutdown_once_executions_finish_event = threading.Event()
    keep_reaping()
    server._check_for_orphaned_runs()
    assert server._executions
    server._check_for_orphaned_runs()
    assert not server._executions
