"""Decides on each GraphQL mutation. One that is not listed here is refused to everyone.

The check sits on the resolvers, behind the parser. Aliases, fragments, variables and several
mutations in one request have all been resolved by then, over HTTP and the websocket alike.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from dagster._core.workspace.permissions import Permissions
from dagster_graphql.schema.errors import GrapheneUnauthorizedError
from dagster_graphql.schema.runs import parse_run_config_input
from graphql import GraphQLError, GraphQLField, GraphQLSchema, get_named_type

from dds_pipelines.orchestration import gate_targets as targets
from dds_pipelines.orchestration.gate_caller import UNKNOWN, Caller
from dds_pipelines.orchestration.patches import require_among
from dds_pipelines.runs.dagster_names import USER_TAG
from dds_pipelines.web.access.model import Refused

Resolver: TypeAlias = Callable[..., Any]

FOR_AUTHORS: Mapping[str, targets.Targets] = {
    "launchRun": targets.launch,
    "launchPipelineExecution": targets.launch,
    "launchMultipleRuns": targets.launch,
    "launchRunReexecution": targets.launch,
    "launchPipelineReexecution": targets.launch,
    "terminateRun": targets.runs,
    "terminateRuns": targets.runs,
    "terminatePipelineExecution": targets.runs,
    "launchPartitionBackfill": targets.new_backfill,
    "cancelPartitionBackfill": targets.backfill,
    "resumePartitionBackfill": targets.backfill,
    "reexecutePartitionBackfill": targets.backfill,
    "startSchedule": targets.instigator,
    "stopRunningSchedule": targets.instigator,
    "resetSchedule": targets.instigator,
}
FOR_ADMINS = frozenset(
    """startSensor stopSensor resetSensor setSensorCursor sensorDryRun scheduleDryRun deleteRun
    deletePipelineRun reloadRepositoryLocation reloadWorkspace wipeAssets reportRunlessAssetEvents
    reportAssetCheckEvaluations addDynamicPartition deleteDynamicPartitions setConcurrencyLimit
    deleteConcurrencyLimit freeConcurrencySlots freeConcurrencySlotsForRun
    setAutoMaterializePaused""".split()  # noqa: SIM905
)
# What the audit trail names for some of those.
_SUBJECTS: Mapping[str, targets.Targets] = {
    **dict.fromkeys(("startSensor", "stopSensor", "resetSensor"), targets.instigator),
    "setSensorCursor": targets.instigator,
    **dict.fromkeys(("deleteRun", "deletePipelineRun"), targets.runs),
    **FOR_AUTHORS,
}
# The UI sends these by itself. One hides a welcome dialog, and telemetry is off.
FOR_EVERYONE = frozenset({"setNuxSeen", "logTelemetry"})

# Other tags with a prefix steer the queue, the launcher or the ledger. A job's own come back
# from its definition.
_KEPT_TAGS = re.compile(
    r"[^/]+|dagster/(partition(/.+|_set)?|asset_partition_range_(start|end)|from_ui|is_asset_job"
    r"|(solid|step)_selection|is_resume_retry)"
)
# Where each button finds the job that it belongs to. Dagster would go by `owners` for these.
_BUTTONS: Mapping[str, Callable[[Any], Any]] = {
    "hasLaunchExecutionPermission": lambda job: job._remote_job.handle.to_selector(),
    "hasLaunchReexecutionPermission": lambda job: job._remote_job.handle.to_selector(),
    "hasMaterializePermission": lambda asset: asset._remote_node.key,
    "hasStartPermission": lambda state: state._instigator_state.origin.get_selector(),
    "hasStopPermission": lambda state: state._instigator_state.origin.get_selector(),
}
_CONFIG_QUERIES = ("isPipelineConfigValid", "executionPlanOrError", "isRunConfigValid")
_GUARDED = {*FOR_AUTHORS, *FOR_ADMINS, *_BUTTONS, *_CONFIG_QUERIES, "permissions"}


def guard_schema(schema: GraphQLSchema) -> None:
    """Put our checks in front of the resolvers of Dagster's GraphQL schema."""
    guarded = set()
    for kind in schema.type_map.values():
        for name, field in getattr(kind, "fields", {}).items():
            if not isinstance(field, GraphQLField) or field.resolve is None:
                continue
            if kind is schema.mutation_type:
                field.resolve = _mutation(name, field, field.resolve)
            elif name in _BUTTONS:
                field.resolve = _button(_BUTTONS[name])
            elif name == "permissions" and kind.name.startswith("WorkspaceLocation"):
                field.resolve = _location_rights(field.resolve)
            elif "runConfigData" in field.args:
                field.resolve = _config_query(field, field.resolve)
            else:
                continue
            guarded.add(name)
    require_among(guarded, _GUARDED, "its GraphQL schema")


def _mutation(name: str, field: GraphQLField, resolve: Resolver) -> Resolver:
    results = getattr(get_named_type(field.type), "types", ())
    can_say_no = any(result.name == "UnauthorizedError" for result in results)

    def guarded(root: Any, info: Any, **given: Any) -> Any:
        if name in FOR_EVERYONE:
            return resolve(root, info, **given)
        caller: Caller = info.context.caller
        arguments = _as_in_schema(field, given)
        touched = set(_SUBJECTS[name](caller, arguments)) if name in _SUBJECTS else set()
        subject = ", ".join(sorted(set(map(caller.title_of, touched - {UNKNOWN}))))
        try:
            _require_right(caller, name, touched if name in FOR_AUTHORS else set())
            _make_launches_safe(caller, arguments)
        except Refused as refusal:
            caller.audit(f"{name} refused", subject, str(refusal))
            if can_say_no:
                return GrapheneUnauthorizedError(message=str(refusal))  # type: ignore[no-untyped-call]
            return GraphQLError(str(refusal))
        caller.audit(name, subject, json.dumps(arguments, default=str, ensure_ascii=False))
        answer = resolve(root, info, **given)
        if _SUBJECTS.get(name) is targets.instigator:
            caller.note_pauses()
        return answer

    return guarded


def _as_in_schema(field: GraphQLField, given: Mapping[str, Any]) -> dict[str, Any]:
    """Some resolvers get their arguments in snake case."""
    names = {argument.out_name or name: name for name, argument in field.args.items()}
    return {names[key]: value for key, value in given.items()}


def _require_right(caller: Caller, name: str, touched: set[str]) -> None:
    if name not in FOR_AUTHORS and name not in FOR_ADMINS:
        raise Refused(f"{name} is switched off on this platform.")
    for target in touched or {UNKNOWN}:
        caller.account.require_control(caller.author_of(target))


def _make_launches_safe(caller: Caller, arguments: targets.Arguments) -> None:
    for launch in targets.launches_in(arguments):
        _check_run_config(launch.get("runConfigData"), targets.is_ours(launch["selector"]))
        launch["executionMetadata"] = dict(launch.get("executionMetadata") or {})
        _retag(caller, launch["executionMetadata"], "tags")
    if backfill := arguments.get("backfillParams"):
        _check_run_config(backfill.get("runConfigData"))
        _retag(caller, backfill, "tags")
    if again := arguments.get("reexecutionParams"):
        _retag(caller, again, "extraTags")


def _retag(caller: Caller, holder: Any, field: str) -> None:
    tags = {t["key"]: t["value"] for t in holder.get(field) or () if _KEPT_TAGS.fullmatch(t["key"])}
    # Dagster shows `user` as the one who launched the run.
    tags |= dict.fromkeys((USER_TAG, "user"), caller.account.email)
    holder[field] = [{"key": key, "value": value} for key, value in tags.items()]


def _check_run_config(given: Any, is_ours: bool = True) -> None:
    """Dagster's config can read variables, load pickles and name folders. Ours needs none of it.

    A job of another location may also set its resources, but not the one that loads pickles.
    """
    for path in _settings(parse_run_config_input(given or {}, raise_on_error=False)):
        is_of_step = path[:1] == ("ops",) and path[2:3] == ("config",)
        if "env" in path[1:]:
            raise Refused("Run config cannot read environment variables.")
        if not is_ours and path[:1] == ("resources",) and path[1:2] != ("io_manager",):
            continue
        if path and not is_of_step and path[0] not in ("execution", "loggers"):
            raise Refused(f"Run config cannot set {'.'.join(path)}, only ops.NAME.config.")


def _settings(config: Any) -> Iterator[tuple[str, ...]]:
    """The path of each value that is set."""
    waiting: list[tuple[tuple[str, ...], Any]] = [((), config)]
    for _ in range(100_000):
        if not waiting:
            return
        path, node = waiting.pop()
        if len(path) > 20:
            break
        if isinstance(node, Mapping | list):
            children = node.items() if isinstance(node, Mapping) else enumerate(node)
            waiting += [((*path, str(key)), child) for key, child in children]
        elif node is not None:
            yield path
    raise Refused("The run config is too large.")


def _config_query(field: GraphQLField, resolve: Resolver) -> Resolver:
    """A query that checks config would quote a variable's value in its error."""

    def guarded(root: Any, info: Any, **arguments: Any) -> Any:
        try:
            given = _as_in_schema(field, arguments)
            # The Launchpad's check of a draft does not say whose job it is.
            is_ours = "pipeline" in given and targets.is_ours(given["pipeline"])
            _check_run_config(given.get("runConfigData"), is_ours)
        except Refused as refusal:
            return GraphQLError(str(refusal))
        return resolve(root, info, **arguments)

    return guarded


def _location_rights(resolve: Resolver) -> Resolver:
    """The Launchpad leaves at once without this right, before it has the job's own answer.

    Only the UI reads this field. Launches are decided as they arrive.
    """

    def for_the_ui(location: Any, info: Any) -> Any:
        rights = resolve(location, info)
        for right in rights:
            if right.permission == Permissions.LAUNCH_PIPELINE_EXECUTION:
                right.value, right.disabledReason = True, None
        return rights

    return for_the_ui


def _button(selector_of: Callable[[Any], Any]) -> Resolver:
    def is_enabled(thing: Any, info: Any) -> bool:
        caller: Caller = info.context.caller
        return caller.account.is_admin or caller.controls(caller.name_of(selector_of(thing)))

    return is_enabled
