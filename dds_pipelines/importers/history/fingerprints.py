"""Hashes of raw records, by which a delivery's unchanged rows are skipped without parsing.

They only ever save work: whatever they do not vouch for is parsed and compared by value.
"""

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from xxhash import xxh3_128_digest

# One row of two halves per record.
Digests = npt.NDArray[np.uint64]
Mask = npt.NDArray[np.bool_]

# Stands for rows that are parsed each time, so that each delivery reports their warnings.
NEVER_MATCHES = "0" * 32
# Each takes 20 bytes of memory, and twice that while they are sorted. Larger tables go without.
MOST_FINGERPRINTS = 4_000_000


def from_bytes(data: bytes) -> Digests:
    """View concatenated 16-byte hashes as an array."""
    return np.frombuffer(data, np.uint64).reshape(-1, 2)


def digests_of(records: pa.Array) -> Digests:
    """Hash each raw record."""
    raw = records.view(pa.binary()).to_numpy(zero_copy_only=False)
    return from_bytes(b"".join(map(xxh3_128_digest, raw)))


def as_hex(digests: Digests) -> pa.Array:
    """Format the hashes as hex text, which PostgreSQL reads as uuid."""
    offsets = np.arange(len(digests) + 1, dtype=np.int32) * len(NEVER_MATCHES)
    text = digests.tobytes().hex().encode()
    return pa.StringArray.from_buffers(len(digests), pa.py_buffer(offsets), pa.py_buffer(text))


class DigestSet:
    """A sorted set of hashes that counts how often each was looked up."""

    def __init__(self, digests: Digests) -> None:
        order = np.argsort(digests[:, 0])
        self._first, self._second = digests[:, 0][order], digests[:, 1][order]
        self._hits = np.zeros(len(digests), np.int32)

    def __len__(self) -> int:
        return len(self._first)

    def contains(self, digests: Digests) -> Mask:
        if not len(self):
            return np.zeros(len(digests), np.bool_)
        # In order, each search finds most of its way in the processor's cache.
        order, places = np.argsort(digests[:, 0]), np.empty(len(digests), np.intp)
        places[order] = np.searchsorted(self._first[:-1], digests[:, 0][order])
        found = (self._first[places] == digests[:, 0]) & (self._second[places] == digests[:, 1])
        np.add.at(self._hits, places[found], np.int32(1))
        return np.asarray(found)

    def count_asked_for_once(self) -> int:
        return int(np.count_nonzero(self._hits == 1))

    def not_asked_for_once(self) -> Digests:
        return self._where(self._hits != 1)

    def asked_for_repeatedly(self) -> Digests:
        return self._where(self._hits > 1)

    def _where(self, mask: Mask) -> Digests:
        return np.column_stack([self._first[mask], self._second[mask]])
