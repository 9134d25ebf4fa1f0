import getpass
import itertools
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

import pymysql

from dds_pipelines_tests.live import eventually, free_port


@contextmanager
def mariadb_server(folder):
    """MariaDB, or the MySQL server whose program DDS_TEST_MYSQLD names."""
    mysql = os.environ.get("DDS_TEST_MYSQLD")
    program = mysql or shutil.which("mariadbd", path=os.environ["PATH"] + ":/usr/sbin")
    assert program, "these tests need MariaDB's server (Debian: mariadb-server)"
    port, numbers = free_port(), itertools.count()
    common = ["--no-defaults", f"--datadir={folder}/data", f"--user={getpass.getuser()}"]
    install = ["mariadb-install-db", *common, "--auth-root-authentication-method=normal"]
    install = [mysql, *common, "--initialize-insecure"] if mysql else [*install, "--skip-test-db"]
    subprocess.run(install, check=True, capture_output=True)
    listen = ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={folder}/socket"]
    listen += ["--mysqlx=OFF", "--skip-log-bin"] if mysql else []

    def connect():
        with suppress(pymysql.OperationalError):
            return pymysql.connect(host="127.0.0.1", port=port, user="root")

    def new_database():
        name = f"test_{next(numbers)}"
        with eventually(connect) as connection:
            connection.cursor().execute(f"CREATE DATABASE {name} COLLATE utf8mb4_general_ci")
        return f"mysql+pymysql://root@127.0.0.1:{port}/{name}"

    with subprocess.Popen([program, *common, *listen], stderr=subprocess.DEVNULL) as server:
        try:
            yield new_database
        finally:
            server.terminate()
