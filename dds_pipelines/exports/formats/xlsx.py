"""Writes an export as a workbook, with real dates and numbers.

The XML is put together in Arrow. Libraries take a Python call per cell, and round to 16 digits.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from decimal import Decimal
from functools import partial
from typing import IO, Any
from xml.sax.saxutils import escape

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xlsxwriter.utility import xl_col_to_name

from dds_pipelines.exports.formats.csv_layouts import Task
from dds_pipelines.exports.formats.layouts import Wide, header_of
from dds_pipelines.exports.formats.manifest import describe_series, summary
from dds_pipelines.exports.formats.protocol import DoesNotFit, numbers_of
from dds_pipelines.exports.formats.timestamps import Stamps
from dds_pipelines.exports.formats.zip import Members
from dds_pipelines.exports.series.clocks import DAY, SECOND
from dds_pipelines.exports.series.extraction import Extract
from dds_pipelines.exports.series.parallel import THREADS
from dds_pipelines.exports.series.readings import Numbers, Readings
from dds_pipelines.tabular.arrays import bytes_of, map_distinct, mask_of, offsets_of

MOST_ROWS, MOST_COLUMNS, _MOST_CHARACTERS = 1_048_576, 16_384, 32_767
_CELLS_AT_ONCE = 40_000
_SURE_DIGITS = 15
# Excel counts days from the end of 1899, and has a 29 February 1900 that never was.
_DAYS_TO_1970, _FIRST_TRUE_DAY = 25_569, 61
_OTHER_FORMAT = "or use the format csv or parquet."
# What XML cannot hold, and text that would be taken for the escape of such a character.
_ESCAPED = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")

_SHEETS = ("data", "points", "varieties", "about")
_XML = '<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n'
_SCHEMAS = "http://schemas.openxmlformats.org"
_MAIN = f'xmlns="{_SCHEMAS}/spreadsheetml/2006/main"'
_RELATION = f"{_SCHEMAS}/officeDocument/2006/relationships"
_PACKAGE = f"{_SCHEMAS}/package/2006"
_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml"
# Style 1 is a time to the second, 2 one to the millisecond, and 3 a heading.
_STYLES = f"""<styleSheet {_MAIN}><numFmts count="2">
<numFmt numFmtId="164" formatCode="yyyy\\-mm\\-dd\\ hh:mm:ss"/>
<numFmt numFmtId="165" formatCode="yyyy\\-mm\\-dd\\ hh:mm:ss.000"/></numFmts><fonts count="2">
<font><sz val="11"/><name val="Calibri"/></font><font><b/><sz val="11"/><name val="Calibri"/></font>
</fonts><fills count="2"><fill><patternFill patternType="none"/></fill>
<fill><patternFill patternType="gray125"/></fill></fills><borders count="1"><border/></borders>
<cellStyleXfs count="1"><xf/></cellStyleXfs><cellXfs count="4"><xf xfId="0"/>
<xf xfId="0" numFmtId="164" applyNumberFormat="1"/>
<xf xfId="0" numFmtId="165" applyNumberFormat="1"/>
<xf xfId="0" fontId="1" applyFont="1"/></cellXfs><cellStyles count="1">
<cellStyle name="Normal" xfId="0" builtinId="0"/></cellStyles></styleSheet>"""


class XlsxFormat:
    """A workbook with the sheets data, points, varieties and about."""

    extension = ".xlsx"

    def write(
        self, file: IO[bytes], extract: Extract, now: datetime, about: Mapping[str, Any]
    ) -> None:
        with ThreadPoolExecutor(THREADS, "deflate") as pool:
            members = Members(file, pool, now.astimezone(extract.zone))
            for name, text in _package().items():
                members.add(name, [(_XML + text).encode])
            members.add("xl/worksheets/sheet1.xml", _Data(extract).tasks())
            tables = {name: one.rows() for name, one in describe_series(extract).items()}
            tables["about"] = [("field", "value"), *_flat(summary(extract, now, about))]
            for number, (header, *rows) in enumerate(tables.values(), 2):
                sheet = _Sheet(header)
                cells = pa.array([_text(cell) for row in rows for cell in row], pa.string())
                members.add(f"xl/worksheets/sheet{number}.xml", sheet.tasks([cells]))
        members.close()


class _Sheet:
    """Numbers rows and cells. A cell is given as its XML after the reference, or as ""."""

    def __init__(self, header: Sequence[str]) -> None:
        if len(header) > MOST_COLUMNS:
            raise DoesNotFit(
                f"A sheet holds {MOST_COLUMNS:,} columns, and this export has {len(header):,}. "
                f"Use the long layout, {_OTHER_FORMAT}"
            )
        self._header, self._height = header, 0
        self._letters = pa.array([f'<c r="{xl_col_to_name(n)}' for n in range(len(header))])

    def tasks(self, batches: Iterable[pa.Array]) -> Iterator[Task]:
        widths = "".join(
            f'<col min="{n}" max="{n}" width="{min(max(len(name) + 3, 22), 60)}" customWidth="1"/>'
            for n, name in enumerate(self._header, 1)
        )
        pane = '<pane ySplit="1" topLeftCell="A2" activePane="bottomLeft" state="frozen"/>'
        views = f'<sheetViews><sheetView workbookViewId="0">{pane}</sheetView></sheetViews>'
        yield f"{_XML}<worksheet {_MAIN}>{views}<cols>{widths}</cols><sheetData>".encode
        yield self._task(pa.array([' s="3"' + _text(name) for name in self._header]))
        step = _CELLS_AT_ONCE - _CELLS_AT_ONCE % len(self._header)
        for cells in batches:
            yield from (self._task(cells.slice(n, step)) for n in range(0, len(cells), step))
        yield "</sheetData></worksheet>".encode

    def _task(self, cells: pa.Array) -> Task:
        first, self._height = self._height + 1, self._height + len(cells) // len(self._header)
        if self._height > MOST_ROWS:
            raise DoesNotFit(
                f"A sheet holds {MOST_ROWS:,} rows, and this export has more. Export a shorter "
                f"range, resample, choose the wide layout, {_OTHER_FORMAT}"
            )
        return partial(self._rows, cells, np.arange(first, self._height + 1))

    def _rows(self, cells: pa.Array, numbers: Numbers) -> Any:
        filled = np.flatnonzero(np.diff(offsets_of(cells)))
        rows, columns = np.divmod(filled, len(self._header))
        names = pa.array(numbers).cast(pa.string())
        parts = self._letters.take(columns), names.take(rows), '"', cells.take(filled), "</c>"
        cuts = np.searchsorted(rows, np.arange(len(numbers) + 1)).astype(np.int32)
        lines = pc.binary_join(pa.ListArray.from_arrays(cuts, _joined(*parts)), "")
        return memoryview(bytes_of(_joined('<row r="', names, '">', lines, "</row>")))


class _Data:
    """The sheet of values. Its times have no zone, so a last column gives their offsets."""

    def __init__(self, extract: Extract) -> None:
        self._extract, self._clock = extract, extract.clock_of_stamps
        self._offsets = Stamps("%:z", self._clock)
        self._wide = Wide(extract) if extract.job.target.shape.is_wide else None
        self._names = [
            pa.array([_text(getattr(series, name)) for series in extract.series])
            for name in ("point", "variety")
        ]

    def tasks(self) -> Iterator[Task]:
        return _Sheet([*header_of(self._extract), "utc_offset"]).tasks(self._cells())

    def _cells(self) -> Iterator[pa.Array]:
        for tile in self._extract.tiles():
            if self._wide is None:
                columns = [names.take(tile.series) for names in self._names]
                columns += [self._stamps(tile.times), _numbers(tile), self._flags(tile)]
                columns.append(self._zones(tile.times))
                pool = pa.concat_arrays([column for column in columns if column is not None])
                yield pool.take(np.arange(len(pool)).reshape(-1, len(tile)).T.ravel())
                continue
            for rows in self._wide.rows(tile):
                some, stamps = rows.readings, self._stamps(rows.times)
                cells = self._wide.cells(rows, stamps, _numbers(some), self._flags(some), "")
                picks = np.arange(len(cells)).reshape(len(stamps), -1)
                picks = np.column_stack([picks, np.arange(len(stamps)) + len(cells)])
                yield pa.concat_arrays([cells, self._zones(rows.times)]).take(picks.ravel())

    def _stamps(self, times: Numbers) -> pa.Array:
        days = (times + self._clock.offsets(times)) / DAY + _DAYS_TO_1970
        if days.min() < _FIRST_TRUE_DAY:
            raise DoesNotFit(
                f"A sheet holds no date before March 1900. Start later, {_OTHER_FORMAT}"
            )
        styles = pc.if_else(times % SECOND == 0, ' s="1"><v>', ' s="2"><v>')
        return _joined(styles, pa.array(days).cast(pa.string()), "</v>")

    def _zones(self, times: Numbers) -> pa.Array:
        return map_distinct(self._offsets.format(times), _text)

    def _flags(self, tile: Readings) -> pa.Array | None:
        return map_distinct(tile.flags(), _text) if self._extract.has_quality else None


def _numbers(tile: Readings) -> pa.Array:
    values = numbers_of(tile, "A sheet")
    is_long = mask_of(np.diff(offsets_of(values)) > _SURE_DIGITS)
    doubtful = pc.or_(is_long, pc.match_substring(values, "e", ignore_case=True))
    for text in values.filter(doubtful).unique().to_pylist():
        if Decimal(repr(float(text))) != Decimal(text):
            raise DoesNotFit(
                f"A sheet keeps about {_SURE_DIGITS} digits of a number, and would change {text}. "
                f"Round the values in the source, {_OTHER_FORMAT}"
            )
    return _joined("><v>", values, "</v>").fill_null("")


def _text(text: str) -> str:
    """A cell of text, which no spreadsheet takes for a formula."""
    if len(text.encode("utf-16-le")) > 2 * _MOST_CHARACTERS:
        raise DoesNotFit(
            f'A cell holds {_MOST_CHARACTERS:,} characters, and "{text[:40]}..." has more. '
            f"Shorten it, {_OTHER_FORMAT}"
        )
    safe = escape(_ESCAPED.sub(lambda sign: f"_x{ord(sign[0]):04X}_", text))
    return text and f' t="inlineStr"><is><t xml:space="preserve">{safe}</t></is>'


def _joined(*parts: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")


def _flat(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}: ")
        else:
            entries = value if isinstance(value, list) else [value]
            yield from ((prefix + name, str(entry)) for entry in entries)


def _package() -> dict[str, str]:
    """The parts of a workbook that are always the same."""

    def relationships(targets: Mapping[str, str]) -> str:
        entries = "".join(
            f'<Relationship Id="rId{number}" Type="{_RELATION}/{kind}" Target="{name}.xml"/>'
            for number, (name, kind) in enumerate(targets.items(), 1)
        )
        return f'<Relationships xmlns="{_PACKAGE}/relationships">{entries}</Relationships>'

    parts = {f"worksheets/sheet{n + 1}": "worksheet" for n in range(len(_SHEETS))}
    parts["styles"] = "styles"
    types = "".join(
        f'<Override PartName="/xl/{name}.xml" ContentType="{_TYPE}.{kind}+xml"/>'
        for name, kind in (parts | {"workbook": "sheet.main"}).items()
    )
    rels = 'Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"'
    sheets = "".join(
        f'<sheet name="{name}" sheetId="{n}" r:id="rId{n}"/>' for n, name in enumerate(_SHEETS, 1)
    )
    return {
        "[Content_Types].xml": f'<Types xmlns="{_PACKAGE}/content-types">'
        f"<Default {rels}/>{types}</Types>",
        "_rels/.rels": relationships({"xl/workbook": "officeDocument"}),
        "xl/workbook.xml": f'<workbook {_MAIN} xmlns:r="{_RELATION}"><bookViews><workbookView/>'
        f"</bookViews><sheets>{sheets}</sheets></workbook>",
        "xl/_rels/workbook.xml.rels": relationships(parts),
        "xl/styles.xml": _STYLES,
    }
