import io
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import dagster as dg
from dagster._grpc.server import DagsterApiServer

from dds_pipelines.orchestration.reaping import keep_reaping
from dds_pipelines.orchestration.service import Service


def test_a_full_disk_loses_log_lines_quietly(tmp_path, capsys):
    (tmp_path / "web.log").symlink_to("/dev/full")
    service = Service("web", [], {}, tmp_path / "web.log")
    service._record(io.StringIO("first\nsecond\n"))
    assert service.last_words == "first\nsecond" and capsys.readouterr().err == ""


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
