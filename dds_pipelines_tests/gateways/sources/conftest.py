from datetime import UTC, datetime

import pytest

from dds_pipelines_tests.sources.http.web_server import serve  # noqa: F401


class Gateway:
    """One gateway file, and what running it gives."""

    def __init__(self, project, dds):
        self.project, self.dds = project, dds

    def write(self, source, **settings):
        self.project.write("config/gateways/g.yaml", {"source_id": 1, "source": source} | settings)

    def run(self, *arguments, code=0):
        """The outcome of each slice, by table, tenant and year."""
        result = self.dds("gateway", "run", "g", "--json", *arguments)
        assert result.code == code, result.err
        self.log, self.warnings = result.err, result.json["warnings"]
        slices = result.json["slices"]
        return {(s["table"], s["tenant"], s["fiscal_year"]): s["outcome"] for s in slices}

    def rows(self, table, columns, rest=""):
        return sorted(self.project.sql(f'SELECT {columns} FROM staging."{table}" {rest}'), key=str)

    def faults(self):
        result = self.dds("check")
        assert result.code == 2
        return result.out + result.err


@pytest.fixture
def gateway(project, dds, monkeypatch):
    monkeypatch.setattr("dds_pipelines.gateways.sources.folders.STILL_SECONDS", 0)
    return Gateway(project, dds)


@pytest.fixture
def in_february_2025(monkeypatch):
    now = datetime(2025, 2, 1, tzinfo=UTC)
    monkeypatch.setattr("dds_pipelines.gateways.gateway.utc_now", lambda: now)
