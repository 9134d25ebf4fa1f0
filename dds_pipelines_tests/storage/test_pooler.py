"""The platform and its sources behind a real PgBouncer."""

import os
import shutil
import subprocess
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

from dds_pipelines.storage.cluster import Cluster
from dds_pipelines_tests.conftest import SampleProject
from dds_pipelines_tests.live import eventually, free_port
from dds_pipelines_tests.orchestration.conftest import dagster_instance, evaluate
from dds_pipelines_tests.stored import small_project

pytestmark = pytest.mark.services

CHANGED = "SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'application_name'"


@pytest.fixture(scope="module")
def pooler(tmp_path_factory):
    """The URLs of one database in session mode, and in transaction mode."""
    cluster, server_port, port = Cluster(tmp_path_factory.mktemp("pg")), free_port(), free_port()
    cluster.acquire()
    (cluster.data / "pg_hba.conf").write_text("local all all trust\nhost all all samehost trust\n")
    cluster.listen("127.0.0.1", server_port)
    server = f"host=127.0.0.1 port={server_port} dbname=postgres user=dds"
    settings = f"""[databases]
session = {server} pool_mode=session
transaction = {server} pool_mode=transaction
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
"""
    urls = {m: f"postgresql://dds@127.0.0.1:{port}/{m}" for m in ("session", "transaction")}
    with pgbouncer(settings):
        eventually(lambda: answers(urls["session"]))
        yield urls
    cluster.release()


@contextmanager
def pgbouncer(settings):
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    with tempfile.NamedTemporaryFile("w", suffix=".ini") as file:
        Path(file.name).write_text(settings)
        Path(file.name).chmod(0o644)
        user = "nobody" if os.geteuid() == 0 else None
        with subprocess.Popen([program, "-q", file.name], user=user) as process:
            try:
                yield
            finally:
                process.kill()


def answers(url):
    with suppress(psycopg.OperationalError), psycopg.connect(url):
        return True


def test_all_flows_and_dagster_work_in_session_mode(pooler, tmp_path, monkeypatch):
    project = SampleProject(tmp_path, pooler["session"])
    small_project.fill(project)
    with dagster_instance(project, monkeypatch) as instance:
        evaluate(project, instance, "dds_history")
        assert len(instance.get_asset_keys()) == 3
    assert project.sql("SELECT schemaname FROM pg_tables WHERE tablename = 'event_logs'") == [
        ("dagster",)
    ]


def test_a_source_in_transaction_mode_keeps_no_setting_of_ours(pooler, project, dds):
    url = pooler["transaction"]
    with closing(psycopg.connect(url, autocommit=True)) as other:
        other.execute("DROP TABLE IF EXISTS readings, postings;" + small_project.SOURCES)
    for name, text in small_project.FILES.items():
        project.write(f"config/{name}", text.replace("${DDS_DATABASE_URL}", url))
    assert dds("export", "run", "daily", *small_project.WINDOW).code == 0
    assert dds("gateway", "run", "erp").code == dds("check").code == 0
    # Open transactions each hold a session of the pool, so together they see all of them.
    others = [psycopg.connect(url) for _ in range(8)]
    assert [row for other in others for row in other.execute(CHANGED)] == []
    for other in others:
        other.close()


def test_transaction_mode_is_refused_for_the_platforms_database(pooler, project, dds):
    project.set_variables(DDS_DATABASE_URL=pooler["transaction"])
    for command in (["check"], ["runs", "list"]):
        result = dds(*command)
        assert result.code == 2 and "pool_mode = session" in result.out + result.err
