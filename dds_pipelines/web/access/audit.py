"""Who changed, started or downloaded what."""

import re
from dataclasses import dataclass
from datetime import datetime

from psycopg.rows import class_row

from dds_pipelines.core.clock import utc_now
from dds_pipelines.runs.ledger import storable
from dds_pipelines.storage.connections import Connection

_LONGEST_TEXT = 2000


@dataclass(frozen=True)
class Entry:
    """One line of the audit trail."""

    id: int
    at: datetime
    actor: str
    address: str
    action: str
    subject: str
    detail: str


def record(
    connection: Connection, actor: str, address: str, action: str, subject: str, detail: str = ""
) -> None:
    """Add an entry to the audit trail."""
    texts = [storable(text)[:_LONGEST_TEXT] for text in (actor, address, action, subject, detail)]
    connection.execute(
        "INSERT INTO dds.audit (at, actor, address, action, subject, detail) "
        "VALUES (%s, %s, %s, %s, %s, %s)",
        [utc_now(), *texts],
    )


def entries(
    connection: Connection, limit: int, text: str = "", before: int | None = None
) -> list[Entry]:
    """Return entries of the audit trail, newest first."""
    query = """
        SELECT id, at, actor, address, action, subject, detail FROM dds.audit
        WHERE id < %s
          AND concat_ws(' ', actor, action, subject, detail) ~* %s
        ORDER BY id DESC LIMIT %s"""
    cursor = connection.cursor(row_factory=class_row(Entry))
    return cursor.execute(query, [before or 2**63 - 1, _pattern(text), limit]).fetchall()


def _pattern(text: str) -> str:
    """A search for the text. An address is found only whole, so that ann@ is not joann@."""
    literal = re.sub(r"([!-/:-@[-`{-~])", r"\\\1", text)
    if not re.fullmatch(r"\S+@\S*", text):
        return literal
    return rf"(?<![\w.+'-]){literal}" + (r"(?![\w-]|\.\w)" if re.search(r"@.*\.\w", text) else "")
