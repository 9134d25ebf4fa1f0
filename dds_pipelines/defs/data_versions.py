"""Tells later steps whether a refreshed table has changed.

Dagster wants a materialization for every refresh, or the asset would count as stale or missing.
So each carries a data version, which stays the same for as long as the data does.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any
from uuid import uuid4

import dagster as dg

from dds_pipelines.orchestration.bulk_events import Event
from dds_pipelines.orchestration.internals import DATA_VERSION, latest_data_versions


def when_data_changed() -> dg.AutomationCondition[Any]:
    """The condition for an asset that follows ours: run it when their data has changed.

    It also runs once if it has never run. `eager()` would run after every refresh, and wait for
    pairs of tenant and year that the source does not have.
    """
    condition = dg.AutomationCondition
    changed = condition.any_deps_match(condition.data_version_changed())
    never_run = condition.missing() & ~condition.execution_failed()
    has_input = condition.all_deps_match(~condition.missing())
    return (
        # A change that arrives just after a request must outlast that request.
        (changed.since(condition.newly_requested() & ~changed) | (never_run & has_input))
        & ~condition.any_deps_in_progress()
        & ~condition.in_progress()
    ).with_label("when data changed")


def data_version(has_changed: bool) -> dict[str, str]:
    """The tags of a materialization: a new version, or none until `with_versions` finds the old."""
    return {DATA_VERSION: uuid4().hex} if has_changed else {}


def with_versions(instance: dg.DagsterInstance, events: Iterable[Event]) -> list[Event]:
    """The events, with the previous data version on each materialization that changed nothing."""
    events = list(events)
    unchanged: defaultdict[dg.AssetKey, dict[int, dg.AssetMaterialization]] = defaultdict(dict)
    for place, event in enumerate(events):
        if isinstance(event, dg.AssetMaterialization) and DATA_VERSION not in (event.tags or {}):
            unchanged[event.asset_key][place] = event
    for key, found in unchanged.items():
        versions = latest_data_versions(instance, key, {e.partition for e in found.values()})
        for place, event in found.items():
            tags = {DATA_VERSION: versions.get(event.partition, "first")}
            events[place] = event._replace(tags=tags)
    return events
