"""Reads a gzip file as a stream."""

import io
import os
import re
from pathlib import Path
from typing import IO, Any, cast

from isal import igzip, isal_zlib

from dds_pipelines.sources.archives.member import RESEND, BadArchive, Limits

_DAMAGE: tuple[Any, ...] = (OSError, EOFError, isal_zlib.error)


class GzipMember:
    """The one file in a gzip file."""

    modified_at = None

    def __init__(self, path: Path, name: str, limits: Limits) -> None:
        self.path, self.gzip_name, self.limits = path, name, limits
        self.name = re.sub(r"(?i)\.(gz|gzip)$", "", name)
        # The last four bytes give the size of the last part, modulo 4 GB.
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 4, 0))
            self.size = int.from_bytes(file.read(), "little")

    def open(self) -> IO[bytes]:
        return cast(IO[bytes], _Stream(self))


class _Stream(io.BufferedIOBase):
    def __init__(self, member: GzipMember) -> None:
        self._member, self._size = member, 0
        self._file = igzip.open(member.path)  # type: ignore[no-untyped-call]

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1, /) -> bytes:
        name = self._member.gzip_name
        try:
            data: bytes = self._file.read(size)
        except _DAMAGE as error:
            raise BadArchive(
                f"The gzip file {name} cannot be read: it is corrupt or cut off ({error}). {RESEND}"
            ) from error
        self._size += len(data)
        self._member.limits.check_size(name, self._size)
        return data

    read1 = read

    def close(self) -> None:
        self._file.close()
        super().close()
