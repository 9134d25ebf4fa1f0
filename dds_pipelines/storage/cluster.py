"""The private PostgreSQL server of a project.

Every process that needs it holds a lease. The first one starts the server and the last one stops
it. It listens on a socket inside its own closed folder, so it needs no password.
"""

import atexit
import hashlib
import os
import pwd
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

from psycopg import pq

from dds_pipelines.core.errors import PermanentError, Unreachable
from dds_pipelines.storage.file_locks import exclusive, share, try_exclusive
from dds_pipelines.storage.programs import find_programs, newest_version

_SOCKET_PORT = 5432
_LONGEST_SOCKET_FOLDER = 85
_PATIENCE_SECONDS = 300
_SETTINGS = """
unix_socket_directories = '.'
max_connections = 200
shared_buffers = 256MB
work_mem = 16MB
maintenance_work_mem = 128MB
max_wal_size = 4GB
# The server's helpers write WAL and dirty pages on another core, in place of the loading session.
wal_buffers = 32MB
wal_writer_delay = 50ms
bgwriter_delay = 50ms
bgwriter_lru_maxpages = 1000
bgwriter_flush_after = 0
jit = off
timezone = 'UTC'
search_path = 'public'
log_checkpoints = off
log_min_error_statement = panic
"""
_ACCESS = "local all all trust\nhost all all all scram-sha-256\n"


class Cluster:
    """A private PostgreSQL server, which runs for as long as a process holds a lease on it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.data = folder / "data"
        self.log = folder / "server.log"
        self._kept = folder / "kept"
        self._address = folder / "address"
        self._server_lock = folder / "server.lock"
        self._lease: IO[str] | None = None

    @property
    def url(self) -> str:
        host = quote(str(self._socket_folder()), safe="")
        return f"postgresql://dds@/postgres?host={host}&port={_SOCKET_PORT}"

    @property
    def address(self) -> tuple[str, int]:
        """Where it listens on the network. The host is empty while it does not."""
        if not self._address.exists():
            return "", _SOCKET_PORT
        host, port = self._address.read_text().split()
        return host, int(port)

    def listen(self, host: str, port: int) -> None:
        """Open the server to logins with a password. A change restarts it."""
        if (host, port) != self.address:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            with exclusive(self.folder / "control.lock"):
                self._address.write_text(f"{host} {port}")
                self._stop()
            self.acquire()

    @property
    def version(self) -> int:
        return int((self.data / "PG_VERSION").read_text())

    def acquire(self, version_if_new: int | None = None) -> str:
        """Make sure that the server runs, at least until this process ends."""
        self.folder.mkdir(mode=0o700, exist_ok=True)
        with exclusive(self.folder / "control.lock"):
            if self._lease is None:
                self._lease = share(self.folder / "lease.lock")
                atexit.register(self.release)
            if not self.data.exists():
                self._create(version_if_new or newest_version())
            self._start()
        return self.url

    def release(self) -> None:
        lease, self._lease = self._lease, None
        if lease is None:
            return
        with suppress(FileNotFoundError), exclusive(self.folder / "control.lock"), lease:
            if try_exclusive(lease) and not self._kept.exists():
                self._stop()

    def keep_running(self, keep: bool) -> None:
        """Whether the server outlives its last lease, for psql and other outside tools."""
        if keep:
            self._kept.touch()
        else:
            self._kept.unlink(missing_ok=True)

    def is_running(self) -> bool:
        return pq.PGconn.ping(self.url.encode()) == pq.Ping.OK

    def _socket_folder(self) -> Path:
        path = os.fsencode(self.data)
        # libpq reads a comma as the start of a second host.
        if len(path) <= _LONGEST_SOCKET_FOLDER and b"," not in path:
            return self.data
        link = short_path(self.data)
        with suppress(FileExistsError):
            link.symlink_to(self.data)
        return link

    def _create(self, version: int) -> None:
        draft = self.folder / "data.new"
        # A killed process may have left its initdb at work.
        with exclusive(self._server_lock):
            shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(mode=0o700)
        locale = "C.UTF-8" if sys.platform == "linux" else "en_US.UTF-8"
        options = ["--username=dds", "--encoding=UTF8", f"--locale={locale}"]
        if self._spawn(find_programs(version) / "initdb", draft, *options).wait():
            raise PermanentError(f"PostgreSQL could not create {self.data}: {self._last_words()}")
        with (draft / "postgresql.conf").open("a") as settings:
            settings.write(_SETTINGS)
        (draft / "pg_hba.conf").write_text(_ACCESS)
        draft.rename(self.data)

    def _start(self) -> None:
        launches = 0
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self.is_running():
            if not self._has_processes():
                if launches == 2:
                    raise Unreachable(f"PostgreSQL does not start: {self._last_words()}")
                self._launch()
                launches += 1
            if time.monotonic() > deadline:
                raise Unreachable(
                    f"The server of {self.data} does not answer. If it runs on another machine, "
                    f"use DDS_DATABASE_URL on both. Its log ends: {self._last_words()}"
                )
            time.sleep(0.01)

    def _launch(self) -> None:
        # The lock has shown that they are stale, even if their process number is in use again.
        for stale in (self.data / "postmaster.pid", *self.data.glob(".s.PGSQL.*")):
            stale.unlink(missing_ok=True)
        host, port = self.address
        if port != _SOCKET_PORT:
            # The socket is named after the port, but our URL must stay the same.
            (self.data / f".s.PGSQL.{_SOCKET_PORT}").symlink_to(f".s.PGSQL.{port}")
        programs = find_programs(self.version)
        server = self._spawn(programs / "postgres", self.data, "-h", host, "-p", str(port))
        threading.Thread(target=server.wait, daemon=True).start()

    def _stop(self) -> None:
        import psutil

        with suppress(FileNotFoundError, ValueError, psutil.Error):
            pid = int((self.data / "postmaster.pid").read_text().partition("\n")[0])
            # In another container the number means another process.
            if self._has_processes() and (server := psutil.Process(pid)).name() == "postgres":
                server.send_signal(signal.SIGINT)
                deadline = time.monotonic() + _PATIENCE_SECONDS
                while self._has_processes() and time.monotonic() < deadline:
                    time.sleep(0.005)

    def _has_processes(self) -> bool:
        """Whether any of the server's processes lives. Each inherits the lock that tells this."""
        with self._server_lock.open("a") as file:
            return not try_exclusive(file)

    def _spawn(self, program: Path, data: Path, *options: str) -> subprocess.Popen[bytes]:
        with (
            self.log.open("ab") as log,
            share(self._server_lock) as lock,
            _unprivileged(data) as (path, handles, identity),
        ):
            return subprocess.Popen(
                [str(program), "-D", path, *options],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env={"PATH": os.defpath, "LC_ALL": "C"},
                start_new_session=True,
                pass_fds=[lock.fileno(), *handles],
                **identity,
            )

    def _last_words(self) -> str:
        return " ".join(self.log.read_text(errors="replace").splitlines()[-4:])


def short_path(stands_for: Path) -> Path:
    """A private, lasting name that is short enough for a socket."""
    folder = Path(f"/tmp/dds-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid():
        raise PermanentError(f"{folder} belongs to another user. Have it removed.")
    return folder / hashlib.sha256(os.fsencode(stands_for)).hexdigest()[:24]


@cache
def cluster_in(folder: Path) -> Cluster:
    """Return the folder's one Cluster object, since a lease belongs to the whole process."""
    return Cluster(folder)


@contextmanager
def _unprivileged(data: Path) -> Iterator[tuple[str, list[int], dict[str, Any]]]:
    """The path by which the server finds its data, the handles it needs, and its user."""
    if os.geteuid() != 0:
        data.chmod(0o700)
        yield str(data), [], {}
        return
    if data.stat().st_uid == 0:
        account = _service_account()
        for path in (*data.rglob("*"), data):
            os.chown(path, account.pw_uid, account.pw_gid, follow_symlinks=False)
    data.chmod(0o700)
    owner = data.stat()
    # An inherited handle reaches the folder without opening any of its parents to that user.
    handle = os.open(data, os.O_RDONLY | os.O_DIRECTORY)
    try:
        identity = {"user": owner.st_uid, "group": owner.st_gid, "extra_groups": []}
        yield f"/proc/self/fd/{handle}", [handle], identity
    finally:
        os.close(handle)


def _service_account() -> pwd.struct_passwd:
    try:
        return pwd.getpwnam("postgres")
    except KeyError:
        return pwd.getpwnam("nobody")
