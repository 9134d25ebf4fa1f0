from datetime import UTC, datetime
from importlib.resources import files

import pytest

from dds_pipelines.demo.bookkeeping import top_up

GATEWAY = "config/gateways/bookkeeping.yaml"


@pytest.mark.services
def test_a_new_month_reloads_only_its_own_fiscal_year(project, dds):
    project.write(GATEWAY, (files("dds_pipelines.demo") / "project" / GATEWAY).read_bytes())

    def loaded(now):
        top_up(project.project_folder, now)
        report = dds("gateway", "run", "bookkeeping", "--json").json
        assert (report["errors"], report["warnings"]) == (0, 0)
        return [
            (s["table"], s["fiscal_year"]) for s in report["slices"] if s["outcome"] == "loaded"
        ]

    assert len(loaded(datetime(2025, 2, 10, tzinfo=UTC))) == 12
    assert loaded(datetime(2025, 2, 20, tzinfo=UTC)) == []
    assert sorted(loaded(datetime(2025, 3, 1, tzinfo=UTC))) == [
        ("Buchungsstapel", year) for year in (2024, 2025, 2025)
    ]
