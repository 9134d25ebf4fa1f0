import csv
import hashlib
import io
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import yaml

from dds_pipelines.core.clock import utc_now
from dds_pipelines.exports.formats.zip import Members
from dds_pipelines.exports.targets import folder as file_target
from dds_pipelines.exports.targets.publications import exported_file
from dds_pipelines_tests.exports.conftest import DAY, Export

TWO_SERIES = {"A": {"varieties": {"load": {}, "loss": {}}}}
READINGS = "time,load,loss\n2024-05-01 00:00,9.10,-42.5\n2024-05-01 00:15,,1\n"


@pytest.fixture
def formatted(setup):
    def export(labels=None, **settings):
        setup.csv(READINGS, points=TWO_SERIES)
        setup.block(labels=labels or {})
        setup.target(csv=settings)
        return setup.export().files

    return export


def test_german_excel_gets_a_mark_semicolons_and_commas(formatted):
    labels = {"A/load": "Nr. 1.2", "A/loss": "=A1"}
    files = formatted(labels, layout="wide", delimiter=";", decimal=",", bom=True)
    assert files["data.csv"].decode() == (
        "\ufefftimestamp;Nr. 1.2;'=A1\r\n"
        "2024-05-01T00:00:00+02:00;9,10;-42,5\r\n"
        "2024-05-01T00:15:00+02:00;;1\r\n"
    )
    assert "plant;A;loss;'=A1\r\n" in files["varieties.csv"].decode()
    assert yaml.safe_load(files["varieties.yaml"])[1]["label"] == "=A1"


@pytest.mark.parametrize(
    ("settings", "first", "second"),
    [
        ({}, "A,load,2024-05-01T00:00:00+02:00,9.10", "+02:00,"),
        ({"decimal": ","}, 'A,load,2024-05-01T00:00:00+02:00,"9,10"', "+02:00,"),
        ({"quoting": "all"}, '"A","load","2024-05-01T00:00:00+02:00","9.10"', ',""'),
        (
            {"quoting": "text", "missing": "NA"},
            '"A","load","2024-05-01T00:00:00+02:00",9.10',
            ",NA",
        ),
        (
            {"delimiter": "tab", "timestamp_format": "%d.%m.%y %R"},
            "A\tload\t01.05.24 00:00\t9.10",
            "\t",
        ),
        (
            {"timestamp_format": "%b %d, %T.%f%z"},
            'A,load,"May 01, 00:00:00.000000+0200",9.10',
            '",',
        ),
    ],
)
def test_csv_settings(formatted, settings, first, second):
    lines = formatted(**settings)["data.csv"].decode().split("\r\n")
    assert lines[1] == first
    assert lines[2].endswith(second)


@pytest.mark.parametrize("encoding", ["windows-1252", "utf-16", "utf-8-sig"])
def test_encodings(formatted, encoding):
    files = formatted({"A/load": 'Größe, "€"'}, layout="wide", encoding=encoding)
    rows = list(csv.reader(io.StringIO(files["data.csv"].decode(encoding))))
    assert rows[0] == ["timestamp", 'Größe, "€"', "A/loss"]
    assert [row[0][:4] for row in rows[1:]] == ["2024", "2024"]


def test_a_sign_that_the_encoding_lacks_is_not_replaced(setup):
    setup.csv(READINGS)
    setup.block(labels={"A/load": "Ω"})
    setup.target(csv={"encoding": "latin-1"})
    assert 'has no "Ω"' in setup.failure()
    assert setup.spooled() == []


def test_metadata_holds_only_flagged_fields_and_the_manifest_every_checksum(setup, project):
    odd = 'a: "b"\n\u2028\x85 #😀'
    point = {"metadata": {"name": odd, "contact": "desk"}}
    point["varieties"] = {"load": {"metadata": {"unit": "no", "price": "secret"}}}
    setup.csv(READINGS, points={"A": point})
    flags = {"name": {"export": True}, "unit": {"caption": "Unit", "export": True}, "contact": {}}
    project.write("config/metadata.yaml", flags)
    export = setup.export()
    files = export.files
    assert yaml.safe_load(files["points.yaml"])[0]["metadata"] == {"name": odd}
    assert yaml.safe_load(files["varieties.yaml"])[0]["metadata"] == {"unit": "no"}
    assert files["varieties.csv"] == b"source,point,variety,label,Unit\r\nplant,A,load,,no\r\n"
    assert not any(word in content for content in files.values() for word in (b"desk", b"secret"))
    del files["manifest.json"]
    assert export.manifest["files"] == {
        name: {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        for name, content in files.items()
    }


def test_the_25_hours_of_a_day_get_25_names_that_sort_by_time(setup):
    setup.job(period="hourly")
    setup.csv(READINGS)
    runs = setup.backfill("2024-10-27", "2024-10-28").json["runs"]
    assert [run["file"] for run in runs] == list(map(str, setup.spooled()))
    assert len(runs) == 25
    assert all("There are no values" in run["warnings"][0] for run in runs)
    assert Export(runs[0]["file"]).files["data.csv"] == b"point,variety,timestamp,value\r\n"


def test_a_repeat_is_a_new_revision_and_a_strangers_file_is_never_overwritten(setup):
    setup.csv(READINGS)
    first = setup.export().path
    foreign = first.with_name(first.name.replace("r001", "r002"))
    foreign.write_text("not ours")
    assert setup.export().manifest["revision"] == 3
    assert foreign.read_text() == "not ours"


@pytest.mark.parametrize("directory", ["../out", "/tmp/out", "a/../../b"])
def test_a_directory_outside_the_spool_is_invalid(setup, directory):
    setup.csv(READINGS)
    setup.target(directory=directory)
    result = setup.run()
    assert result.code == 2 and "leaves the spool folder" in result.err


def test_a_link_out_of_the_spool_is_refused(setup, project, tmp_path):
    setup.csv(READINGS)
    (project.project_folder.spool / "out").symlink_to(tmp_path)
    assert "leaves the spool folder" in setup.failure()


def test_a_full_disk_leaves_nothing_and_uses_up_no_revision(setup, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    setup.csv(READINGS)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "No space left" in setup.failure()
    assert setup.spooled() == []
    assert setup.export().manifest["revision"] == 1


@pytest.mark.parametrize(
    ("attempts", "is_collected", "left"),
    [(2, False, {1: "9.10"}), (2, True, {2: "7"}), (1, False, {1: "9.10", 2: "7"})],
)
def test_after_a_crash_between_a_file_and_its_record_its_name_is_not_used_again(
    setup, monkeypatch, attempts, is_collected, left
):
    def lose_connection(folder):
        monkeypatch.undo()
        setup.csv(READINGS.replace("9.10", "7"))
        if is_collected:
            setup.spooled()[0].unlink()
        setup.project.sql("""SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
            WHERE datname = current_database() AND state = 'idle in transaction'""")

    setup.csv(READINGS)
    setup.job(retry={"max_attempts": attempts, "interval_seconds": 0})
    monkeypatch.setattr(file_target, "sync", lose_connection)
    if attempts == 1:
        setup.failure()
    reported = setup.export().path
    exports = map(Export, setup.spooled())
    assert {export.manifest["revision"]: export.values[0] for export in exports} == left
    assert reported == setup.spooled()[-1]


def test_retention_removes_only_our_own_files_and_only_when_due(setup, project, ledger):
    project.write("config/platform.yaml", {"retention": {"export_days": 3}})
    setup.csv(READINGS)
    ours, replaced = setup.export().path, setup.export().path
    replaced.write_text("someone has put this in its place")
    beside = project.write("var/spool/out/meters_old.zip", "not ours")
    setup.loaded().tidy(ledger, utc_now() + timedelta(days=2.9))
    assert exported_file(
        project.project_folder, ledger.connection, ledger.get(1), utc_now()
    ).available
    setup.loaded().tidy(ledger, utc_now() + timedelta(days=3))
    assert not ours.exists() and setup.spooled() == [replaced, beside]
    assert not exported_file(
        project.project_folder, ledger.connection, ledger.get(1), utc_now()
    ).available


def close_folder(monkeypatch, name):
    """As without the rights to it, which would not stop root."""

    def guarded(method):
        def call(path, *arguments, **options):
            if path.parent.name == name:
                raise PermissionError(13, "Permission denied", str(path))
            return method(path, *arguments, **options)

        return call

    for method in ("open", "unlink"):
        monkeypatch.setattr(Path, method, guarded(getattr(Path, method)))


def test_a_closed_folder_fails_no_export_to_another_one(setup, monkeypatch):
    setup.csv(READINGS)
    setup.target(directory="closed")
    with monkeypatch.context() as patch:
        close_folder(patch, "closed")
        error = setup.failure()
        setup.target()
        assert setup.export("--from", "2024-05-01", "--to", "2024-05-03").values
    assert error.startswith("Cannot write var/spool/closed/")
    assert setup.export().manifest["revision"] == 1


def test_a_closed_folder_holds_back_no_retention_in_another_one(setup, ledger, monkeypatch):
    setup.csv(READINGS)
    setup.target(directory="closed")
    stuck, later = setup.export().path, utc_now() + timedelta(days=15)
    setup.target()
    setup.export()
    with monkeypatch.context() as patch, pytest.raises(PermissionError, match=stuck.name):
        close_folder(patch, "closed")
        setup.loaded().tidy(ledger, later)
    assert setup.spooled() == [stuck]
    setup.loaded().tidy(ledger, later)
    assert setup.spooled() == []


def test_preview_prints_what_a_run_writes_and_stores_nothing(setup, project, dds):
    setup.csv(READINGS)
    setup.job(draft=True, active=False)
    preview = dds("export", "preview", "meters", *DAY)
    elsewhere = dds(
        "export",
        "preview",
        "meters",
        "--from",
        "2024-04-30",
        *DAY[2:],
        "--timezone",
        "UTC",
        "--json",
    )
    assert "2024-04-30T22:00:00+00:00,9.10" in elsewhere.json["csv"]
    misspelt = setup.dds("export", "preview", "meters", "--timezone", "Europe/Viena")
    assert misspelt.code == 2 and '"Europe/Viena" is not a time zone' in misspelt.err
    assert [path for path in (project.root / "var").rglob("*") if path.is_file()] == []
    assert project.sql("SELECT count(*) FROM dds.runs") == [(0,)]
    setup.job(draft=False, active=True)
    assert preview.out == setup.export().files["data.csv"].decode()


@pytest.mark.services
def test_a_member_over_4_gb(tmp_path):
    piece, path = bytes(2**26), tmp_path / "large.zip"
    with path.open("wb") as file, ThreadPoolExecutor(2) as pool:
        members = Members(file, pool, utc_now())
        members.add("data.csv", [lambda: piece] * 65)
        # A hole puts the next member beyond 4 GB too.
        file.truncate(2**32 + 1)
        file.seek(0, os.SEEK_END)
        members.add("manifest.json", [lambda: b"{}"])
        members.close()
    with zipfile.ZipFile(path) as archive:
        assert archive.getinfo("data.csv").file_size == 65 * 2**26
        assert archive.testzip() is None
        assert archive.read("manifest.json") == b"{}"
