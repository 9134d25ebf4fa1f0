"""Dagster's private parts are used in one package, which notices when one of them is gone."""

import ast
import runpy
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest
from dagster_graphql.schema import create_schema
from dagster_webserver.webserver import DagsterWebserver

import dds_pipelines
from dds_pipelines.orchestration.gate import guard_schema
from dds_pipelines.orchestration.patches import UnsupportedDagster
from dds_pipelines.orchestration.storage import use_pool
from dds_pipelines.orchestration.webserver import GuardedWebserver

SOURCE = Path(dds_pipelines.__file__).parent
CONTROLLER = "dagster._daemon.controller"
QUEUE = "dagster._daemon.run_coordinator.queued_run_coordinator_daemon"
CONTEXT = "dagster._core.workspace.context"
# One of our modules, and a name in Dagster that it replaces, overrides or calls.
TARGETS = [
    ("bulk_events", "dagster_postgres.PostgresEventLogStorage._event_to_row"),
    ("checks", "dagster_postgres.PostgresEventLogStorage.get_latest_asset_check_execution_by_key"),
    ("code_server", "dagster._grpc.server.DagsterApiServer._check_for_orphaned_runs"),
    ("picks", "dagster._core.execution.job_backfill._get_partitions_chunk"),
    ("slots", "dagster._utils.tags.TagConcurrencyLimitsCounter.is_blocked"),
    ("webserver", f"{CONTEXT}.WorkspaceRequestContext.permissions_for_owner"),
    ("webserver", "dagster_webserver.webserver.DagsterWebserver.build_graphql_schema"),
    ("daemon", f"{CONTROLLER}.SensorDaemon.core_loop"),
    ("daemon", f"{QUEUE}.QueuedRunCoordinatorDaemon._get_runs_to_dequeue"),
    ("daemon", f"{QUEUE}.TagConcurrencyLimitsCounter"),
    ("daemon", "dagster._api.snapshot_repository.sync_get_external_repositories_data_grpc"),
]
REPLACED_IN_CONTROLLER = [
    "DEFAULT_DAEMON_INTERVAL_SECONDS",
    "SensorDaemon",
    "QueuedRunCoordinatorDaemon",
]
TARGETS += [("daemon", f"{CONTROLLER}.{name}") for name in REPLACED_IN_CONTROLLER]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.services
def test_no_other_package_imports_more_of_dagster_than_its_top_level():
    users = {
        path.relative_to(SOURCE).parent.as_posix()
        for path in SOURCE.rglob("*.py")
        if any(name.startswith("dagster") and name != "dagster" for name in imported(path))
    }
    assert users == {"orchestration"}


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(("module", "target"), TARGETS)
def test_a_process_does_not_start_when_a_target_is_gone(module, target, monkeypatch):
    import_module(module := f"dds_pipelines.orchestration.{module}")
    # So that the patches that succeed are undone afterwards.
    for name in REPLACED_IN_CONTROLLER:
        monkeypatch.setattr(f"{CONTROLLER}.{name}", resolve_name(f"{CONTROLLER}:{name}"))
    path, _, name = target.rpartition(".")
    owner = resolve_name(path)
    for holder in getattr(owner, "__mro__", [owner]):
        if name in vars(holder):
            monkeypatch.delattr(holder, name)
    with pytest.raises(UnsupportedDagster, match=name):
        runpy.run_module(module)["patch_daemon"]()


def test_the_storage_does_not_start_without_the_engine_that_it_replaces(instance, monkeypatch):
    with monkeypatch.context() as changed, pytest.raises(UnsupportedDagster, match="_engine"):
        changed.delattr(instance.schedule_storage, "_engine")
        use_pool(instance)


@pytest.mark.parametrize(
    ("kind", "field"),
    [("Mutation", "launchRun"), ("Query", "executionPlanOrError")],
)
def test_the_gate_does_not_start_when_a_guarded_field_is_gone(kind, field):
    schema = create_schema().graphql_schema
    del schema.type_map[kind].fields[field]
    with pytest.raises(UnsupportedDagster, match=field):
        guard_schema(schema)


def test_the_gate_does_not_start_when_a_dropped_route_has_moved(monkeypatch):
    monkeypatch.setattr(DagsterWebserver, "build_routes", lambda server: [])
    with pytest.raises(UnsupportedDagster, match="/notebook"):
        object.__new__(GuardedWebserver).build_routes()
