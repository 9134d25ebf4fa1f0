"""How confidential the data of an author's jobs may be."""

from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.storage.connections import Connection, fetch_value


def clearance_of(connection: Connection, email: str) -> Confidentiality | None:
    """None if no such account ever existed. A removed account is cleared for public data only."""
    query = """SELECT CASE WHEN removed_at IS NULL THEN clearance ELSE 'public' END
               FROM dds.accounts WHERE email = %s"""
    level = fetch_value(connection, query, [email.strip().lower()])
    return None if level is None else Confidentiality(level)
