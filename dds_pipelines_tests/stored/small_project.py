"""A small project with results of all three flows.

`python -m dds_pipelines_tests.stored.small_project` stores it for this version. Do that once for
each release that changes a stored format, and never replace a stored file.
"""

import gzip
import tempfile
import zipfile
from pathlib import Path

from dds_pipelines import __version__
from dds_pipelines.cli.main import run
from dds_pipelines_tests.conftest import SampleProject

WINDOW = ["--from", "2024-10-27", "--to", "2024-10-28"]
FILES = {
    "platform.yaml": "retention: {export_days: 100000, delivery_days: 100000}",
    "sources/meters.yaml": """
        kind: sql
        url: ${DDS_DATABASE_URL}
        values: {table: readings, series_column: id, time_column: ts, value_column: kwh}
        catalog: {query: "SELECT 1 AS series, 'hall' AS point, 'energy' AS variety"}""",
    "blocks/all.yaml": "source: meters",
    "templates/all.yaml": "blocks: [all]",
    "targets/files.yaml": "{kind: files, directory: out}",
    "exports/daily.yaml": """
        {template: all, target: files, period: daily, timezone: Europe/Vienna,
         start: 2024-01-02T06:00:00, active: true}""",
    "gateways/erp.yaml": """
        source_id: 1
        source: {kind: sql, url: "${DDS_DATABASE_URL}"}
        tenants: {column: tenant}
        datasets: {books: {postings: {date_column: booked}}}""",
    "importers/register/layout.yaml": """
        files:
          units.csv: {table: units, key: [id], columns: {id: {type: text}, name: {type: text}}}""",
}
SOURCES = """
    CREATE TABLE readings AS SELECT 1 AS id, ts, 9.10 AS kwh FROM generate_series(
        '2024-10-27 00:00+02'::timestamptz, '2024-10-27 23:00+01', '1 hour') ts;
    CREATE TABLE postings (tenant text, booked date, amount numeric);
    INSERT INTO postings
    VALUES ('a', '2023-12-31', 12345678901234567.89), ('b', '2024-01-01', 0.1)"""

# What version 0.2.0 added to the stored formats.
FURTHER_FILES = {
    "gateways/ledger.yaml": """
        source_id: 2
        source: {kind: sql, url: "${DDS_DATABASE_URL}"}
        hash_key: a key that guards nothing but this test
        datasets: {books: {journal: {date_column: booked, hash_columns: [payee]}}}
        copies: [{kind: parquet, path: lake}]""",
    "importers/dated/layout.yaml": FILES["importers/register/layout.yaml"],
}
JOURNAL = """
    CREATE TABLE journal (id integer PRIMARY KEY, booked date, payee text, amount numeric(12, 2));
    INSERT INTO journal
    SELECT n, date '2023-01-01' + n / 3, 'payee ' || n % 7, n FROM generate_series(1, 2000) n"""


def dds(root, *arguments):
    assert run(["--project", str(root), *map(str, arguments)]) == 0


def deliver(root, text, *options, importer="register"):
    with tempfile.TemporaryDirectory() as folder:
        with zipfile.ZipFile(path := Path(folder, "units.zip"), "w") as delivery:
            delivery.writestr("units.csv", text)
        dds(root, "import", "run", importer, path, *options)


def fill(project):
    for name, text in FILES.items():
        project.write(f"config/{name}", text)
    with project.project_folder.connect() as connection:
        connection.execute(SOURCES)
    dds(project.root, "export", "run", "daily", *WINDOW)
    dds(project.root, "gateway", "run", "erp")
    deliver(project.root, "id;name\n0800;Clinic\n0900;Pharmacy\n")
    deliver(project.root, "id;name\n0800;Hospital\n")
    dds(project.root, "user", "add", "analyst@example.org")


def fill_further(project):
    """Key ranges, a record of changes, a closed year, a copy, and slotted and undone deliveries."""
    for name, text in FURTHER_FILES.items():
        project.write(f"config/{name}", text)
    with project.project_folder.connect() as connection:
        connection.execute(JOURNAL)
        dds(project.root, "gateway", "run", "ledger")
        connection.execute("UPDATE journal SET amount = 0.5 WHERE id = 1500")
    dds(project.root, "gateway", "run", "ledger")
    dds(project.root, "gateway", "close", "ledger", "--year", 2023)
    for day, name in (("01", "Clinic"), ("03", "Hospital"), ("02", "Surgery"), ("04", "Wrong")):
        dated = ["--valid-from", f"2024-01-{day}T00:00Z"]
        deliver(project.root, f"id;name\n0800;{name}\n", *dated, importer="dated")
    dds(project.root, "import", "undo", "dated", "--yes")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        project, backup = SampleProject(Path(scratch, "project"), ""), Path(scratch, "backup.tar")
        fill(project)
        fill_further(project)
        dds(project.root, "backup", backup)
        project.project_folder.cluster.release()
        with Path(__file__).with_name(f"{__version__}.tar.gz").open("xb") as stored:
            stored.write(gzip.compress(backup.read_bytes()))
