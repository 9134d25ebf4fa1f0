"""Passwords: hashed with argon2id, and guessed at only so often."""

import hashlib
import math
import secrets
import threading
from datetime import datetime, timedelta
from functools import cache

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError

from dds_pipelines.core.errors import PermanentError, UsageError
from dds_pipelines.core.wording import counted
from dds_pipelines.storage.connections import Connection, fetch_value, lock

SHORTEST, LONGEST = 8, 1000
THROTTLE_PERIOD = timedelta(minutes=15)
# Failures allowed per period. The tight limit counts one address only, so that a stranger's
# guesses do not lock the owner out at once.
_LIMITS = {
    "email = %(email)s AND address = %(address)s": 5,
    "email = %(email)s": 30,
    "address = %(address)s": 100,
}

hasher = PasswordHasher()
# Each hash takes 64 MB.
_hashing = threading.Semaphore(2)


class Throttled(PermanentError):
    """A login is refused because too many attempts have failed lately."""

    def __init__(self, wait: timedelta) -> None:
        self.seconds = math.ceil(wait.total_seconds())
        minutes = math.ceil(self.seconds / 60)
        super().__init__(f"Too many failed attempts. Try again in {counted(minutes, 'minute')}.")


def random_password() -> str:
    """Generate a password for a new or reset account."""
    # No look-alikes, since people copy it from a terminal by eye. About 98 bits.
    letters = "abcdefghjkmnpqrstuvwxyz2345679"
    return "-".join("".join(secrets.choice(letters) for _ in range(5)) for _ in range(4))


def hash_password(password: str) -> str:
    """Check a new password's length, and return its argon2id hash."""
    if not SHORTEST <= len(password) <= LONGEST:
        raise UsageError(f"A password has {SHORTEST} to {LONGEST} characters.")
    with _hashing:
        return hasher.hash(password)


def is_password_of(
    connection: Connection, email: str, password: str, address: str, now: datetime
) -> bool:
    """Check a password, or raise Throttled. An unknown account takes just as long."""
    who = {"email": _unreadable(email), "address": address}
    _count_attempt(connection, who, now)
    query = "SELECT password_hash FROM dds.accounts WHERE email = %s AND removed_at IS NULL"
    stored = fetch_value(connection, query, [email]) or _decoy()
    try:
        with _hashing:
            hasher.verify(stored, password)
    except VerificationError:
        return False
    forget = "DELETE FROM dds.login_attempts WHERE email = %(email)s AND address = %(address)s"
    connection.execute(forget, who)
    return True


def forget_attempts(connection: Connection, email: str) -> None:
    """Delete an account's failed login attempts, which lifts a block on it."""
    connection.execute("DELETE FROM dds.login_attempts WHERE email = %s", [_unreadable(email)])


def _unreadable(email: str) -> str:
    # People do type their password into the first field.
    return hashlib.sha256(email.encode()).hexdigest()[:12]


def _count_attempt(connection: Connection, who: dict[str, str], now: datetime) -> None:
    # Counted before the check, or a burst of parallel guesses would all get through.
    with connection.transaction():
        lock(connection, "login attempts")
        connection.execute("DELETE FROM dds.login_attempts WHERE at <= %s", [now - THROTTLE_PERIOD])
        for condition, limit in _LIMITS.items():
            query = f"""SELECT at FROM dds.login_attempts WHERE {condition}
                        ORDER BY at DESC OFFSET {limit - 1} LIMIT 1"""
            if oldest := fetch_value(connection, query, who):
                raise Throttled(oldest + THROTTLE_PERIOD - now)
        insert = "INSERT INTO dds.login_attempts VALUES (%(email)s, %(address)s, %(now)s)"
        connection.execute(insert, who | {"now": now})


@cache
def _decoy() -> str:
    return hash_password(random_password())
