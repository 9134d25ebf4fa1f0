"""Sessions and API tokens. Only their hashes are stored."""

import hashlib
import secrets
from dataclasses import dataclass
from datetime import datetime, timedelta

from psycopg.rows import class_row

from dds_pipelines.core.errors import UsageError
from dds_pipelines.storage.connections import Connection, fetch_value
from dds_pipelines.web.access.accounts import Accounts
from dds_pipelines.web.access.model import Account

LONGEST_LABEL = 100


@dataclass(frozen=True)
class Token:
    """An API token, without its secret."""

    id: int
    email: str
    label: str
    created_at: datetime
    expires_at: datetime | None
    last_used_at: datetime | None


def open_session(connection: Connection, email: str, now: datetime, lifetime: timedelta) -> str:
    """Start a session, and return the secret for its cookie."""
    secret = secrets.token_urlsafe(32)
    with connection.transaction():
        connection.execute("DELETE FROM dds.sessions WHERE expires_at <= %s", [now])
        connection.execute(
            "INSERT INTO dds.sessions VALUES (%s, %s, %s)", [_digest(secret), email, now + lifetime]
        )
        connection.execute(
            "UPDATE dds.accounts SET last_login_at = %s WHERE email = %s", [now, email]
        )
    return secret


def close_session(connection: Connection, secret: str) -> None:
    """End the session that has this secret."""
    connection.execute("DELETE FROM dds.sessions WHERE digest = %s", [_digest(secret)])


def account_of_session(connection: Connection, secret: str, now: datetime) -> Account | None:
    """Return the session's account, or None if the session is unknown or has expired."""
    condition = "email = (SELECT email FROM dds.sessions WHERE digest = %s AND expires_at > %s)"
    return next(iter(Accounts(connection).select(condition, [_digest(secret), now])), None)


def issue_token(
    connection: Connection, email: str, label: str, now: datetime, days: int | None = None
) -> tuple[int, str]:
    """Create an API token, and return its number and its secret."""
    if len(label) > LONGEST_LABEL:
        raise UsageError(f"A token's label has at most {LONGEST_LABEL} characters.")
    secret = f"dds_{secrets.token_urlsafe(32)}"
    query = """INSERT INTO dds.tokens (digest, email, label, created_at, expires_at)
               VALUES (%s, %s, %s, %s, %s) RETURNING id"""
    expiry = now + timedelta(days=days) if days else None
    return fetch_value(connection, query, [_digest(secret), email, label, now, expiry]), secret


def account_of_token(connection: Connection, secret: str, now: datetime) -> Account | None:
    """Return the token's account, or None if the token is unknown or has expired."""
    query = """SELECT id, email, last_used_at FROM dds.tokens
               WHERE digest = %s AND (expires_at IS NULL OR expires_at > %s)"""
    for number, email, last_used in connection.execute(query, [_digest(secret), now]).fetchall():
        if last_used is None or now - last_used > timedelta(minutes=1):
            used = "UPDATE dds.tokens SET last_used_at = %s WHERE id = %s"
            connection.execute(used, [now, number])
        return Accounts(connection).find(email)
    return None


def tokens_of(connection: Connection, email: str) -> list[Token]:
    """Return an account's API tokens, oldest first."""
    query = """SELECT id, email, label, created_at, expires_at, last_used_at
               FROM dds.tokens WHERE email = %s ORDER BY id"""
    return connection.cursor(row_factory=class_row(Token)).execute(query, [email]).fetchall()


def revoke_token(connection: Connection, email: str, number: int) -> None:
    """Delete one of an account's API tokens."""
    query = "DELETE FROM dds.tokens WHERE email = %s AND id = %s RETURNING id"
    if not fetch_value(connection, query, [email, number]):
        raise UsageError(f"{email} has no token {number}.")


def _digest(secret: str) -> bytes:
    # The secrets are random and long, so a fast hash is enough.
    return hashlib.sha256(secret.encode()).digest()
