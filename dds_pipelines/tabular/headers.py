"""Matches the names in a file with the names that were declared."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from dds_pipelines.core.errors import BadData

_NUMBERED = re.compile(r" \(([1-9]\d?)\)$")


def name_key(name: str) -> str:
    """A name reduced for comparison: without letter case, spaces or Unicode variants."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("\ufeff", "").split())


class Wildcard(str):
    """An expected name in which * stands for any text, for a header that changes."""

    def fits(self, name: str) -> bool:
        first, *middle, last = map(re.escape, name_key(self).split("*"))
        # Atomic groups take each part at its first place, so that nothing backtracks for long.
        pattern = first + "".join(f"(?>.*?{part})" for part in middle) + f".*{last}"
        return re.fullmatch(pattern, name_key(name)) is not None


def without_number(name: str) -> str:
    """The header of a column that is called `Value (2)` because it is the second of its name."""
    return _NUMBERED.sub("", name)


def column_names(header: Sequence[str], expected: Iterable[str], file: str) -> tuple[str, ...]:
    """A distinct name for each header cell, written as expected where it matches."""
    names = [unicodedata.normalize("NFC", " ".join(c.replace("\0", "").split())) for c in header]
    wanted, keys = dict.fromkeys(expected), list(map(name_key, names))
    exactly, alike = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
    for place, name in enumerate(names):
        (exactly[name] if name in wanted else alike[keys[place]]).append(place)
    found: dict[int, str] = {}
    for name in wanted:
        places = exactly.get(name) or alike.pop(name_key(name), [])
        if not places:
            places = [place for place in _loosely(name, keys) if place not in found]
        # Whoever names the second column of a name knows that the plain name is the first.
        if len(places) > 1 and f"{name} (2)" not in wanted:
            raise BadData(
                f'{file}: columns {places[0] + 1} and {places[1] + 1} are both headed "{name}". '
                f'Call the one that is meant "{name} (1)" or "{name} (2)".'
            )
        if places:
            found[places[0]] = name
    names = [found.get(place, name) for place, name in enumerate(names)]
    names = [name or f"Column {place}" for place, name in enumerate(names, 1)]
    taken, seen = set(names), Counter[str]()
    for place, name in enumerate(names):
        seen[name] += 1
        if seen[name] > 1:
            while f"{name} ({seen[name]})" in taken:
                seen[name] += 1
            names[place] = f"{name} ({seen[name]})"
    return tuple(names)


def _loosely(name: str, keys: Sequence[str]) -> list[int]:
    """The places that a wildcard means, or a numbered name such as `Value (2)`."""
    numbered = _NUMBERED.search(name)
    base, number = (name[: numbered.start()], int(numbered[1])) if numbered else (name, 0)
    if isinstance(name, Wildcard):
        places = [place for place, key in enumerate(keys) if Wildcard(base).fits(key)]
    else:
        plain = name_key(base)
        places = [place for place, key in enumerate(keys) if key == plain] if number else []
    return places[number - 1 : number] if number else places
