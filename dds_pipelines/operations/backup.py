"""A whole project in one tar file: its folder under `project/`, and a dump of its database."""

import logging
import os
import shutil
import stat
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

from dotenv import set_key
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from dds_pipelines.config.project_folder import ProjectFolder, make_folder
from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import (
    DdsError,
    InvalidConfig,
    PermanentError,
    TransientError,
    UsageError,
)
from dds_pipelines.core.waiting import LOGIN_SECONDS
from dds_pipelines.importers import load_importers
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.runs.model import Run
from dds_pipelines.storage.connections import Connection, connect, fetch_value, with_scheme
from dds_pipelines.storage.durable import put_in_place, sync
from dds_pipelines.storage.programs import find_programs, newest_version
from dds_pipelines.storage.table_locks import LOCK_WAIT_SECONDS, exclusive_holders

log = logging.getLogger(__name__)

_DUMP, _PROJECT = "database.dump", "project"
_VERSION = "DDS.postgresql"
_VARIABLE = "DDS_DATABASE_URL"
_TOP_LEVEL = ("config", "schemas", ".env", ".gitignore", "dagster.yaml", "workspace.yaml")
_MADE_ANEW = ("postgres", "dagster", "up.lock", "config.lock", "url", "file_index", "tmp")
# Runs only add files to these folders of var/, so they can be copied while runs go on.
_NEVER_CHANGED = ("spool", "archive")
# The longest time for which new runs are held back while others are still under way.
HOLD_SECONDS = 60


def back_up(project_folder: ProjectFolder, file: Path, wait_seconds: float) -> None:
    """Save the project to the file, after a limited wait for the runs under way."""
    file = file.resolve()
    if file.exists():
        raise UsageError(f"{file} exists already. Choose another name.")
    if any(
        file.is_relative_to(folder.resolve())
        for folder in (project_folder.var, project_folder.config)
    ):
        raise UsageError("A backup cannot lie in the folders that it saves. Choose another place.")
    if not os.access(file.parent, os.W_OK):
        raise UsageError(f"Cannot write to the folder {file.parent}.")
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".dds-backup-") as scratch:
        draft, dump = Path(scratch, "backup.tar"), Path(scratch, _DUMP)
        draft.touch(0o600)
        with (
            project_folder.connect() as held,
            tarfile.open(draft, "w", pax_headers={_VERSION: str(_major(held))}) as archive,
            ThreadPoolExecutor(1) as background,
        ):
            archive.dereference = True
            # Files and tables must show the same moment, at which no run was half-way.
            with _no_runs(Ledger(held), wait_seconds):
                _archive_imported(project_folder, held)
                dumping = _start_dump(project_folder, dump, background)
                files = list(_files(project_folder))
                finished = [project_folder.var / name for name in _NEVER_CHANGED]
                later = {path for path in files if any(map(path.is_relative_to, finished))}
                _add(archive, project_folder.root, (path for path in files if path not in later))
            _add(archive, project_folder.root, sorted(later))
            dumping.result()
            # Last, so that a backup which is cut off lacks it.
            archive.add(dump, _DUMP)
        put_in_place(draft, file)


def restore_project(file: Path, root: Path) -> ProjectFolder:
    """Restore a backup into an empty folder and an empty database."""
    project_folder = ProjectFolder(root)
    if project_folder.root.exists() and (
        project_folder.root.is_file() or any(project_folder.root.iterdir())
    ):
        raise UsageError(f"{project_folder.root} is not empty. Restore into a new folder.")
    project_folder.root.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=project_folder.root) as scratch:
            version, unpacked = _unpack(file, Path(scratch)), Path(scratch, _PROJECT)
            _note_database(unpacked / ".env")
            _move_all_but_config(unpacked, project_folder.root)
            for folder in (
                make_folder(project_folder.root / "var"),
                *project_folder.root.glob("var/*/"),
            ):
                folder.chmod(0o700)
            _load(project_folder, Path(scratch, _DUMP), version)
            # Only this makes it a project, so a restore that is killed leaves none.
            (unpacked / "config").rename(project_folder.config)
    except BaseException:
        _empty(project_folder)
        raise
    sync(project_folder.root)
    # The database is loaded for good, so the files stay whatever happens now.
    try:
        with project_folder.connect() as connection:
            connection.execute("ANALYZE")
    except PermanentError as error:
        raise PermanentError(
            f"{project_folder.root} is restored, but cannot be opened. {error}"
        ) from None
    return project_folder


@contextmanager
def _no_runs(ledger: Ledger, wait_seconds: float) -> Iterator[None]:
    """No attempt is under way inside the block. A long run is waited for with none held back."""
    deadline = time.monotonic() + wait_seconds
    while True:
        with ledger.starts_held_back():
            running = _await_end(
                ledger, ledger.running(), min(deadline, time.monotonic() + HOLD_SECONDS)
            )
            if not running:
                yield
                return
        if running := _await_end(ledger, running, deadline):
            raise TransientError(
                f"No backup was made, because run {running[0].id} ({running[0].title}) has not "
                "ended. Try again later, raise --wait-minutes, or cancel that run."
            )


def _await_end(ledger: Ledger, runs: list[Run], deadline: float) -> list[Run]:
    """Wait for the runs' attempts to end, and return those still under way at the deadline."""
    attempts, announced = {(run.id, run.attempt) for run in runs}, None
    while True:
        ledger.recover(utc_now())
        runs = [run for run in ledger.running() if (run.id, run.attempt) in attempts]
        if not runs or time.monotonic() >= deadline:
            return runs
        if announced != runs[0].id:
            log.info("Waiting for run %d (%s) to end", announced := runs[0].id, runs[0].title)
        time.sleep(0.2)


def _start_dump(project_folder: ProjectFolder, file: Path, background: Executor) -> Future[None]:
    """Return once the dump has its snapshot and its locks, which is before it writes anything.

    A snapshot alone would not do: a later TRUNCATE empties a table in it too.
    """
    file.touch()
    dumping = background.submit(_dump, project_folder, file)
    while not file.stat().st_size and not wait([dumping], timeout=0.05).done:
        pass
    return dumping


def _dump(project_folder: ProjectFolder, file: Path) -> None:
    patience = f"--lock-wait-timeout={LOCK_WAIT_SECONDS}s"
    try:
        _postgres_tool(project_folder, "pg_dump", "-Fc", "-Z1", patience, "-f", file)
    except PermanentError:
        with project_folder.connect() as connection:
            if not (holders := exclusive_holders(connection)):
                raise
        raise TransientError(
            f"No backup was made, because a table has been locked for {LOCK_WAIT_SECONDS} s by "
            f"{holders}. End that transaction, and try again."
        ) from None


def _archive_imported(project_folder: ProjectFolder, connection: Connection) -> None:
    """Finish moving imported deliveries to the archive.

    A run ends before its delivery is moved, and a restored copy would pass for a new one.

    It needs no writer lock: no import is under way, and either of two movers may come first.
    """
    for importer in load_importers(project_folder)[0].values():
        # Trouble with an inbox shows in its importer's health, and is no reason to save nothing.
        with suppress(DdsError):
            importer.archive_leftovers(connection, utc_now())


def _files(project_folder: ProjectFolder) -> Iterator[Path]:
    in_var = [path for path in sorted(project_folder.var.iterdir()) if path.name not in _MADE_ANEW]
    for path in (*(project_folder.root / name for name in _TOP_LEVEL), *in_var):
        yield from _tree(path)
    with suppress(InvalidConfig):
        for folder in map(
            project_folder.path,
            (project_folder.settings.folders.inbox, project_folder.settings.folders.spool),
        ):
            if not folder.is_relative_to(project_folder.var):
                log.warning("%s lies outside var/, so it is not in the backup.", folder)


def _tree(path: Path) -> Iterator[Path]:
    """A folder and all in it, apart from pipes and devices. Raises if it cannot be read."""
    with suppress(FileNotFoundError):
        mode = path.stat().st_mode
        if stat.S_ISREG(mode):
            yield path
        elif stat.S_ISDIR(mode) and path.name != "lost+found":
            yield path
            for child in sorted(path.iterdir()):
                yield from _tree(child)


def _add(archive: tarfile.TarFile, root: Path, paths: Iterable[Path]) -> None:
    for path in paths:
        # Retention may remove a file meanwhile.
        with suppress(FileNotFoundError):
            archive.add(path, f"{_PROJECT}/{path.relative_to(root)}", recursive=False)


def _unpack(file: Path, folder: Path) -> int:
    """Unpack a backup, and return the major version of the server that was saved."""
    try:
        with tarfile.open(file) as archive:
            archive.extractall(folder, filter="data")
            version = archive.pax_headers.get(_VERSION)
    except (OSError, tarfile.TarError) as error:
        reason = getattr(error, "strerror", None) or "it is cut off, or not a tar file"
        raise PermanentError(f"Cannot read the backup {file}: {reason}.") from None
    if not (version and (folder / _DUMP).is_file() and (folder / _PROJECT / "config").is_dir()):
        raise PermanentError(f"{file} is not a whole backup of `dds backup`.")
    return int(version)


def _note_database(dotenv: Path) -> None:
    """Write the new database's URL to .env, or later commands would work on the saved one."""
    if _VARIABLE in os.environ:
        set_key(dotenv, _VARIABLE, os.environ[_VARIABLE])
        dotenv.chmod(0o600)


def _move_all_but_config(unpacked: Path, root: Path) -> None:
    """Move the unpacked files into place durably, since the restored ledger names them."""
    for path in unpacked.rglob("*"):
        sync(path)
    for entry in unpacked.iterdir():
        if entry.name != "config":
            entry.rename(root / entry.name)
    sync(root)
    sync(root.parent)


def _load(project_folder: ProjectFolder, dump: Path, version: int) -> None:
    if cluster := project_folder.cluster:
        cluster.acquire(version_if_new=max(version, newest_version()))
    with connect(project_folder.database_url) as connection:
        if _major(connection) < version:
            raise UsageError(f"This backup needs a server with PostgreSQL {version} or later.")
        if fetch_value(connection, "SELECT 1 FROM pg_namespace WHERE nspname = 'dds'"):
            raise UsageError(
                f"The database {connection.info.dbname} holds a project already. Set "
                "DDS_DATABASE_URL to an empty database, or to nothing for a private one."
            )
    # One transaction could not hold the locks of some thousand tables on a default server.
    options = ("--no-owner", "--no-privileges", "--exit-on-error", "--jobs=2")
    try:
        _postgres_tool(project_folder, "pg_restore", *options, dump)
    except PermanentError as error:
        remedy = "" if cluster else "\nThe database is partly loaded. Drop it and create it again."
        raise PermanentError(f"{error}{remedy}") from None


def _empty(project_folder: ProjectFolder) -> None:
    if (project_folder.root / "var" / "postgres").exists() and (cluster := project_folder.cluster):
        cluster.release()
    # The folder itself may be a mount point, or have been given its rights by someone else.
    for entry in project_folder.root.iterdir():
        (shutil.rmtree if entry.is_dir() else os.unlink)(entry)


def _major(connection: Connection) -> int:
    return connection.info.server_version // 10_000


def _postgres_tool(project_folder: ProjectFolder, program: str, *arguments: object) -> None:
    with connect(project_folder.database_url) as connection:
        version = _major(connection)
    settings = {"connect_timeout": LOGIN_SECONDS} | conninfo_to_dict(
        with_scheme(project_folder.database_url)
    )
    # Command lines are open to every user of the machine.
    password = settings.pop("password", None)
    environment = os.environ | ({"PGPASSWORD": str(password)} if password else {})
    command = [find_programs(version) / program, "-w", "-d", make_conninfo("", **settings)]
    done = subprocess.run(
        list(map(str, [*command, *arguments])), env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise PermanentError(f"{program} failed: {done.stderr.strip()}")
