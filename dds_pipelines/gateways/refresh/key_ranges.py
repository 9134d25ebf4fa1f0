"""Key ranges: evidence for small runs of keys, so that only those that changed are read."""

import base64
import json
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self, TypeAlias

# The first and the last value.
Interval: TypeAlias = tuple[int, int]

# Beyond this share of a slice's rows, it is quicker to read them all.
_MOST_READ = 1 / 3
# SQLite nests a thousand conditions at most.
_MOST_INTERVALS = 500


@dataclass(frozen=True)
class Patch:
    """The key ranges of a slice that differ from its last load."""

    column: str
    width: int
    numbers: Sequence[int]
    # How many rows the source has in them.
    rows: int

    @property
    def intervals(self) -> list[Interval]:
        # Division rounds towards zero, so the range 0 reaches to both sides.
        more = self.width - 1
        starts = (number * self.width for number in self.numbers)
        return [(start - more * (start <= 0), start + more * (start >= 0)) for start in starts]


@dataclass(frozen=True)
class KeyRanges:
    """A slice's evidence by range. A row's range is its `column` divided by `width`."""

    # A digest of what the checksums rest on, such as the table's storage.
    basis: str
    column: str
    width: int
    # For each range in turn: its number, its rows and their checksum.
    entries: "array[int]"

    def patch_since(self, old: "KeyRanges") -> Patch | None:
        """None if the two cannot be compared, or if too many rows would have to be read."""
        if (self.basis, self.column, self.width) != (old.basis, old.column, old.width):
            return None
        before, now = old._triples(), self._triples()
        numbers = sorted({number for number, _, _ in before ^ now})
        rows = sum(count for _, count, _ in now - before)
        if rows > _MOST_READ * sum(self.entries[1::3]):
            return None
        return Patch(self.column, self.width, numbers, rows)

    def _triples(self) -> set[tuple[int, int, int]]:
        flat = iter(self.entries)
        return set(zip(flat, flat, flat, strict=True))

    def dump(self) -> str:
        entries = base64.b64encode(self.entries).decode()
        return json.dumps([self.basis, self.column, self.width, entries])

    @classmethod
    def load(cls, text: str) -> Self:
        basis, column, width, entries = json.loads(text)
        return cls(basis, column, width, array("q", base64.b64decode(entries)))


def within(column: str, intervals: Iterable[Interval], most: int = _MOST_INTERVALS) -> str:
    """A condition that an index can answer. Past `most` intervals it takes in the smallest gaps."""
    merged: list[list[int]] = []
    for first, last in sorted(intervals):
        if merged and first <= merged[-1][1] + 1:
            merged[-1][1] = max(merged[-1][1], last)
        else:
            merged.append([first, last])
    if not merged:
        return "1 = 0"
    gaps = [(one[1], other[0]) for one, other in pairwise(merged)]
    kept = sorted(sorted(gaps, key=lambda gap: gap[0] - gap[1])[: most - 1])
    ends = [merged[0][0], *(end for gap in kept for end in gap), merged[-1][1]]
    pairs = zip(ends[::2], ends[1::2], strict=True)
    return f"({' OR '.join(f'{column} BETWEEN {first} AND {last}' for first, last in pairs)})"
