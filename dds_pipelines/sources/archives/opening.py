"""Opens an archive of any kind, and the tables in it."""

import shutil
import tempfile
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO

from dds_pipelines.sources.archives.gzip import GzipMember
from dds_pipelines.sources.archives.member import Archive, BadArchive, Limits, Member, shown
from dds_pipelines.sources.archives.zip import open_zip
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.files import format_of, open_table
from dds_pipelines.sources.table import TabularFile

_ZIP, _GZIP = b"PK", b"\x1f\x8b"
_ZIP_STARTS = (_ZIP + b"\3\4", _ZIP + b"\5\6")


class BareFile:
    """A file that is not packed."""

    modified_at = None

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name, self.size = path, name, path.stat().st_size

    def open(self) -> IO[bytes]:
        return self.path.open("rb")


@contextmanager
def open_archive(
    path: Path, name: str, limits: Limits, options: FileOptions | None = None
) -> Iterator[Archive]:
    """Open a ZIP, a gzip file or a bare file. A workbook is a ZIP too, and counts as bare."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError as error:
        denied = isinstance(error, PermissionError)
        remedy = "Grant the right to read it." if denied else "Check the path."
        raise BadArchive(f"The file {name} cannot be read: {error.strerror}. {remedy}") from None
    ending = PurePath(name).suffix.lower()
    is_workbook = format_of(name, options or FileOptions()) == "xlsx" or ending in (".ods", ".xlsb")
    if ending == ".zip" or (start in _ZIP_STARTS and not is_workbook):
        with open_zip(path, name, limits) as archive:
            yield archive
    elif start.startswith(_GZIP):
        yield Archive(name, [GzipMember(path, name, limits)], is_zip=False)
    else:
        yield Archive(name, [BareFile(path, name)], is_zip=False)


def open_member(
    member: Member,
    options: FileOptions,
    expected: Collection[str] = (),
    scratch: Path | None = None,
) -> TabularFile:
    """Read the header of a member. A packed xlsx or Parquet file is unpacked into `scratch`."""
    name = shown(member)
    if isinstance(member, BareFile) or format_of(name, options) in (None, "csv"):
        return open_table(member.open, options, expected, name=name)
    # These formats are read from their end, and a packed stream cannot seek.
    unpacked = tempfile.NamedTemporaryFile(dir=scratch)  # noqa: SIM115
    with member.open() as stream:
        shutil.copyfileobj(stream, unpacked, 2**20)
    unpacked.flush()
    table = open_table(Path(unpacked.name), options, expected, name=name)
    weakref.finalize(table, unpacked.close)
    return table
