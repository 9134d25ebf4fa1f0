"""A meter's download as an export source."""

import json

from benchmarks.features.trial import Trial

SPAN = {"from": "2010-01-01T00:00", "to": "2030-01-01T00:00"}
DOWNLOAD = """
    SELECT to_char(timestamp '2010-01-01' + n * interval '15 min', 'DD.MM.YYYY HH24:MI') AS "Zeit",
        replace(round(random()::numeric, 3)::text, '.', ',') AS "Verbrauch (kWh)"
    FROM generate_series(1, {rows}) n"""
JOBS = {
    "csv": "A download to CSV",
    "xlsx": "The same to xlsx",
    "parquet": "The same to Parquet",
    "days": "The same as daily means",
    "sftp": "The same to CSV, sent by SFTP",
    "s3": "The same, sent to S3",
}


def prepare(trial: Trial) -> None:
    trial.save("download.csv", DOWNLOAD.format(rows=trial.rows))


def by_command(trial: Trial) -> None:
    options = ["--timezone", "UTC", "--timestamp-marks", "end"]
    trial.command(
        "`export draft`", "export", "draft", "meter", trial.root / "download.csv", *options
    )
    trial.write("blocks/days.yaml", "{source: meter, resample: {interval: 1d, function: mean}}")
    trial.write("templates/days.yaml", "blocks: [days]")
    job = "period: adhoc, timezone: UTC, active: true, start: 2024-01-01T00:00:00"
    for name, title in JOBS.items():
        kind = name if name in ("xlsx", "parquet") else "csv"
        target = {"kind": "files", "directory": name, "format": kind}
        target |= {"send_to": trial.places[name]} if name in trial.places else {}
        template = "days" if name == "days" else "meter"
        trial.write(f"targets/{name}.yaml", json.dumps(target))
        trial.write(f"exports/{name}.yaml", f"{{template: {template}, target: {name}, {job}}}")
        trial.command(title, "export", "run", name, "--from", SPAN["from"], "--to", SPAN["to"])
        _verify(trial, name)


def while_live(trial: Trial) -> None:
    span = {"start": SPAN["from"], "end": SPAN["to"]}
    for name, title in JOBS.items():
        trial.dagster(title, f"export_{name}", **{f"export_{name}__range": span})
        _verify(trial, name)
        trial.button(title, f"/dds/jobs/{name}/run", SPAN)
        _verify(trial, name)
    run = trial.value("SELECT max(id) FROM dds.runs WHERE job = 'csv'")
    trial.page("An export's job", "/dds/jobs/csv")
    trial.page("An export's run", f"/dds/runs/{run}")
    trial.page("Its file", f"/dds/runs/{run}/download")
    query = f"from={SPAN['from']}&to={SPAN['to']}"
    trial.page("A preview of every value", f"/dds/jobs/csv/preview?{query}", shows="<svg")
    trial.page("The same of daily means", f"/dds/jobs/days/preview?{query}", shows="<svg")
    trial.page("A preview as xlsx", f"/dds/jobs/xlsx/preview/download?{query}")
    trial.page("The catalogue", "/dds/catalogue")


def _verify(trial: Trial, job: str) -> None:
    rows = trial.value(f"SELECT result->'rows' FROM dds.runs WHERE id = {trial.last_run}")
    assert rows >= (trial.rows // 96 if job == "days" else trial.rows), (job, rows)
