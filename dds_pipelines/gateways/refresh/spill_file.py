"""The spill file: rows wait on disk by slice, so that a source is read once and in any order."""

import os
import tempfile
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from xxhash import xxh3_128

from dds_pipelines.core.errors import DdsError, Unreachable
from dds_pipelines.core.progress import Progress
from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.sources.model import AnyColumn, Sum, Table

_READ_BYTES = 512 * 1024
# A row of this size is handled by itself, and copied as seldom as possible.
LARGE_BYTES = 8 * 2**20

# Start, length and rows of a run of bytes.
Segment: TypeAlias = tuple[int, int, int]


class SpilledFields(NamedTuple):
    """The fields of spilled rows: _fiscal_year, _tenant, the DatenquellenID, then `columns`.

    The class's name is part of stored content hashes.
    """

    columns: tuple[str, ...]
    # Of rows in COPY's binary format. Text fits any type.
    types: tuple[str, ...] | None = None


# Rows by layout: bytes to send, and how many rows they complete.
Chunks: TypeAlias = dict[SpilledFields, Iterator[tuple[bytes, int]]]


class SpillFile:
    """A temporary file without a name, so that not even a killed run leaves it behind."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.size = folder, 0
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def append(self, data: Any) -> int:
        start, view = self.size, memoryview(data)
        try:
            while view:
                written = os.pwrite(self._file.fileno(), view, self.size)
                self.size, view = self.size + written, view[written:]
        except OSError as error:
            raise Unreachable(
                f"Cannot write rows to a spill file in {self._folder}: {error.strerror}."
            ) from None
        return start

    def read(self, start: int, length: int) -> bytes:
        return os.pread(self._file.fileno(), length, start)

    def chunks(self, segments: Iterable[Segment]) -> Iterator[tuple[bytes, int]]:
        """Their bytes in pieces of a handy size, and how many rows each piece completes."""
        waiting: list[bytes] = []
        size = done = 0
        for start, length, rows in segments:
            for at in range(start, start + length, _READ_BYTES):
                data = self.read(at, min(_READ_BYTES, start + length - at))
                waiting.append(data)
                if (size := size + len(data)) >= _READ_BYTES // 2:
                    yield b"".join(waiting), done
                    waiting, size, done = [], 0, 0
            done += rows
        yield b"".join(waiting), done


@dataclass(slots=True)
class SpilledSlice:
    """Where one slice's rows lie in the spill file, with their count and sums."""

    rows: int = 0
    # Added up while reading, unless the source does so itself.
    sums: dict[str, Sum] = field(default_factory=dict)
    # Flat, since a tuple for each would take five times the memory.
    segments: dict[SpilledFields, "array[int]"] = field(default_factory=dict)
    content_hash: str | None = None


class TableSpill:
    """One table's rows in the spill file, and what reading them has revealed."""

    def __init__(self, file: SpillFile, table: Table, source_id: int) -> None:
        self.file, self.table, self.source_id = file, table, source_id
        # By source name: the types of the staging table, which binary rows must have.
        self.staged_types: Mapping[str, str] = {}
        # Kept from run to run for the source's own use, while the table's config stays the same.
        self.memory: dict[str, Any] = {}
        # Whether a scan is to give each slice's `digest`, in place of evidence of change.
        self.wants_digest = False
        # Whether no run has loaded the table, so that there is no evidence to compare with.
        self.is_first = False
        self.progress = Progress(f"Reading {table.name}")
        self._declared = {column.name: column for column in table.columns}
        self.columns: dict[str, AnyColumn] = dict(self._declared)
        self.slices: dict[TenantYear, SpilledSlice] = {}
        # The slices whose rows the source was asked for.
        self.requested: set[TenantYear] = set()
        self.errors: dict[TenantYear, DdsError] = {}
        # How many values were changed, by column and rule.
        self.amended: Counter[tuple[str, str]] = Counter()

    def slice(self, key: TenantYear) -> SpilledSlice:
        if (found := self.slices.get(key)) is None:
            found = self.slices[key] = SpilledSlice()
        return found

    def binary_types(self, names: Sequence[str]) -> tuple[str, ...] | None:
        """The staged types of these columns, unless rows have brought other columns or types."""
        if all(
            name in self.staged_types and self.columns[name] is self._declared.get(name)
            for name in names
        ):
            return tuple(self.staged_types[name] for name in names)
        return None

    def add(self, layout: SpilledFields, data: Any, parts: Mapping[TenantYear, Segment]) -> None:
        """`parts` gives each slice's start and length within `data`, and its number of rows."""
        self._note(layout, self.file.append(memoryview(data).cast("B")), parts)

    def add_row(self, layout: SpilledFields, pieces: Iterable[bytes], key: TenantYear) -> None:
        """Add one row that comes in pieces."""
        start = self.file.size
        for piece in pieces:
            self.file.append(piece)
        self._note(layout, start, {key: (0, self.file.size - start, 1)})

    def _note(self, layout: SpilledFields, base: int, parts: Mapping[TenantYear, Segment]) -> None:
        for key, (start, length, rows) in parts.items():
            spilled = self.slice(key)
            if layout not in spilled.segments:
                spilled.segments[layout] = array("q")
            spilled.segments[layout].extend((base + start, length, rows))
            spilled.content_hash = None
            spilled.rows += rows
        self.progress.advance(sum(part[2] for part in parts.values()))

    def chunks(self, keys: Iterable[TenantYear]) -> Chunks:
        """All rows of these slices."""
        return SpillCursor(self).next(keys)

    def content_hash(self, key: TenantYear) -> str:
        spilled = self.slice(key)
        if spilled.content_hash is None:
            content = xxh3_128()
            for layout, chunks in self.chunks([key]).items():
                content.update(repr(layout).encode())
                for data, _ in chunks:
                    content.update(data)
            spilled.content_hash = content.hexdigest()
        return spilled.content_hash

    def discard(self, key: TenantYear) -> None:
        self.slices.pop(key, None)
        self.errors.pop(key, None)

    def fail(self, key: TenantYear, error: DdsError) -> None:
        self.errors.setdefault(key, error)


class SpillCursor:
    """Hands out each row of a table's spill once. Another thread may still be adding rows."""

    def __init__(self, spill: TableSpill) -> None:
        self._spill = spill
        # The slices of which it has handed out rows.
        self.begun: dict[TenantYear, SpilledSlice] = {}
        self._places: Counter[tuple[TenantYear, SpilledFields]] = Counter()

    @property
    def is_outdated(self) -> bool:
        """Whether some of those rows were discarded since."""
        return any(self._spill.slices.get(key) is not old for key, old in self.begun.items())

    def next(self, keys: Iterable[TenantYear], most_segments: int | None = None) -> Chunks:
        """The further rows of these slices."""
        segments: defaultdict[SpilledFields, list[array[int]]] = defaultdict(list)
        for key in keys:
            spilled = self._spill.slices.get(key) or SpilledSlice()
            for layout, numbers in list(spilled.segments.items()):
                start = self._places[key, layout]
                if more := numbers[start : most_segments and start + 3 * most_segments]:
                    self.begun.setdefault(key, spilled)
                    self._places[key, layout] += len(more)
                    segments[layout].append(more)
        file = self._spill.file
        return {layout: file.chunks(_segments(flat)) for layout, flat in segments.items()}


def _segments(arrays: Iterable[Iterable[int]]) -> Iterator[Segment]:
    flat = chain.from_iterable(arrays)
    return zip(flat, flat, flat, strict=True)
