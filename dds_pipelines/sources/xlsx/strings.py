"""A workbook's shared strings. Any cell may name any of them, so they wait in a temporary file."""

import mmap
from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa

from dds_pipelines.sources.xlsx.parts import ElementRun, Places

_SCHEMA = pa.schema([("xml", pa.binary())])


class SharedStrings:
    """Reads only as far as cells have asked, and maps one block at a time into memory."""

    def __init__(self, unread: Iterator[ElementRun], file: IO[bytes]) -> None:
        self._unread, self._file = unread, file
        self._firsts = [0]  # the number of each block's first string, and of the next one
        self._blocks: list[tuple[int, int]] = []  # offset and length in the file
        self._declaration = b""

    def take(self, numbers: Places) -> Iterator[pa.BinaryArray]:
        """The <si> elements with these ascending numbers, block by block."""
        if len(numbers) and numbers[0] < 0:
            raise ValueError(f"shared string {numbers[0]} is missing")
        while len(numbers) and numbers[-1] >= self._firsts[-1]:
            if (run := next(self._unread, None)) is None:
                raise ValueError(f"shared string {numbers[-1]} is missing")
            self._keep(run)
        cuts = np.searchsorted(numbers, self._firsts)
        for block in np.flatnonzero(np.diff(cuts)):
            offset, length = self._blocks[block]
            view = mmap.mmap(self._file.fileno(), length, offset=offset, access=mmap.ACCESS_READ)
            strings = pa.ipc.read_record_batch(pa.py_buffer(view), _SCHEMA)[0]
            yield strings.take(numbers[cuts[block] : cuts[block + 1]] - self._firsts[block])

    def part(self, elements: list[pa.Buffer]) -> bytes:
        return b"".join([self._declaration, b"<sst>", *elements, b"</sst>"])

    def finish(self) -> None:
        """Damage shows only in the checksum at the end."""
        for _ in self._unread:
            pass

    def _keep(self, run: ElementRun) -> None:
        cuts = np.append(run.opening(b"si", run.tags()), len(run.xml)).astype(np.int32)
        buffers = [None, pa.py_buffer(cuts), pa.py_buffer(run.xml)]
        strings = pa.Array.from_buffers(pa.binary(), len(cuts) - 1, buffers)
        offset = self._file.seek(-self._file.tell() % mmap.ALLOCATIONGRANULARITY, 1)
        length = self._file.write(pa.record_batch([strings], _SCHEMA).serialize())
        self._file.flush()
        self._blocks.append((offset, length))
        self._firsts.append(self._firsts[-1] + len(strings))
        self._declaration = run.declaration
