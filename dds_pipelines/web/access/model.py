"""Accounts, and the rules that every route asks."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from dds_pipelines.core.confidentiality import Confidentiality
from dds_pipelines.core.errors import PermanentError
from dds_pipelines.runs.clearance import Audience


class Refused(PermanentError):
    """The account is known, and may not do this."""


class Role(StrEnum):
    """What kind of user an account is, from the least to the most powerful."""

    USER = "user"
    ADMIN = "admin"
    SYSTEM_ADMIN = "system-admin"

    @property
    def rank(self) -> int:
        return list(Role).index(self)


_USUAL_CLEARANCE = {
    Role.USER: Confidentiality("internal"),
    Role.ADMIN: Confidentiality("confidential"),
    Role.SYSTEM_ADMIN: Confidentiality("strictly_confidential"),
}


@dataclass(frozen=True)
class Rights:
    """What an account may do and see."""

    role: Role
    clearance: Confidentiality
    may_download: bool

    @classmethod
    def of(
        cls, role: Role, clearance: Confidentiality | None = None, may_download: bool = True
    ) -> "Rights":
        return cls(role, _USUAL_CLEARANCE[role] if clearance is None else clearance, may_download)

    @classmethod
    def none(cls) -> "Rights":
        return cls(Role.USER, Confidentiality("public"), False)

    def cover(self, other: "Rights") -> bool:
        """Whether these rights include the others. Nobody may grant more than they hold."""
        return (
            self.role.rank >= other.role.rank
            and self.clearance >= other.clearance
            and self.may_download >= other.may_download
        )

    def __str__(self) -> str:
        download = "download" if self.may_download else "no download"
        return f"{self.role}, {self.clearance.value}, {download}"


@dataclass(frozen=True)
class Account:
    """A user of the platform, with the checks of what they may do."""

    email: str
    rights: Rights
    single_sign_on: bool = False
    last_login_at: datetime | None = None

    @property
    def is_admin(self) -> bool:
        return self.rights.role is not Role.USER

    @property
    def is_system_admin(self) -> bool:
        return self.rights.role is Role.SYSTEM_ADMIN

    def controls(self, author: str | None) -> bool:
        """Whether it may edit, delete, switch, run and cancel what `author` wrote.

        Gateways and importers have no author.
        """
        return self.is_admin or self.email == author

    def is_cleared_for(self, level: Confidentiality) -> bool:
        return level <= self.rights.clearance

    def audience(self, *involved: str | None) -> Audience:
        """The account as a reader of texts about a job with this author and these recipients."""
        return Audience(self.rights.clearance, self.is_admin, self.email in involved)

    def require_control(self, author: str | None) -> None:
        if not self.controls(author):
            who = f"its author, {author}, and admins" if author else "admins"
            raise Refused(f"Only {who} may do this.")

    def require_clearance(self, level: Confidentiality) -> None:
        if not self.is_cleared_for(level):
            raise Refused(
                f"This data is {spoken(level)}, and you are cleared up to "
                f"{spoken(self.rights.clearance)}. An admin can change that."
            )

    def require_download_right(self) -> None:
        if not self.rights.may_download:
            raise Refused("You do not have the download right. An admin can grant it.")


def spoken(level: Confidentiality) -> str:
    """Return a confidentiality level as words, for messages."""
    return str(level.value).replace("_", " ")
