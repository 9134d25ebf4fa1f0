import io
import zipfile
from datetime import date, datetime
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dds_pipelines.core.errors import BadData
from dds_pipelines.gateways.sources.gdpdu import records
from dds_pipelines.gateways.sources.gdpdu.index import read_index
from dds_pipelines.gateways.sources.gdpdu.values import typed_batches
from dds_pipelines.sources.folders import File

SOURCE = {"kind": "gdpdu", "path": "audit"}
TEXT, NUMBER, DAY = "<AlphaNumeric/>", "<Numeric/>", "<Date/>"


def table(name, columns, settings="", layout="", kind="Variable"):
    """The first column is the key."""
    tags = [f"{kind}PrimaryKey", *[f"{kind}Column"] * len(columns)]
    pairs = zip(tags, columns.items(), strict=False)
    body = "".join(f"<{tag}><Name>{title}</Name>{how}</{tag}>" for tag, (title, how) in pairs)
    return f"""<Table><URL>{name}.txt</URL><Name>{name}</Name>{settings}
        <{kind}Length>{layout}{body}</{kind}Length></Table>"""


def index(*tables):
    return f"""<?xml version="1.0" encoding="windows-1252"?>
        <!DOCTYPE DataSet SYSTEM "gdpdu-01-09-2004.dtd">
        <DataSet><Version>1</Version><Media><Name>1</Name>{"".join(tables)}</Media></DataSet>
        """.encode("cp1252")


def in_memory(name, data):
    return File(None, name, (), len(data), lambda: io.BytesIO(data))


def read(data, *description, **more):
    [described] = read_index(in_memory("index.xml", index(table("t", *description, **more))))
    if isinstance(layout := described.layout, Exception):
        raise layout
    columns = [field.column for field in layout.fields]
    batches = typed_batches(in_memory("t.txt", data), layout, columns, print)
    return [tuple(row.values()) for batch in batches for row in batch.data.to_pylist()]


HEADS = table("Köpfe", {"Nr": TEXT, "Datum": DAY})
LINES = table("Zeilen", {"Id": NUMBER, "Nr": TEXT, "Betrag": NUMBER, "IBAN": TEXT})
# As one producer writes it.
LINES = LINES.replace("Zeilen.txt", "<File>Zeilen.txt</File>")
EXPORT = {
    "index.xml": index(HEADS, LINES),
    "KÖPFE.TXT": b'"01";31.12.2023\r\n"1";01.01.2024\r\n',
    "Zeilen.txt": b'1;"01";1.234,50;"DE1"\r\n2;"1";9,10-;"DE2"\r\n3;"1";0,00;\r\n',
}


def save(project, folder, files=EXPORT):
    for name, data in files.items():
        project.write(f"{folder}/{name}", data)


def test_an_export_needs_no_config_and_is_refreshed_by_its_keys(gateway, project):
    save(project, "audit")
    gateway.write(SOURCE)
    assert gateway.run() == {("Köpfe", None, None): "loaded", ("Zeilen", None, None): "loaded"}
    assert gateway.rows("Köpfe", '"Nr", "Datum"')[0] == ("01", date(2023, 12, 31))
    assert gateway.rows("Zeilen", 'sum("Betrag")') == [(Decimal("1225.40"),)]
    assert set(gateway.run().values()) == {"unchanged"}
    project.write("audit/Zeilen.txt", EXPORT["Zeilen.txt"].replace(b"0,00", b"0,01"))
    gateway.run()
    assert "0 added, 1 changed, 0 removed" in gateway.log
    (project.root / "audit/Zeilen.txt").unlink()
    assert gateway.run(code=1)["Zeilen", None, None] == "failed"
    assert "names the file Zeilen.txt, which is missing" in gateway.log


def test_entries_give_years_parents_names_and_rules(gateway, project):
    save(project, "audit")
    lines = {"table": "Zeilen", "via": {"table": "Köpfe", "key": "Nr"}, "file_and_line": True}
    tables = {"Köpfe": {"date_column": "Datum"}, "lines": lines, "*": {}}
    gateway.write(SOURCE, datasets={"books": tables}, exclude_columns=["iban"])
    assert {name for name, *_ in gateway.run()} == {"Köpfe", "lines"}
    assert gateway.rows("lines", "*")[1] == (1, 2, "1", Decimal("-9.10"), "Zeilen.txt", 2, 2024)


def test_exports_in_zips_need_a_year_or_leave_to_be_combined(gateway, project):
    for year in (2023, 2024):
        with zipfile.ZipFile(project.write(f"audit/north/{year}.zip", b""), "w") as archive:
            for name, data in EXPORT.items():
                archive.writestr(f"export/{name}", data)
    gateway.write(SOURCE | {"files": "{tenant}/*.zip/**/index.xml"})
    gateway.run(code=1)
    assert "both hold Zeilen" in gateway.log
    gateway.write(SOURCE | {"files": "{tenant}/{year}.zip/**/index.xml"})
    assert ("Zeilen", "north", 2023) in gateway.run()
    project.write("audit/north/2023.zip", b"PK")
    outcomes = gateway.run(code=1)
    assert [outcomes["Zeilen", "north", year] for year in (2023, 2024)] == ["failed", "unchanged"]
    assert len(gateway.rows("Zeilen", '"Id"')) == 6
    gateway.write(SOURCE | {"path": "audit/north/2024.zip"}, target={"schema": "single"})
    gateway.run()
    assert project.sql('SELECT count(*) FROM single."Zeilen"') == [(3,)]


def test_a_url_cannot_leave_the_folder_and_a_faulty_table_stops_alone(gateway, project):
    project.write("secret.txt", b"x\r\n")
    faulty = table("faulty", {"a": TEXT}, "<SkipNumBytes>many</SkipNumBytes>")
    save(
        project,
        "audit",
        EXPORT | {"index.xml": index(HEADS, faulty, table("../secret", {"a": TEXT}))},
    )
    gateway.write(SOURCE)
    assert gateway.run(code=1)["Köpfe", None, None] == "loaded"
    assert "../secret.txt, which is missing" in gateway.log
    assert 'the SkipNumBytes "many" is not a number' in gateway.log


def span(first, last):
    return f"<FixedRange><From>{first}</From><To>{last}</To></FixedRange>"


PAIR = {"a": TEXT, "b": NUMBER}
CENTS = "<Numeric><ImpliedAccuracy>2</ImpliedAccuracy></Numeric>"
FIXED = {"a": TEXT + span(1, 3), "b": CENTS + span(4, 8)}
SHORT_YEAR = {"a": "<Date><Format>YYMMDD</Format></Date>"}
QUOTED_T = {"a": '<Date><Format>YYYY-MM-DD"T"hh:mm:ss</Format></Date>'}
POINT = "<DecimalSymbol>.</DecimalSymbol><DigitGroupingSymbol/>"


@pytest.mark.parametrize(
    ("data", "description", "rows"),
    [
        (b'"Rohr 5" lang";1\r\n"5"";2\r\n', [PAIR], [('Rohr 5" lang', "1"), ('5"', "2")]),
        (b'"x;\r\n""y""";1;\r\n\r\nz;2+;\r\n\x1a', [PAIR], [('x;\n"y"', "1"), ("z", "2")]),
        (b"x\ny;1\r\n", [PAIR], [("x\ny", "1")]),
        (b"A;B\n  \nx;1", [PAIR], [("x", "1")]),
        (b"", [PAIR], []),
        (b"T\r\nx;1\r\nEnd", [PAIR, "<Range><From>2</From><To>2</To></Range>"], [("x", "1")]),
        (b"Title\x81;1", [PAIR, "<OEM/><SkipNumBytes>5</SkipNumBytes>"], [("ü", "1")]),
        ("ü;1".encode("utf-16"), [PAIR], [("ü", "1")]),
        ("ü;1".encode("utf-16-le"), [PAIR, "<UTF16/>"], [("ü", "1")]),
        (b"x\t1.5", [PAIR, POINT, "<ColumnDelimiter>&#9;</ColumnDelimiter>"], [("x", "1.5")]),
        (b"\xe4  00012\r\nb    -15\r\n", [FIXED, "", "", "Fixed"], [("ä", "0.12"), ("b", "-0.15")]),
        (
            b"a  1234-b      7\r\n",
            [FIXED, "", "<Length>8</Length>", "Fixed"],
            [("a", "-12.34"), ("b", "0.07")],
        ),
        (b"1.2.29\r\n00.00.0000\r\n", [{"a": DAY}], [(date(2029, 2, 1),), (None,)]),
        (b"2024-02-01T10:00:05", [QUOTED_T], [(datetime(2024, 2, 1, 10, 0, 5),)]),
        (b"290201\r\n", [SHORT_YEAR, "<Epoch>20</Epoch>"], [(date(1929, 2, 1),)]),
    ],
)
def test_files_are_read_as_their_index_says(data, description, rows):
    assert read(data, *description) == rows


@pytest.mark.parametrize(
    ("data", "description", "message"),
    [
        (b"x;1\r\ny;2;3\r\n", [PAIR], "record 2: it has 3 fields, but index.xml describes 2"),
        (b'x;1\r\n"y', [PAIR], "record 2: field 1 has a quote that is never closed"),
        (b"b;a\r\n1;2", [PAIR], "in another order"),
        (b"x;1.50", [PAIR], 'record 1, column "b": "1.50" is not a number'),
        (b"x;1,500", [PAIR, POINT], "is not a number"),
        ("ü;1".encode(), [PAIR], "is saved as UTF-8"),
        (b"x;1", [PAIR, "<Range><From>1</From><Length>2</Length></Range>"], "announces 2"),
        (b"30.02.2024", [{"a": DAY}], "is not a date like DD.MM.YYYY"),
        (b"01.02.2024 10:00", [{"a": DAY}], "is not a date"),
        (b"a  123", [FIXED, "", "", "Fixed"], "shorter than index.xml says"),
        (b"a  1,234", [FIXED, "", "", "Fixed"], "is not plain digits"),
        (b"a  12345b", [FIXED, "", "<Length>8</Length>", "Fixed"], "record 2: it is not as long"),
    ],
)
def test_what_does_not_fit_the_index_is_named(data, description, message):
    with pytest.raises(BadData, match=message):
        read(data, *description)


@given(
    st.lists(st.tuples(*[st.text("x;|'\"\r\n", max_size=5)] * 2), max_size=6),
    st.sampled_from([(";", "\n", '"'), ("|C|", "|R|", "'"), ("|", "\r\n", '"')]),
    st.integers(1, 9),
)
def test_quoted_text_survives_any_delimiters_and_any_chunks(rows, signs, chunk):
    column, end, quote = signs
    fields = ([quote + text.replace(quote, quote * 2) + quote for text in row] for row in rows)
    data = "".join(column.join(row) + end for row in fields).encode()
    tags = zip(("ColumnDelimiter", "RecordDelimiter", "TextEncapsulator"), signs, strict=True)
    layout = "".join(f"<{tag}>{sign}</{tag}>".replace("\r", "&#13;") for tag, sign in tags)
    [described] = read_index(in_memory("i", index(table("t", {"a": TEXT, "b": TEXT}, "", layout))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "_CHUNK", chunk)
        batches = list(records.text_batches(in_memory("t", data), described.layout))
    assert [tuple(row.values()) for batch in batches for row in batch.data.to_pylist()] == rows
