"""`footer_rows` leaves out totals and remarks, and never a row of data."""

import io

import pytest

from dds_pipelines.core.errors import BadData
from dds_pipelines.sources.csv import table as csv_table
from dds_pipelines.sources.file_options import FileOptions

NUMBERED = "Id;Name;Amount\n1;Anna;5\n2;Bo;7\n"
NAMED = "Symbol;Name;Amount\nAB;Anna;5\nCD;Bo;7\n"


@pytest.fixture(autouse=True, params=[8, 2**20])
def block_bytes(request, monkeypatch):
    monkeypatch.setattr(csv_table, "BLOCK_BYTES", request.param)


def amounts(text, **options):
    table = csv_table.CsvTable(lambda: io.BytesIO(text.encode()), "a.csv", FileOptions(**options))
    return [value for batch in table.batches() for value in batch.text("Amount").to_pylist()]


@pytest.mark.parametrize("table", [NUMBERED, NAMED])
@pytest.mark.parametrize(
    "footer", ["Total;;12", "Summe:;2;12", ";;12", ";Gesamt;12", "End of list", "Total;;12 EUR"]
)
def test_a_footer_is_left_out(table, footer):
    assert amounts(table + footer, footer_rows=1) == ["5", "7"]


@pytest.mark.parametrize(
    "text",
    [
        NUMBERED + "3;Cy;9",
        NUMBERED + "3;;9",
        NUMBERED + "3;Cy",
        NUMBERED + "X;Cy;9",
        NUMBERED + "3;Total;9",
        NAMED + "EF;Cy;",
        NAMED + "SUM;Summit Materials;9",
        "Id;Name;Amount\n1;Anna;",
    ],
)
def test_a_row_of_data_is_never_taken_for_the_footer(text):
    with pytest.raises(BadData, match="looks like data"):
        amounts(text, footer_rows=1)


def test_a_footer_that_is_one_row_short_is_refused():
    with pytest.raises(BadData, match="line 3: `footer_rows` would leave this row out"):
        amounts(NUMBERED + "End of list", footer_rows=2)


def test_with_a_label_the_footer_may_look_like_data_or_be_absent():
    options = {"footer_rows": 2, "footer_label": "all"}
    for footer in ("", "All shops;Everyone;12\n", "All shops;Everyone;12\nEnd of list"):
        assert amounts(NAMED + footer, **options) == ["5", "7"]
    with pytest.raises(BadData, match="Correct `footer_label`"):
        amounts(NAMED + "Total;;12", **options)


@pytest.mark.parametrize("total", ["Total 2024;;12", "Summe;EUR;12", "Saldo;;12"])
def test_a_total_with_more_words_is_refused(total):
    with pytest.raises(BadData, match="looks like a total"):
        amounts(NUMBERED + total)


@pytest.mark.parametrize("row", ["Total Energies;Paris;9", "Saldo;Cy;9"])
def test_a_row_that_only_starts_like_a_total_is_data(row):
    assert amounts(NAMED + row) == ["5", "7", "9"]


def test_long_rows_are_passed_on_without_waiting_for_fifty_more(monkeypatch):
    monkeypatch.setattr("dds_pipelines.sources.footers._MOST_HELD_BYTES", 1000)
    rows = "".join(f"{n};{'x' * 600}\n" for n in range(40))
    text, streams = f"id;note\n{rows}Rows: 40;\n".encode(), []

    def opener():
        streams.append(io.BytesIO(text))
        return streams[-1]

    blocks = csv_table.CsvTable(opener, "notes.csv", FileOptions(footer_rows=1)).blocks(700)
    first = next(blocks)
    assert streams[-1].tell() < 3000
    assert len(first) + sum(map(len, blocks)) == 40
