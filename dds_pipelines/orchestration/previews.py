"""Dagster previews a tick by really evaluating it, and our ticks claim, mail and delete."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import dagster as dg

Context = TypeVar("Context", bound=dg.SensorEvaluationContext | dg.ScheduleEvaluationContext)


def not_in_previews(evaluate: Callable[[Context], Any]) -> Callable[[Context], Any]:
    @wraps(evaluate)
    def guarded(context: Context) -> Any:
        # The daemon's key ends in the tick's number. A preview has none, and gets a time instead.
        if context.log_key and not context.log_key[-1].isdecimal():
            return dg.SkipReason("A preview starts nothing. The health view shows what is due.")
        return evaluate(context)

    return guarded
