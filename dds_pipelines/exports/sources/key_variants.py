"""A database may take "p1" or "P1 " for the series "P1", even in a foreign key."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import cache, cached_property

import pyarrow as pa

from dds_pipelines.core.errors import BadData
from dds_pipelines.tabular.arrays import map_distinct


class KeySpellings:
    """The catalogue and the database are asked only about a key that resembles a wanted one."""

    def __init__(
        self,
        wanted: Iterable[str],
        catalog: Callable[[], Iterable[str]],
        are_equal: Callable[[str, str], bool],
    ) -> None:
        self._wanted, self._catalog, self._are_equal = set(wanted), catalog, are_equal
        self._outlines = set(map(_outline, self._wanted))
        self._key_of = cache(self._find)

    def as_in_catalog(self, keys: pa.Array) -> pa.Array:
        return map_distinct(keys, self._key_of)

    @cached_property
    def _alike(self) -> defaultdict[str, set[str]]:
        alike = defaultdict(set)
        for key in self._catalog():
            alike[_outline(key)].add(key)
        return alike

    def _find(self, spelling: str) -> str:
        if spelling in self._wanted or (outline := _outline(spelling)) not in self._outlines:
            return spelling
        if spelling in (alike := self._alike[outline]):
            return spelling
        equal = [key for key in sorted(alike) if self._are_equal(spelling, key)]
        if len(equal) > 1:
            raise BadData(
                f'The series "{spelling}" may be "{equal[0]}" or "{equal[1]}" of the catalogue. '
                "Correct it, or convert the column in `values.query`."
            )
        return equal[0] if equal else spelling


def _outline(key: str) -> str:
    """Without what a collation or a number's type may ignore."""
    letters = unicodedata.normalize("NFKD", key).casefold().strip()
    if re.fullmatch(r"-?\d+(\.\d+)?", letters):
        return str(Decimal(letters).normalize())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))
