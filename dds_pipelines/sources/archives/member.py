"""What all kinds of archive offer. Config models import this, so it loads no Arrow."""

from collections.abc import Sequence
from datetime import datetime
from typing import IO, NamedTuple, Protocol

from pydantic import Field, PositiveInt

from dds_pipelines.config.model import Spec
from dds_pipelines.core.errors import TransientError

RESEND = "Have it transferred or generated again."


class BadArchive(TransientError):
    """An archive is unreadable, damaged or past a limit. The message quotes no data."""


class Limits(Spec):
    """The size that an archive may not exceed."""

    unpacked_megabytes: PositiveInt = Field(
        20_000, description="A ZIP or gzip file that unpacks to more is refused."
    )
    members: PositiveInt = Field(1000, description="A ZIP with more entries is refused.")

    def check_size(self, name: str, unpacked_bytes: int) -> None:
        if unpacked_bytes > self.unpacked_megabytes * 10**6:
            raise BadArchive(
                f"{name} unpacks to {unpacked_bytes / 1e6:,.0f} MB or more, over the limit of "
                f"{self.unpacked_megabytes:,}. If that is right, raise `limits.unpacked_megabytes`."
            )


class Member(Protocol):
    """One file in an archive."""

    @property
    def name(self) -> str:
        """Its name as the sender wrote it, with any folders. Never use it as a path."""

    @property
    def size(self) -> int:
        """Its unpacked size in bytes. For gzip this is an estimate."""

    @property
    def modified_at(self) -> datetime | None:
        """Its time by the sender's clock, if the sender gave one."""

    def open(self) -> IO[bytes]:
        """Open a new stream of its unpacked bytes. Damage raises BadArchive."""


class Archive(NamedTuple):
    """An open archive. A bare file is an archive with itself as the one member."""

    name: str
    # Without folders and the litter of operating systems.
    members: Sequence[Member]
    is_zip: bool


def shown(member: Member) -> str:
    """The member's name, made short and printable for a message."""
    name = member.name[-200:]
    return name if name.isprintable() else ascii(name)
