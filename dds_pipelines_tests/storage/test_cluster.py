import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import psycopg
import pytest

from dds_pipelines.core.errors import PermanentError, Unreachable
from dds_pipelines.storage.cluster import Cluster
from dds_pipelines.storage.connections import connect, fetch_value
from dds_pipelines.storage.migrations import migrate, revisions
from dds_pipelines_tests.live import command, eventually, free_port


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Under a closed folder, and far too deep for a socket."""
    closed = tmp_path_factory.mktemp("closed")
    closed.chmod(0o700)
    root = closed / ("deep, with spaces & ümlauts 100% " * 4)
    (root / "config").mkdir(parents=True)
    assert command(root, "runs", "list").returncode == 0
    return root


@pytest.fixture
def cluster(root):
    cluster = Cluster(root / "var" / "postgres")
    yield cluster
    cluster.release()


def server_of(cluster):
    return psutil.Process(int((cluster.data / "postmaster.pid").read_text().split()[0]))


@pytest.mark.services
def test_several_commands_at_once_share_a_server_and_leave_none_behind(root, cluster):
    results = list(ThreadPoolExecutor(4).map(lambda _: command(root, "runs", "list"), range(4)))
    assert [(result.returncode, result.stderr) for result in results] == [(0, "")] * 4
    assert not cluster.is_running()


def test_the_server_outlives_a_command_while_another_process_needs_it(root, cluster):
    cluster.acquire()
    command(root, "runs", "list", check=True)
    assert cluster.is_running()


def test_the_server_is_unprivileged_closed_and_opens_no_folder(root, cluster):
    with connect(cluster.acquire()) as connection:
        assert fetch_value(connection, "SHOW listen_addresses") == ""
    assert server_of(cluster).uids().real != 0
    modes = [path.stat().st_mode & 0o777 for path in (root.parent, root / "var", cluster.data)]
    assert modes == [0o700] * 3


def test_data_survives_a_killed_server(cluster):
    with connect(cluster.acquire()) as connection:
        connection.execute("CREATE TABLE kept AS SELECT 42")
    os.kill(server_of(cluster).pid, signal.SIGKILL)
    eventually(lambda: not cluster.is_running())
    with connect(cluster.acquire()) as connection:
        assert fetch_value(connection, "TABLE kept") == 42


def test_start_and_stop_keep_the_server_for_outside_tools(root, cluster):
    url = command(root, "db", "start").stdout.strip()
    connect(url).close()
    assert command(root, "db", "stop").stdout == "Stopped.\n"
    with pytest.raises(Unreachable):
        connect(url)


def test_on_the_network_the_owner_cannot_log_in(root, cluster):
    url, port = cluster.acquire(), free_port()
    command(root, "db", "listen", "--port", port, check=True)
    connect(url).close()
    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(f"postgresql://dds@127.0.0.1:{port}/postgres")


@pytest.mark.services
def test_processes_that_start_at_once_migrate_once(tmp_path, empty_database):
    (tmp_path / "config").mkdir()
    environment = os.environ | {"DDS_DATABASE_URL": empty_database}

    def run(_):
        return command(tmp_path, "runs", "list", env=environment).returncode

    assert list(ThreadPoolExecutor(3).map(run, range(3))) == [0, 0, 0]
    with connect(empty_database) as connection:
        assert connection.execute("TABLE dds.alembic_version").fetchall() == [(revisions()[-1],)]
        assert not fetch_value(connection, "SELECT 1 FROM pg_tables WHERE schemaname = 'public'")


def test_a_database_from_a_newer_release_is_refused(project):
    project.sql("UPDATE dds.alembic_version SET version_num = '9999'")
    with connect(project.url) as connection, pytest.raises(PermanentError, match="newer release"):
        migrate(connection, project.url)
