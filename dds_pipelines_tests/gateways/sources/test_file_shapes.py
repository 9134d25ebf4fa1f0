import gzip
import io
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import given
from hypothesis import strategies as st

from dds_pipelines.gateways.sources.placement import _Index
from dds_pipelines_tests.gateways.sources.test_datev_extf import batch, posting

SOURCE = {"kind": "files", "path": "data"}


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def test_packed_files_are_read_where_the_pattern_names_them(gateway, project):
    pq.write_table(pa.table({"id": ["3"]}), parquet := io.BytesIO())
    inner = {"in/a.csv": "id,x\n1,a\n", "in/b.parquet": parquet.getvalue(), "read.me": "id\n9\n"}
    project.write("data/north/2023.zip", zipped(inner | {"__MACOSX/in/a.csv": "junk"}))
    project.write("data/north/2024.zip", zipped({"in/a.csv": "id,x\n2,b\n"}))
    project.write("data/Accounts.csv.gz", gzip.compress(b"id,x\n\n4,c\n"))
    project.write("data/old.zip", zipped({"Plain.csv": "id,x\n6,d\n"}))
    project.write("data/Plain.csv", "id,x\n5,d\n")
    tables = {"Lines": {"files": "{tenant}/{year}.zip/in/*"}, "Plain": {"files": "**/Plain.csv"}}
    gateway.write(SOURCE | {"file_and_line": True}, datasets={"d": tables | {"Accounts": {}}})
    gateway.run()
    assert gateway.rows("Lines", "id, _fiscal_year, _file, _line") == [
        ("1", 2023, "north/2023.zip/in/a.csv", 2),
        ("2", 2024, "north/2024.zip/in/a.csv", 2),
        ("3", 2023, "north/2023.zip/in/b.parquet", 1),
    ]
    assert gateway.rows("Accounts", "id, _file, _line") == [("4", "Accounts.csv", 3)]
    assert gateway.rows("Plain", "id") == [("5",)]
    assert set(gateway.run().values()) == {"unchanged"}
    project.write("data/north/2024.zip", zipped({"in/a.csv": "id,x\n2,b\n"})[:-9])
    failed = {place for place, outcome in gateway.run(code=1).items() if outcome == "failed"}
    assert failed == {("Lines", "north", 2024)}
    assert len(gateway.rows("Lines", "id")) == 3


def test_a_damaged_zip_that_hides_its_years_stops_its_table(gateway, project):
    project.write("data/a.zip", zipped({"2023.csv": "id,x\n1,a\n"}))
    project.write("data/b.zip", zipped({"2024.csv": "id,x\n2,a\n"}))
    gateway.write(SOURCE, datasets={"d": {"Lines": {"files": "*.zip/{year}.csv"}}})
    gateway.run()
    project.write("data/b.zip", b"PK")
    gateway.run(code=1)
    assert "The ZIP file b.zip cannot be read" in gateway.log
    assert len(gateway.rows("Lines", "id")) == 2


def test_each_tenant_has_its_encoding_and_a_mark_wins(gateway, project):
    for name, encoding in {
        "a/1": "utf-8",
        "b/1": "cp850",
        "b/2": "utf-8-sig",
        "b/3": "utf-16",
    }.items():
        project.write(f"data/{name}.csv", f"id,name\n{name},Müller\n".encode(encoding))
    source = SOURCE | {"encodings": {"b": "cp850", "bb": "cp850"}}
    gateway.write(source, datasets={"d": {"T": {"files": "{tenant}/*.csv"}}})
    gateway.run()
    assert gateway.rows("T", "name") == [("Müller",)] * 4
    assert '`encodings` names "bb"' in gateway.log


def test_datev_files_may_be_packed_and_differ_in_encoding(gateway, project):
    row = posting(more=';;;;"Café"')
    files = {
        "EXTF_1.csv": batch(row),
        "EXTF_2.csv": batch(row, encoding="utf-8-sig"),
        "EXTF_3.csv": batch(row, client=7, encoding="utf-8"),
    }
    project.write("data/export.zip", zipped(files))
    gateway.write(
        {"kind": "datev_extf", "path": "data", "files": "*.zip", "encodings": {"7": "utf-8"}}
    )
    gateway.run()
    assert gateway.rows("Buchungsstapel", '"Buchungstext"') == [("Café",)] * 3
    project.write("data/export.zip", b"PK")
    gateway.run(code=1)
    assert "The ZIP file export.zip cannot be read" in gateway.log


def test_lines_take_tenant_and_year_from_their_header_and_follow_it(gateway, project):
    heads = "client,company,nr,day\n100,A/1,1,2023-12-31\n100,B,2,2024-01-01\n"
    project.write("data/Heads.csv", heads)
    project.write("data/Lines.csv", "id,head\nx,1\ny,2\nz,3\n")
    project.write("data/Notes.csv", "id,note\ny,late\n")
    tables = {
        "Heads": {"date_column": "day"},
        "Lines": {"via": {"table": "Heads", "key": {"head": "nr"}}, "key": "id"},
        "Notes": {"via": {"table": "Lines", "key": "id"}},
    }
    gateway.write(SOURCE, tenants={"column": ["client", "company"]}, datasets={"d": tables})
    gateway.run()
    slices = "id, _tenant, _fiscal_year"
    expected = [("x", "100/A%2F1", 2023), ("y", "100/B", 2024), ("z", None, None)]
    assert gateway.rows("Lines", slices) == expected
    project.write("data/Heads.csv", heads.replace("2024-01-01", "2025-01-01"))
    gateway.run()
    assert gateway.rows("Notes", slices) == [("y", "100/B", 2025)]
    project.write("data/Heads.csv", heads + "100,B,1,2024-01-01\n")
    gateway.run(code=1)
    assert "The key 1 of Lines is found in several tenants or years of Heads" in gateway.log
    assert gateway.rows("Heads", "max(_fiscal_year), count(*)") == [(2025, 2)]
    tables["Heads"]["columns"] = {"nr": "integer"}
    gateway.write(SOURCE, tenants={"column": ["client", "company"]}, datasets={"d": tables})
    gateway.run(code=1)
    assert '"head" of Lines is text, and "nr" of Heads is a number' in gateway.log


def test_equal_numbers_of_two_tenants_find_their_own_header(gateway, project):
    for tenant, year in (("a", 2023), ("b", 2024)):
        project.write(f"data/{tenant}/heads.csv", f"nr,day\n1,{year}-05-01\n")
        project.write(f"data/{tenant}/lines.csv", "nr,net\n1,5\n")
    tables = {
        "Heads": {"files": "{tenant}/heads.csv", "date_column": "day"},
        "Lines": {"files": "{tenant}/lines.csv", "via": {"table": "Heads", "key": "nr"}},
    }
    gateway.write(SOURCE, datasets={"d": tables})
    gateway.run()
    assert gateway.rows("Lines", "_tenant, _fiscal_year") == [("a", 2023), ("b", 2024)]
    tables["Heads"]["via"] = {"table": "Lines", "key": "nr"}
    gateway.write(SOURCE, datasets={"d": tables})
    assert "its own parent" in gateway.faults()


KEYS = st.none() | st.text("aä\0", max_size=3).map("{}|".format)
SLICES = st.tuples(st.sampled_from([None, "a", "b"]), st.sampled_from([None, 2023]))


@given(
    st.lists(st.lists(st.tuples(KEYS, SLICES), min_size=1, max_size=4), max_size=3),
    st.lists(KEYS, min_size=1),
)
def test_the_index_of_parents_answers_like_a_dictionary(batches, asked):
    def arrays(rows):
        columns = zip(*((key, *place) for key, place in rows), strict=True)
        return tuple(map(pa.array, columns, [pa.string(), pa.string(), pa.int64()]))

    (tenants, years), ambiguous = _Index(map(arrays, batches)).find(pa.array(asked, pa.string()))
    known = [{p for rows in batches for k, p in rows if k and k == key} for key in asked]
    assert ambiguous == next((n for n, places in enumerate(known) if len(places) > 1), None)
    for place, places in zip(
        zip(tenants.to_pylist(), years.to_pylist(), strict=True), known, strict=True
    ):
        assert place in (places or {(None, None)})
