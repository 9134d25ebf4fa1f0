"""Reads a ZIP file as streams. Nothing is unpacked, so no member name becomes a path."""

import bz2
import copy
import io
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

from isal import igzip_lib, isal_zlib

from dds_pipelines.core.prefetch import prefetch
from dds_pipelines.sources.archives.member import RESEND, Archive, BadArchive, Limits, shown

PIECE_BYTES = 2**20
_LEAST_READ_LIMIT = 2**21
_DIRECTORY_BYTES_PER_MEMBER = 1024
# With isal, inflating and checksumming take a third of zipfile's time.
_DECOMPRESSORS: dict[int, Callable[[], Any]] = {
    zipfile.ZIP_DEFLATED: igzip_lib.IgzipDecompressor,
    zipfile.ZIP_BZIP2: bz2.BZ2Decompressor,
}
_DAMAGE: tuple[Any, ...] = (
    zipfile.BadZipFile,
    EOFError,
    OSError,
    ValueError,
    NotImplementedError,
    isal_zlib.error,
)


class ZipMember:
    """One file in a ZIP."""

    def __init__(self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo, zip_name: str) -> None:
        self.archive, self.entry, self.zip_name = archive, entry, zip_name
        self.name, self.size, self.checksum = entry.filename, entry.file_size, entry.CRC

    @property
    def modified_at(self) -> datetime | None:
        # Programs that give no time write 1980.
        with suppress(ValueError):
            if self.entry.date_time[0] > 1980:
                return datetime(*self.entry.date_time)
        return None

    def open(self) -> IO[bytes]:
        place, method = f"{self.zip_name}: {shown(self)}", self.entry.compress_type
        if self.entry.flag_bits & 1:
            raise BadArchive(f"{place} is encrypted. Have it sent without that.")
        if method not in (zipfile.ZIP_STORED, *_DECOMPRESSORS):
            raise BadArchive(
                f"{place} is packed by method {method}, which cannot be read. "
                "Have it packed with Deflate."
            )
        return cast(IO[bytes], _Stream(self))


@contextmanager
def open_zip(path: Path, name: str, limits: Limits) -> Iterator[Archive]:
    """Open a ZIP file, and refuse one that is unreadable or past the limits."""
    too_many = BadArchive(
        f"{name} has over {limits.members:,} entries. If that is right, raise `limits.members`."
    )
    with ExitStack() as stack:
        file = stack.enter_context(_BoundedReads(io.FileIO(path)))
        file.most = _LEAST_READ_LIMIT + limits.members * _DIRECTORY_BYTES_PER_MEMBER
        file.refusal = too_many
        try:
            archive = stack.enter_context(zipfile.ZipFile(file))
        except _DAMAGE as error:
            raise BadArchive(
                f"The ZIP file {name} cannot be read: it is corrupt, cut off or no ZIP file "
                f"({error}). {RESEND}"
            ) from error
        if len(archive.infolist()) > limits.members:
            raise too_many
        # No member is read beyond the size that it declares.
        limits.check_size(name, sum(member.file_size for member in archive.infolist()))
        entries = filter(_is_content, archive.infolist())
        yield Archive(name, [ZipMember(archive, entry, name) for entry in entries], is_zip=True)


def _is_content(member: zipfile.ZipInfo) -> bool:
    name = member.filename.replace("\\", "/")
    return not name.endswith(("/", ".DS_Store")) and not name.startswith("__MACOSX/")


class _BoundedReads(io.BufferedReader):
    """zipfile reads the whole list of entries at once, so this refuses a huge one unparsed."""

    most: int
    refusal: BadArchive

    def read(self, size: int | None = -1, /) -> bytes:
        if (size or 0) > self.most:
            raise self.refusal
        return super().read(size)


class _Stream(io.BufferedIOBase):
    """One member's bytes. Its size and checksum are verified before its end is reported."""

    def __init__(self, member: ZipMember) -> None:
        self._member, entry = member, member.entry
        # Unpacking takes as long as cutting the records, so it has a thread of its own.
        self._piece, self._pieces = io.BytesIO(), prefetch(self._verified())
        make = _DECOMPRESSORS.get(entry.compress_type)
        self._decompressor = make and make()
        as_stored = copy.copy(entry)
        as_stored.compress_type, as_stored.file_size = zipfile.ZIP_STORED, entry.compress_size
        del as_stored.CRC
        try:
            self._packed = member.archive.open(as_stored)
        except _DAMAGE as error:
            raise self._corrupt(error) from error

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or size < 0:
            return b"".join(iter(partial(self.read, PIECE_BYTES), b""))
        if not (data := self._piece.read(size)) and size:
            self._piece = io.BytesIO(next(self._pieces, b""))
            return self._piece.read(size)
        return data

    read1 = read

    def close(self) -> None:
        self._pieces.close()
        super().close()

    def _verified(self) -> Iterator[bytes]:
        declared, size, checksum = (self._member.size, self._member.checksum), 0, 0
        while True:
            try:
                data = self._unpack()
            except _DAMAGE as error:
                raise self._corrupt(error) from error
            size, checksum = size + len(data), isal_zlib.crc32(data, checksum)
            if (not data or size >= self._member.size) and (size, checksum) != declared:
                raise self._corrupt("its size or checksum is wrong")
            if not data:
                return
            yield data

    def _unpack(self) -> bytes:
        if not (decompressor := self._decompressor):
            return self._packed.read(PIECE_BYTES)
        while not decompressor.eof:
            hungry = decompressor.needs_input
            packed = self._packed.read(PIECE_BYTES) if hungry else b""
            data: bytes = decompressor.decompress(packed, PIECE_BYTES)
            if data or (hungry and not packed):
                return data
        return b""

    def _corrupt(self, cause: object) -> BadArchive:
        return BadArchive(
            f"{shown(self._member)} in {self._member.zip_name} cannot be read: it is corrupt "
            f"({str(cause) or 'cut off'}). {RESEND}"
        )
