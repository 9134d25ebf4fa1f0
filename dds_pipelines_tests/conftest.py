import gc
import itertools
import json
import os
import shutil
import signal
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from psycopg.conninfo import conninfo_to_dict

from dds_pipelines.cli.main import run
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core import secrets
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.storage.cluster import Cluster
from dds_pipelines.storage.connections import connect
from dds_pipelines.storage.migrations import migrate

REPOSITORY = Path(__file__).parent.parent
SHARED = REPOSITORY.parent / "shared"
DDS = [sys.executable, "-m", "dds_pipelines"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

for name in ("DDS_DATABASE_URL", "DDS_PROJECT", "DDS_DEBUG", "DAGSTER_HOME"):
    os.environ.pop(name, None)
os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
# Started in the background, we would hand down an ignored Ctrl-C, and Dagster then ignores SIGTERM.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Or the collector would walk all imported modules again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def forget_secrets():
    """Or one test's password, if it is a common word, would be masked in all later tests."""
    before = set(secrets._known)
    yield
    secrets._known.intersection_update(before)


class Server:
    """A real PostgreSQL server that hands out new databases."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.admin = connect(cluster.acquire())
        self.admin.execute("ALTER SYSTEM SET fsync = off")
        self.admin.execute("ALTER SYSTEM SET full_page_writes = off")
        self.admin.execute("SELECT pg_reload_conf()")
        self.admin.execute("CREATE DATABASE migrated")
        with connect(self.url("migrated")) as connection:
            migrate(connection, self.url("migrated"))
        self.numbers = itertools.count()

    def url(self, name):
        return self.cluster.url.replace("/postgres?", f"/{name}?")

    def new_database(self, template="template1"):
        name = f"test_{next(self.numbers)}"
        # Twice as fast as the default since version 15, which logs each block.
        strategy = "STRATEGY file_copy" * (self.admin.info.server_version >= 150000)
        self.admin.execute(f"CREATE DATABASE {name} TEMPLATE {template} {strategy}")
        return self.url(name)

    def drop(self, url):
        self.admin.execute(
            f"DROP DATABASE IF EXISTS {conninfo_to_dict(url)['dbname']} WITH (FORCE)"
        )


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("postgres"))
    server = Server(cluster)
    yield server
    server.admin.close()
    cluster.release()
    shutil.rmtree(cluster.folder)


@pytest.fixture
def empty_database(server):
    """The URL of a database with nothing in it, to play a source or another target."""
    yield (url := server.new_database())
    server.drop(url)


@pytest.fixture(scope="session")
def samples():
    if not (SHARED / "data").is_dir():
        pytest.skip("the public sample data is not in ../shared/data")
    return SHARED / "data"


class SampleProject:
    """A project with a database of its own."""

    def __init__(self, root, url):
        self.root, self.url = root, url
        (root / "config").mkdir(parents=True, exist_ok=True)
        self.set_variables(DDS_DATABASE_URL=url)

    @property
    def project_folder(self):
        """New each time, so that it sees the files as they are now."""
        return ProjectFolder(self.root)

    def set_variables(self, **variables):
        with (self.root / ".env").open("a") as file:
            file.writelines(f"{name}='{value}'\n" for name, value in variables.items())

    def write(self, relative, content):
        """Text, bytes, or a dict that is written as JSON, which is YAML too."""
        path = self.root / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            content = json.dumps(content, default=str, ensure_ascii=False)
        path.write_bytes(
            content if isinstance(content, bytes) else textwrap.dedent(content).encode()
        )
        return path

    def sql(self, query, parameters=None):
        with connect(self.url) as connection:
            cursor = connection.execute(query, parameters)
            return cursor.fetchall() if cursor.description is not None else None


@pytest.fixture
def project(server, tmp_path):
    url = server.new_database("migrated")
    yield SampleProject(tmp_path / "project", url)
    server.drop(url)


@pytest.fixture
def example(project, samples):
    """`project`, holding the example config that runs on the sample data."""
    shutil.copytree(
        SHARED / "example" / "config",
        project.root / "config",
        dirs_exist_ok=True,
        copy_function=shutil.copyfile,
    )
    for folder in (project.root / "config").glob("**/"):
        folder.chmod(0o755)
    project.set_variables(DDS_SAMPLES=samples)
    return project


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def ledger(project):
    with project.project_folder.connect() as connection:
        yield Ledger(connection)


@pytest.fixture
def dds(project, capsys):
    """Runs a `dds` command on `project`, in this process."""

    def call(*arguments):
        capsys.readouterr()
        code = run(["--project", str(project.root), *map(str, arguments)])
        return Result(code, *capsys.readouterr())

    return call


@pytest.fixture(scope="session")
def mariadb(tmp_path_factory):
    """A real MariaDB server. Call it for the SQLAlchemy URL of a new, empty database."""
    from dds_pipelines_tests.mariadb import mariadb_server

    with mariadb_server(tmp_path_factory.mktemp("mariadb")) as new_database:
        yield new_database
