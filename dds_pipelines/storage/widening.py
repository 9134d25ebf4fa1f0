"""Which PostgreSQL type holds every value of two others, unchanged."""

import re

_INTEGER_DIGITS = {"smallint": 5, "integer": 10, "bigint": 19}
_FLOATS = ("real", "double precision")
_SIZED = re.compile(r"([a-z ]+?)(?:\((\d+)(?:,(-?\d+))?\))?( with(?:out)? time zone)?")
_MOST_DIGITS = 1000


def is_float(sql_type: str) -> bool:
    """Whether the type is a floating-point number."""
    return sql_type in _FLOATS


def widest(first: str, second: str) -> str | None:
    """The narrowest type that holds both, or None if the two are of different kinds."""
    if first == second:
        return first
    if first.endswith("[]") and second.endswith("[]"):
        element = widest(first[:-2], second[:-2])
        return element and f"{element}[]"
    if first in _INTEGER_DIGITS and second in _INTEGER_DIGITS:
        return max(first, second, key=_INTEGER_DIGITS.__getitem__)
    if is_float(first) and is_float(second):
        return "double precision"
    one, other = _SIZED.fullmatch(first), _SIZED.fullmatch(second)
    if not one or not other:
        return None
    names = {one[1], other[1]}
    if names <= {"numeric", *_INTEGER_DIGITS}:
        return _widest_numeric(_digits(one), _digits(other))
    if names <= {"text", "character varying", "character"}:
        return _widest_text(one, other)
    if names == {"date", "timestamp"}:
        timestamp = one if one[1] == "timestamp" else other
        return timestamp[0] if timestamp[4] == " without time zone" else None
    if len(names) == 1 and one[4] == other[4] and one[1] in ("timestamp", "time", "bit varying"):
        return max(one, other, key=lambda kind: int(kind[2] or 2**31))[0]
    return None


def _digits(kind: re.Match[str]) -> tuple[int, int] | None:
    """Before and after the point."""
    if kind[1] in _INTEGER_DIGITS:
        return _INTEGER_DIGITS[kind[1]], 0
    return (int(kind[2]) - int(kind[3] or 0), int(kind[3] or 0)) if kind[2] else None


def _widest_numeric(one: tuple[int, int] | None, other: tuple[int, int] | None) -> str:
    if one is None or other is None:
        return "numeric"
    whole, scale = map(max, one, other)
    return f"numeric({whole + scale},{scale})" if whole + scale <= _MOST_DIGITS else "numeric"


def _widest_text(one: re.Match[str], other: re.Match[str]) -> str:
    if "text" in (one[1], other[1]):
        return "text"
    if not one[2] or not other[2]:
        return "character varying"
    name = "character" if one[1] == other[1] == "character" else "character varying"
    return f"{name}({max(int(one[2]), int(other[2]))})"
