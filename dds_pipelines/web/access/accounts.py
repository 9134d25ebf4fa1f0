"""The stored accounts."""

from datetime import datetime
from typing import Any

from pydantic import ValidationError

from dds_pipelines.config.model import MailAddress
from dds_pipelines.config.validation import adapter
from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import UsageError
from dds_pipelines.storage.connections import Connection, fetch_value, lock
from dds_pipelines.web.access.model import Account, Rights, Role
from dds_pipelines.web.access.passwords import forget_attempts, hash_password, random_password

FIRST_ADMIN = "admin@localhost"
LONGEST_ADDRESS = 254


class RightsChanged(UsageError):
    """Someone else changed an account's rights after the form for them was shown."""

    def __init__(self, email: str) -> None:
        super().__init__(
            f"Someone else has changed the rights of {email} meanwhile, so nothing was saved. "
            "Check the present rights, and repeat your change if you still want it."
        )


def mail_address(text: str) -> str:
    """Return the text as a valid mail address, or raise UsageError."""
    try:
        if len(text) <= LONGEST_ADDRESS:
            return str(adapter(MailAddress).validate_python(text))
    except ValidationError:
        pass
    raise UsageError(f'"{text[:80]}" is not a mail address. Write one like name@example.org.')


class Accounts:
    """Reads and changes the accounts in the platform's database."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def select(self, condition: str = "true", parameters: Any = None) -> list[Account]:
        query = f"""
            SELECT email, role, clearance, may_download, sso_identity IS NOT NULL, last_login_at
            FROM dds.accounts WHERE removed_at IS NULL AND {condition} ORDER BY email"""
        rows = self.connection.execute(query, parameters)
        return [
            Account(email, Rights(Role(role), Confidentiality(level), download), sso, seen)
            for email, role, level, download, sso, seen in rows
        ]

    def find(self, email: str) -> Account | None:
        return next(iter(self.select("email = %s", [email.strip().lower()])), None)

    def get(self, email: str) -> Account:
        if account := self.find(email):
            return account
        raise UsageError(f'There is no account "{email}". `dds user list` shows them all.')

    def removed(self) -> dict[str, Rights]:
        """The removed accounts, with the rights that they last had."""
        query = """SELECT email, role, clearance, may_download FROM dds.accounts
                   WHERE removed_at IS NOT NULL ORDER BY email"""
        return {
            email: Rights(Role(role), Confidentiality(level), download)
            for email, role, level, download in self.connection.execute(query)
        }

    def add(self, email: str, rights: Rights, password: str | None) -> Account:
        """Create an account, or bring a removed one back without its former ways to log in."""
        query = """
            INSERT INTO dds.accounts AS a (email, role, clearance, may_download, password_hash)
            VALUES (%s, %s, %s, %s, %s)
            ON CONFLICT (email) DO UPDATE SET role = excluded.role, removed_at = NULL,
                clearance = excluded.clearance, may_download = excluded.may_download,
                password_hash = excluded.password_hash, sso_identity = NULL
            WHERE a.removed_at IS NOT NULL RETURNING email"""
        email = mail_address(email)
        hashed = None if password is None else hash_password(password)
        if not fetch_value(self.connection, query, [email, *_columns(rights), hashed]):
            raise UsageError(f"The account {email} already exists.")
        return self.get(email)

    def add_first_admin(self) -> str | None:
        """Create the first admin and return its password, unless any account ever existed."""
        with self.connection.transaction():
            lock(self.connection, "accounts")
            if fetch_value(self.connection, "SELECT 1 FROM dds.accounts LIMIT 1"):
                return None
            password = random_password()
            self.add(FIRST_ADMIN, Rights.of(Role.SYSTEM_ADMIN), password)
            return password

    def set_rights(self, email: str, rights: Rights) -> None:
        self.connection.execute(
            "UPDATE dds.accounts SET role = %s, clearance = %s, may_download = %s WHERE email = %s",
            [*_columns(rights), email],
        )

    def change_rights(self, account: Account, rights: Rights) -> None:
        """Store new rights. Raises RightsChanged if someone else has changed them meanwhile."""
        with self.connection.transaction():
            query = "SELECT FROM dds.accounts WHERE email = %s FOR NO KEY UPDATE"
            self.connection.execute(query, [account.email])
            if self.get(account.email).rights != account.rights:
                raise RightsChanged(account.email)
            self.set_rights(account.email, rights)

    def set_password(self, account: Account, password: str) -> None:
        """Store a new password, end the account's sessions, and lift a block on its logins."""
        if account.single_sign_on:
            raise UsageError(f"{account.email} uses single sign-on, and has no password here.")
        hashed = hash_password(password)
        with self.connection.transaction():
            query = "UPDATE dds.accounts SET password_hash = %s WHERE email = %s"
            self.connection.execute(query, [hashed, account.email])
            self._delete_from(account.email, "sessions")
            forget_attempts(self.connection, account.email)

    def remove(self, email: str, now: datetime) -> None:
        with self.connection.transaction():
            self.connection.execute(
                "UPDATE dds.accounts SET removed_at = %s, password_hash = NULL WHERE email = %s",
                [now, email],
            )
            self.revoke_credentials(email)

    def revoke_credentials(self, email: str) -> None:
        self._delete_from(email, "sessions", "tokens")

    def _delete_from(self, email: str, *tables: str) -> None:
        for table in tables:
            self.connection.execute(f"DELETE FROM dds.{table} WHERE email = %s", [email])


def _columns(rights: Rights) -> tuple[str, str, bool]:
    return rights.role.value, rights.clearance.value, rights.may_download
