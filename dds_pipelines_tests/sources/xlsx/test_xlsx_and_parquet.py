from datetime import UTC, date, datetime
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dds_pipelines.core.errors import BadData
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.files import open_table
from dds_pipelines.tabular.columns import Column

COLUMNS = [Column("id"), Column("amount", "decimal"), Column("day", "date")]
HEADER = ["ID", "Amount ", "day"]


def read(path, columns=COLUMNS, **options):
    table = open_table(path, FileOptions(**options), [column.name for column in columns])
    batches = table.typed_batches(columns)
    return [tuple(row.values()) for batch in batches for row in batch.data.to_pylist()]


@pytest.fixture
def workbook(tmp_path):
    def save(**sheets):
        book = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "book.XLSX")
        return tmp_path / "book.XLSX"

    return save


def test_typed_and_written_cells_of_one_column_are_each_read_rightly(workbook):
    rows = [["Title"], [], HEADER, ["0800", 1.234, date(2024, 1, 2)], [], [7, "1.234", "2.1.2024"]]
    assert read(workbook(Notes=[["Read me"]], Data=rows), decimal=",") == [
        ("0800", "1.234", date(2024, 1, 2)),
        ("7", "1234", date(2024, 1, 2)),
    ]


def test_an_error_cell_is_not_taken_for_an_empty_one(workbook):
    path = workbook(Data=[[], [], [None, *HEADER], [None, "1", 2], [None, "2", "#DIV/0!"]])
    with pytest.raises(BadData, match='line 5, column "amount": "#DIV/0!"'):
        read(path)
    assert read(path, missing=["#DIV/0!"]) == [("1", "2", None), ("2", None, None)]


def test_a_formula_without_a_saved_result_is_not_taken_for_an_empty_cell(workbook):
    path = workbook(Data=[HEADER, ["1", 2], ["2", "=B2*2"]])
    with pytest.raises(BadData, match='line 3, column "amount": the formula'):
        read(path)
    assert read(path, COLUMNS[:1]) == [("1",), ("2",)]
    assert read(path, missing=["#NO_RESULT!"]) == [("1", "2", None), ("2", None, None)]


def test_a_sheet_without_a_header_does_not_lose_its_first_row(workbook):
    path = workbook(Data=[["a", 1.5, date(2024, 1, 2)], ["b", 2, date(2024, 1, 3)]])
    with pytest.raises(BadData, match="looks like a row of data"):
        open_table(path)
    assert len(read(path, names=HEADER)) == 2


def test_two_sheets_that_could_be_meant_need_a_choice(workbook):
    path = workbook(Jan=[HEADER, ["1", 1]], Feb=[HEADER, ["2", 2], HEADER])
    with pytest.raises(BadData, match="`sheet`"):
        read(path)
    assert read(path, sheet="feb") == [("2", "2", None)]


@pytest.mark.parametrize(("cell", "side"), [("XFD1048576", "right"), ("A900000", "left")])
def test_a_stray_value_far_from_the_table_is_named(workbook, cell, side):
    path = workbook(Data=[[None, *HEADER]] + [[None, "1", 2]] * 100)
    book = openpyxl.load_workbook(path)
    book["Data"][cell] = 1
    book.save(path)
    with pytest.raises(BadData, match=f"cell {cell}: a value stands to the {side}"):
        read(path)


@pytest.mark.parametrize("name", ["cut.xlsx", "cut.parquet", "old.xls"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"PK\3\4 and no more")
    with pytest.raises(BadData, match=name):
        read(tmp_path / name)


def test_parquet_values_stay_exact(tmp_path):
    moment = datetime(2024, 10, 27, 0, 30, tzinfo=UTC)
    data = {
        "amount": [Decimal("1" * 45 + ".230")],
        "tiny": [Decimal("0.000000010")],
        "float": [0.1 + 0.2],
        "small": pa.array([7], pa.int8()),
        "at": pa.array([moment], pa.timestamp("ns", "Europe/Vienna")),
        "code": pa.array(["0800"]).dictionary_encode(),
        "nested": [{"a": [1, None], "b": Decimal("9.10")}],
    }
    pq.write_table(pa.table(data), tmp_path / "t.parquet")
    table = open_table(tmp_path / "t.parquet")
    columns = [Column(name, table.stored_type(name)) for name in table.names]
    assert read(tmp_path / "t.parquet", columns, decimal=",") == [
        (
            "1" * 45 + ".230",
            "0.000000010",
            0.1 + 0.2,
            7,
            moment,
            "0800",
            '{"a":[1,null],"b":"9.10"}',
        )
    ]


def test_sparks_timestamps_beyond_the_reach_of_nanoseconds_stay_in_their_year(tmp_path):
    moments, path = [datetime(9999, 12, 31), datetime(1, 1, 1)], tmp_path / "t.parquet"
    as_spark = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table({"at": moments}), path, **as_spark)
    assert read(path, [Column("at", "timestamp")]) == [(moment,) for moment in moments]


def test_long_parquet_values_after_short_ones_come_in_small_batches(tmp_path):
    notes = ["short"] * 500 + [f"{n:<100000}" for n in range(100)]
    pq.write_table(pa.table({"note": notes}), tmp_path / "t.parquet", row_group_size=500)
    batches = list(open_table(tmp_path / "t.parquet").batches())
    assert max(batch.nbytes for batch in batches) < 2**21
    assert [note for batch in batches for note in batch.text("note").to_pylist()] == notes
