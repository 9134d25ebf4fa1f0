"""Small things that the definitions need, and that Dagster's public API does not tell."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import dagster as dg
from dagster._core.definitions.utils import is_valid_owner

Context = TypeVar("Context", bound=dg.SensorEvaluationContext | dg.ScheduleEvaluationContext)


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
