"""What the headers of meter data say, in the languages of the portals that have been tried."""

import re

_CAMEL_CASE = re.compile(r"(?<=[a-zäöü])(?=[A-ZÄÖÜ])")


class Words:
    """Tells whether a header has one of some words. A * stands for more letters."""

    def __init__(self, words: str) -> None:
        choices = "|".join(word.replace("*", r"\w*") for word in words.split())
        self._pattern = re.compile(rf"\b({choices})\b")

    def occur_in(self, header: str) -> bool:
        plain = _CAMEL_CASE.sub(" ", header).replace("_", " ").lower()
        return self._pattern.search(plain) is not None


START = Words("start* begin* from von ab van vanaf fra od début debut desde")
END = Words(
    "end ende enddat* endzeit* enduhr* ending until to bis tot til do fin eind* slut* hasta"
)
# A meter is read when its interval is over.
READ_AT = Words("messzeitpunkt ablesezeit* settlementdate horodate")
TIME = Words("*time* *zeit* *stamp* *date *datum ts epoch unix moment created")
HOUR = Words("hour hr he stunde uur hora heure ora")
# What numbers the parts of a day.
SLOT = Words("hour hr he stunde uur hora heure ora *period* *interval* slot position quarter")
UTC = Words("utc gmt")
# From the surest sign of a point of measurement to the weakest.
POINT = (
    Words(
        "z[aä]e?hlpunkt* målepunkt* mittauspiste* esiid ean* "
        "mprn mpan nmi pod cups cpe prm messlokation* marktlokation* malo"
    ),
    Words("point station site messstelle* region"),
    Words("meter meternummer z[aä]e?hler z[aä]e?hlernummer contador serial device sensor plant"),
)
VARIETY = Words("obis* register read.type direction *richtung channel kanal variety quantity")
KIND = Words("type typ kind art unit units *einheit eenheid")
IDENTIFIER = Words("id nr no number *nummer serial code contract anlage factor type typ index")
FLAG = Words("*status* quality qualit[aä]e?t kwaliteit kvalitet laatu estado obtenci[oó]n flag*")
# These head a column of flags only if it holds no numbers.
ESTIMATE = Words("ersatzwert geschat estimated gemessen missing validat*")
UNIT_COLUMN = Words("unit units *einheit eenheid *enhed *enhet uom")

_UNIT = re.compile(
    r"(?<![^\W_])(?:(?:[A-Z]{3}|[€$£]|[cC]t|[cC]ent|snt|p|c|[øö]re)/)?"
    r"(?:(?i:[kmg]?(?:wh|varh?|vah)|[kmg]w|kva|n?m[3³]|[mg]j|hz|°c)|W|%)(?:/(?:h|s|m²))?(?![^\W_])"
    r"|(?<=[(\[])(?:[VAl]|bar)(?=[)\]])|(?<=[a-z])[KM]wh$"
)
_SPELLINGS = {unit.lower(): unit for unit in ("kWh", "kW", "Wh", "kvarh", "kvar")} | {"m3": "m³"}
_METERED = re.compile(r"(?i)[kmg]?(wh|varh?|vah?)|[kmg][wj]|n?m[3³]|therms?|ccf|(?-i:W|l)")
_QUANTITY = re.compile(r"\d ?[^\W\d]+")
_IN_BRACKETS = re.compile(r"\[([^\[\]]{1,8})\]")
_METERING_POINT = re.compile(r"\b[A-Z]{2}\d{4}\w{20,}\b")
_DATE = r"(?:\d\d?[./]\d\d?[./]\d{4}|\d{4}-\d\d-\d\d)(?: \d\d:\d\d(?::\d\d)?)?"
_ENERGY = r"(?i:[kmg]?wh|m[3³])"
# A range of dates, or a total before its unit, as in "Load (306,499 kWh)".
_CHANGING = re.compile(
    rf"{_DATE}(?: ?(?:-|–|to|bis) ?{_DATE})?"
    rf"|(?<![\w.,])-?\d+(?:(?:[.,]\d+)*(?= ?{_ENERGY}\))|(?:[.,]\d\d+)?[.,]\d+(?= ?{_ENERGY}))"
)


def unit_in(header: str) -> str | None:
    """The unit that a header names, such as kWh in `Verbrauch (in kWh)`."""
    if known := _UNIT.search(header):
        return spelt_unit(known[0])
    bracketed = _IN_BRACKETS.search(header)
    return bracketed[1] if bracketed else None


def spelt_unit(unit: str) -> str:
    """The usual form of a unit such as KWH."""
    return _SPELLINGS.get(unit.lower(), unit)


def is_metered(unit: str) -> bool:
    """Whether it is a usual spelling of a unit of energy, power or volume."""
    return _METERED.fullmatch(unit) is not None


def without_quantities(text: str) -> str:
    """The text without such as "11 kW", which is not the unit of a file's values."""
    return _QUANTITY.sub("", text)


def point_in(header: str) -> str | None:
    """The number of a metering point, which some portals put into the header."""
    found = _METERING_POINT.search(header)
    return found[0] if found else None


def lasting_name(header: str) -> str:
    """The header with * for what changes with each download."""
    return _CHANGING.sub("*", header)


def variety_in(header: str) -> str:
    """A short name for what a column holds: its header without unit, number and dates."""
    name = header
    if point := _METERING_POINT.search(name):
        name = re.sub(r"^[-\s]*(\(?\d{6,}\)?)?", "", name[point.end() :])
    name = lasting_name(name)
    if unit := _UNIT.search(name) or _IN_BRACKETS.search(name):
        name = name.replace(unit[0], "*", 1)
    name = re.sub(r"[(\[][^()\[\]]*\*[^()\[\]]*[)\]]|\b(in|ab) \*|\*", " ", name)
    return " ".join(name.split()).strip(" -_,.:") or "value"
