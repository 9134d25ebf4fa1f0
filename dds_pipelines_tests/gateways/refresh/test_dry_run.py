import pytest


def plan_of(erp, *options, **expected):
    slices = erp.run("--dry-run", *options, **expected).json["slices"]
    return {(s["tenant"], s["fiscal_year"]): s["action"] for s in slices}


def everything(project):
    query = """SELECT format('%I.%I', schemaname, tablename) FROM pg_tables
        WHERE schemaname IN ('staging', 'dds') ORDER BY 1"""
    return {
        name: project.sql(f"SELECT xmin::text, t::text FROM {name} t ORDER BY 2")
        for (name,) in project.sql(query)
    }


def test_a_first_dry_run_creates_nothing(erp, project):
    before = everything(project)
    assert set(plan_of(erp).values()) == {"load"}
    text = erp.dds("gateway", "run", "erp", "--dry-run").out
    assert "created as" in text
    assert "would load 4 slices" in text
    assert everything(project) == before
    assert not project.sql("SELECT FROM pg_namespace WHERE nspname = 'staging'")


@pytest.mark.services
def test_a_run_loads_what_the_dry_run_has_planned(erp, project):
    erp.run()
    erp.sql("UPDATE postings SET note = 'new' WHERE id = 1")
    project.sql("UPDATE staging.postings SET note = 'edited' WHERE id = 5")
    before, plan = everything(project), plan_of(erp)
    assert everything(project) == before
    planned = {key for key, action in plan.items() if action == "load"}
    assert planned == {("a", 2023), ("b", 2024)} == erp.loaded()
    assert set(plan_of(erp).values()) == {"skip"}


def test_new_columns_and_a_truncate_are_only_shown(erp, project):
    erp.run()
    erp.sql("ALTER TABLE postings ADD vat numeric")
    before = everything(project)
    changes = erp.run("--dry-run", "--truncate").json["column_changes"]
    assert changes == {"postings": ['added the column "vat" numeric']}
    assert everything(project) == before


def test_a_loss_that_a_run_would_refuse_fails_the_dry_run(erp):
    erp.sql("INSERT INTO postings SELECT n, 'a', '2023-01-01', 1 FROM generate_series(10, 200) n")
    erp.run()
    erp.sql("DELETE FROM postings WHERE id >= 10")
    assert plan_of(erp, code=1)["a", 2023] == "fail"
    assert plan_of(erp, "--accept-loss", "postings")["a", 2023] == "load"


def test_a_disabled_trigger_shows_as_damage(erp, project):
    erp.run()
    project.sql("ALTER TABLE staging.postings DISABLE TRIGGER ALL")
    assert set(plan_of(erp).values()) == {"load"}
    assert len(erp.loaded()) == 4
