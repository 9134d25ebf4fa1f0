"""Finds the date in a delivery's name, to tell whether it is older than another."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

# Year and month, and then as many of day, hour, minute and second as the name gives.
Moment = tuple[int, ...]

# The first letters of each month in English, German and Danish.
_MONTHS = ["jan", "feb", "mar|mär|mrz", "apr", "may|mai|maj", "jun"]
_MONTHS += ["jul", "aug", "sep", "oct|okt", "nov", "dec|dez"]
_PARTS = {
    "Y": r"(?P<year>199\d|20\d\d)",
    "y": r"(?P<year>\d\d)",
    "M": r"(?P<month>\d\d)",
    "m": r"(?P<month>\d\d?)",
    "N": rf"(?<![^\W\d_])(?P<month>{'|'.join(_MONTHS)})"
    r"(uary?|ruary?|ch|ts|z|il|[eiy]|ust|t|tember|ober|ember)?(?![^\W\d_])",
    "D": r"(?P<day>\d\d)",
    "d": r"(?P<day>\d\d?)",
    "-": r"[-_./, ]",
    # Keeps 13.04.2023_10.15 from being read as 15 October.
    "^": r"(?<!\d\d[-_./]\d\d[-_./ ])",
    ".": r"\.",
    "~": r"[-_., ]{0,2}",
}
_TIME = (
    r"(?:[-_T ]?(?P<hour>[01]\d|2[0-3])[-_.:]?(?P<minute>[0-5]\d)(?:[-_.:]?(?P<second>[0-5]\d))?)?"
)
# The first group of formats that fits decides. Within one, each format is a possible reading.
_FORMATS = (
    {"ymd": "^Y-m-d"},
    {"dmy": "d.m.Y"},
    {"dmy": "d-m-Y", "mdy": "m-d-Y"},
    {"ymd": "YMD", "dmy": "DMY", "mdy": "MDY"},
    {"dNy": "d~N~Y", "Ndy": "N~d-~Y", "yNd": "Y~N~d"},
    {"dmy": "D.M.y", "ymd": "y.M.D"},
    {"dmy": "D-M-y", "mdy": "M-D-y", "ymd": "y-M-D"},
    {"Ny": "N~Y", "yN": "Y~N"},
    {"ym": "Y-M", "my": "M-Y"},
)


def has_date(name: str) -> bool:
    """Whether a delivery's name holds a date."""
    return bool(_readings(name))


def is_older(name: str, other: str, date_order: str | None = None) -> bool | None:
    """Whether `name` holds an earlier date than `other`. None if that depends on the reading."""
    ours, theirs = _readings(name), _readings(other)
    # One sender keeps to one format, so a date with one reading settles a date with two.
    shared = [order for order in ours if order in theirs]
    shared = [order for order in shared if order == date_order] or shared
    pairs = [(ours[order], theirs[order]) for order in shared]
    pairs = pairs or [(a, b) for a in ours.values() for b in theirs.values()]
    answers = {a[: len(b)] < b[: len(a)] for a, b in pairs}
    return None if len(answers) > 1 else True in answers


def _readings(name: str) -> dict[str, Moment]:
    """The latest date in the file's own name, or else in its path, by the order of its parts."""
    for text in (name.rpartition("/")[2], name):
        for formats in _FORMATS:
            found = {
                order: max(_moments(form, text), default=()) for order, form in formats.items()
            }
            if any(found.values()):
                return {order: moment for order, moment in found.items() if moment}
    return {}


def _moments(form: str, text: str) -> Iterator[Moment]:
    pattern = "".join(_PARTS[part] for part in form) + _TIME * ("d" in form.lower())
    for match in re.finditer(rf"(?<!\d){pattern}(?!\d)", text, re.IGNORECASE):
        parts = match.groupdict()
        year, month = int(parts["year"]), _month(parts["month"])
        year += 2000 * (year < 100)
        rest = [int(n) for name in ("day", "hour", "minute", "second") if (n := parts.get(name))]
        with suppress(ValueError):
            datetime(year, month, rest[0] if rest else 1)
            yield (year, month, *rest)


def _month(written: str) -> int:
    if written.isdecimal():
        return int(written)
    return next(n for n, names in enumerate(_MONTHS, 1) if re.match(names, written, re.IGNORECASE))
