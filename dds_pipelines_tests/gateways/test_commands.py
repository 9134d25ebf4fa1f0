"""Instances, inventory, set-up, drafts, TRUNCATE and schedules."""

from datetime import UTC, datetime, timedelta

import pytest

from dds_pipelines.cli import main
from dds_pipelines.demo import DEMO
from dds_pipelines.demo import erp as demo
from dds_pipelines.gateways.flow import find_gateway
from dds_pipelines.gateways.requests import request_for
from dds_pipelines.gateways.run import Runner
from dds_pipelines.gateways.staging.inventory import grid_of
from dds_pipelines.runs.flow import Level
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.worker import Worker

BY_SOURCE = 'SELECT "DatenquellenID", count(*) FROM staging.postings GROUP BY 1 ORDER BY 1'


def test_instances_share_tables_and_truncate_takes_none_that_it_is_not_told_to(erp):
    erp.configure(name="second", source_id=2)
    erp.run()
    erp.run("--tenant", "a", name="second")
    erp.run("--force")
    assert erp.project.sql(BY_SOURCE) == [(1, 5), (2, 3)]
    assert "3 rows of DatenquellenID 2" in erp.run("--truncate", "--yes", code=2).err
    assert "Add --yes" in erp.run("--truncate", "--also-source-id", 2, code=2).err
    assert erp.project.sql(BY_SOURCE) == [(1, 5), (2, 3)]
    erp.run("--truncate", "--yes", "--also-source-id", 2)
    assert erp.project.sql(BY_SOURCE) == [(1, 5)]
    erp.run(name="second")
    assert erp.project.sql(BY_SOURCE) == [(1, 5), (2, 5)]


def test_a_truncate_whose_load_fails_loses_nothing(erp):
    erp.run()
    erp.configure({"postings": {"date_column": "day", "balance": [{"debit": "amount"}]}})
    erp.run("--truncate", "--yes", code=1)
    assert erp.staged() == [1, 2, 3, 4, 5]


def test_two_gateways_that_would_overwrite_each_other_are_refused(erp, server):
    twin = erp.configure(name="twin")
    assert "would overwrite each other" in erp.run(code=2).err
    assert "would overwrite each other" in erp.dds("check").out + erp.dds("check").err
    twin.unlink()
    erp.run()
    (erp.project.root / "config/gateways/erp.yaml").unlink()
    elsewhere = {"kind": "sql", "url": erp.url, "schema": "other"}
    erp.sql("CREATE SCHEMA other; CREATE TABLE other.postings (LIKE postings)")
    erp.configure(name="twin", source=elsewhere)
    assert "`id: erp`" in erp.run(name="twin", code=1).err
    assert erp.staged() == [1, 2, 3, 4, 5]


def test_a_gateway_runs_by_path_and_keeps_its_slices_across_a_rename(erp, tmp_path):
    erp.run()
    moved = (erp.project.root / "config/gateways/erp.yaml").rename(tmp_path / "renamed.json")
    assert set(erp.outcomes(name=moved).values()) == {"unchanged"}


def test_the_inventory_counts_before_and_after_a_load(erp):
    def inventory(*options):
        rows = erp.dds("gateway", "inventory", "erp", "--json", *options).json["inventory"]
        return [
            (r["tenant"], r["fiscal_year"], r["source_rows"], r["staged_rows"], r["check"])
            for r in rows
        ]

    assert inventory("--cached") == []
    assert inventory()[1] == ("a", 2024, 2, 0, "not loaded")
    erp.run("--tenant", "a")
    erp.sql("INSERT INTO postings VALUES (6, 'a', '2024-01-01', 1)")
    erp.project.sql("DELETE FROM staging.postings WHERE id = 1")
    assert inventory("--cached")[0] == ("a", 2023, 1, 1, "damaged")
    assert inventory()[:2] == [("a", 2023, 1, 0, "damaged"), ("a", 2024, 3, 2, "outdated")]
    assert erp.project.sql("SELECT sum(source_rows) FROM staging._dds_inventory") == [(6,)]


def test_the_grid_shows_a_refresh_that_was_requested_without_a_worker(erp):
    gateway = find_gateway(erp.project.project_folder, "erp")
    claim = gateway.claim_of(request_for(gateway, ["b"], [2024], (), False), requested_by="x@y.z")
    with Worker(gateway.project_folder) as worker:
        run = worker.ledger.claim([claim], worker.clock())[0]
        assert Runner(gateway, worker).attempt(*worker.adopt([run])).result["rows"] == 1
    grid = grid_of(gateway)
    assert (grid.years, [row.label for row in grid.rows]) == ([2024], ["b"])
    assert grid.rows[0].years[2024].check == "passed"


def test_setup_prints_a_script_or_applies_it_with_or_without_tables(erp):
    script = erp.dds("gateway", "setup", "erp", "--sql").out
    assert erp.project.sql("SELECT to_regnamespace('staging')") == [(None,)]
    erp.project.sql(script)
    assert erp.staged() == []
    erp.project.sql("DROP SCHEMA staging CASCADE")
    assert erp.dds("gateway", "setup", "erp", "--no-tables").code == 0
    assert erp.project.sql("SELECT to_regclass('staging.postings')") == [(None,)]
    erp.run()
    assert erp.dds("gateway", "setup", "erp").code == 0
    assert erp.loaded() == set()


def test_a_draft_runs_as_it_is_and_holds_no_password(source):
    source.sql("""CREATE TABLE "Beleg: alt" (nr integer PRIMARY KEY, "Mandant" integer,
            belegdatum date, betrag float8);
        CREATE TABLE lines (beleg integer REFERENCES "Beleg: alt"); CREATE TABLE units (id integer);
        INSERT INTO "Beleg: alt" VALUES (1, 7, '2024-01-01', 0.1); INSERT INTO lines VALUES (1)""")
    url = source.url + "&password=hunter22"
    assert source.dds("gateway", "draft", "erp", "--url", url).code == 0
    assert "hunter22" not in (source.project.root / "config/gateways/erp.yaml").read_text()
    source.project.set_variables(ERP_URL=url)
    assert source.outcomes(table="lines") == {("7", 2024): "loaded"}
    assert source.types("Beleg: alt")["betrag"] == "numeric"
    assert source.dds("gateway", "draft", "erp", "--url", url).code == 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tables": {"posting": {}}}, 'Did you mean "postings"'),
        ({"tables": {"postings": {"date_column": "Day"}}}, 'Did you mean "day"'),
        ({"tables": {"postings": {"sums": "note"}}}, "not a number"),
        ({"tables": {"postings": {"join_keys": {"key": "day"}}}}, "numbers, text and UUIDs"),
        ({"tenants": {"column": "firm"}}, "shared: true"),
        ({"source": {"kind": "sql", "url": "sqlite:///none.db"}}, "There is no SQLite file"),
        ({"source": {"kind": "sql", "url": "mssql+pyodbc://x/y"}}, "`pip install pyodbc`"),
        ({"source": {"kind": "sq"}}, 'Did you mean "sql"'),
        ({"select": {"fiscal_years": "2025..2020"}}, "Write 2020..2025"),
        ({"select": {"exclude_fiscal_years": "current..previous"}}, "ends before it starts"),
        ({"fiscal_year_start": "02-30"}, "like 07-01"),
        ({"schedules": {"nightly": {"cron": "daily"}}}, "not a cron expression"),
    ],
)
def test_a_slip_in_the_file_is_named_by_check_and_by_run(erp, fields, message):
    erp.configure(**fields)
    for command in (["check"], ["gateway", "run", "erp"]):
        result = erp.dds(*command)
        assert result.code != 0
        assert message in result.out + result.err


def test_each_schedule_claims_its_own_selection_once_and_is_missed_when_overdue(erp):
    schedules = {
        "nightly": {"cron": "30 2 * * *", "select": {"fiscal_years": "current"}},
        "monthly": {"cron": "0 4 1 * *", "force": True},
    }
    erp.configure(schedules=schedules, select={"tenants": "a"}, timezone="Europe/Vienna")
    gateway, now = (
        find_gateway(erp.project.project_folder, "erp"),
        datetime(2024, 3, 30, 12, tzinfo=UTC),
    )
    with gateway.project_folder.connect() as connection:
        ledger = Ledger(connection)

        def claimed(at, paused=()):
            gateway.claim_due(ledger, at, paused)
            runs = ledger.unfinished("gateway", "erp")
            ledger.cancel_all([run.id for run in runs], at)
            return [run.title for run in runs]

        assert claimed(now) == ["erp: tenants a; fiscal years current", "erp: tenants a; forced"]
        assert claimed(now + timedelta(hours=12)) == []
        # That night has no 02:30.
        day_after = now + timedelta(days=1)
        assert [concern.level for concern in gateway.concerns(ledger, day_after)] == [Level.OVERDUE]
        assert claimed(day_after, paused=["nightly"]) == []
        assert len(claimed(day_after)) == 1
        assert list(gateway.concerns(ledger, day_after)) == []
        assert len(claimed(now + timedelta(days=90))) == 2


@pytest.mark.services
def test_the_demo_erp_has_three_balanced_years_of_three_tenants_and_keeps_growing(source):
    for file in ("config/platform.yaml", "config/gateways/erp.yaml"):
        source.project.write(file, (DEMO / file).read_text("utf-8"))
    now = datetime(2026, 1, 1, 12, tzinfo=UTC)
    demo.top_up(source.project.project_folder, now)
    assert len(source.loaded(table="journal")) == 9
    demo.top_up(source.project.project_folder, now)
    assert source.loaded() == set()
    demo.top_up(source.project.project_folder, now + timedelta(days=1))
    assert source.loaded(table="journal") == {("100", 2026), ("200", 2026), ("300", 2025)}


def test_a_gateway_runs_alone_from_its_file_and_variables(erp, tmp_path, monkeypatch):
    erp.configure(source={"kind": "sql", "url": "${ERP_URL}"}).rename(tmp_path / "alone.yaml")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ERP_URL", erp.url)
    monkeypatch.setenv("DDS_DATABASE_URL", erp.project.url)
    assert main.run(["gateway", "run", "alone.yaml"]) == 0
    assert erp.staged() == [1, 2, 3, 4, 5]


def test_a_wider_refresh_settles_a_failure_that_never_reached_a_slice(erp):
    erp.configure(source={"kind": "sql", "url": "sqlite:///missing.db"})
    erp.run("--tenant", "a", "--year", 2023, code=1)
    erp.configure()
    erp.run("--year", 2024)
    assert erp.health()["state"] == "failed"
    erp.run("--year", 2023)
    assert erp.health()["state"] == "ok"
