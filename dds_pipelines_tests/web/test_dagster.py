"""Dagster's real web server behind our login. This is also the contract test of its private API."""

import itertools
from pathlib import Path

import dagster as dg
import pytest
from dagster._core.remote_origin import InProcessCodeLocationOrigin
from dagster._core.types.loadable_target_origin import LoadableTargetOrigin
from dagster._core.workspace.context import WorkspaceProcessContext
from dagster._core.workspace.load_target import InProcessWorkspaceLoadTarget
from dagster_graphql.schema import create_schema
from starlette.websockets import WebSocketDisconnect

from dds_pipelines.orchestration import gate as guard
from dds_pipelines.orchestration.webserver import GuardedWebserver, guarded_app
from dds_pipelines.runs.dagster_names import LOCATION, USER_TAG
from dds_pipelines.runs.launches import pauses
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.web.access import gate
from dds_pipelines_tests.conftest import SampleProject
from dds_pipelines_tests.web.conftest import Web
from dds_pipelines_tests.web.plant import (
    ADMIN,
    AUTHOR,
    JOB,
    ROOT,
    STRANGER,
    write_exports,
    write_gateway,
    write_importer,
)

REPOSITORY = {"repositoryName": "__repository__", "repositoryLocationName": LOCATION}
MINE, THEIRS = {"path": ["exports", "daily"]}, {"path": ["exports", "secret"]}
KEY = "2024-05-01T00:00+0000"
PARTITION = {"key": "dagster/partition", "value": KEY}
RANGE = {"ops": {"export_daily__range": {"config": {"start": "2024-05-01", "end": "2024-05-02"}}}}
SCHEDULE = REPOSITORY | {"scheduleName": "export_daily__schedule"}
MUTATIONS = create_schema().graphql_schema.mutation_type.fields
DEFINITIONS = """
    from pathlib import Path
    from dds_pipelines.config.project_folder import ProjectFolder
    from dds_pipelines.defs.build import own_definitions
    defs = own_definitions(ProjectFolder(Path(__file__).parent))
"""
# A location of the users' own, whose names happen to be those of the author's export.
OTHER = """
    import dagster as dg

    class Warehouse(dg.ConfigurableResource):
        schema_name: str = "reports"

    @dg.asset
    def report(warehouse: Warehouse): ...

    job = dg.define_asset_job("export_daily", [report])
    schedule = dg.ScheduleDefinition("export_daily__schedule", job=job, cron_schedule="0 0 * * *")
    defs = dg.Definitions([report], [schedule], jobs=[job], resources={"warehouse": Warehouse()})
"""
SETTINGS = {
    "run_coordinator": {"module": "dagster.core.run_coordinator", "class": "QueuedRunCoordinator"},
    "telemetry": {"enabled": False},
}


class Dagster(Web):
    """With no daemon, so that what is launched stays in the queue."""

    def __init__(self, project, workspace):
        super().__init__(project)
        self.project, self.workspace, self.instance = project, workspace, workspace.instance
        self.app = guarded_app(self.site, workspace)
        self.stranger, self.author = self.user(STRANGER), self.user(AUTHOR)
        self.admin, self.root = self.user(ADMIN, "admin"), self.script(ROOT, "system-admin")

    def queued_run(self, job="export_daily", **selection):
        launch = launch_of(job, **selection)
        return mutate(
            self.admin,
            "launchRun",
            "... on LaunchRunSuccess { run { id } }",
            executionParams=launch,
        )["run"]["id"]

    def backfill(self, asset=MINE):
        wanted = {"assetSelection": [asset], "partitionNames": [KEY]}
        fields = "... on LaunchBackfillSuccess { backfillId }"
        return mutate(self.admin, "launchPartitionBackfill", fields, backfillParams=wanted)[
            "backfillId"
        ]

    def schedule_id(self, name):
        query = """query($s: ScheduleSelector!) {
            scheduleOrError(scheduleSelector: $s) { ... on Schedule { scheduleState { id } } } }"""
        found = ask(self.admin, query, s=SCHEDULE | {"scheduleName": name})
        return found["data"]["scheduleOrError"]["scheduleState"]["id"]

    @property
    def state(self):
        instance = self.instance
        runs = [(run.run_id, run.status) for run in instance.get_runs()]
        backfills = [(one.backfill_id, one.status) for one in instance.get_backfills()]
        return runs, backfills, instance.all_instigator_state()


@pytest.fixture(scope="module")
def dagster(server, tmp_path_factory):
    project = SampleProject(tmp_path_factory.mktemp("project"), server.new_database("migrated"))
    write_exports(project)
    write_importer(project)
    write_gateway(project)
    code = LoadableTargetOrigin(
        python_file=str(project.write("code.py", DEFINITIONS)), attribute="defs"
    )
    other = LoadableTargetOrigin(
        python_file=str(project.write("other.py", OTHER)), attribute="defs"
    )
    target = InProcessWorkspaceLoadTarget(
        [
            InProcessCodeLocationOrigin(code, location_name=LOCATION),
            InProcessCodeLocationOrigin(other, location_name="other"),
        ]
    )
    with (
        dg.instance_for_test(overrides=SETTINGS) as instance,
        WorkspaceProcessContext(instance, target) as workspace,
    ):
        assert workspace.create_request_context().code_location_errors() == []
        web = Dagster(project, workspace)
        yield web
        web.close()


def ask(client, query, **variables):
    return client.post("/graphql", json={"query": query, "variables": variables}).json()


def mutate(client, name, fields="", **arguments):
    """The result's fields, or {"__typename": "UnauthorizedError"} for a refusal of any form."""
    field = MUTATIONS[name]
    declared = ", ".join(f"${key}: {field.args[key].type}" for key in arguments)
    passed = ", ".join(f"{key}: ${key}" for key in arguments)
    selection = "" if str(field.type) == "Boolean!" else f"{{ __typename {fields} }}"
    query = f"mutation({declared}) {{ it: {name}({passed}) {selection} }}".replace("()", "")
    answer = ask(client, query, **arguments)
    if answer["data"] is None:
        assert any(w in answer["errors"][0]["message"] for w in ("Only", "switched off")), answer
        return {"__typename": "UnauthorizedError"}
    return answer["data"]["it"] if selection else {"__typename": "Boolean"}


def is_refused(client, name, **arguments):
    return mutate(client, name, **arguments)["__typename"] == "UnauthorizedError"


def launch_of(job, config=None, tags=(PARTITION,), lineage=None, **selection):
    metadata = {"tags": list(tags)} | dict.fromkeys(("rootRunId", "parentRunId"), lineage)
    selector = REPOSITORY | {"jobName": job} | selection
    return {"selector": selector, "runConfigData": config or {}, "executionMetadata": metadata}


def arguments_for_authors(dagster, name):
    """Arguments that aim the mutation at the author's own job."""
    if name in ("launchRun", "launchPipelineExecution"):
        return {"executionParams": launch_of("__ASSET_JOB", assetSelection=[MINE])}
    if name == "launchMultipleRuns":
        return {"executionParamsList": [launch_of("export_daily__adhoc", RANGE, ())]}
    if name == "launchRunReexecution":
        return {"executionParams": launch_of("export_daily", lineage=dagster.queued_run())}
    if name == "launchPipelineReexecution":
        return {"reexecutionParams": {"parentRunId": dagster.queued_run(), "strategy": "ALL_STEPS"}}
    if name == "terminateRuns":
        return {"runIds": [dagster.queued_run("__ASSET_JOB", assetSelection=[MINE])]}
    if name.startswith("terminate"):
        return {"runId": dagster.queued_run()}
    if name == "launchPartitionBackfill":
        sets = {"partitionSetName": "export_daily_partition_set", "repositorySelector": REPOSITORY}
        return {"backfillParams": {"selector": sets, "partitionNames": [KEY]}}
    if name == "reexecutePartitionBackfill":
        ended = dagster.instance.get_backfill(dagster.backfill())
        dagster.instance.update_backfill(ended.with_status(type(ended.status).CANCELED))
        return {"reexecutionParams": {"parentRunId": ended.backfill_id, "strategy": "ALL_STEPS"}}
    if name.endswith("Backfill"):
        return {"backfillId": dagster.backfill()}
    if name == "stopRunningSchedule":
        return {"id": dagster.schedule_id("export_daily__schedule")}
    return {"scheduleSelector": SCHEDULE}


def any_value(kind):
    """A value of this GraphQL type that names nothing."""
    if str(kind).startswith("["):
        return []
    kind = getattr(kind, "of_type", kind)
    if hasattr(kind, "fields"):
        return required_values(kind.fields)
    return (
        next(iter(kind.values))
        if hasattr(kind, "values")
        else {"Int": 1, "Boolean": False}.get(kind.name, "x")
    )


def required_values(fields):
    return {key: any_value(f.type) for key, f in fields.items() if str(f.type).endswith("!")}


@pytest.mark.parametrize("name", guard.FOR_AUTHORS)
def test_a_job_is_handled_by_its_author_and_admins_only(dagster, name):
    arguments = arguments_for_authors(dagster, name)
    before = dagster.state
    assert is_refused(dagster.stranger, name, **arguments)
    assert dagster.state == before
    actor, action, subject = dagster.audit()[-1]
    assert (actor, action) == (STRANGER, f"Dagster: {name} refused")
    assert subject.partition(" (")[0] == "export daily"
    result = mutate(dagster.author, name, **arguments)["__typename"]
    assert result.endswith(("Success", "Result")), result
    assert dagster.audit()[-1] == (AUTHOR, f"Dagster: {name}", subject)
    assert not any(
        is_refused(client, name, **arguments) for client in (dagster.admin, dagster.root)
    )


@pytest.mark.parametrize(
    "name", sorted(MUTATIONS.keys() - guard.FOR_AUTHORS.keys() - guard.FOR_EVERYONE)
)
def test_any_other_mutation_is_for_admins_or_for_nobody(dagster, name):
    arguments = required_values(MUTATIONS[name].args)
    assert is_refused(dagster.stranger, name, **arguments)
    assert is_refused(dagster.author, name, **arguments)
    if name not in guard.FOR_ADMINS:
        assert is_refused(dagster.root, name, **arguments)


def test_admins_pass_the_guard_of_their_mutations(dagster):
    wipe = {"assetPartitionRanges": [{"assetKey": MINE}]}
    assert is_refused(dagster.author, "wipeAssets", **wipe)
    assert mutate(dagster.admin, "wipeAssets", **wipe)["__typename"] == "AssetWipeSuccess"
    run = dagster.queued_run()
    assert is_refused(dagster.author, "deleteRun", runId=run)
    assert not is_refused(dagster.root, "deleteRun", runId=run)
    assert not dagster.instance.has_run(run)


def test_the_lists_name_only_what_dagster_has():
    assert {*guard.FOR_AUTHORS, *guard.FOR_ADMINS, *guard.FOR_EVERYONE} <= MUTATIONS.keys()


def test_one_own_job_opens_no_way_to_another(dagster):
    own, other = launch_of("export_daily"), dagster.queued_run("export_secret")
    check = {"assetKey": THEIRS, "name": "complete"}
    both = {"assetSelection": [MINE], "partitionsByAssets": [{"assetKey": THEIRS}]}
    origin = dagster.schedule_id("export_daily__schedule").split("::")[0]
    selector = dagster.schedule_id("export_secret__schedule").split("::")[1]
    launches = [
        launch_of("__ASSET_JOB"),
        launch_of("__ASSET_JOB", assetSelection=[]),
        launch_of("__ASSET_JOB", assetSelection=[MINE, THEIRS]),
        launch_of("__ASSET_JOB", assetSelection=[MINE], assetCheckSelection=[check]),
        launch_of("export_daily", pipelineName="export_secret"),
        launch_of("export_daily", lineage=other),
        launch_of("importer_shops"),
        launch_of("gateway_books"),
    ]
    attempts = [
        *(("launchRun", {"executionParams": launch}) for launch in launches),
        ("launchMultipleRuns", {"executionParamsList": [own, launch_of("export_secret")]}),
        ("terminateRuns", {"runIds": [dagster.queued_run(), other]}),
        ("launchPartitionBackfill", {"backfillParams": both}),
        ("launchPartitionBackfill", {"backfillParams": {"allPartitions": True}}),
        ("cancelPartitionBackfill", {"backfillId": dagster.backfill(THEIRS)}),
        ("stopRunningSchedule", {"id": f"{origin}::{selector}"}),
        ("stopRunningSchedule", {"scheduleOriginId": origin, "scheduleSelectorId": selector}),
    ]
    before = dagster.state
    assert [a for a in attempts if not is_refused(dagster.author, a[0], **a[1])] == []
    assert dagster.state == before


def test_other_code_locations_are_left_to_admins(dagster):
    other = {"repositoryLocationName": "other"}
    config = {"resources": {"warehouse": {"config": {"schema_name": "drafts"}}}}
    launch = launch_of("export_daily", config, tags=(), **other)
    fields = "... on LaunchRunSuccess { run { id } }"
    run = mutate(dagster.admin, "launchRun", fields, executionParams=launch)["run"]["id"]
    before, author = dagster.state, dagster.author
    assert is_refused(author, "launchRun", executionParams=launch)
    assert is_refused(author, "terminateRun", runId=run)
    assert is_refused(author, "startSchedule", scheduleSelector=SCHEDULE | other)
    subjects = [subject for *_, subject in dagster.audit()[-3:]]
    assert subjects == [
        "export_daily in other",
        "a run of export_daily",
        "export_daily__schedule in other",
    ]
    report = {"assetSelection": [{"path": ["report"]}], "allPartitions": True}
    assert is_refused(author, "launchPartitionBackfill", backfillParams=report)
    pickles = {"resources": {"io_manager": {"config": {"base_dir": "/tmp"}}}}
    launch = launch_of("export_daily", pickles, tags=(), **other)
    assert is_refused(dagster.admin, "launchRun", executionParams=launch)
    assert dagster.state == before
    fields = "... on ScheduleStateResult { scheduleState { id } }"
    started = mutate(dagster.admin, "startSchedule", fields, scheduleSelector=SCHEDULE | other)
    assert is_refused(author, "stopRunningSchedule", id=started["scheduleState"]["id"])
    mutate(dagster.admin, "stopRunningSchedule", id=started["scheduleState"]["id"])
    assert dagster.audit()[-1][2] == "export_daily__schedule in other"


def test_a_stopped_sensor_is_named_in_health_and_in_the_audit_trail(dagster):
    selector = REPOSITORY | {"sensorName": "dds_dispatch"}
    fields = "... on Sensor { sensorState { id } }"
    started = mutate(dagster.admin, "startSensor", fields, sensorSelector=selector)
    assert is_refused(dagster.author, "stopSensor", id=started["sensorState"]["id"])
    mutate(dagster.admin, "stopSensor", id=started["sensorState"]["id"])
    assert dagster.audit()[-1] == (ADMIN, "Dagster: stopSensor", "dds_dispatch")
    assert ("", "", "dds_dispatch") in pauses(Ledger(dagster.connection))
    mutate(dagster.admin, "startSensor", sensorSelector=selector)
    assert ("", "", "dds_dispatch") not in pauses(Ledger(dagster.connection))


def test_aliases_fragments_and_several_operations_change_nothing(dagster):
    query = """
        query Harmless { version }
        mutation Real($own: ExecutionParams!, $other: ExecutionParams!) {
          setNuxSeen: launchRun(executionParams: $other) { __typename }
          launchRun(executionParams: $own) { __typename }
          ... Hidden
        }
        fragment Hidden on Mutation {
          ... { third: launchRun(executionParams: $other) { __typename } } }
    """
    variables = {"own": launch_of("export_daily"), "other": launch_of("export_secret")}
    body = {"query": query, "variables": variables, "operationName": "Real"}
    results = dagster.author.post("/graphql", json=body).json()["data"]
    assert [result["__typename"] for result in results.values()] == [
        "UnauthorizedError",
        "LaunchRunSuccess",
        "UnauthorizedError",
    ]
    before = dagster.state
    assert dagster.author.post("/graphql", json=[body, body]).status_code == 400
    assert dagster.state == before


def test_a_new_author_holds_before_the_definitions_are_reloaded(dagster):
    dagster.project.write("config/exports/daily.yaml", JOB.replace(AUTHOR, STRANGER))
    launch = {"executionParams": launch_of("export_daily")}
    try:
        assert is_refused(dagster.author, "launchRun", **launch)
        assert not is_refused(dagster.stranger, "launchRun", **launch)
    finally:
        dagster.project.write("config/exports/daily.yaml", JOB)


def test_a_preview_of_any_tick_changes_nothing(dagster):
    result = "evaluationResult { skipReason error { message } runRequests { runKey } }"
    query = f"""query($r: RepositorySelector!) {{ repositoryOrError(repositorySelector: $r) {{
        ... on Repository {{ sensors {{ name }}
                             schedules {{ futureTick(tickTimestamp: 1800000000) {{ {result} }} }}
        }} }} }}"""
    found = ask(dagster.stranger, query, r=REPOSITORY)["data"]["repositoryOrError"]
    ticks = [schedule["futureTick"] for schedule in found["schedules"]]
    assert ticks and found["sensors"]
    for sensor in found["sensors"]:
        selector = REPOSITORY | {"sensorName": sensor["name"]}
        fields = f"... on DryRunInstigationTick {{ {result} }}"
        ticks.append(
            mutate(dagster.admin, "sensorDryRun", fields, selectorData=selector, cursor=None)
        )
    for tick in ticks:
        assert "A preview starts nothing" in tick["evaluationResult"]["skipReason"]
    for table in ("runs", "export_cursors", "heartbeats"):
        assert dagster.project.sql(f"TABLE dds.{table}") == []


def test_a_run_is_tagged_with_its_caller_and_with_nothing_that_steers(dagster):
    sent = {USER_TAG: ROOT, "dds/launch": "x", "dds/serial": "x", "dagster/priority": "9"}
    sent |= {"dagster-k8s/config": "{}", "note": "kept"}
    tags = [PARTITION, *({"key": key, "value": value} for key, value in sent.items())]
    mutate(dagster.author, "launchRun", executionParams=launch_of("export_daily", tags=tags))
    run = dagster.instance.get_runs(limit=1)[0]
    kept = {key: run.tags[key] for key in sent if key in run.tags}
    assert kept == {USER_TAG: AUTHOR, "note": "kept"}
    again = {"parentRunId": run.run_id, "strategy": "ALL_STEPS"}
    mutate(dagster.admin, "launchRunReexecution", reexecutionParams=again)
    assert dagster.instance.get_runs(limit=1)[0].tags[USER_TAG] == ADMIN
    assert dagster.instance.get_backfill(dagster.backfill()).tags[USER_TAG] == ADMIN


@pytest.mark.parametrize(
    "config",
    [
        {"ops": {"export_daily__range": {"config": {"start": {"env": "HOME"}, "end": "x"}}}},
        "ops: {export_daily__range: {config: {start: {env: HOME}}}}",
        RANGE | {"resources": {"io_manager": {"config": {"base_dir": "elsewhere"}}}},
        {"ops": {"export_daily__range": {"inputs": {"x": {"pickle": {"path": "a file"}}}}}},
        "ops: &itself {x: *itself}",
    ],
    ids=["variable", "variable in YAML", "folder", "pickle", "endless"],
)
def test_run_config_reaches_no_variable_and_no_file(dagster, config):
    launch = launch_of("export_daily__adhoc", config, ())
    assert is_refused(dagster.root, "launchRun", executionParams=launch)
    query = """query($job: PipelineSelector!, $config: RunConfigData) {
        executionPlanOrError(pipeline: $job, runConfigData: $config, mode: "default") {
          __typename } }"""
    job = REPOSITORY | {"pipelineName": "export_daily__adhoc"}
    assert (
        "un config" in ask(dagster.stranger, query, job=job, config=config)["errors"][0]["message"]
    )


def test_the_buttons_follow_the_same_rules(dagster):
    query = """query($key: AssetKeyInput!, $job: PipelineSelector!, $schedule: ScheduleSelector!) {
        assetNodeOrError(assetKey: $key) {
          ... on AssetNode { hasMaterializePermission hasWipePermission } }
        pipelineOrError(params: $job) {
          ... on Pipeline { hasLaunchExecutionPermission hasLaunchReexecutionPermission } }
        scheduleOrError(scheduleSelector: $schedule) {
          ... on Schedule { scheduleState { hasStartPermission hasStopPermission } } }
    }"""

    def enabled(client):
        job = REPOSITORY | {"pipelineName": "export_daily"}
        return str(ask(client, query, key=MINE, job=job, schedule=SCHEDULE)["data"]).count("True")

    assert list(map(enabled, (dagster.stranger, dagster.author, dagster.admin))) == [0, 5, 6]


def test_no_mutation_by_get_or_from_another_site(dagster):
    query = "mutation { setAutoMaterializePaused(paused: true) }"
    entries = len(dagster.audit())
    assert dagster.admin.get("/graphql", params={"query": query}).status_code == 405
    elsewhere = {"Origin": "http://testserver:8080"}
    assert (
        dagster.admin.post("/graphql", params={"query": query}, headers=elsewhere).status_code
        == 403
    )
    assert len(dagster.audit()) == entries


def test_each_of_dagsters_routes_needs_a_login_and_its_reports_an_admin(dagster):
    routes = GuardedWebserver(dagster.workspace, dagster.site).build_routes()
    assert len(routes) > 10
    for route, method in itertools.product(routes, ("GET", "POST")):
        url = route.path.partition("{")[0] + ("exports/daily" if "{" in route.path else "")
        answer = dagster.anonymous().request(method, url)
        assert answer.status_code == 401 or answer.headers["location"].startswith("/dds/login")
        if (
            method in (getattr(route, "methods", None) or ())
            and url != "/graphql"
            and method == "POST"
        ):
            assert dagster.author.post(url).status_code == 403
            assert dagster.root.post(url).status_code in (200, 400)
    assert dagster.audit()[-1] == (
        ROOT,
        "Dagster: report",
        "/report_asset_observation/exports/daily",
    )


def test_dagsters_ui_links_back_and_serves_no_files(dagster):
    for url in ("/", "/runs", f"/notebook?path={Path(__file__)}.ipynb", "/logs/a/out"):
        assert 'href="/dds/"' in dagster.stranger.get(url).text


def exchange(socket, query):
    socket.send_json({"type": "start", "id": query, "payload": {"query": query}})
    return socket.receive_json()


def test_the_websocket_needs_a_login_and_our_origin(dagster):
    for client, origin in (
        (dagster.anonymous(), "testserver"),
        (dagster.admin, "other.example.org"),
    ):
        with (
            pytest.raises(WebSocketDisconnect),
            client.websocket_connect("/graphql", headers={"Origin": f"http://{origin}"}),
        ):
            pass


def test_the_websocket_carries_out_no_mutation_and_ends_with_the_session(dagster, monkeypatch):
    monkeypatch.setattr(gate, "RECHECK_SECONDS", 0)
    run, browser = dagster.queued_run(), dagster.user("leaver@example.org")
    logs = f'subscription {{ pipelineRunLogs(runId: "{run}") {{ __typename }} }}'
    before = dagster.state
    with browser.websocket_connect("/graphql", headers={"Origin": "http://testserver"}) as socket:
        assert (
            exchange(socket, f'mutation {{ deleteRun(runId: "{run}") {{ __typename }} }}')["type"]
            == "error"
        )
        assert exchange(socket, logs)["type"] == "data"
        browser.post("/dds/logout")
        with pytest.raises(WebSocketDisconnect):
            exchange(socket, logs + " ")
    assert dagster.state == before
