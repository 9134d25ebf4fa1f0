"""Reads a delivery's date from its name, by the layout's `delivery_date.name_format`."""

import re
from datetime import datetime
from functools import lru_cache
from itertools import product

from dds_pipelines.core.calendars import YEARS
from dds_pipelines.tabular.time_patterns import MONTHS

_MONTH_NAMES = "|".join(sorted(MONTHS, key=len, reverse=True))
_DIRECTIVES = {
    "Y": r"\d{4}",
    "y": r"\d\d",
    "j": r"\d{3}",
    "b": _MONTH_NAMES,
    "B": _MONTH_NAMES,
    "z": r"Z|[+-]\d\d:?\d\d",
    **dict.fromkeys("mdHMS", r"\d\d?"),
}
_ENDINGS = r"(?:\.[a-z][a-z0-9]{0,6}){0,2}"
# It only says how the delivery is written.
_PREFIX = r"(?:transactional[-_. ]?)?"
# The first group that fits decides. Within one, each format is a possible reading.
_GUESSES = [
    *([f"%Y{mark}%m{mark}%d"] for mark in "-_."),
    ["%d.%m.%Y"],
    *([f"%d{mark}%m{mark}%Y", f"%m{mark}%d{mark}%Y"] for mark in "-_"),
    ["%Y%m%d"],
    ["%d%m%Y", "%m%d%Y"],
    *([mark.join(("%d", "%b", "%Y"))] for mark in ("", "-", " ")),
    *([f"%Y{mark}%m"] for mark in "-_"),
]
_TIMES = [
    *(a + b for b in ("%H%M%S", "%H-%M-%S", "%H:%M:%S", "%H%M") for a in ("T", "_", "-", " ", "")),
    "",
]


def check_format(name_format: str) -> str:
    """Return the format, or raise ValueError if no date can be read with it."""
    used = [letter for letter in re.findall("%(.?)", name_format) if letter != "%"]
    if unknown := [letter for letter in used if letter not in _DIRECTIVES]:
        raise ValueError(f"%{unknown[0]} is unknown. Use %{', %'.join(_DIRECTIVES)}.")
    if len(set(used)) < len(used):
        raise ValueError("A part of the date occurs twice. Write `*` for one of the two.")
    # Each part needs the one above it. That also catches %M for the month.
    for part, above in (("mbBj", "Yy"), ("d", "mbB"), ("H", "dj"), ("M", "H"), ("S", "M")):
        if set(part) & set(used) and not set(above) & set(used):
            raise ValueError(f'It lacks %{above[0]}. Write it like "list_%Y-%m-%d".')
    if not {"Y", "y"} & set(used):
        raise ValueError('It has no year. Write it like "list_%Y-%m-%d".')
    return name_format


def date_in(name: str, name_format: str) -> datetime | None:
    """The date in a delivery's path, with an offset if it has one. None if it does not fit."""
    parts = name.split("/")
    own = "/".join(parts[-1 - name_format.count("/") :])
    match = re.fullmatch(_PREFIX + _expression(name_format) + _ENDINGS, own, re.IGNORECASE)
    if match is None:
        return None
    found = match.groupdict()
    for letter in set("bB") & set(found):
        found["m"] = str(MONTHS[found.pop(letter).lower()])
    try:
        moment = datetime.strptime(" ".join(found.values()), " ".join(f"%{n}" for n in found))
    except ValueError:
        return None
    return moment if moment.year in YEARS else None


@lru_cache
def _expression(name_format: str) -> str:
    tokens, pattern = re.findall(r"%.|.", name_format), ""
    for before, token, after in zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False):
        if digits := _DIRECTIVES.get(token[1:]):
            # Without a mark between them, only their widths tell two numbers apart.
            if {before[1:], after[1:]} & set("YyjmdHMS"):
                digits = digits.replace(r"\d\d?", r"\d\d")
            # A `*` never takes a part of a number.
            pattern += r"(?<!\d)" * (before == "*") + f"(?P<{token[1]}>{digits})"
            pattern += r"(?!\d)" * (after == "*")
        else:
            pattern += "[^/]*" if token == "*" else re.escape(token[0])
    return pattern


def guess_format(stem: str, *, even_if_ambiguous: bool = False) -> str | None:
    """A format for a name like this one. None if it holds no date, or one with two readings."""
    for forms in _GUESSES:
        found: list[tuple[str, str]] = []
        for form, time in product(forms, _TIMES):
            written = re.search(rf"(?<!\d){_expression(form + time)}(?!\d)", stem, re.IGNORECASE)
            if written and date_in(written[0], form + time) and form not in dict(found):
                sides = (stem[: written.start()], stem[written.end() :])
                found.append((form, (form + time).join(s.replace("%", "%%") for s in sides)))
        if found:
            return found[0][1] if len(found) == 1 or even_if_ambiguous else None
    return None
