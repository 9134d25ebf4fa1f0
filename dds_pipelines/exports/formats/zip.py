"""Writes an export's ZIP."""

import hashlib
import os
import struct
import zipfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import IO, Any

from isal import isal_zlib

from dds_pipelines.exports.config.target_spec import CsvFormat
from dds_pipelines.exports.formats.csv_layouts import Task, data_csv
from dds_pipelines.exports.formats.manifest import manifest, metadata_files
from dds_pipelines.exports.series.extraction import Extract
from dds_pipelines.exports.series.parallel import THREADS, in_order

_EMPTY_LAST_BLOCK = b"\x03\x00"
# An extra field that readers skip. It holds the place of the ZIP64 sizes until those are known.
_PADDING = struct.pack("<HH16x", 0xD935, 16)


@dataclass(frozen=True)
class ZipFormat:
    """A ZIP of data.csv, the metadata files and the manifest."""

    csv: CsvFormat
    extension = ".zip"

    def write(
        self, file: IO[bytes], extract: Extract, now: datetime, about: Mapping[str, Any]
    ) -> None:
        with ThreadPoolExecutor(THREADS, "deflate") as pool:
            members = Members(file, pool, now.astimezone(extract.zone))
            members.add("data.csv", data_csv(extract, self.csv))
            for name, content in metadata_files(extract, self.csv).items():
                members.add(name, [partial(bytes, content)])
            content = manifest(
                extract, now, about, csv=self.csv.model_dump(), files=members.checksums
            )
            members.add("manifest.json", [partial(bytes, content)])
        members.close()


class Members:
    """Writes a ZIP's members, deflating their pieces in several threads where zipfile uses one."""

    def __init__(self, file: IO[bytes], pool: ThreadPoolExecutor, created: datetime) -> None:
        self._file, self._pool, self._created = file, pool, created
        self._entries: list[zipfile.ZipInfo] = []
        self.checksums: dict[str, dict[str, Any]] = {}

    def add(self, name: str, pieces: Iterable[Task]) -> None:
        file, digest = self._file, hashlib.sha256()
        entry = zipfile.ZipInfo(name, self._created.timetuple()[:6])
        entry.compress_type, entry.external_attr = zipfile.ZIP_DEFLATED, 0o100644 << 16
        entry.header_offset, entry.CRC = file.tell(), 0
        file.write(_local_header(entry))
        tasks = (partial(_deflated, piece) for piece in pieces)
        with closing(in_order(self._pool, tasks, THREADS + 1)) as results:
            for plain, deflated in results:
                digest.update(plain)
                entry.CRC = isal_zlib.crc32(plain, entry.CRC)
                entry.file_size += len(plain)
                entry.compress_size += sum(map(file.write, deflated))
        entry.compress_size += file.write(_EMPTY_LAST_BLOCK)
        file.seek(entry.header_offset)
        file.write(_local_header(entry))
        file.seek(0, os.SEEK_END)
        self._entries.append(entry)
        self.checksums[name] = {"bytes": entry.file_size, "sha256": digest.hexdigest()}

    def close(self) -> None:
        with zipfile.ZipFile(self._file, "w") as directory:
            directory.filelist += self._entries


def _deflated(piece: Task) -> tuple[Any, tuple[bytes, bytes]]:
    plain, deflater = piece(), isal_zlib.compressobj(1, isal_zlib.DEFLATED, -15)
    return plain, (deflater.compress(plain), deflater.flush(isal_zlib.Z_SYNC_FLUSH))


def _local_header(entry: zipfile.ZipInfo) -> bytes:
    is_large = max(entry.file_size, entry.compress_size) > zipfile.ZIP64_LIMIT
    entry.extra = b"" if is_large else _PADDING
    header = entry.FileHeader(zip64=is_large)
    entry.extra = b""
    return header
