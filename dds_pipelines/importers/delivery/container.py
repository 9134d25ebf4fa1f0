"""The protocol through which a delivery's files are read, whatever they are packed in.

zip.py implements it. Another kind of delivery is added in `contents.open_container`.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import IO, Protocol


class Member(Protocol):
    """One file in a delivery."""

    @property
    def name(self) -> str:
        """Its name as the sender wrote it, with any folders. Never use it as a path."""

    @property
    def size(self) -> int:
        """Its unpacked size in bytes."""

    @property
    def checksum(self) -> int:
        """A checksum of its content, by which an interrupted import knows the file again."""

    @property
    def modified_at(self) -> datetime | None:
        """Its time by the sender's clock, if the sender gave one."""

    def open(self) -> IO[bytes]:
        """Open a new stream of its unpacked bytes. Damage raises BadDelivery."""


class Container(Protocol):
    """An open delivery: its name in messages, and its files."""

    @property
    def name(self) -> str:
        """The delivery's name."""

    @property
    def members(self) -> Sequence[Member]:
        """Its files, without folders and the litter of operating systems."""


def shown(member: Member) -> str:
    """The member's name, made short and printable for a message."""
    name = member.name[-200:]
    return name if name.isprintable() else ascii(name)
