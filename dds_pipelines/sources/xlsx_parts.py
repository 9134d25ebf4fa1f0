"""What calamine does not tell: a worksheet's size before it is loaded, and its error cells."""

import re
from xml.etree import ElementTree
from zipfile import ZipFile

from dds_pipelines.core.errors import BadData

# A worksheet is held in memory whole, with its empty cells.
MAX_UNPACKED_BYTES = 2**30
MAX_CELLS = 30_000_000

_CELL = r"([A-Z]{1,3})(\d{1,7})"
_EXTENT = re.compile(rf'<(?:\w+:)?dimension ref="[A-Z\d]+:{_CELL}"'.encode())
_ERROR = re.compile(
    rf'<(?:\w+:)?c (?=[^>]*\bt="e")[^>]*\br="{_CELL}"[^>]*(?<!/)>.*?v>(#[^<]*)<'.encode(), re.S
)


def check_unpacked_size(archive: ZipFile, file: str) -> None:
    if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise BadData(f"{file} unpacks to more than 1 GB. Save it as CSV or Parquet.")


def error_cells(archive: ZipFile, sheet: str, file: str) -> dict[int, dict[int, str]]:
    """Such as #DIV/0!, by line and column place. calamine would pass them off as empty."""
    errors: dict[int, dict[int, str]] = {}
    with archive.open(_part_of(archive, sheet)) as part:
        xml = part.read(2**16)
        if (extent := _EXTENT.search(xml)) and _number(extent[1]) * int(extent[2]) > MAX_CELLS:
            raise BadData(
                f'{file}: sheet "{sheet}" reaches to {(extent[1] + extent[2]).decode()}, more than '
                f"{MAX_CELLS:,} cells. Delete unused rows and columns, or save it as CSV."
            )
        while xml:
            more = part.read(2**20)
            whole = max(xml.rfind(b"row>"), 0) if more else len(xml)
            if b't="e"' in xml:
                for letters, line, error in _ERROR.findall(xml, 0, whole):
                    errors.setdefault(int(line), {})[_number(letters) - 1] = error.decode()
            xml = xml[whole:] + more
    return errors


def _part_of(archive: ZipFile, sheet: str) -> str:
    book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    entry = next(e for e in book.iterfind("{*}sheets/{*}sheet") if e.get("name") == sheet)
    link = next(value for key, value in entry.items() if key.endswith("}id"))
    target = {e.get("Id"): e.attrib["Target"] for e in links}[link]
    return target[1:] if target.startswith("/") else f"xl/{target}"


def _number(letters: bytes) -> int:
    return sum((letter - 64) * 26**place for place, letter in enumerate(reversed(letters)))
