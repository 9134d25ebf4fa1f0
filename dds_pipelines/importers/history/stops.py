"""What the delivery that a guard stopped last would have closed, kept for the importer's page."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from dds_pipelines.importers.history.diff import Diff
from dds_pipelines.importers.history.table import History

MOST_KEYS = 100_000


class Stop(NamedTuple):
    """The rows of one table that a stopped delivery lacks."""

    delivery: str
    closed: int
    # At most MOST_KEYS of them are in `rows`.
    listed: int
    rows: Diff


def record_stop(
    history: History, delivery: str, valid_from: datetime, closed: int, keys: Sequence[str]
) -> None:
    """Keep the keys of the rows that the delivery would have closed."""
    statement = "INSERT INTO dds.stopped_deliveries VALUES (%s, %s, %s, %s, %s)"
    history.connection.execute(statement, [history.id, delivery, valid_from, closed, list(keys)])


def forget_stop(history: History) -> None:
    """Forget the stopped delivery, when it is set aside or the history has changed."""
    history.run("DELETE FROM dds.stopped_deliveries WHERE history_id = {id}")


def find_stop(history: History) -> Stop | None:
    """The stopped delivery, if one would have closed rows of this table."""
    stop = "FROM dds.stopped_deliveries WHERE history_id = {id}"
    for name, closed, date in history.run(f"SELECT name, closed, valid_from {stop}"):
        rows = f"""SELECT * FROM {{table}} WHERE {{key}} = ANY(ARRAY(SELECT unnest(keys) {stop}))
                   AND "ValidFrom" <= {{date}} AND "ValidTo" > {{date}}"""
        nothing = history.compose("SELECT * FROM {table} LIMIT 0")
        return Stop(
            name,
            closed,
            min(closed, MOST_KEYS),
            Diff(history, history.compose(rows, date=date), nothing),
        )
    return None
