import psycopg
import pytest

from dds_pipelines.storage.connections import connect, fetch_value
from dds_pipelines_tests.conftest import ProjectFolder
from dds_pipelines_tests.live import command

LAYOUT = {"files": {"a.csv": {"table": "Units", "key": ["Id"], "columns": {"Id": {}}}}}


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    project = ProjectFolder(tmp_path_factory.mktemp("private"), "")
    project.write("config/importers/register/layout.yaml", LAYOUT)
    project.url = project.home.database_url
    yield project
    project.home.cluster.keep_running(False)
    project.home.cluster.release()


def reader(project, *arguments):
    return command(project.root, "db", "reader", *arguments, check=True).stdout.strip()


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


def test_a_new_password_ends_the_old_one_and_removal_ends_both(private):
    old, new = reader(private, "excel"), reader(private, "excel")
    psycopg.connect(new).close()
    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(old)
    reader(private, "excel", "--remove")
    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(new)


def test_a_login_that_is_not_a_reader_is_left_alone(dds):
    result = dds("db", "reader", "dds")
    assert result.code == 2 and "is not a reader" in result.err
