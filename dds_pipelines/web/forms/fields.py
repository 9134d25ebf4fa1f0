"""How the values of a config file are shown in a form, and read back from it."""

import csv
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from dds_pipelines.config.validation import adapter


@dataclass(frozen=True)
class FieldFormat:
    """Converts between a config value and the text in its form field."""

    show: Callable[[Any], str]
    # None leaves the field out of the file. Raises ValueError.
    read: Callable[[str], Any]


def _text(value: Any) -> str:
    return "" if value is None else str(value).strip()


def _line(value: Any) -> str:
    # A one-line input drops line ends, which would count as an edit.
    return _text(value).replace("\n", " ")


def _flag(value: Any) -> str:
    try:
        return "on" if adapter(bool).validate_python(value) else ""
    except ValidationError:
        return ""


def whole_number(text: Any) -> Any:
    """Read a whole number. Other text is returned as it is, for the model to refuse."""
    return int(text) if re.fullmatch(r"[0-9]{1,18}", str(text)) else text or None


def split_list(text: str) -> list[str]:
    """Split a text at its commas. An entry that holds a comma goes in double quotes."""
    try:
        rows = csv.reader(text.splitlines(), skipinitialspace=True)
        return [entry.strip() for row in rows for entry in row if entry.strip()]
    except csv.Error as error:
        raise ValueError(f"This is not a list: {error}.") from None


def _joined(value: Any) -> str:
    entries = map(_text, value if isinstance(value, list | tuple) else [value])
    return ", ".join(
        '"' + entry.replace('"', '""') + '"' if "," in entry or '"' in entry else entry
        for entry in entries
    )


def _pairs(values: FieldFormat) -> FieldFormat:
    def show(mapping: Any) -> str:
        pairs = mapping.items() if isinstance(mapping, Mapping) else ()
        return "\n".join(f"{key} = {values.show(value)}" for key, value in pairs)

    def read(text: str) -> dict[str, Any] | None:
        mapping: dict[str, Any] = {}
        for line in filter(str.strip, text.split("\n")):
            key, _, value = map(str.strip, line.partition("="))
            if not (key and value):
                raise ValueError(f'Write "{line[:80]}" as name = value.')
            if key in mapping:
                raise ValueError(f'"{key}" occurs twice.')
            mapping[key] = values.read(value)
        return mapping or None

    return FieldFormat(show, read)


LINE = FieldFormat(_line, lambda text: text or None)
PROSE = FieldFormat(_text, lambda text: text or None)
FLAG = FieldFormat(_flag, bool)
NUMBER = FieldFormat(_line, whole_number)
# Browsers send a time without its zero seconds.
TIME = FieldFormat(lambda value: re.sub(r"(T\d\d:\d\d):00$", r"\1", _line(value)), LINE.read)
LIST = FieldFormat(_joined, lambda text: split_list(text) or None)
ADDRESSES = FieldFormat(_joined, lambda text: re.findall(r"[^\s,;]+", text) or None)
LABELS = _pairs(LINE)
CONDITIONS = _pairs(LIST)
