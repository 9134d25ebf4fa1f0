"""Finds the column types and the candidate keys that hold for every row of a file."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from dds_pipelines.importers.history.keys import key_of_row
from dds_pipelines.sources.table import Batch, TabularFile
from dds_pipelines.tabular.arrays import matches
from dds_pipelines.tabular.columns import Column, ColumnType
from dds_pipelines.tabular.evidence import Ambiguous

log = logging.getLogger(__name__)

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
_AS_DECLARED: dict[ColumnType, ColumnType] = {"float": "decimal", "json": "text"}
_KEY_COLUMNS_TRIED = 16
_MIXER = 6364136223846793005

Key = tuple[str, ...]
Hashes = npt.NDArray[np.int64]


@dataclass(frozen=True)
class Profile:
    """The types and candidate keys that were found in a file."""

    rows: int
    types: dict[str, ColumnType]
    never_empty: set[str]
    # Unique in the whole file, the likeliest first.
    keys: list[Key]


def profile(table: TabularFile, names: Sequence[str]) -> Profile:
    """Read a whole file, and find the narrowest lossless type of each column and the keys."""
    cleaners = {name: table.parser(Column(name)) for name in names}
    guesses = {name: _TypeGuess(table, name) for name in names}
    filled, rows = dict.fromkeys(names, 0), 0
    hashes: dict[str, list[Hashes]] = {name: [] for name in _likely(names)[:_KEY_COLUMNS_TRIED]}
    whole: list[Hashes] = []
    for batch in table.batches(names):
        rows, texts = rows + len(batch), []
        for name, cleaner in cleaners.items():
            text = batch.parse(cleaner).values
            filled[name] += len(text) - text.null_count
            guesses[name].narrow(batch, text)
            if name in hashes:
                hashes[name].append(_hashed(text))
            texts.append(text)
        whole.append(_hashed(key_of_row(dict(zip(names, texts, strict=True)))))
    # A note such as "Created at 21:31" would else become a row of every delivery.
    if rows > 1 and sum(text[-1].is_valid for text in texts) == 1:
        lacking = [n for n, text in zip(names, texts, strict=True) if not text[-1].is_valid]
        if sum(filled[name] == rows - 1 for name in lacking) > 1:
            log.warning(
                "%s, line %d: the last row fills only one column. If it is a footer, leave it out "
                "with `--footer-rows 1`.",
                table.file,
                batch.lines[-1],
            )
    types = {name: guess.best if filled[name] else "text" for name, guess in guesses.items()}
    never_empty = {name for name in names if rows and filled[name] == rows}
    # A column with gaps, or an amount, is part of a key only if nothing else helps.
    order = sorted(hashes, key=lambda name: (name not in never_empty, types[name] == "decimal"))
    columns = {name: np.concatenate(hashes.pop(name)) for name in order if rows}
    keys = _keys(columns, np.concatenate(whole)) if columns else []
    return Profile(rows, types, never_empty, [tuple(sorted(k, key=names.index)) for k in keys])


class _TypeGuess:
    def __init__(self, table: TabularFile, name: str) -> None:
        kinds = () if _CODE.search(name) else _LOSSES
        # Parquet declares its types.
        self._declared = _AS_DECLARED.get(table.stored_type(name), table.stored_type(name))
        if self._declared != "text":
            kinds = ()
        self._parsers = {kind: table.parser(Column(name, kind)) for kind in kinds}
        self._moments = table.parser(Column(name, "timestamp"))

    @property
    def best(self) -> ColumnType:
        return next(iter(self._parsers), self._declared)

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


def _hashed(text: pa.Array) -> Hashes:
    encoded = pc.dictionary_encode(text, null_encoding="encode")
    distinct = np.fromiter(map(hash, encoded.dictionary.to_pylist()), np.int64)
    return np.asarray(distinct[encoded.indices.to_numpy()])


def _count_distinct(hashes: Hashes) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(hashes))))


def _likely(names: Sequence[str]) -> list[str]:
    """Keys tend to stand on the left, and to be named like codes or like the start of a period."""
    dates = [name for name in names if re.search("(?i)from|date|dato|datum", name)][:2]
    return list(
        dict.fromkeys([*names[:1], *dates, *names[1:2], *filter(_CODE.search, names), *names])
    )


def _keys(hashes: dict[str, Hashes], whole: Hashes) -> list[Key]:
    """The likeliest columns that tell all rows apart, and then each that does so by itself."""

    def distinct(columns: Sequence[str]) -> int:
        mixed = np.zeros(rows, np.int64)
        for name in columns:
            mixed = mixed * _MIXER + hashes[name]
        return _count_distinct(mixed)

    names, rows = list(hashes), len(whole)
    # A row that is there twice is stored once, whatever the key.
    most = _count_distinct(whole)
    if distinct(names) < most:
        return []
    key = next(names[:size] for size in range(1, len(names) + 1) if distinct(names[:size]) == most)
    for name in key[-2::-1]:
        if distinct(fewer := [other for other in key if other != name]) == most:
            key = fewer
    singles = [(name,) for name in names if distinct([name]) == most]
    return list(dict.fromkeys([tuple(key), *singles]))
