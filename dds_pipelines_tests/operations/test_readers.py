import re

import psycopg
import pytest

from dds_pipelines.core.errors import PermanentError
from dds_pipelines.operations.readers import create_reader, remove_reader
from dds_pipelines.storage.connections import connect, fetch_value
from dds_pipelines_tests.conftest import SampleProject
from dds_pipelines_tests.live import command

LAYOUT = {"files": {"a.csv": {"table": "Units", "key": ["Id"], "columns": {"Id": {}}}}}


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    project = SampleProject(tmp_path_factory.mktemp("private"), "")
    project.write("config/importers/register/layout.yaml", LAYOUT)
    project.url = project.project_folder.database_url
    yield project
    project.project_folder.cluster.keep_running(False)
    project.project_folder.cluster.release()


def reader(project, *arguments):
    return command(project.root, "db", "reader", *arguments, check=True).stdout.strip()


@pytest.mark.services
def test_a_reader_reads_present_and_future_results_and_nothing_else(private):
    private.sql("CREATE SCHEMA register; CREATE TABLE register.old AS SELECT 1")
    private.sql("CREATE TABLE public.other AS SELECT 3")
    url = reader(private, "power bi")
    private.sql("CREATE TABLE register.new AS SELECT 2")
    with connect(url) as bi:
        assert [fetch_value(bi, f"TABLE register.{name}") for name in ("old", "new")] == [1, 2]
        bi.execute("SET default_transaction_read_only = off")
        for statement in (
            "TABLE dds.runs",
            "TABLE dds.accounts",
            "TABLE public.other",
            "DELETE FROM register.old",
            "CREATE TABLE register.mine ()",
        ):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                bi.execute(statement)


@pytest.mark.services
def test_a_new_password_ends_the_old_one_and_removal_ends_both(private):
    old, new = reader(private, "excel"), reader(private, "excel")
    psycopg.connect(new).close()
    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(old)
    reader(private, "excel", "--remove")
    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(new)


def test_a_broken_file_is_named_since_its_schema_is_left_out(private):
    broken = private.write("config/gateways/erp.yaml", "half: [typed")
    result = command(private.root, "db", "reader", "tableau", check=True)
    broken.unlink()
    assert "Correct config/gateways/erp.yaml" in result.stderr


def test_a_login_that_is_not_a_reader_is_left_alone(dds):
    result = dds("db", "reader", "dds")
    assert result.code == 2 and "is not a reader" in result.err


def test_on_the_private_server_a_reader_lacks_the_rights_of_public(private):
    # As PostgreSQL 14 has it.
    private.sql("GRANT CREATE ON SCHEMA public TO PUBLIC")
    url = reader(private, "tableau")
    with connect(url) as bi:
        bi.execute("SET default_transaction_read_only = off")
        for statement in ("CREATE TEMP TABLE mine ()", "CREATE TABLE public.mine ()"):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                bi.execute(statement)
    with pytest.raises(psycopg.OperationalError, match="permission denied"):
        psycopg.connect(url, dbname="template1")


@pytest.mark.parametrize(
    ("name", "by_the_dba"),
    [
        ("schema", "ALTER SCHEMA register OWNER TO dds; GRANT ALL ON SCHEMA register TO {login}"),
        ("closed", "ALTER SCHEMA register OWNER TO dds"),
        ("table", "CREATE TABLE register.theirs ()"),
        ("view", "CREATE VIEW register.v AS SELECT 1; GRANT SELECT ON register.v TO {login}"),
        (
            "database",
            """ALTER DATABASE {login} OWNER TO dds; REVOKE ALL ON DATABASE {login} FROM PUBLIC;
            GRANT ALL ON DATABASE {login} TO {login}""",
        ),
    ],
)
def test_a_right_that_we_cannot_pass_on_is_asked_of_the_dba(server, tmp_path, name, by_the_dba):
    login, bi = f"owner_{name}", f"bi_{name}"
    server.admin.execute(f"CREATE ROLE {login} LOGIN CREATEROLE")
    server.admin.execute(f"CREATE DATABASE {login} OWNER {login}")
    url = server.url(login)
    project = SampleProject(tmp_path, url.replace("//dds@", f"//{login}@"))
    project.write("config/importers/register/layout.yaml", LAYOUT)
    project.sql("CREATE SCHEMA register; CREATE TABLE register.ours AS SELECT 1")
    with connect(url) as dba:
        dba.execute(by_the_dba.format(login=login))
        with pytest.raises(PermanentError, match="WITH GRANT OPTION") as refusal:
            create_reader(project.project_folder, bi)
        assert not fetch_value(dba, "SELECT to_regrole(%s)", [bi])
        dba.execute(re.search("GRANT .*;", str(refusal.value))[0])
    for _ in range(2):
        create_reader(project.project_folder, bi)
    with connect(url.replace("//dds@", f"//{bi}@")) as connection:
        assert fetch_value(connection, "TABLE register.ours") == 1
    remove_reader(project.project_folder, bi)
    server.drop(url)
