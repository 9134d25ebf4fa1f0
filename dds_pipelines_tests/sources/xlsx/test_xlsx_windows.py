"""Worksheets are read in windows. These tests write the XML, as programs other than Excel do."""

import io
import re
import zipfile
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from python_calamine import CalamineWorkbook

from dds_pipelines.core.errors import BadData
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.files import open_table
from dds_pipelines.sources.xlsx import parts as xlsx_parts
from dds_pipelines.sources.xlsx import windows as xlsx_windows

RELATION = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
LINK = f'<Relationships><Relationship Id="x" Type="{RELATION}/%s" Target="%s"/></Relationships>'
STYLES = """<styleSheet><numFmts><numFmt numFmtId="164" formatCode="&quot;on&quot; dd\\.mm"/>
</numFmts><cellStyleXfs><xf numFmtId="14"/></cellStyleXfs><cellXfs><xf/><xf numFmtId="164"/>
<xf numFmtId="22"/></cellXfs><dxfs><dxf><numFmt numFmtId="164" formatCode="0"/></dxf></dxfs>
</styleSheet>"""
STRINGS = [
    "<si><t>plain</t></si>",
    "<si/>",
    '<si><t xml:space="preserve"> t="s"&gt; r="ZZ9" a = b_x000D_ </t></si>',
    "<si><r><t>Mü</t></r><r><rPr><b/></rPr><t>ller &amp; Co!</t></r><rPh><t>no</t></rPh></si>",
    "<!-- <si><t>no</t></si> --><si><t><![CDATA[<si> & <!-- </sst>]]></t></si>",
    *(f"<si><t>text {number}</t></si>" for number in range(20)),
]
CELLS = [
    *(f' t="s"><v>{number}</v></c>' for number in range(len(STRINGS))),
    " t='s' s='0'>\n <f>A1</f>\n <v>7</v></c>",
    ' t="s"><is><t>stray</t></is><v>8</v></c>',
    ' t="s"/>',
    ' t="s"><v></v></c>',
    ' s="1"/>',
    "><v>3</v></c>",
    ' s="1"><v>45292</v></c>',
    ' s="2"><v>45292.4375</v></c>',
    ' t="b"><v>1</v></c>',
    ' t="str"><f>IF(A1 = 1,"t=""s""",2)</f><v>4</v></c>',
    ' t="inlineStr"><is><t><![CDATA[<row r="9"></sheetData>]]> t="s" r="XFD99"</t></is></c>',
]


def workbook(rows, strings=STRINGS, prefix="", settings="", packing=zipfile.ZIP_DEFLATED):
    def part(xml):
        return re.sub(r"<(/?)(?=\w)", rf"<\1{prefix}", xml) if prefix else xml

    with zipfile.ZipFile(stream := io.BytesIO(), "w", packing) as archive:
        archive.writestr("_rels/.rels", LINK % ("officeDocument", "xl/workbook.xml"))
        archive.writestr("xl/_rels/workbook.xml.rels", LINK % ("worksheet", "/xl/worksheets/S.xml"))
        archive.writestr(
            "xl/workbook.xml",
            f'<workbook xmlns:r="{RELATION}"><workbookPr {settings}/>'
            '<sheets><sheet name="S" r:id="x"/></sheets></workbook>',
        )
        archive.writestr("xl/styles.xml", STYLES)
        archive.writestr("xl/sharedStrings.xml", part(f"<sst>{''.join(strings)}</sst>"))
        sheet = f"<worksheet><sheetData>{rows}</sheetData><rowBreaks/></worksheet>"
        archive.writestr("xl/worksheets/S.xml", part(sheet))
    return stream.getvalue()


def read(content):
    table = open_table(lambda: io.BytesIO(content), FileOptions(names=["a"]), name="book.xlsx")
    return [text for batch in table.batches() for text in batch.text("a").to_pylist()]


def row(cell, line=1):
    return f'<row r="{line}"><c r="A{line}"{cell}</row>'


@pytest.mark.parametrize("prefix", ["", "x:"])
@pytest.mark.parametrize(
    "cell",
    ["><f>1+1</f></c>", ' t="str"><f>B1</f></c>', ' t="n">\n<f t="shared" si="0"/>\n<v></v></c>'],
)
def test_a_formula_without_a_result_is_told_from_one_whose_result_is_empty(cell, prefix):
    saved = row(' t="str"><f>""</f><v/></c>') + row("><f>1-1</f><v>0</v></c>", 2)
    assert read(workbook(saved, prefix=prefix)) == ["0"]
    with pytest.raises(BadData, match=r"line 3.*saved without its result"):
        read(workbook(saved + row(cell, 3), prefix=prefix))


def by_place(first_line, first_column, rows):
    return {
        (line, column): cell
        for line, cells in enumerate(rows, first_line)
        for column, cell in enumerate(cells, first_column)
        if cell is not None
    }


@st.composite
def sheets(draw):
    """Rows and cells state their place, or follow the one before."""
    xml, line = "", 0
    for _ in range(draw(st.integers(1, 12))):
        line += (step := draw(st.sampled_from([0, 1, 1, 40]))) or 1
        xml, column = xml + (f'<row r="{line}">' if step else "<row>"), -1
        for cell in draw(st.lists(st.sampled_from(CELLS[:6] + CELLS[-14:]), max_size=5)):
            column += (step := draw(st.integers(0, 3))) or 1
            xml += (f'<c r="{chr(65 + column)}{line}"' if step else "<c") + cell
        xml += "</row>\n"
    return xml


@pytest.mark.services
@given(
    sheets(),
    st.integers(20, 400),
    st.sampled_from([25, 10**6]),
    st.sampled_from(["", "x:"]),
    st.sampled_from(["", 'date1904="true"']),
)
def test_windows_of_any_size_hold_the_cells_of_the_whole_sheet(rows, size, area, prefix, settings):
    content = io.BytesIO(workbook(rows, prefix=prefix, settings=settings))
    whole = CalamineWorkbook.from_filelike(content).get_sheet_by_name("S", load_merged_cells=False)
    found = {}
    with (
        mock.patch.object(xlsx_parts, "_RUN_BYTES", (size, size)),
        mock.patch.object(xlsx_windows, "_MAX_AREA", area),
        zipfile.ZipFile(content) as archive,
    ):
        package = xlsx_parts.Package(archive)
        for window in xlsx_windows.windows(archive, package, package.sheets[0].part):
            found |= by_place(*window)
    assert found == by_place(1, 0, whole.to_python(skip_empty_area=False, empty_as_none=True))


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ("><v>0.30000000000000004</v></c>", "0.30000000000000004"),
        ("><v>1234.5599999999999</v></c>", "1234.56"),
        ("><v>1.5E-7</v></c>", "0.00000015"),
        ("><v>123456789012345</v></c>", "123456789012345"),
        ("><v>1E+22</v></c>", "1e+22"),
        (' s="1"><v>45292</v></c>', "2024-01-01"),
        (' s="2"><v>45292.4375</v></c>', "2024-01-01T10:30:00"),
        (' s="2"><v>0.4375</v></c>', "10:30:00"),
        (' t="b"><v>0</v></c>', "false"),
        (' t="e"><v>#SPILL!</v></c>', "#SPILL!"),
    ],
)
def test_a_typed_cell_is_formatted_plainly(cell, text):
    assert read(workbook(row(cell))) == [text]


def test_a_long_text_in_many_rows_is_read_in_small_batches():
    rows = "".join(row(CELLS[0], line) for line in range(1, 601))
    content = workbook(rows, [f"<si><t>{'x' * 32000}</t></si>"])
    table = open_table(lambda: io.BytesIO(content), name="book.xlsx")
    sizes = {len(batch): batch.data.nbytes for batch in table.batches()}
    assert sum(len(batch) for batch in table.batches()) == 599
    assert max(sizes.values()) < 2**23


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (row(' t="s"><v>99</v></c>'), "shared string 99 is missing"),
        (row(' t="s"><v>-1</v></c>'), "shared string -1 is missing"),
        (row(' t = "s"><v>1</v></c>'), 'spaces around "="'),
        (row('><v>1</v></c><c r="XFD999999"><v>1</v></c>'), "cells far outside"),
        (row("><v>1</v></c>", 10**11), "outside the sheet"),
        ("<!-- never closed", "cut off"),
    ],
)
def test_a_sheet_that_cannot_be_right_is_refused(rows, message):
    with pytest.raises(BadData, match=f"book.xlsx .*{message}"):
        read(workbook(rows))


def test_a_sheet_that_is_nearly_all_empty_cells_is_refused():
    far = [row(f'><v>1</v></c><c r="XFD{n}" t="str"><v> </v></c>', n) for n in range(1, 200)]
    with pytest.raises(BadData, match="nearly all empty"):
        read(workbook("".join(far)))


@pytest.mark.parametrize(("old", "new"), [(b"plain", b"plane"), (b"<v>0<", b"<v>3<")])
def test_one_changed_byte_is_noticed(old, new):
    content = workbook(row(CELLS[0]), STRINGS * 1000, packing=zipfile.ZIP_STORED)
    assert read(content) == ["plain"]
    with pytest.raises(BadData, match="Bad CRC"):
        read(content.replace(old, new, 1))


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("MAX_UNPACKED_BYTES", "unpacks to more than 4 GB"),
        ("_RATIO_FROM_BYTES", "200 times its size"),
        ("_MAX_STRINGS_BYTES", "1 GB of shared strings"),
        ("_MAX_SETTINGS_BYTES", "64 MB in xl/workbook.xml"),
        ("MAX_ELEMENT_BYTES", "a row or a text of more than 8 MB"),
    ],
)
def test_a_workbook_past_a_limit_is_refused(monkeypatch, limit, message):
    content = workbook(row(CELLS[0]) + row(CELLS[0], 2) + " " * 2**22)
    monkeypatch.setattr(xlsx_parts, limit, 1)
    with pytest.raises(BadData, match=message):
        read(content)
