import os
import time
from datetime import date, datetime
from decimal import Decimal
from types import SimpleNamespace

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dds_pipelines.core.errors import BadData
from dds_pipelines.gateways.sources import folders
from dds_pipelines.gateways.sources.folders import unchanged
from dds_pipelines.sources.folders import list_files, path_pattern

SOURCE = {"kind": "files", "path": "data"}
BY_PATH = {"files": "{tenant}/{year}/*", "columns": {"Amount": "decimal", "Day": "date"}}
CLEAN = "Account,Amount,Day\n0800,1234.50,2024-01-13\n"


@pytest.fixture
def books(gateway):
    gateway.write(SOURCE, datasets={"accounting": {"Postings": BY_PATH}})
    return gateway


def test_every_format_and_spelling_gives_the_same_row(books, project):
    project.write("data/a/2024/1.csv", CLEAN)
    project.write(
        "data/a/2024/2.CSV", "Liste\n\nDAY ;account;amount\n13.01.2024;0800;1.234,50\n;;\n"
    )
    project.write("data/a/2024/~$3.xlsx", "a lock file")
    book = openpyxl.Workbook()
    book.active.append(["Account", "Amount", "Day"])
    book.active.append(["0800", 1234.5, date(2024, 1, 13)])
    book.save(project.root / "data/a/2024/3.xlsx")
    typed = {"Account": ["0800"], "Amount": [Decimal("1234.50")], "Day": [date(2024, 1, 13)]}
    pq.write_table(pa.table(typed), project.root / "data/a/2024/4.parquet")
    books.run()
    row = (1, "0800", Decimal("1234.50"), date(2024, 1, 13), "a", 2024)
    assert books.rows("Postings", "*") == [row] * 4


def test_only_slices_whose_content_changed_are_loaded_again(books, project):
    first, second = (project.write(f"data/a/{year}/1.csv", CLEAN) for year in (2023, 2024))
    extra = project.write("data/b/2024/2.csv", CLEAN.replace("0800", "0700"))
    project.write("data/b/2024/1.csv", CLEAN)
    books.run()
    first.touch()
    before = second.stat()
    second.write_text(CLEAN.replace("0800", "0900"))
    os.utime(second, ns=(before.st_atime_ns, before.st_mtime_ns))
    extra.unlink()
    assert books.run() == {
        ("Postings", "a", 2023): "unchanged",
        ("Postings", "a", 2024): "loaded",
        ("Postings", "b", 2024): "loaded",
    }
    assert books.rows("Postings", '"Account"') == [("0800",), ("0800",), ("0900",)]


def test_an_ambiguous_file_keeps_its_old_rows_until_a_setting_decides(books, project):
    for tenant in "ab":
        project.write(f"data/{tenant}/2024/1.csv", CLEAN)
    books.run()
    project.write("data/b/2024/1.csv", CLEAN.replace("2024-01-13", "01/02/2024"))
    assert books.run(code=1) == {
        ("Postings", "a", 2024): "unchanged",
        ("Postings", "b", 2024): "failed",
    }
    assert 'b/2024/1.csv, line 2, column "Day"' in books.log
    assert "`date_order`" in books.log
    assert books.rows("Postings", '"Day"') == [(date(2024, 1, 13),)] * 2
    books.write(SOURCE | {"date_order": "dmy"}, datasets={"accounting": {"Postings": BY_PATH}})
    books.run()
    assert books.rows("Postings", '"Day"') == [(date(2024, 1, 13),), (date(2024, 2, 1),)]


def test_a_column_that_only_some_files_have_is_kept(books, project):
    project.write("data/a/2024/1.csv", CLEAN)
    project.write("data/b/2024/1.csv", "Amount,Note\n1,new\n")
    books.run()
    assert books.rows("Postings", '"Account", "Note"') == [("0800", None), (None, "new")]
    assert "lacks Day" in books.log


@pytest.mark.parametrize("left", ["data", "elsewhere"])
def test_a_folder_that_is_empty_or_gone_empties_nothing(books, project, left):
    project.write("data/a/2024/1.csv", CLEAN)
    books.run()
    (project.root / "data").rename(project.root / "unmounted")
    (project.root / left).mkdir()
    assert books.dds("gateway", "run", "g").code == 1
    assert len(books.rows("Postings", "*")) == 1


def test_tenant_and_year_come_from_columns_and_rows_without_them_are_kept(gateway, project):
    rows = "firm;day;amount\n007;30.06.2024;1,5\n007;01.07.2024;2\n;01.07.2024;3\n007;;4\n"
    project.write("data/postings.csv", rows)
    table = {"date_column": "Day", "sums": ["Amount"]}
    settings = {"tenants": {"column": "Firm"}, "fiscal_year_start": "07-01"}
    gateway.write(SOURCE, datasets={"accounting": {"Postings": table}}, **settings)
    gateway.run()
    assert gateway.rows("Postings", '"Amount", _tenant, _fiscal_year') == [
        (Decimal("1.5"), "007", 2023),
        (2, "007", 2024),
        (3, None, 2024),
        (4, "007", None),
    ]


def test_the_finance_sample_stages_with_its_published_figures(gateway, samples):
    keys = ["FinanceKey", "DateKey", "OrganizationKey", "GroupKey", "ScenarioKey", "AccountKey"]
    facts = {"names": [*keys, "Amount", "Date"], "date_column": "Date", "sums": ["Amount"]}
    gateway.write(
        {"kind": "files", "path": samples / "finance"},
        tenants={"column": "OrganizationKey"},
        fiscal_year_start="07-01",
        datasets={
            "accounting": {"FactFinance": facts},
            "master_data": {
                "DimOrganization": {"names": ["OrganizationKey", *"bcde"]},
                "DimAccount": {"names": list("abcdefghij"), "shared": True},
            },
        },
    )
    assert sum(table == "FactFinance" for table, *_ in gateway.run()) == 32
    figures = 'count(*), sum("Amount")::text'
    assert gateway.rows("FactFinance", figures) == [(39409, "1358640412.6999999990684979")]
    assert gateway.rows("FactFinance", figures, "WHERE _tenant = '3' GROUP BY _fiscal_year") == [
        (1120, "12590282.0"),
        (1444, "51526070.4000000000007"),
        (1961, "52073239.0"),
        (602, "17813755.0"),
    ]
    assert [len(gateway.rows(name, "*")) for name in ("DimAccount", "DimOrganization")] == [99, 14]
    assert set(gateway.run().values()) == {"unchanged"}


@pytest.mark.parametrize(
    ("pattern", "name", "found"),
    [
        ("{tenant}_{year}*.csv", "Nord_Ost_2024-01.CSV", {"tenant": "Nord_Ost", "year": "2024"}),
        ("**/*{year}*.csv", "x/y/gl_20191231.csv", {"year": "2019"}),
        ("*{year}*.csv", "Konto_1200_2024.csv", {"year": "2024"}),
        ("{tenant}/{tenant}.csv", "a/b.csv", None),
        ("[a].csv", "[a].csv", {}),
        ("*.csv", "old/a.csv", None),
    ],
)
def test_path_patterns(pattern, name, found):
    match = path_pattern(pattern).fullmatch(name)
    assert (match and match.groupdict()) == found


def test_a_file_that_grows_while_it_is_read_fails(tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    (file,) = list_files(tmp_path)
    with pytest.raises(BadData, match="changed while it was read"), unchanged(file):
        file.path.write_text("a\n1\n2\n")


def test_a_pattern_that_cannot_work_is_a_config_fault(gateway):
    patterns = {"A": "../*", "B": "{client}.csv", "C": "{tenant}*.csv"}
    gateway.write(SOURCE, datasets={"d": {n: {"files": text} for n, text in patterns.items()}})
    faults = gateway.faults()
    assert "where the tenant ends" in faults
    assert "leaves the folder" in faults
    assert "{client} is unknown" in faults


def test_a_tenant_that_its_folder_names_may_start_a_files_name(gateway, project):
    for name in ("a/a1.csv", "ab/ab2.csv", "ab/a3.csv"):
        project.write(f"data/{name}", CLEAN)
    gateway.write(SOURCE, datasets={"d": {"Postings": {"files": "{tenant}/{tenant}*.csv"}}})
    gateway.run()
    assert gateway.rows("Postings", "_tenant") == [("a",), ("ab",)]


def test_files_that_would_double_rows_are_pointed_out(gateway, project):
    for name in ("A.csv", "A.old.csv", "B.csv", "B.txt", "C 1.csv", "C 1 (2).csv"):
        project.write(f"data/{name}", CLEAN)
    tables = {"a": {"A": {}}, "b": {"B": {}}, "c": {"C": {"files": "C *"}}}
    gateway.write(SOURCE, datasets=tables)
    gateway.run(code=1)
    assert len(gateway.rows("A", "*")) == 1
    assert "There are B.csv and B.txt" in gateway.log
    assert "C 1 (2).csv and C 1.csv are equal" in gateway.log
    assert gateway.rows("C", "*") == []
    gateway.write(SOURCE, datasets={"c": {"C": {"files": "C *", "allow_equal_files": True}}})
    gateway.run()
    assert len(gateway.rows("C", "*")) == 2


def test_equal_files_without_rows_are_no_fault(gateway, project):
    for name, rows in (("jan", ""), ("feb", ""), ("mar", "1,2\n")):
        project.write(f"data/{name}.csv", f"a,b\n{rows}")
    gateway.write(SOURCE, datasets={"books": {"T": {"files": "*.csv"}}})
    gateway.run()
    assert (gateway.rows("T", "a"), gateway.warnings) == ([("1",)], 0)


def test_a_copy_that_pauses_within_a_line_is_not_staged(gateway, project, monkeypatch):
    path = project.write("data/T.csv", "a,amount\n1,15")
    clock = SimpleNamespace(time=time.time, sleep=lambda _: path.write_text("a,amount\n1,1598.3"))
    monkeypatch.setattr(folders, "time", clock)
    monkeypatch.setattr(folders, "STILL_SECONDS", 300)
    gateway.write(SOURCE, datasets={"books": {"T": {}}})
    gateway.run(code=1)
    assert gateway.rows("T", "amount") == []
    clock.sleep = lambda _: None
    gateway.run()
    assert gateway.rows("T", "amount") == [("1598.3",)]


@pytest.fixture
def undeclared(gateway, project):
    gateway.write(SOURCE, datasets={"d": {"T": {"files": "{tenant}/{year}/*.csv"}}})
    project.write("data/north/2024/1.csv", "Account,Amount\n1,2\n")
    gateway.run()
    return gateway


def test_a_staged_column_keeps_its_spelling_when_another_file_comes_first(undeclared, project):
    project.write("data/east/2024/1.csv", "account,amount\n3,4\n")
    undeclared.run()
    assert undeclared.rows("T", "*") == [(1, "1", "2", "north", 2024), (1, "3", "4", "east", 2024)]
    assert undeclared.warnings == 0


@pytest.mark.parametrize("content", ["Service unavailable", "<html>\n<p>Sorry</p>\n</html>"])
def test_an_error_page_in_place_of_a_file_keeps_the_rows(undeclared, project, content):
    project.write("data/north/2024/1.csv", content)
    undeclared.run(code=1)
    assert "has none of the columns" in undeclared.log or "holds XML or HTML" in undeclared.log
    assert undeclared.rows("T", "*") == [(1, "1", "2", "north", 2024)]


def test_year_folders_in_another_spelling_are_reported_with_the_remedy(undeclared, project):
    for folder in ("FY2021", "2022-23", "2023-2024"):
        project.write(f"data/north/{folder}/1.csv", "Account,Amount\n1,2\n")
    undeclared.run()
    assert "leaves out 3 files, such as north/2022-23/1.csv" in undeclared.log
    undeclared.write(SOURCE, datasets={"d": {"T": {"files": "{tenant}/*{year}*/*.csv"}}})
    assert sorted(year for *_, year in undeclared.run()) == [2021, 2022, 2023, 2024]
    assert undeclared.warnings == 0


def test_a_link_to_a_folder_does_not_hide_that_folder(undeclared, project):
    (project.root / "data/current").symlink_to("north/2024")
    (project.root / "data/north/2024/loop").symlink_to("..")
    project.write("data/north/2023/1.csv", "Account,Amount\n3,4\n")
    undeclared.run()
    assert undeclared.rows("T", "_fiscal_year") == [(2023,), (2024,)]


@pytest.mark.parametrize(("link", "target"), [("now", "old"), ("latest.csv", "old/1.csv")])
def test_a_file_that_a_link_leads_to_as_well_is_loaded_once(gateway, project, link, target):
    project.write("data/old/1.csv", CLEAN)
    (project.root / "data" / link).symlink_to(target)
    gateway.write(SOURCE, datasets={"d": {"T": {"files": "**/*.csv"}}})
    gateway.run()
    assert len(gateway.rows("T", "*")) == 1


def test_a_linked_folder_that_is_not_mounted_keeps_its_rows(undeclared, project):
    project.write("archive/1.csv", "Account,Amount\n3,4\n")
    (project.root / "data/north/2020").symlink_to(project.root / "archive")
    undeclared.run()
    (project.root / "archive").rename(project.root / "unmounted")
    undeclared.run(code=1)
    assert undeclared.rows("T", "_fiscal_year") == [(2020,), (2024,)]


@pytest.mark.parametrize(
    ("first", "second", "staged"),
    [
        (4400, "0800", ["0800", "4400"]),
        (1, 2.5, ["1", "2.5"]),
        (0.5, Decimal("12345678901234567.89"), ["0.5", "12345678901234567.89"]),
        (
            date(2024, 1, 1),
            datetime(2024, 1, 2, 10, 30),
            ["2024-01-01 00:00:00", "2024-01-02 10:30:00"],
        ),
    ],
)
def test_files_that_differ_in_a_columns_type_lose_nothing(gateway, project, first, second, staged):
    (project.root / "data").mkdir()
    for number, value in enumerate((first, second)):
        pq.write_table(pa.table({"x": [value]}), project.root / f"data/{number}.parquet")
    gateway.write(SOURCE, datasets={"d": {"T": {"files": "*"}}})
    gateway.run()
    assert gateway.rows("T", "x::text") == [(text,) for text in staged]


def test_a_parquet_column_without_values_leaves_the_type_to_the_other_files(gateway, project):
    (project.root / "data").mkdir()
    for number, value in enumerate((None, 7, None)):
        pq.write_table(pa.table({"x": [value]}), project.root / f"data/{number}.parquet")
    gateway.write(SOURCE, datasets={"d": {"T": {"files": "*", "allow_equal_files": True}}})
    gateway.run()
    assert gateway.rows("T", "x") == [(7,), (None,), (None,)]


def test_a_setting_that_a_table_takes_back_has_its_files_read_again(gateway, project):
    project.write("data/T.csv", "Country\nNA\n")
    for table, staged in [({}, None), ({"missing": []}, "NA")]:
        gateway.write(SOURCE | {"missing": ["NA"]}, datasets={"d": {"T": table}})
        gateway.run()
        assert gateway.rows("T", '"Country"') == [(staged,)]


def test_an_instant_counts_by_its_written_day_where_no_zone_is_known(gateway, project):
    project.write("data/T.csv", "At,N\n2024-01-01T00:00:00+01:00,1\n2024-12-31T23:30-05:00,2\n")
    table = {"date_column": "At", "columns": {"At": "timestamptz"}}
    gateway.write(SOURCE, datasets={"d": {"T": table}})
    gateway.run()
    assert gateway.rows("T", """"At" AT TIME ZONE 'UTC', _fiscal_year""") == [
        (datetime(2023, 12, 31, 23), 2024),
        (datetime(2025, 1, 1, 4, 30), 2024),
    ]


@pytest.mark.parametrize("told_by", ["setting", "parquet"])
def test_an_instant_counts_in_the_files_zone_unless_another_is_chosen(gateway, project, told_by):
    source, table = SOURCE, {"date_column": "At"}
    if told_by == "setting":
        project.write("data/T.csv", "At\n2024-01-01 00:30\n")
        source = SOURCE | {"timezone": "Europe/Vienna"}
        table |= {"columns": {"At": "timestamptz"}}
    else:
        (project.root / "data").mkdir()
        moments = pa.array(["2023-12-31T23:30Z"]).cast(pa.timestamp("us", "Europe/Vienna"))
        pq.write_table(pa.table({"At": moments}), project.root / "data/T.parquet")
    for settings, year in [({}, 2024), ({"timezone": "UTC"}, 2023)]:
        gateway.write(source, datasets={"d": {"T": table}}, **settings)
        gateway.run()
        assert gateway.rows("T", "_fiscal_year") == [(year,)]


@pytest.fixture
def two_datasets(gateway, project):
    for name in "AB":
        project.write(f"data/{name}.csv", "Firm,Amount\nnorth,1\nsouth,2\n")
    tables = {"a": {"A": {}}, "b": {"B": {"columns": {"Amount": "decimal"}}}}
    gateway.write(SOURCE, tenants={"column": "Firm"}, datasets=tables)
    gateway.run()
    project.write("data/A.csv", "Firm,Amount\nnorth,1\n")
    return gateway


def test_a_tenant_that_only_another_dataset_has_left_has_not_vanished(two_datasets):
    two_datasets.run("--dataset", "a")
    assert two_datasets.rows("A", "_tenant") == [("north",)]
    assert two_datasets.warnings == 0


def test_a_damaged_file_does_not_make_its_tenants_seem_gone(two_datasets, project):
    project.write("data/B.csv", "Firm,Amount\nnorth,1\nsouth,much\n")
    two_datasets.run(code=1)
    assert "purge" not in two_datasets.log
    assert len(two_datasets.rows("B", "*")) == 2


def test_a_date_that_stays_text_gives_its_year_in_either_spelling(gateway, project):
    project.write("data/T.csv", "Day\n30.06.2024\n1.7.2024 10:30\n2024-07-01\n")
    table = {"date_column": "Day", "columns": {"Day": "text"}}
    gateway.write(SOURCE, fiscal_year_start="07-01", datasets={"d": {"T": table}})
    gateway.run()
    assert gateway.rows("T", "_fiscal_year") == [(2023,), (2024,), (2024,)]


@pytest.mark.parametrize("options", [(), ("--tenant", "a"), ("--dataset", "other")])
def test_a_missing_file_stops_only_its_own_table(gateway, project, options):
    datasets = {"books": {"postings": {}}, "other": {"accounts": {}}}
    gateway.write({"kind": "files", "path": "data"}, tenants={"column": "t"}, datasets=datasets)
    postings = project.write("data/postings.csv", "t,n\na,1\nb,2\n")
    project.write("data/accounts.csv", "t,n\na,1\n")
    gateway.run()
    postings.unlink()
    project.write("data/accounts.csv", "t,n\na,2\n")
    gateway.run(*options, code=int("--dataset" not in options))
    assert gateway.rows("accounts", "n") == [("2",)]
    assert gateway.rows("postings", "n") == [("1",), ("2",)]


@pytest.mark.parametrize(
    ("entry", "value", "year"),
    [
        ({"period_column": "p"}, "2401", None),
        ({"period_column": "p", "plausible_years": [1900, 2500]}, "2401", 2401),
        ({"date_column": "p", "columns": {"p": "integer"}}, "1704110400", None),
        ({"date_column": "p", "columns": {"p": "text"}}, "0007-01-05", 7),
    ],
)
def test_a_number_must_give_a_plausible_year(gateway, project, entry, value, year):
    project.write("data/t.csv", f"p,n\n{value},1\n")
    gateway.write({"kind": "files", "path": "data"}, datasets={"books": {"t": entry}})
    assert set(gateway.run(code=0 if year else 1)) == ({("t", None, year)} if year else set())
    assert year or "`plausible_years`" in gateway.log
