"""Reader logins see no exported series above their clearance."""

import re
import uuid

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import NullPool, create_engine

from dds_pipelines.storage import migrations
from dds_pipelines.storage.connections import connect
from dds_pipelines_tests.conftest import SampleProject
from dds_pipelines_tests.web.plant import JOB, SOURCE, write_exports

TABLES = ("export_values", "export_points", "export_varieties")
TARGET = {"kind": "database", "max_confidentiality": "confidential"}
DAY = ("--from", "2024-05-01", "--to", "2024-05-02")


@pytest.fixture
def warehouse(project):
    write_exports(project)
    project.write("config/targets/files.yaml", TARGET)
    project.write("config/blocks/works.yaml", {"source": "meters"})
    project.write("config/exports/daily.yaml", JOB)
    return project


@pytest.fixture
def login():
    """Roles belong to the server, which the tests share."""
    return f"bi_{uuid.uuid4().hex}"


def points_for(url, login):
    """Those that the login sees, which must be the same in all tables."""
    with connect(url.replace("//dds@", f"//{login}@")) as connection:
        [points] = {
            frozenset(point for (point,) in connection.execute(f"SELECT point FROM exports.{name}"))
            for name in TABLES
        }
    return points


@pytest.mark.parametrize("reader_first", [True, False])
def test_a_reader_sees_confidential_series_only_if_it_is_cleared(
    warehouse, dds, login, reader_first
):
    steps = [("db", "reader", login), ("export", "run", "daily", *DAY)]
    for step in steps if reader_first else reversed(steps):
        assert dds(*step).code == 0
    assert points_for(warehouse.url, login) == {"river", "mill"}
    dds("db", "reader", login, "--clearance", "confidential")
    assert points_for(warehouse.url, login) == {"river", "mill", "vault"}
    dds("db", "reader", login, "--clearance", "public")
    assert points_for(warehouse.url, login) == {"river"}


@pytest.mark.parametrize("step", [("db", "reclassify"), ("export", "run", "secret", *DAY)])
def test_a_series_that_is_classified_higher_leaves_the_readers_view(warehouse, dds, login, step):
    dds("db", "reader", login), dds("export", "run", "daily", *DAY)
    raised = SOURCE.replace("mill:\n", "mill:\n        confidentiality: confidential\n")
    warehouse.write("config/sources/meters.yaml", raised)
    (warehouse.root / "config/exports/daily.yaml").unlink()
    assert dds(*step).code == 0
    assert points_for(warehouse.url, login) == {"river"}


def test_other_logins_keep_all_rows(warehouse, dds, login):
    dds("db", "reader", login), dds("export", "run", "daily", *DAY)
    warehouse.sql(f"""CREATE ROLE own_{login} LOGIN; GRANT USAGE ON SCHEMA exports TO own_{login};
                      GRANT SELECT ON ALL TABLES IN SCHEMA exports TO own_{login}""")
    assert points_for(warehouse.url, f"own_{login}") == {"river", "mill", "vault"}


def test_a_partition_of_the_values_is_limited_too(warehouse, dds, login):
    dds("db", "reader", login)
    warehouse.sql("""
        CREATE TABLE exports.export_values (job text, source text, point text, variety text,
            "timestamp" timestamptz, value numeric,
            PRIMARY KEY (job, source, point, variety, "timestamp"))
            PARTITION BY RANGE ("timestamp");
        CREATE TABLE exports.rest PARTITION OF exports.export_values DEFAULT""")
    assert dds("export", "run", "daily", *DAY).code == 0
    with connect(warehouse.url.replace("//dds@", f"//{login}@")) as reader:
        assert set(reader.execute("SELECT point FROM exports.rest")) == {("river",), ("mill",)}


def test_a_table_that_we_cannot_limit_takes_no_confidential_rows(server, warehouse, dds, login):
    owner = f"owner_{login}"
    server.admin.execute(f"CREATE ROLE {owner} LOGIN CREATEROLE")
    server.admin.execute(f"CREATE DATABASE {owner} OWNER {owner}")
    url = server.url(owner)
    warehouse.set_variables(DDS_DATABASE_URL=url.replace("//dds@", f"//{owner}@"))
    assert dds("db", "reader", login).code == 0
    with connect(url) as dba:
        dba.execute(f"""
            CREATE TABLE exports.export_values (job text, source text, point text, variety text,
                "timestamp" timestamptz, value numeric);
            GRANT ALL ON exports.export_values TO {owner}, {login}""")
        refusal = dds("export", "run", "daily", *DAY)
        assert refusal.code == 1 and not dba.execute("TABLE exports.export_values").fetchall()
        dba.execute(re.search("`(ALTER TABLE .*?)`", refusal.err)[1])
    assert dds("export", "run", "daily", *DAY).code == 0
    assert points_for(url, login) == {"river", "mill"}
    server.drop(url)


def test_an_upgrade_limits_the_readers_that_exist(empty_database, tmp_path, login):
    engine = create_engine(
        "postgresql+psycopg://", creator=lambda: connect(empty_database), poolclass=NullPool
    )
    project = SampleProject(tmp_path, empty_database)
    project.sql("CREATE SCHEMA dds")
    with engine.begin() as transaction:
        config = Config(attributes={"connection": transaction})
        config.set_main_option("script_location", migrations.__path__[0])
        command.upgrade(config, "0005")
    [(database,)] = project.sql("SELECT current_database()")
    project.sql(f"""
        CREATE SCHEMA exports;
        CREATE TABLE exports.export_varieties (job, source, point, variety) AS
            VALUES ('daily', 'meters', 'mill', 'power'), ('secret', 'meters', 'vault', 'power');
        CREATE TABLE exports.export_values AS TABLE exports.export_varieties;
        CREATE TABLE exports.export_points AS SELECT job, source, point FROM exports.export_values;
        INSERT INTO dds.runs (flow, job, trigger, title, scope, parameters, retry, notify, state,
                              created_at, due_at, finished_at, result)
        SELECT 'export', job, 'adhoc', job, '', '{{}}', '{{}}', '{{}}', 'success', now(), now(),
            now(), jsonb_build_object('confidentiality', level)
        FROM (VALUES ('daily', 'internal'), ('secret', 'confidential')) runs (job, level);
        CREATE ROLE {login} LOGIN; COMMENT ON ROLE {login} IS 'dds reader of {database}';
        GRANT USAGE ON SCHEMA exports TO {login};
        GRANT SELECT ON ALL TABLES IN SCHEMA exports TO {login}""")
    assert points_for(empty_database, login) == {"mill", "vault"}
    project.project_folder.connect().close()
    assert points_for(empty_database, login) == {"mill"}
