"""index.xml: the description of an audit export's tables."""

import re
from dataclasses import dataclass
from xml.etree.ElementTree import Element, ParseError, XMLParser

from dds_pipelines.core.errors import BadData, DdsError
from dds_pipelines.sources.folders import File
from dds_pipelines.tabular.columns import Column, ColumnType
from dds_pipelines.tabular.headers import column_names

_MOST_BYTES = 32 * 2**20
_ENCODINGS = {
    "ANSI": "windows-1252",
    "Macintosh": "mac-roman",
    "OEM": "cp850",
    "UTF16": "utf-16-le",
    "UTF7": "utf-7",
    "UTF8": "utf-8",
}
# Producers also write a control character by its name.
_SIGNS = {"crlf": "\r\n", r"\r\n": "\r\n", "lf": "\n", r"\n": "\n", "tab": "\t", r"\t": "\t"}


@dataclass(frozen=True)
class IndexField:
    """One column, and how its values are written."""

    column: Column
    is_key: bool
    # Of a number without a decimal mark: how many of its digits are decimal places.
    implied_places: int
    date_format: str
    # In a record of fixed length, counted from 0.
    span: tuple[int, int] | None


@dataclass(frozen=True)
class RecordFormat:
    """How one data file holds its table."""

    fields: tuple[IndexField, ...]
    encoding: str
    decimal: str
    grouping: str
    skipped_bytes: int
    # Counted from 1.
    first_record: int
    last_record: int | None
    # A year of two digits below it is in this century.
    epoch: int
    record_delimiter: str
    # Of records of variable length.
    column_delimiter: str
    quote: str
    # Of records of fixed length that have no delimiter.
    record_length: int | None


@dataclass(frozen=True)
class DescribedTable:
    """A table as an index describes it. A faulty description stops only that table."""

    name: str
    url: str
    layout: RecordFormat | DdsError


def read_index(file: File) -> list[DescribedTable]:
    """The tables of all media. Commands are never run, and the DTD is not read."""
    parser, size = XMLParser(), 0
    try:
        with file.open() as stream:
            while chunk := stream.read(2**20):
                # Some producers put an empty line before the declaration.
                parser.feed(chunk if size else chunk.lstrip(b" \t\r\n"))
                if (size := size + len(chunk)) > _MOST_BYTES:
                    raise BadData(f"{file.name} is larger than 32 MB.")
        root: Element = parser.close()
    except (ParseError, LookupError, ValueError) as error:
        raise BadData(f"{file.name} is not XML: {error}.") from None
    if root.tag.rpartition("}")[2] != "DataSet":
        raise BadData(f"{file.name} describes no audit export: it has no DataSet.")
    tables = []
    for table in root.iterfind("{*}Media/{*}Table"):
        url = _text(table, "URL")
        name = _text(table, "Name") or url
        layout: RecordFormat | DdsError
        try:
            layout = _layout(table, file.name)
        except ValueError as error:
            layout = BadData(f"{file.name}, table {name}: {error}.")
        tables.append(DescribedTable(name, url, layout))
    return tables


def _layout(table: Element, file: str) -> RecordFormat:
    body = _find(table, "VariableLength")
    if (body := _find(table, "FixedLength") if body is None else body) is None:
        raise ValueError("it has neither VariableLength nor FixedLength")
    elements = [entry for entry in body if entry.tag.endswith(("Column", "PrimaryKey"))]
    if not elements:
        raise ValueError("it has no columns")
    names = column_names([_text(entry, "Name") for entry in elements], (), file)
    is_fixed = body.tag.endswith("FixedLength")
    first, last = _range(_find(table, "Range"))
    layout = RecordFormat(
        tuple(_field(e, name, is_fixed) for e, name in zip(elements, names, strict=True)),
        next((v for k, v in _ENCODINGS.items() if _find(table, k) is not None), "windows-1252"),
        _text(table, "DecimalSymbol") or ",",
        _sign(table, "DigitGroupingSymbol", "."),
        _number(table, "SkipNumBytes") or 0,
        first,
        last,
        30 if (epoch := _number(table, "Epoch")) is None else epoch % 100,
        _sign(body, "RecordDelimiter", "") or "\r\n",
        "" if is_fixed else _sign(body, "ColumnDelimiter", "") or ";",
        _sign(body, "TextEncapsulator", '"'),
        _number(body, "Length") or None,
    )
    if layout.decimal not in (",", "."):
        raise ValueError(f'the DecimalSymbol "{layout.decimal}" is neither a comma nor a point')
    ends = [field.span[1] for field in layout.fields if field.span]
    if layout.record_length and max(ends, default=0) > layout.record_length:
        raise ValueError("a column ends beyond the Length of a record")
    return layout


def _field(element: Element, name: str, is_fixed: bool) -> IndexField:
    kind: ColumnType = "text"
    # Some producers quote the T between date and time.
    date_format = re.sub("['\"]", "", _text(element, "Date/Format").upper()) or "DD.MM.YYYY"
    if _find(element, "Numeric") is not None:
        # Accuracy is 0 by default, also for the prices of some producers, so it gives no type.
        kind = "decimal"
    elif _find(element, "Date") is not None:
        kind = "timestamp" if "H" in date_format else "date"
    span = None
    if is_fixed:
        first, last = _range(_find(element, "FixedRange"))
        if last is None or last < first:
            raise ValueError(f'the column "{name}" has no usable FixedRange')
        span = first - 1, last
    places = _number(element, "Numeric/ImpliedAccuracy") or 0
    if places > 100:
        raise ValueError(f'the column "{name}" has an ImpliedAccuracy of over 100')
    return IndexField(
        Column(name, kind), element.tag.endswith("PrimaryKey"), places, date_format, span
    )


def _range(element: Element | None) -> tuple[int, int | None]:
    """The first and the last place, counted from 1."""
    if element is None:
        return 1, None
    if (first := _number(element, "From")) == 0 and element.tag.endswith("FixedRange"):
        raise ValueError("a FixedRange starts at 0, but places are counted from 1")
    first, length = first or 1, _number(element, "Length")
    return first, _number(element, "To") if length is None else first + length - 1


def _find(parent: Element, path: str) -> Element | None:
    return parent.find("/".join(f"{{*}}{tag}" for tag in path.split("/")))


def _text(parent: Element, path: str) -> str:
    found = _find(parent, path)
    return "" if found is None else "".join(found.itertext()).strip()


def _sign(parent: Element, tag: str, default: str) -> str:
    """A delimiter or symbol, which may be blank. An empty element says that there is none."""
    if (found := _find(parent, tag)) is None:
        return default
    return _SIGNS.get((found.text or "").lower(), found.text or "")


def _number(parent: Element, path: str) -> int | None:
    if (text := _text(parent, path)) and not re.fullmatch("[0-9]{1,9}", text):
        raise ValueError(f'the {path.rpartition("/")[2]} "{text}" is not a number')
    return int(text) if text else None
