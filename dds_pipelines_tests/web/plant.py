"""A small project with one of everything, for the web tests."""

from dds_pipelines.exports.config.loader import ConfigLoader
from dds_pipelines.exports.run import Exporter
from dds_pipelines.runs.worker import Worker

AUTHOR, STRANGER = "author@example.org", "stranger@example.org"
ADMIN, ROOT = "admin@example.org", "root@example.org"
DAY = {"from": "2024-05-01T00:00", "to": "2024-05-02T00:00"}

READINGS = "time,river,mill,vault\n" + "".join(
    f"2024-05-0{day}T{hour:02}:00:00Z,{hour}.50,{day}{hour:02},77{hour}\n"
    for day in (1, 2, 3)
    for hour in range(24)
)
SOURCE = """
    kind: file
    still_seconds: 0
    path: readings.csv
    time_column: time
    interval: 1h
    points:
      river:
        confidentiality: public
        metadata: {region: north}
        varieties: {level: {column: river, metadata: {unit: m}}}
      mill:
        metadata: {region: south}
        varieties: {power: {column: mill, metadata: {unit: kW}}}
      vault:
        confidentiality: confidential
        metadata: {region: south}
        varieties: {power: {column: vault, metadata: {unit: kW}}}
"""
JOB = f"""
    # Agreed with billing.
    author: {AUTHOR}
    template: works
    target: files
    start: 2024-05-02T06:00:00
    period: daily  # not hourly
    timezone: UTC
    active: true
    retry: {{max_attempts: 1, interval_seconds: 60}}
"""
POSTINGS = "Firm,Day,Amount\n<a>,2023-05-01,1.50\n<a>,2023-06-01,2.50\nb,2024-05-01,4.00\n"
LAYOUT = """
    files:
      shops.csv: {table: Shops, key: [Id], columns: {Id: {type: text}, Name: {type: text}}}
"""


def write_exports(project):
    project.write("readings.csv", READINGS)
    project.write("config/sources/meters.yaml", SOURCE)
    target = {"kind": "files", "directory": "out"}
    project.write("config/targets/files.yaml", target)
    project.write("config/targets/safe.yaml", target | {"max_confidentiality": "confidential"})
    for name, points in {"works": ["river", "mill"], "vault": ["vault"]}.items():
        block = {"author": AUTHOR, "source": "meters", "points": points}
        project.write(f"config/blocks/{name}.yaml", block)
        project.write(f"config/templates/{name}.yaml", {"author": AUTHOR, "blocks": [name]})
    project.write("config/exports/daily.yaml", JOB)
    secret = JOB.replace("works", "vault").replace("files", "safe").replace(AUTHOR, ADMIN)
    project.write("config/exports/secret.yaml", secret)


def write_importer(project):
    project.write("config/importers/shops/layout.yaml", LAYOUT)
    project.write("config/importers/shops/config.properties", "sdm.stabilizationPeriod=0")


def write_gateway(project):
    project.write("books/Postings.csv", POSTINGS)
    table = {"date_column": "Day", "columns": {"Day": "date", "Amount": "decimal"}}
    gateway = {"source_id": 1, "source": {"kind": "files", "path": "books"}}
    gateway |= {"tenants": {"column": "Firm"}, "datasets": {"ledger": {"Postings": table}}}
    project.write("config/gateways/books.yaml", gateway | {"retry": {"max_attempts": 1}})


def carry_out(project, number):
    """What the platform does with a pending export run."""
    with Worker(project.project_folder) as worker:
        runs = worker.adopt([worker.ledger.get(number)])
        with Exporter(
            ConfigLoader(project.project_folder).job(runs[0].job), worker, runs
        ) as exporter:
            return worker.attempt(runs[0], exporter)


def request_run(client, job="daily", **body):
    answer = client.post(f"/dds/api/exports/{job}/runs", json=body or DAY)
    assert answer.status_code == 202, answer.text
    return answer.json()["runs"][0]["id"]
