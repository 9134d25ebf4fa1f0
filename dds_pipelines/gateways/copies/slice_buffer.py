"""Keeps the rows of a scan by slice until the copy takes them."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa

from dds_pipelines.gateways.config.selection import TenantYear
from dds_pipelines.gateways.refresh.spill_file import SpillFile

_OFFERED_BYTES, _HELD_BYTES = 4 * 2**20, 12 * 2**20


class SliceBuffer:
    """Batches in memory, and beyond a limit in a spill file. Threads may use it side by side.

    Once a slice has much in memory, that is offered to `take`, which spares it the spill file.
    """

    def __init__(
        self, folder: Path, take: Callable[[TenantYear, list[pa.RecordBatch]], bool]
    ) -> None:
        self._file, self._take, self._lock = SpillFile(folder), take, threading.Lock()
        # The slice that has waited longest for more rows comes first.
        self._held: dict[TenantYear, tuple[int, list[pa.RecordBatch]]] = {}
        self._held_bytes = 0
        self._spilled: defaultdict[TenantYear, list[tuple[int, int]]] = defaultdict(list)

    def close(self) -> None:
        self._held.clear()
        self._file.close()

    def add(self, key: TenantYear, batch: pa.RecordBatch) -> None:
        with self._lock:
            size, batches = self._release(key)
            size += batch.get_total_buffer_size()
            batches.append(batch)
            if size < _OFFERED_BYTES:
                self._held[key], self._held_bytes = (size, batches), self._held_bytes + size
                while self._held_bytes > _HELD_BYTES:
                    self._spill(oldest := next(iter(self._held)), self._release(oldest)[1])
                return
        if not self._take(key, batches):
            with self._lock:
                self._spill(key, batches)

    def batches(self, key: TenantYear, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """Those that were not taken."""
        for start, size in self._spilled[key]:
            yield pa.ipc.read_record_batch(pa.py_buffer(self._file.read(start, size)), schema)
        yield from self._held.pop(key, (0, []))[1]

    def _release(self, key: TenantYear) -> tuple[int, list[pa.RecordBatch]]:
        size, batches = self._held.pop(key, (0, []))
        self._held_bytes -= size
        return size, batches

    def _spill(self, key: TenantYear, batches: list[pa.RecordBatch]) -> None:
        for data in (batch.serialize() for batch in batches):
            self._spilled[key].append((self._file.append(data), data.size))
