"""Matches keys that a database takes for equal, such as "p1" or "P1 " for the series "P1"."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import cache, cached_property

import pyarrow as pa

from dds_pipelines.core.errors import BadData
from dds_pipelines.tabular.arrays import map_distinct


class KeyVariants:
    """Maps keys to the catalogue's form. It asks only about those that resemble a wanted one."""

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

    def _find(self, variant: str) -> str:
        if variant in self._wanted or (outline := _outline(variant)) not in self._outlines:
            return variant
        if variant in (alike := self._alike[outline]):
            return variant
        equal = [key for key in sorted(alike) if self._are_equal(variant, key)]
        if len(equal) > 1:
            raise BadData(
                f'The series "{variant}" may be "{equal[0]}" or "{equal[1]}" of the catalogue. '
                "Correct it, or convert the column in `values.query`."
            )
        return equal[0] if equal else variant


def _outline(key: str) -> str:
    """The key without what a collation or a numeric type may ignore."""
    letters = unicodedata.normalize("NFKD", key).casefold().strip()
    if re.fullmatch(r"-?\d+(\.\d+)?", letters):
        return str(Decimal(letters).normalize())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))
