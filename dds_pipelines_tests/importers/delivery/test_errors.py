"""The fourteen rows of the requirement's error table, in its order, and the limits."""

import io
import zipfile

import pytest

from dds_pipelines_tests.importers.conftest import COLUMNS, many, units, zipped

KINDS = {"kinds.csv": {"table": "Kinds", "columns": {"Kind": {}}}}


def since(policy):
    return COLUMNS | {"Since": {"type": "date", "on_error": policy}}


@pytest.mark.parametrize("content", [b"", b"Id;Name\n", zipped(many(500))[:-40]])
def test_unreadable_zip_is_hard(register, content):
    error = register.refuse(content)
    assert "delivery.zip cannot be read" in error and "again" in error


def test_zip_without_read_permission_is_hard(register, monkeypatch):
    # The tests may run as root, whom no file mode stops.
    def denied(path, *arguments, **options):
        if path.suffix == ".zip" and arguments == ("rb",):
            raise PermissionError(13, "Permission denied")
        return io.open(path, *arguments, **options)  # noqa: UP020

    monkeypatch.setattr("pathlib.Path.open", denied)
    assert "Permission denied. Grant the right" in register.refuse(units("1;a;"))


def test_unknown_file_is_soft(register):
    result = register.load({"units.csv": units("1;a;"), "notes.txt": "x", "__MACOSX/._u": "x"})
    assert result["warnings"] == [
        'delivery.zip: skipped 1 unknown file: "notes.txt". '
        "Only the files that the layout lists are imported."
    ]
    assert register.current() == [("1", "a")] and "notes.txt" in register.log()


def test_missing_file_is_hard_and_lists_the_names_found(register):
    register.layout(KINDS)
    error = register.refuse({"units.csv": units("1;a;"), "sorts.csv": "Kind\nx\n"})
    assert 'lacks "kinds.csv". It holds "units.csv", "sorts.csv"' in error


def test_bytes_that_are_not_utf8_are_hard_unless_the_layout_names_an_encoding(register):
    latin = {"units.csv": units("1;a;", "2;Næstved;").encode("cp1252")}
    assert "units.csv, line 3: the bytes are not utf-8" in register.refuse(latin)
    register.layout(top={"encoding": "windows-1252"})
    register.unlock()
    register.load(latin)
    assert register.current() == [("1", "a"), ("2", "Næstved")]


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_corrupt_member_is_hard(register, method):
    whole = zipped(many(5000), method)
    assert register.counts(whole) == (5000, 0, 0)
    damaged = bytearray(whole)
    damaged[len(whole) // 2] ^= 1
    assert "units.csv" in register.refuse(bytes(damaged))


def test_a_changed_letter_is_caught_by_the_checksum(register):
    damaged = zipped(units("1;clinic;"), zipfile.ZIP_STORED).replace(b"clinic", b"clinik")
    assert "checksum is wrong" in register.refuse(damaged)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "units.csv is empty"),
        (units("1;a;", "2;b;", "3"), "line 4: the row has 1 field"),
        (units("1;a;", '2;"b'), "line 3: a quote is never closed"),
    ],
)
def test_unreadable_csv_is_hard(register, content, cause):
    assert cause in register.refuse(content)


def test_missing_headers_of_all_files_are_hard_and_come_in_one_go(register):
    register.layout(KINDS)
    error = register.refuse({"units.csv": "Id;Navn;Since\n1;a;\n", "kinds.csv": "Sort\nx\n"})
    assert 'units.csv, line 1: the header lacks "Name". It has "Id", "Navn", "Since"' in error
    assert 'kinds.csv, line 1: the header lacks "Kind"' in error


def test_extra_header_is_soft_and_skipped(register):
    result = register.load(units("1;a;;x", header="Id;Name;Since;Extra"))
    assert 'skipped 1 unexpected header: "Extra"' in result["warnings"][0]
    assert not register.project.sql(
        "SELECT 1 FROM information_schema.columns WHERE column_name = 'Extra'"
    )


def test_unparseable_mandatory_field_is_hard(register):
    register.layout(columns=since("fail"))
    error = register.refuse(units("1;a;2020-01-01", "", "2;b;2020-02-30"))
    assert 'units.csv, line 4, column "Since": "2020-02-30" is not a date' in error
    assert "Correct the values" in error
    assert "Traceback (most recent call last)" in register.log()


def test_empty_mandatory_field_is_hard(register):
    error = register.refuse(units("1;a;", " ;b;"))
    assert 'units.csv, line 3, column "Id": the value is empty' in error


def test_unparseable_field_gets_its_default_and_a_mark(register):
    register.layout(columns=since("default"))
    register.properties("field.default.Units.Since = 1900-01-01")
    (warning,) = register.load(units("1;a;soon"))["warnings"]
    assert 'replaced by the default "1900-01-01"' in warning and 'line 2, "soon"' in warning
    ((day, mark),) = register.current("Since", "Unreliable")
    assert (str(day), mark) == ("1900-01-01", {"Since": "soon"})


def test_unparseable_field_becomes_null_and_keeps_its_text(register):
    register.load(units('1;a;" ""so\\on""\n\tæ"', "2;b;"))
    assert register.current("Id", "Since", "Unreliable") == [
        ("1", None, {"Since": ' "so\\on"\n\tæ'}),
        ("2", None, None),
    ]


def test_empty_field_gets_its_default_and_a_mark(register):
    register.layout(columns=since("default") | {"Name": {"on_error": "default"}})
    register.properties("field.default.Units.Since=1900-01-01", "field.default.Units.Name=Ukendt")
    assert len(register.load(units("1;;"))["warnings"]) == 2
    assert register.current("Name", "Unreliable") == [("Ukendt", {"Name": "", "Since": ""})]


def test_invalid_default_is_hard_and_check_finds_it(register):
    register.layout(columns=since("default"))
    register.properties("field.default.Units.Since=never")
    error = register.refuse(units("1;a;soon"))
    assert 'line 2, column "Since": "soon"' in error and '"never" is not a date' in error
    assert "Correct field.default.Units.Since in config.properties" in error
    check = register.dds("check")
    assert check.code and 'field.default.Units.Since: "never"' in check.out + check.err


def test_failed_sql_is_hard_and_undoes_the_earlier_files(register):
    register.layout(KINDS)
    register.load({"units.csv": units("1;a;"), "kinds.csv": "Kind\nx\n"})
    register.project.sql("""ALTER TABLE register."Kinds" ADD CHECK ("Kind" <> 'y')""")
    error = register.refuse({"units.csv": units("1;b;"), "kinds.csv": "Kind\ny\n"})
    assert "An SQL query for delivery.zip could not be carried out" in error


def test_cleandb_is_soft_unless_it_is_enabled(register):
    register.load(units("1;a;"))
    (warning,) = register.load(b"", "cleandb_nspsor.cdb")["warnings"]
    assert "clean.db.enabled=true" in warning and register.current() == [("1", "a")]
    register.properties("clean.db.enabled=true")
    register.load(b"", "cleandb_nspsor.cdb")
    assert register.everything() == {"Units": []}
    assert register.counts(units("1;a;")) == (1, 0, 0)


def test_soft_errors_are_summarised_for_every_delivery_that_has_them(register):
    bad = units(*(f"{number};a;day {number}" for number in range(3000)))
    for new in (3000, 0):
        result = register.load(bad)
        (warning,) = result["warnings"]
        assert "3,000 values replaced by NULL" in warning
        assert (result["tables"][0]["new"], result["tables"][0]["unreliable"]) == (new, 3000)
    assert len(register.log().splitlines()) < 20


@pytest.mark.parametrize(
    ("top", "members", "limit"),
    [
        ({"limits": {"unpacked_megabytes": 1}}, {"units.csv": b" " * 2**21}, "unpacked_megabytes"),
        ({}, {f"{number}.csv": b"" for number in range(1001)}, "limits.members"),
        ({"limits": {"members": 1}}, {f"{n:9999}": b"" for n in range(300)}, "limits.members"),
        ({}, {"units.csv": units("1;" + "x" * 5 * 2**20 + ";")}, "max_line_bytes"),
    ],
    ids=["size", "members", "directory", "line"],
)
def test_a_delivery_past_a_limit_is_refused(register, top, members, limit):
    register.layout(top=top)
    assert limit in register.refuse(members)


def test_a_member_that_understates_its_size_is_refused(register):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("units.csv", many(5000))
        archive.getinfo("units.csv").file_size = 100
    assert "size or checksum is wrong" in register.refuse(buffer.getvalue())


def test_member_names_never_become_paths(register, tmp_path):
    register.load({"../../units.csv": units("1;a;"), str(tmp_path / "escaped.csv"): "x"})
    assert register.current() == [("1", "a")] and not list(tmp_path.rglob("*.csv"))


def test_two_members_for_one_file_are_hard(register):
    error = register.refuse({"old/units.csv": units("1;a;"), "new/UNITS.csv": units("1;b;")})
    assert "more than once" in error


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_a_wrong_checksum_is_found_at_the_end_of_many_pieces(register, monkeypatch, method):
    monkeypatch.setattr("dds_pipelines.sources.archives.zip.PIECE_BYTES", 1000)
    register.load(zipped(many(3000), method))
    content = zipped(many(3000, "other"), method)
    checksum = zipfile.ZipFile(io.BytesIO(content)).infolist()[0].CRC.to_bytes(4, "little")
    assert "checksum is wrong" in register.refuse(content.replace(checksum, b"\0\0\0\0"))
