import csv
import io
import zipfile
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dds_pipelines.core.errors import BadData, Unreachable
from dds_pipelines.sources.csv.table import CsvTable
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.files import open_table
from dds_pipelines.tabular.columns import Column

NAMES = ("id", "Größe", "amount")
ROWS = [("0800", "a, b", "9.10"), ("2", 'c"', "-1234.50")]
CLEAN = 'id,Größe,amount\n0800,"a, b",9.10\n2,"c""",-1234.50\n'


def table_of(content, expected=(), **options):
    data = content.encode() if isinstance(content, str) else content
    return CsvTable(lambda: io.BytesIO(data), "in.csv", FileOptions(**options), expected)


def read(content, expected=NAMES, **options):
    columns = [Column("id"), Column("Größe"), Column("amount", "decimal")]
    batches = table_of(content, expected, **options).typed_batches(columns)
    return [tuple(row.values()) for batch in batches for row in batch.data.to_pylist()]


SAME_TABLE = {
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "German Excel": 'id;Größe;amount\n"=""0800""";a, b;9,10\n2;"c""";-1.234,50\n',
    "tabs and a bare quote": 'id\tGröße\tamount\n0800\ta, b\t9.10\n2\tc"\t-1234.50\n',
    "sep line": 'sep=~\nid~Größe~amount\n0800~a, b~9.10\n2~c"~-1234.50\n',
    "title": "Postings, 2024\n\n" + CLEAN,
    "padded title and details": "Postings,,\nExported,2024-05-01,\n,,\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", '\n\n  \n,,\n"","",""\n'),
    "delimiter after each row": CLEAN.replace("\n", ",\n"),
    "delimiter after the header only": CLEAN.replace("\n", ",\n", 1),
    "delimiter after the data only": CLEAN.replace("0\n", "0,\n"),
    "spaces after delimiters": 'id, Größe, amount\n0800, "a, b", 9.10\n2, "c""", -1234.50\n',
    "two files joined": CLEAN.replace("\n2,", '\n\ufeff"ID",Größe,amount\r\n2,'),
    "header again in capitals": CLEAN.replace("\n2,", "\nID,Größe,AMOUNT\n2,"),
    "other order": 'amount,x,Größe,id\n9.10,,"a, b",0800\n-1234.50,,"c""",2\n',
}


@pytest.mark.parametrize("form", SAME_TABLE)
@pytest.mark.parametrize("expected", [NAMES, ()])
def test_a_file_as_people_save_it_reads_like_a_clean_one(form, expected):
    assert read(SAME_TABLE[form], expected) == ROWS


def test_headers_match_whatever_their_case_spaces_and_normal_form():
    assert read(CLEAN.replace("id,Größe,amount", "I D,GRO\u0308SSE ,Amount")) == ROWS


def test_names_that_look_alike_are_all_kept():
    names = table_of("Aa,aA,,x,x\n1,2,3,4,5\n", ["aA", "Aa"]).names
    assert names == ("Aa", "aA", "Column 3", "x", "x (2)")


def test_a_single_column_keeps_its_decimal_commas():
    (batch,) = table_of("amount\n1,5\n2,5\n").batches()
    assert batch.data.to_pydict() == {"amount": ["1,5", "2,5"]}


def test_settings_read_what_cannot_be_found_out():
    assert read(CLEAN.encode("utf-16"), encoding="utf-16") == ROWS
    assert read(CLEAN.encode("cp1252"), encoding="windows-1252") == ROWS
    assert read(CLEAN.split("\n", 1)[1], names=NAMES) == ROWS
    assert read(CLEAN, names=NAMES) == ROWS
    assert read('"odd,title,row\n' + CLEAN, header_line=2) == ROWS
    assert read(CLEAN + "Total,,5\nEnd of list\n", footer_rows=2) == ROWS
    assert read(CLEAN + "Total,,5\n", footer_rows=0) == [*ROWS, ("Total", None, "5")]


@pytest.mark.parametrize("saved_as", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_wins_over_the_declared_encoding(saved_as):
    assert read(CLEAN.encode(saved_as), encoding="windows-1252") == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "in.csv is empty"),
        (CLEAN + '3,"Zur Post" GmbH,1\n', "line 4: a quote opens a field"),
        (CLEAN + '3,"Hotel "Adler" Wien",1\n', "line 4: a quote opens a field"),
        (CLEAN + "3,x\n", "line 4: the row has 2 fields"),
        (CLEAN + "3,Doe, John,\n", "line 4: the row has 4 fields"),
        ("id,Größe,amount\n1,a,2,3\n1,a,2,3\n", "line 2: the row has 4 fields"),
        ("id,Größe,amount,d,,\n1,a,2,,,\n1,a,2,,\n", "5 fields, but the header has 6. It may be"),
        ("id,Größe,amount,d,,\n1,a,2,,x,\n", "6 fields, but field 5 holds a value and has no name"),
        ("id,Größe,amount\n1,a,2,,\n1,a,2,,\n1,a,2,\n", "header has 3 and most rows have 5"),
        (b"PK\x03\x04\x14\0\xff\xfe\n", "in.csv is not CSV text, but a ZIP archive"),
        (b"\x1f\x8b\x08\0\xff\n", "in.csv is not CSV text, but a gzip archive"),
        (CLEAN + '3,"x,1\n', "line 4: a quote is never closed"),
        ('id,Größe,amount,"note\n1,a,2,x\n2,b,3,y\n', "line 1: a quote is never closed"),
        (CLEAN + '3,"x,1\n4,"y",2\n', "line 4: a quote opens a field"),
        (CLEAN + '3,"x\ny",1\n\n4,z,many\n', 'line 7, column "amount": "many" is not a number'),
        (CLEAN + "3,x,1,5\n" * 200, "line 2: the row has 3 fields|line 4: the row has 4 fields"),
        ("id,Größe,amount\n1,a,1.234\n", r'line 2, column "amount": "1.234".*`decimal`'),
        (CLEAN + "Summe,,5\n", "line 4.*`footer_rows`"),
        (CLEAN.replace("amount", "amuont"), 'no column "amount". Did you mean "amuont"'),
        (CLEAN.replace("amount", "id"), 'columns 1 and 3 are both headed "id"'),
        (CLEAN.encode("cp1252"), "line 1.*`encoding`"),
        (CLEAN.encode("utf-16-le"), "line 1.*`encoding`"),
        (CLEAN.encode() + b"1,a,1\n" * 20_000 + b"1,\xe6,1\n", "line 20004.*`encoding`"),
        (CLEAN + "1,a,1\n" * 200 + "1," + "x" * 2000 + ",1\n", "line 204.*`max_line_bytes`"),
        ("x" * 200_000, "line 1.*`max_line_bytes`"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_fault_is_named_with_its_line(content, message):
    with pytest.raises(BadData, match=message):
        read(content, max_line_bytes=1000)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1;4000;1.500,00;01.06.2024\n2;4000;20,00;02.06.2024\n", ()),
        ("1;4000;1.500,00;01.06.2024\n", ()),
        ("1;Rent;1.500,00\n2;Food;20\n", ("1", "Rent", "1.500,00")),
        ("A1,Rent,NULL,15\n7,Food,2.5,20\n", ()),
        ("Postings 2024\n\nRent;2024-06-01;15\nFood;2024-06-02;20\n", ()),
        ("1;4711;1.500,00\n2;Food;20\n", ()),
        ("4000\n4100\n", ()),
    ],
)
def test_a_first_row_of_data_is_not_taken_for_the_header(content, expected):
    with pytest.raises(BadData, match=r"looks like a row of data.*`names`"):
        table_of(content, expected)


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("Account;2024\n4000;1,5\n", {}),
        ("Time;1001;1007\n2024-01-01 00:15;1,5;2\n", {}),
        ("Name;2023;2024\nRent;15;20\n", {}),
        ("Name;1;2;3\nRent;15;20;25\n", {}),
        ("Name;31.01.2024\nRent;15\n", {}),
        ("Name;2024\nRent;15\n", {"expected": ["Name"]}),
        ("Name;2024\nRent;15\n", {"header_line": 1}),
        ("<DATE>;<OPEN>\n20240101;1\n", {}),
        ("[Id];[Name]\n1;x\n", {}),
        ("<b>Id</b>;Name\n1;x\n", {"format": "csv"}),
    ],
)
def test_a_header_may_hold_numbers_and_brackets(content, settings):
    assert table_of(content, **settings).names == tuple(content.split("\n")[0].split(";"))


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        ('<?xml version="1.0"?>\n<rows>\n<row id="1"/>\n</rows>\n', "XML"),
        ("\ufeff\n<rows>\n  <row><id>1</id></row>\n</rows>", "XML"),
        ("<!DOCTYPE html>\n<p>Log in", "HTML"),
        ('[\n  {"id": 1},\n  {"id": 2}\n]', "JSON"),
        ('{"id": 1, "n": 2}\n{"id": 2, "n": 3}\n', "JSON"),
        ("[]", "JSON"),
        ("%PDF-1.4\n1 0 obj\n", "PDF"),
    ],
)
def test_a_document_of_another_format_is_not_read_as_one_column(content, kind):
    with pytest.raises(BadData, match=f"holds .*{kind}"):
        table_of(content)


def rows_of(content, **options):
    batches = table_of(content, **options).batches()
    return [tuple(row.values()) for batch in batches for row in batch.data.to_pylist()]


@pytest.mark.parametrize("between", ["", "Rohr 9|9,00\r\n\n"])
def test_two_inch_marks_do_not_merge_rows(between):
    content = f'name|price\n"Rohr 1|1,00\n{between}Rohr 2"|2,00\n'
    with pytest.raises(BadData, match=r"line 2: .*`quoting`"):
        rows_of(content)
    plain = [tuple(line.split("|")) for line in content.splitlines()[1:] if line]
    assert rows_of(content, quoting=False) == plain
    assert rows_of(content, quoting=True) == [(f"Rohr 1|1,00\n{between}Rohr 2", "2,00")]


@pytest.mark.parametrize("address", ["Ring 1\nVienna", "Ring 1\nVienna, Austria", "a, b\nc, d"])
def test_a_field_of_several_lines_needs_no_setting(address):
    assert rows_of(f'id,address\n1,"{address}"\n') == [("1", address)]


@given(st.lists(st.tuples(*[st.text('a" ,', max_size=4)] * 2), max_size=8), st.integers(1, 40))
def test_without_quoting_every_line_is_a_row_as_written(rows, block_bytes):
    table = table_of("x|k|y\n" + "".join(f"{a}|1|{b}\n" for a, b in rows), quoting=False)
    found = [row for b in table.blocks(block_bytes) for row in table.parse(b).data.to_pylist()]
    assert [(row["x"] or "", row["y"] or "") for row in found] == rows


def test_utf8_is_not_garbled_by_a_wrong_encoding():
    with pytest.raises(BadData, match="saved as UTF-8, not as windows-1252"):
        table_of("id,name\n" + "1,a\n" * 50_000 + "2,Müller\n", encoding="windows-1252")


def test_a_file_that_cannot_be_opened_is_unreachable(tmp_path):
    with pytest.raises(Unreachable, match="No such file"):
        open_table(tmp_path / "absent.csv")


def test_chosen_records_of_a_zip_member_are_parsed_with_the_whole_columns_notation(tmp_path):
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        archive.writestr("t.csv", "id;amount\n1;2,5\n\n2;1.234\n")
        table = CsvTable(lambda: archive.open("t.csv"), "t.csv")
        (block,) = table.blocks()
        assert block.raw() == [b"1;2,5\n", b"2;1.234\n"]
        batch = table.parse(block.take([1]))
        assert batch.values(table.parser(Column("amount", "decimal"))).to_pylist() == ["1234"]
        assert list(batch.lines) == [4]


FIELD = st.text('ab"; \n\rø\ufeff', max_size=5)


@given(
    st.lists(st.tuples(FIELD, FIELD), max_size=8),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
    st.integers(1, 40),
)
def test_records_and_lines_agree_with_the_standard_library(rows, line_end, quote_all, block_bytes):
    def field(text):
        needs_quotes = quote_all or text.startswith('"') or set(text) & set(";\r\n")
        return '"' + text.replace('"', '""') + '"' if needs_quotes else text

    text = "".join(f"{field(a)};k;{field(b)}{line_end}" for a, b in [("x", "y"), *rows])
    reader, expected, line = csv.reader(io.StringIO(text, newline=""), delimiter=";"), [], 1
    for cells in reader:
        expected.append((line, [cell or None for cell in cells]))
        line = reader.line_num + 1
    table = table_of(text, ["x", "k", "y"], quoting=True)
    batches = [table.parse(block) for block in table.blocks(block_bytes)]
    found = [
        (line, list(row.values()))
        for batch in batches
        for line, row in zip(batch.lines, batch.data.to_pylist(), strict=True)
    ]
    assert found == expected[1:]


@given(st.text('a1",;\t \n\r\0\x1aø', max_size=40))
def test_no_file_crashes_the_reader(content):
    try:
        table = table_of(content)
        widths = {batch.data.num_columns for batch in table.batches()}
    except BadData as refusal:
        assert str(refusal).startswith("in.csv")
    else:
        assert widths <= {len(table.names)}


def test_the_grid_load_year_sums_to_its_published_figure(samples):
    name = "Netzlast [MWh] Originalauflösungen"
    table = open_table(samples / "grid_load" / "smard_load_2024_15min.csv")
    batches = list(table.typed_batches([Column("Datum von", "timestamp"), Column(name, "decimal")]))
    assert sum(map(len, batches)) == 35136
    amounts = [amount for batch in batches for amount in batch.data[name].drop_null().to_pylist()]
    assert sum(map(Decimal, amounts)) == Decimal("465500907.50")


def test_very_long_first_rows_are_not_read_whole_to_find_the_header(monkeypatch):
    monkeypatch.setattr("dds_pipelines.sources.csv.structure._MOST_SAMPLE_BYTES", 100_000)
    monkeypatch.setattr("dds_pipelines.sources.csv.records._SEARCHED_BYTES", 1000)
    notes, reached = ['a "b";\r\n' * 50_000, "x" * 400_000, "short"], []
    text = io.StringIO()
    csv.writer(text, delimiter=";").writerows([("id", "note"), *enumerate(notes)])

    class Stream(io.BytesIO):
        def close(self):
            reached.append(self.tell())

    options = FileOptions(max_line_bytes=2**28)
    table = CsvTable(lambda: Stream(text.getvalue().encode()), "notes.csv", options)
    assert max(reached) < 200_000
    batches = map(table.parse, table.blocks(30_000))
    assert [note for batch in batches for note in batch.text("note").to_pylist()] == notes
