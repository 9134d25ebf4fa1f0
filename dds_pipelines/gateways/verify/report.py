"""The auditor's report: one HTML file that needs nothing else to be read."""

from datetime import datetime
from itertools import groupby
from pathlib import Path
from zoneinfo import ZoneInfo

import jinja2

from dds_pipelines import __version__
from dds_pipelines.gateways.gateway import Gateway, RefreshRequest
from dds_pipelines.gateways.verify.findings import Verification
from dds_pipelines.runs.model import Run
from dds_pipelines.storage.durable import put_in_place

MOST_DIFFERENCES = 10_000


def write_report(gateway: Gateway, run: Run, findings: Verification, now: datetime) -> None:
    """Write the run's report to `gateway.report_file`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    zone = ZoneInfo(gateway.timezone)
    environment.filters["local"] = lambda at: at.astimezone(zone).isoformat(" ", "seconds")
    environment.filters["number"] = _number
    slices = sorted(findings.slices, key=lambda one: (one.key.order, one.table))
    page = environment.get_template("report.html").generate(
        gateway=gateway,
        run=run,
        request=RefreshRequest.of(run),
        findings=findings,
        groups=groupby(slices, lambda one: one.key),
        most=MOST_DIFFERENCES,
        now=now,
        version=__version__,
    )
    path = gateway.report_file(run.id)
    draft = path.with_name(f".{path.name}")
    with draft.open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(page)
    put_in_place(draft, path)


def _number(value: object) -> str:
    # NaN and the infinities are text.
    return (
        value if isinstance(value, str) else f"{value:,}" if type(value) is int else f"{value:,f}"
    )
