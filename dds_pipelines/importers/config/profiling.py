"""Finds the column types and the candidate keys that hold for every row of a file."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.importers.history.keys import key_of_parts
from dds_pipelines.sources.csv.table import CsvTable
from dds_pipelines.sources.table import Batch
from dds_pipelines.tabular.arrays import matches
from dds_pipelines.tabular.columns import Column, ColumnType
from dds_pipelines.tabular.evidence import Ambiguous

_OFFSET = r":.*(?i:[Z+-]|UTC|GMT)"
_BELOW_MICROSECONDS = r"[.,]\d{6}0*[1-9]"
# Narrowest first. Each pattern finds what the type would read, but not give back.
_LOSSES: dict[ColumnType, str] = {
    "boolean": r"^.$|^NO$",  # Norway
    "integer": r"^-?0\d|[^\d-]|.-",
    "decimal": r"^-?0\d|^\+|[eE ]|\d{19}|[.,].*[.,]|\.$",
    "date": _OFFSET,
    "timestamp": f"{_OFFSET}|{_BELOW_MICROSECONDS}",
    "timestamptz": _BELOW_MICROSECONDS,
}
# Codes stay text even where they look like numbers: tomorrow's may be 0800 or 362,1.
_CODE = re.compile(
    r"((?<![A-Za-z])(?i:id|nr|no|key|zip)|Id|ID|Nr|Key|(?i:code|kode|number|nummer|phone))\.?$"
)
_KEY_COLUMNS_TRIED = 12
_KEYS_TRIED = 8

Key = tuple[str, ...]


@dataclass(frozen=True)
class Profile:
    """The types and candidate keys that were found in a file."""

    rows: int
    types: dict[str, ColumnType]
    never_empty: set[str]
    # Unique in the whole file, the likeliest first.
    keys: list[Key]


def profile(csv: CsvTable, names: Sequence[str]) -> Profile:
    """Read a whole file, and find the narrowest lossless type of each column and the keys."""
    cleaners = {name: csv.parser(Column(name)) for name in names}
    guesses = {name: _TypeGuess(csv, name) for name in names}
    filled, rows = dict.fromkeys(names, 0), 0
    hashes: dict[Key, list[np.ndarray]] = {}
    for batch in csv.batches(names):
        text = {name: batch.parse(cleaner).values for name, cleaner in cleaners.items()}
        if not rows:
            hashes = {key: [] for key in islice(_unique_within(text), _KEYS_TRIED)}
        rows += len(batch)
        for name, values in text.items():
            filled[name] += len(values) - values.null_count
            guesses[name].narrow(batch, values)
        for key, seen in hashes.items():
            joined = key_of_parts([text[name] for name in key]).to_pylist()
            seen.append(np.fromiter(map(hash, joined), np.int64))
    return Profile(
        rows,
        {name: guess.best if filled[name] else "text" for name, guess in guesses.items()},
        {name for name in names if rows and filled[name] == rows},
        [key for key, seen in hashes.items() if np.diff(np.sort(np.concatenate(seen))).all()],
    )


class _TypeGuess:
    def __init__(self, csv: CsvTable, name: str) -> None:
        kinds = () if _CODE.search(name) else _LOSSES
        self._parsers = {kind: csv.parser(Column(name, kind)) for kind in kinds}
        self._moments = csv.parser(Column(name, "timestamp"))

    @property
    def best(self) -> ColumnType:
        return next(iter(self._parsers), "text")

    def narrow(self, batch: Batch, text: pa.Array) -> None:
        for kind, parser in list(self._parsers.items()):
            try:
                fits = not matches(text, _LOSSES[kind]).true_count
                fits = fits and not (parsed := batch.parse(parser)).invalid.true_count
                fits = fits and (kind != "date" or self._are_midnights(batch, parsed.values))
            except Ambiguous:
                fits = False
            if not fits:
                del self._parsers[kind]

    def _are_midnights(self, batch: Batch, days: pa.Array) -> bool:
        """A date column drops the time of day, however that is formatted."""
        moments = batch.parse(self._moments).values
        return bool(days.cast(moments.type).equals(moments))


def _unique_within(text: dict[str, pa.Array]) -> Iterator[Key]:
    """Up to three columns. Keys tend to be named like codes, and to stand on the left."""
    varied = [name for name, values in text.items() if len(pc.unique(values)) > 1]
    filled = [name for name in varied if not text[name].null_count] or varied or list(text)
    likely = list(dict.fromkeys([*filled[:2], *filter(_CODE.search, filled), *filled]))
    dates = [name for name in filled if re.search("(?i)from|date|dato|datum", name)][:2]
    likely = list(dict.fromkeys([*likely[:1], *dates, *likely[1:]]))[:_KEY_COLUMNS_TRIED]
    subsets = (key for size in (1, 2, 3) for key in combinations(likely, size))
    found: list[Key] = []
    for key in sorted(subsets, key=lambda key: (max(map(likely.index, key)), len(key))):
        if not any(set(smaller) <= set(key) for smaller in found):
            joined = key_of_parts([text[name] for name in key])
            if len(pc.unique(joined)) == len(joined):
                found.append(key)
                yield key
