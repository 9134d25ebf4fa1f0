"""The parts of a workbook's ZIP archive: small ones as settings, long ones as runs of elements."""

import io
import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple
from xml.parsers import expat
from xml.sax.saxutils import escape, quoteattr
from zipfile import ZipFile

import numpy as np
import numpy.typing as npt

MAX_UNPACKED_BYTES = 4 * 2**30
MAX_ELEMENT_BYTES = 8 * 2**20  # one row, or one shared string
_MAX_STRINGS_BYTES = 2**30
_MAX_RATIO, _RATIO_FROM_BYTES = 200, 64 * 2**20  # real workbooks shrink 5 to 30 times
_MAX_SETTINGS_BYTES, _MAX_SETTINGS = 64 * 2**20, 100_000
_RUN_BYTES = (2**18, 2**20)  # the first run is short, since often only the header is wanted

_ASIDE = re.compile(rb"<!\[CDATA\[(.*?)]]>|(<!--.*?-->)|<!.*", re.S)

Places = npt.NDArray[np.int64]


class TooLarge(Exception):
    """A workbook is past a limit. The message completes the sentence "The workbook ..."."""


class SheetEntry(NamedTuple):
    """A worksheet as its workbook lists it."""

    name: str
    part: str
    visible: bool


class ElementRun(NamedTuple):
    """Whole elements that follow one another."""

    xml: bytes
    prefix: bytes  # of their namespace, with its colon
    declaration: bytes  # of the part, which names its encoding

    def tags(self) -> Places:
        return np.flatnonzero(np.frombuffer(self.xml, np.uint8) == ord("<"))

    def opening(self, name: bytes, tags: Places) -> Places:
        """Those of the tags that open such an element."""
        codes, name = np.frombuffer(self.xml, np.uint8), self.prefix + name
        for place, letter in enumerate(name, 1):
            tags = tags[codes.take(tags + place, mode="clip") == letter]
        return tags[codes.take(tags + len(name) + 1, mode="clip") < ord("A")]


class Package:
    """What a workbook says about itself. It keeps no file open."""

    def __init__(self, archive: ZipFile) -> None:
        unpacked = sum(part.file_size for part in archive.infolist())
        if unpacked > MAX_UNPACKED_BYTES:
            raise TooLarge("unpacks to more than 4 GB")
        packed = sum(part.compress_size for part in archive.infolist())
        if unpacked > max(_RATIO_FROM_BYTES, _MAX_RATIO * packed):
            raise TooLarge(f"unpacks to more than {_MAX_RATIO} times its size")
        self._names = {name.replace("\\", "/").lower(): name for name in archive.namelist()}
        book = self._settings(archive, "xl/workbook.xml", "sheets/sheet", "workbook/workbookPr")
        (links,) = self._settings(
            archive, "xl/_rels/workbook.xml.rels", "Relationships/Relationship"
        )
        parts = {
            link["Id"]: posixpath.normpath(posixpath.join("/xl", link["Target"]))[1:].lower()
            for link in links
            if link["Type"].endswith("/worksheet")
        }
        self.sheets = [
            SheetEntry(
                e["name"], self._names[parts[e["id"]]], e.get("state", "visible") == "visible"
            )
            for e in book[0]
            if e["id"] in parts
        ]
        self.strings_part = self._names.get("xl/sharedstrings.xml")
        if self.strings_part and archive.getinfo(self.strings_part).file_size > _MAX_STRINGS_BYTES:
            raise TooLarge("has more than 1 GB of shared strings")
        self._from_1904 = any(e.get("date1904") in ("1", "true") for e in book[1])
        self._styles = self._number_formats(archive)

    def excerpt(self, rows: bytes, strings: bytes) -> io.BytesIO:
        """A workbook of one sheet, whose numbers mean the dates that they mean in this one."""
        relation = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
        link = '<Relationships><Relationship Id="a" Type="{}/{}" Target="{}"/></Relationships>'
        parts: dict[str, str | bytes] = {
            "_rels/.rels": link.format(relation, "officeDocument", "xl/workbook.xml"),
            "xl/_rels/workbook.xml.rels": link.format(relation, "worksheet", "worksheets/a.xml"),
            "xl/workbook.xml": f'<workbook xmlns:r="{relation}">'
            f'<workbookPr date1904="{self._from_1904:d}"/>'
            '<sheets><sheet name="a" sheetId="1" r:id="a"/></sheets></workbook>',
            "xl/styles.xml": self._styles,
            "xl/sharedStrings.xml": strings,
            "xl/worksheets/a.xml": rows,
        }
        with ZipFile(stream := io.BytesIO(), "w") as archive:
            for name, content in parts.items():
                archive.writestr(name, content)
        stream.seek(0)
        return stream

    def _number_formats(self, archive: ZipFile) -> str:
        """The styles without fonts and colours, which can run to many megabytes."""
        if "xl/styles.xml" not in self._names:
            return "<styleSheet></styleSheet>"
        formats, styles = self._settings(archive, "xl/styles.xml", "numFmts/numFmt", "cellXfs/xf")
        codes = "".join(
            f"<numFmt numFmtId={quoteattr(e['numFmtId'])} formatCode={quoteattr(e['formatCode'])}/>"
            for e in formats
            if e.get("formatCode")
        )
        uses = "".join(f"<xf numFmtId={quoteattr(e.get('numFmtId', '0'))}/>" for e in styles)
        return f"<styleSheet><numFmts>{codes}</numFmts><cellXfs>{uses}</cellXfs></styleSheet>"

    def _settings(self, archive: ZipFile, part: str, *paths: str) -> list[list[dict[str, str]]]:
        """For each "parent/element", the attributes of all such elements."""
        found: dict[str, list[dict[str, str]]] = {path: [] for path in paths}
        above = [""]

        def start(name: str, attributes: dict[str, str]) -> None:
            above.append(name.rpartition(":")[2])
            if (kept := found.get(f"{above[-2]}/{above[-1]}")) is not None:
                kept.append({key.rpartition(":")[2]: text for key, text in attributes.items()})
            if len(kept or above) > _MAX_SETTINGS:
                raise TooLarge(f"has more than {_MAX_SETTINGS:,} entries in {part}")

        if archive.getinfo(self._names[part]).file_size > _MAX_SETTINGS_BYTES:
            raise TooLarge(f"has more than 64 MB in {part}")
        parser = expat.ParserCreate()
        parser.StartElementHandler, parser.EndElementHandler = start, lambda _: above.pop()
        with archive.open(self._names[part]) as stream:
            parser.ParseFile(stream)
        return list(found.values())


def runs(archive: ZipFile, part: str, parent: bytes, child: bytes) -> Iterator[ElementRun]:
    """The children of one element, a few megabytes at a time."""
    with archive.open(part) as stream:
        xml = _plain(stream.read(_RUN_BYTES[0]))
        while not (top := re.search(rb"<([\w.-]+:|)%b\b[^>]*>" % parent, xml)):
            if len(xml) > MAX_ELEMENT_BYTES or not (more := stream.read(2**20)):
                raise ValueError(f"{part} lacks <{parent.decode()}>")
            xml = _plain(xml + more)
        declaration = b"".join(re.findall(rb"<\?xml\s[^>]*>", xml[: top.start()])[:1])
        prefix, xml = top[1], b"" if top[0].endswith(b"/>") else xml[top.end() :]
        closing = b"</" + prefix + parent
        while not top[0].endswith(b"/>"):
            whole = xml.find(b"<!") % (len(xml) + 1) if b"!" in xml else len(xml)
            if (end := xml.find(closing, 0, whole)) >= 0:
                yield ElementRun(xml[:end], prefix, declaration)
                break
            if (end := xml.rfind(b"<" + prefix + child, 0, whole)) > 0:
                yield ElementRun(xml[:end], prefix, declaration)
                xml = xml[end:]
            if len(xml) > MAX_ELEMENT_BYTES:
                raise TooLarge("has a row or a text of more than 8 MB")
            if not (more := stream.read(_RUN_BYTES[1])):
                raise ValueError(f"{part} is cut off")
            xml = _plain(xml + more)
        while stream.read(2**20):  # the checksum is compared at the end
            pass


def _plain(xml: bytes) -> bytes:
    """Without comments and CDATA sections, every "<" is a tag. An unfinished one stays."""

    def replacement(match: re.Match[bytes]) -> bytes:
        if match[1] is not None:
            return escape(match[1].decode("latin-1")).encode("latin-1")
        return b"" if match[2] else match[0]

    return _ASIDE.sub(replacement, xml) if b"!" in xml else xml
