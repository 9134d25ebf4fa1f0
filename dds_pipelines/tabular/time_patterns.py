"""The formats of dates and times, as regular expressions with one named group per part."""

import re

_MONTH_NAMES = (  # English, German and Danish
    "january januar jan jänner jän",
    "february februar feb",
    "march märz marts mar mär mrz",
    "april apr",
    "may mai maj",
    "june juni jun",
    "july juli jul",
    "august aug",
    "september sep sept",
    "october oktober oct okt",
    "november nov",
    "december dezember dec dez",
)
MONTHS = {name: n for n, names in enumerate(_MONTH_NAMES, 1) for name in names.split()}

_OFFSET = r"z|(?:utc|gmt)?[+-](?P<offset_hours>\d\d?)(?::?(?P<offset_minutes>\d\d))?|utc|gmt"
_TIME = (
    r"(?:(?:t|,? +)(?P<hour>\d{1,2})[:.](?P<minute>\d\d)"
    r"(?:[:.](?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    rf"(?: *(?P<half>[ap]m))? *(?P<offset>{_OFFSET})?(?: uhr)?)?$"
)
_YEAR, _MONTH, _DAY = r"(?P<year>\d{4})", r"(?P<month>\d{1,2})", r"(?P<day>\d{1,2})"
_LETTER = r"(?u:[^\W\d_])"
_NAME = rf"(?P<name>{_LETTER}{{3,9}})\.?"
_ORDINAL = r"(?:st|nd|rd|th)?"

# All are matched against shapes in lower case, so none may ask for a certain digit.
YEAR_FIRST = rf"^{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}{_TIME}"
DOTTED = rf"^{_DAY}\. ?{_MONTH}\. ?{_YEAR}{_TIME}"
EITHER_ORDER = rf"^{_DAY}[-/]{_MONTH}[-/]{_YEAR}{_TIME}"
RARE = (
    rf"^{_DAY}{_ORDINAL}[-./ ]*{_NAME}[-/, ]*{_YEAR}{_TIME}",
    rf"^{_NAME}[-/ ]*{_DAY}{_ORDINAL}[-/, ]+{_YEAR}{_TIME}",
    rf"^(?P<recent_year>\d{{4}})(?P<month>\d\d)(?P<day>\d\d){_TIME}",
    rf"^{_YEAR}-{_MONTH}-{_DAY}[t ](?P<hour>\d\d)(?P<offset>{_OFFSET})?$",
)

# The formats that count from 1970, with the digits from their unit down to a microsecond.
UNIX_FORMATS = {"unix": 6, "unix_ms": 3}

_DIRECTIVES = {
    "Y": _YEAR,
    "y": r"(?P<short_year>\d\d)",
    "m": _MONTH,
    "d": _DAY,
    "b": _NAME,
    "B": _NAME,
    "a": f"{_LETTER}+",
    "A": f"{_LETTER}+",
    "H": r"(?P<hour>\d{1,2})",
    "I": r"(?P<hour>\d{1,2})",
    "M": r"(?P<minute>\d\d)",
    "S": r"(?P<second>\d\d)",
    "f": r"(?P<fraction>\d+)",
    "p": r"(?P<half>[ap]m)",
    "z": rf"(?P<offset>{_OFFSET})",
    "%": "%",
}


def pattern_of(time_format: str) -> str:
    """Turn a strptime format into a pattern. Arrow's strptime would make 31 February March."""
    expanded = time_format.replace("%F", "%Y-%m-%d").replace("%T", "%H:%M:%S")
    # Where digits follow digits, only fixed widths tell the parts apart.
    packed = re.search("%[YymdHIMS]%[YymdHIMS]", expanded)
    pattern = ""
    for directive, literal in re.findall("%-?(.?)|(.)", expanded):
        if literal:
            pattern += " +" if literal == " " else re.escape(literal.lower())
        elif directive in _DIRECTIVES:
            part = _DIRECTIVES[directive]
            pattern += part.replace(r">\d{1,2}", r">\d\d") if packed else part
        else:
            known = " ".join(f"%{letter}" for letter in _DIRECTIVES)
            raise ValueError(f"%{directive} is unknown in a time format. Use {known}.")
    parts = re.findall(r"\?P<(\w+)>", pattern)
    if len(set(parts)) < len(parts) or not {"year", "short_year"} & set(parts):
        raise ValueError(
            "The format lacks the year, or has a part twice. Use %Y or %y once, or write unix."
        )
    return f"^{pattern}$"
