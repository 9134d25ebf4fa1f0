from datetime import date, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dds_pipelines.gateways.sources.datev_extf.file import with_year

SOURCE = {"kind": "datev_extf", "path": "data"}
AMOUNT = '"Umsatz (ohne Soll/Haben-Kz)"'
TITLES = "Umsatz;S/H;WKZ;Kurs;Basisumsatz;WKZ;Kontonummer;Gegenkonto;BU-Schlüssel;Datum"


def posting(amount="1,50", day="0107", side='"S"', more=""):
    return f'{amount};{side};"";;;"";0085;8400;"";{day}{more}'


def batch(*rows, client=456, begins=20230701, mark="EXTF", titles=TITLES, encoding="cp1252"):
    first = (
        f'"{mark}";700;21;"Buchungsstapel";13;;;;;;1001;{client};{begins};4;;;"Juli";;1;;0;"EUR"'
    )
    return "".join(f"{line}\r\n" for line in (first, titles, *rows) if line).encode(encoding)


LATE_ACCENT = [*[posting()] * 40_000, posting(more=';;;;"Café Übel"')]


@pytest.fixture
def extf(gateway):
    gateway.write(SOURCE)
    return gateway


def test_the_sample_stages_with_its_published_figures(gateway, samples):
    gateway.write(SOURCE | {"path": samples / "datev_extf"})
    tables = ("Buchungsstapel", "Debitoren/Kreditoren", "Kontenbeschriftungen")
    assert gateway.run() == {(table, "1001-456", 2018): "loaded" for table in tables}
    assert gateway.warnings == 0
    columns = f'{AMOUNT}::text, "Soll/Haben-Kennzeichen", "Belegdatum", "Buchungstext", _line'
    assert gateway.rows("Buchungsstapel", columns) == [
        ("24.95", "H", date(2018, 2, 21), "Fachbuch: Controlling für Dummies", 3),
        ("5950.00", "S", date(2018, 2, 22), "Honorar FiBu-Seminar", 4),
    ]
    assert ("Köln",) in gateway.rows("Debitoren/Kreditoren", '"Ort"')
    assert set(gateway.run("--tenant", "456").values()) == {"unchanged"}


def test_lines_of_any_producer_are_read_by_position(extf, project):
    delivered = ";" * 105 + "1032024" + ";" * 10 + "8736"
    rows = [
        posting(day="1512"),
        posting('"64083"', '"2902"', "h"),
        posting(day="107", more=delivered),
    ]
    project.write("data/2023/EXTF_1.CSV", batch(*rows, mark="DTVF"))
    extf.run()
    columns = f'_line, {AMOUNT}, "Belegdatum", "Leistungsdatum", "Abw. Skontokonto"'
    assert extf.rows("Buchungsstapel", columns) == [
        (3, Decimal("1.50"), date(2023, 12, 15), None, None),
        (4, 64083, date(2024, 2, 29), None, None),
        (5, Decimal("1.50"), date(2023, 7, 1), date(2024, 3, 1), "8736"),
    ]
    about = 'DISTINCT "Konto", _file, _batch, _batch_currency, _fiscal_year_start, _fiscal_year'
    assert extf.rows("Buchungsstapel", about) == [
        ("0085", "2023/EXTF_1.CSV", "Juli", "EUR", date(2023, 7, 1), 2023)
    ]


def test_a_year_spans_files_and_keeps_equal_rows_but_not_a_copied_file(extf, project):
    project.write("data/EXTF_1.csv", batch(posting(), posting()))
    project.write("data/EXTF_1 (2).csv", batch(posting(), posting()))
    project.write("data/EXTF_2.csv", batch(posting(), titles=f" \r\n{TITLES}"))
    project.write("data/notes.csv", "a;b\n")
    extf.run()
    assert extf.rows("Buchungsstapel", "_file") == [("EXTF_1.csv",)] * 2 + [("EXTF_2.csv",)]
    assert "EXTF_1 (2).csv is a copy of EXTF_1.csv" in extf.log
    assert "notes.csv is in no known DATEV format" in extf.log


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (batch(posting(day="3002")), 'line 3, column "Belegdatum": "30.02.2024" is not a date'),
        (batch(posting(side="X")), "neither S nor H"),
        (batch(posting("1.50")), '"1.50" is not a number'),
        (batch(posting(), "24,9"), "line 4"),
        (batch(posting(), titles=""), "column titles"),
        (batch(posting(), begins="1.7.23"), "WJ-Beginn"),
        (batch(posting(), client=""), "Mandant"),
        (batch(posting(), encoding="utf-8"), "is saved as UTF-8"),
        (batch(*LATE_ACCENT, titles="Umsatz", encoding="utf-8"), "is saved as UTF-8"),
        (batch(posting(more=";2,02401E+11")), '"Belegfeld 1": "2,02401E+11" is what a spreadsheet'),
        (b"", "does not begin with EXTF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_batch_is_named_and_the_old_rows_stay(extf, project, content, message):
    project.write("data/EXTF_1.csv", batch(posting()))
    project.write("data/EXTF_2.csv", batch(posting("2")))
    extf.run()
    project.write("data/EXTF_2.csv", content)
    result = extf.dds("gateway", "run", "g")
    assert result.code == 1
    assert "EXTF_2.csv" in result.err
    assert message in result.err
    assert len(extf.rows("Buchungsstapel", "*")) == 2


@pytest.mark.parametrize("name", ["Juli.csv", "juli.txt"])
@pytest.mark.parametrize(
    "content", [b"", b"\0" * 200, b"\0" * 9 + batch(posting())[9:], batch().replace(b"21", b"2")]
)
def test_a_destroyed_batch_of_any_name_does_not_count_as_removed(extf, project, name, content):
    project.write("data/EXTF_1.csv", batch(posting()))
    project.write("data/readme.txt", "No batch")
    path = project.write(f"data/{name}", batch(posting("2")))
    extf.run()
    path.write_bytes(content)
    extf.run(code=1)
    assert f"{name} does not begin with EXTF" in extf.log
    assert len(extf.rows("Buchungsstapel", "*")) == 2
    path.unlink()
    extf.run()
    assert len(extf.rows("Buchungsstapel", "*")) == 1


def test_a_new_batch_without_its_first_line_is_not_passed_over(extf, project):
    project.write("data/EXTF_1.csv", batch(posting()))
    project.write("data/juli.txt", batch(posting("2")).partition(b"\n")[2])
    extf.run(code=1)
    assert "juli.txt does not begin with EXTF" in extf.log


def test_the_current_year_is_the_one_that_line_1_implies(extf, project, in_february_2025):
    for year in (2023, 2024):
        project.write(f"data/EXTF_{year}.csv", batch(posting(), begins=f"{year}0701"))
    assert set(extf.run("--year", "current")) == {("Buchungsstapel", "1001-456", 2024)}


def test_text_that_was_garbled_before_the_export_is_staged_as_it_is(extf, project):
    project.write("data/EXTF_1.csv", batch(posting(more=';;;;"MÃ¼ller"')))
    extf.run()
    assert extf.rows("Buchungsstapel", '"Buchungstext"') == [("MÃ¼ller",)]


def test_a_batch_that_a_spreadsheet_saved_again_gives_the_same_postings(extf, project):
    clean = batch(posting("1234,50", more=';"17";;;"Öl"'), posting("2,00", "1512"))
    lines = ["EXTF;700;21;Buchungsstapel;13;2,02307E+16;;;;;1001;457;20230701;4;;;Juli;;1;;0;EUR"]
    lines += [TITLES, "1234,5;S;;;;;85;8400;;107;17;;;Öl", "2;S;;;;;85;8400;;1512", ""]
    padded = "".join(line + ";" * (124 - line.count(";")) + "\r\n" for line in lines)
    project.write("data/EXTF_1.csv", clean)
    project.write("data/EXTF_2.csv", padded.encode("cp1252"))
    extf.run()
    columns = f'{AMOUNT}, "Konto"::int, "Belegdatum", "Belegfeld 1", "Buchungstext", _batch'
    assert extf.rows("Buchungsstapel", "count(*)", f"GROUP BY {columns}") == [(2,), (2,)]


def test_a_file_in_another_encoding_or_without_titles_fails_only_its_slice(extf, project):
    project.write("data/EXTF_1.csv", batch(posting(), client=1, encoding="utf-8"))
    project.write("data/EXTF_2.csv", batch(posting(more=';;;;"Ý"'), client=2, encoding="utf-8"))
    project.write("data/EXTF_3.csv", batch(posting(), client=3, titles=""))
    project.write("data/EXTF_4.csv", batch(posting(), client=4))
    assert list(extf.run(code=1).values()) == ["failed", "failed", "failed", "loaded"]
    assert extf.rows("Buchungsstapel", "_tenant") == [("1001-4",)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf_8_files_are_read_with_the_setting(gateway, project, encoding):
    project.write("data/EXTF_1.csv", batch(posting(more=';;;;"Öl"'), encoding=encoding))
    gateway.write(SOURCE | {"encoding": "utf-8"})
    gateway.run()
    assert gateway.rows("Buchungsstapel", '"Buchungstext"') == [("Öl",)]


@given(st.dates(date(1990, 1, 1), date(2090, 1, 1)), st.integers(0, 364))
def test_day_and_month_fall_into_the_twelve_months_of_the_fiscal_year(begins, offset):
    day = begins + timedelta(offset)
    spelt = with_year(pa.array([f"{day.day}{day:%m}"]), begins)
    assert spelt.to_pylist() == [f"{day:%d.%m.%Y}"]
