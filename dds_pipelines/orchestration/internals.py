"""Small things that the definitions need, and that Dagster's public API does not tell."""

from collections.abc import Callable, Collection
from functools import wraps
from typing import Any, TypeVar

import dagster as dg
from dagster._core.definitions.data_version import DATA_VERSION_TAG
from dagster._core.definitions.utils import is_valid_owner

Context = TypeVar("Context", bound=dg.SensorEvaluationContext | dg.ScheduleEvaluationContext)
DATA_VERSION: str = DATA_VERSION_TAG


def latest_data_versions(
    instance: dg.DagsterInstance, key: dg.AssetKey, partitions: Collection[str | None]
) -> dict[str | None, str]:
    """The data version of each partition's latest materialization. None is the whole asset."""
    found: dict[Any, Any]
    if None in partitions:
        latest = instance.get_latest_materialization_event(key)
        found = {
            None: latest and latest.asset_materialization and latest.asset_materialization.tags
        }
    else:
        kind, wanted = dg.DagsterEventType.ASSET_MATERIALIZATION, list(map(str, partitions))
        storage = instance.event_log_storage
        found = dict(storage.get_latest_tags_by_partition(key, kind, [DATA_VERSION], wanted))
    return {p: tags[DATA_VERSION] for p, tags in found.items() if DATA_VERSION in (tags or ())}


def owners(author: str | None) -> list[str] | None:
    """The author as a list of owners, unless Dagster refuses the address, as admin@localhost."""
    return [author] if author and is_valid_owner(author) else None


def not_in_previews(evaluate: Callable[[Context], Any]) -> Callable[[Context], Any]:
    """Make a sensor or schedule skip when a user previews it.

    Dagster previews a tick by really evaluating it, and our ticks claim, mail and delete.
    """

    @wraps(evaluate)
    def guarded(context: Context) -> Any:
        # The daemon's key ends in the tick's number. A preview has none, and gets a time instead.
        if context.log_key and not context.log_key[-1].isdecimal():
            return dg.SkipReason("A preview starts nothing. The health view shows what is due.")
        return evaluate(context)

    return guarded
