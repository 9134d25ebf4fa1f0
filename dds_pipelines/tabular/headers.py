"""Matches the names in a file with the names that were declared."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from dds_pipelines.core.errors import BadData


def name_key(name: str) -> str:
    """A name reduced for comparison: without letter case, spaces or Unicode variants."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("\ufeff", "").split())


def column_names(header: Sequence[str], expected: Iterable[str], file: str) -> tuple[str, ...]:
    """A distinct name for each header cell, written as expected where it matches."""
    names = [unicodedata.normalize("NFC", " ".join(c.replace("\0", "").split())) for c in header]
    wanted = dict.fromkeys(expected)
    exactly, alike = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
    for place, name in enumerate(names):
        (exactly[name] if name in wanted else alike[name_key(name)]).append(place)
    for name in wanted:
        places = exactly.get(name) or alike.pop(name_key(name), [])
        if len(places) > 1:
            raise BadData(
                f'{file}: columns {places[0] + 1} and {places[1] + 1} are both headed "{name}". '
                "Rename or remove one of them."
            )
        if places:
            names[places[0]] = name
    names = [name or f"Column {place}" for place, name in enumerate(names, 1)]
    taken, seen = set(names), Counter[str]()
    for place, name in enumerate(names):
        seen[name] += 1
        if seen[name] > 1:
            while f"{name} ({seen[name]})" in taken:
                seen[name] += 1
            names[place] = f"{name} ({seen[name]})"
    return tuple(names)
