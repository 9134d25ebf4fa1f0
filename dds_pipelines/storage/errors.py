"""Translates PostgreSQL's errors into ours, alike for every flow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psycopg

from dds_pipelines.core.errors import BadData, DdsError, Unreachable

# SQLSTATE classes whose messages are about values and may quote them: cardinality, data,
# constraints, limits such as the size of a row, and what a trigger or function raises.
_ABOUT_VALUES = ("21", "22", "23", "44", "54", "P0")


def reason_of(error: psycopg.Error) -> str:
    """What the server or the driver said, on one line and without the statement."""
    return " ".join((error.diag.message_primary or str(error)).split())[:1000].rstrip(".")


def translate(error: psycopg.Error, failure: str, remedy: str = "") -> DdsError:
    """Our error for one of psycopg's, which reads "failure: reason. remedy".

    Either kind is retried, since a missing table or right can be mended like a bad value.
    """
    kind: type[DdsError] = Unreachable
    place = ""
    if isinstance(error, psycopg.DataError) or (error.sqlstate or "").startswith(_ABOUT_VALUES):
        kind, place = BadData, (error.diag.context or "").partition("\n")[0]
    return kind(f"{failure}: {reason_of(error)}{place and f' ({place})'}. {remedy}".rstrip())


@contextmanager
def translated(failure: str, check_cancelled: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Raise our errors in place of psycopg's. A cancelled run's query fails too, so ask first."""
    try:
        yield
    except psycopg.Error as error:
        check_cancelled()
        raise translate(error, failure) from None
