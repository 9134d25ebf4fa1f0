"""A whole project in one tar file: its folder under `project/`, and a dump of its database."""

import logging
import os
import shutil
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict, make_conninfo

from dds_pipelines.config.folder import walk
from dds_pipelines.config.home import Home, make_folder
from dds_pipelines.core.clock import utc_now
from dds_pipelines.core.errors import PermanentError, UsageError
from dds_pipelines.runs.ledger import Ledger
from dds_pipelines.storage.connections import Connection, connect, fetch_value, with_scheme
from dds_pipelines.storage.durable import put_in_place, sync
from dds_pipelines.storage.programs import find_programs, newest_version

log = logging.getLogger(__name__)

_DUMP, _PROJECT = "database.dump", "project"
_VERSION = "DDS.postgresql"
_TOP_LEVEL = ("config", "schemas", ".env", ".gitignore", "dagster.yaml", "workspace.yaml")
_MADE_ANEW = ("postgres", "dagster", "up.lock", "config.lock", "url")


def back_up(home: Home, file: Path) -> None:
    file = file.resolve()
    if file.exists():
        raise UsageError(f"{file} exists already. Choose another name.")
    if any(file.is_relative_to(folder) for folder in (home.var, home.config)):
        raise UsageError("A backup cannot lie in the folders that it saves. Choose another place.")
    if not os.access(file.parent, os.W_OK):
        raise UsageError(f"Cannot write to the folder {file.parent}.")
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".dds-backup-") as scratch:
        draft, dump = Path(scratch, "backup.tar"), Path(scratch, _DUMP)
        draft.touch(0o600)
        with (
            home.connect() as held,
            home.connect() as reader,
            tarfile.open(draft, "w", pax_headers={_VERSION: str(_major(reader))}) as archive,
        ):
            with reader.transaction():
                # Files and tables must show the same moment, at which no run was half-way.
                with Ledger(held).starts_held_back():
                    _await_quiet(Ledger(held))
                    reader.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
                    snapshot = fetch_value(reader, "SELECT pg_export_snapshot()")
                    _add_files(archive, home)
                _postgres_tool(home, "pg_dump", "-Fc", "-Z1", f"--snapshot={snapshot}", "-f", dump)
            archive.add(dump, _DUMP)
        put_in_place(draft, file)


def restore_project(file: Path, root: Path) -> Home:
    home = Home(root)
    if home.root.exists() and (home.root.is_file() or any(home.root.iterdir())):
        raise UsageError(f"{home.root} is not empty. Restore into a new folder.")
    home.root.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=home.root) as scratch:
            version = _unpack(file, Path(scratch))
            _move_contents(Path(scratch, _PROJECT), home.root)
            for folder in (make_folder(home.root / "var"), *home.root.glob("var/*/")):
                folder.chmod(0o700)
            _load(home, Path(scratch, _DUMP), version)
    except BaseException:
        _empty(home)
        raise
    return home


def _await_quiet(ledger: Ledger) -> None:
    announced = False
    ledger.recover(utc_now())
    while running := ledger.select("finished_at IS NULL AND state = 'running' LIMIT 1"):
        if not announced:
            log.info("Waiting for run %d (%s) to end", running[0].id, running[0].title)
            announced = True
        time.sleep(0.2)
        ledger.recover(utc_now())


def _add_files(archive: tarfile.TarFile, home: Home) -> None:
    in_var = [path for path in sorted(home.var.iterdir()) if path.name not in _MADE_ANEW]
    archive.dereference = True
    for top in (*(home.root / name for name in _TOP_LEVEL), *in_var):
        for path in (top, *map(Path, walk(top))):
            try:
                archive.add(path, f"{_PROJECT}/{path.relative_to(home.root)}", recursive=False)
            except FileNotFoundError:
                continue  # Retention may remove a file meanwhile.
    for folder in (home.inbox, home.spool):
        if not folder.is_relative_to(home.root / "var"):
            log.warning("%s lies outside var/, so it is not in the backup.", folder)


def _unpack(file: Path, folder: Path) -> int:
    """Returns the major version of the server that was saved."""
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


def _move_contents(unpacked: Path, root: Path) -> None:
    """Lastingly, since the restored ledger will name these files."""
    for path in unpacked.rglob("*"):
        sync(path)
    for entry in unpacked.iterdir():
        entry.rename(root / entry.name)
    sync(root)
    sync(root.parent)


def _load(home: Home, dump: Path, version: int) -> None:
    if cluster := home.cluster:
        cluster.acquire(version_if_new=max(version, newest_version()))
    with connect(home.database_url) as connection:
        if _major(connection) < version:
            raise UsageError(f"This backup needs a server with PostgreSQL {version} or later.")
        if fetch_value(connection, "SELECT 1 FROM pg_namespace WHERE nspname = 'dds'"):
            raise UsageError(
                f"The database {connection.info.dbname} holds a project already. Set "
                "DDS_DATABASE_URL to an empty database, or to nothing for a private one."
            )
    options = ("--no-owner", "--no-privileges", "--single-transaction")
    _postgres_tool(home, "pg_restore", *options, dump)
    with home.connect() as connection:
        connection.execute("ANALYZE")


def _empty(home: Home) -> None:
    if (home.root / "var" / "postgres").exists() and (cluster := home.cluster):
        cluster.release()
    shutil.rmtree(home.root)
    home.root.mkdir()


def _major(connection: Connection) -> int:
    return connection.info.server_version // 10_000


def _postgres_tool(home: Home, program: str, *arguments: object) -> None:
    with connect(home.database_url) as connection:
        version = _major(connection)
    settings = conninfo_to_dict(with_scheme(home.database_url))
    # Command lines are open to every user of the machine.
    password = settings.pop("password", None)
    environment = os.environ | ({"PGPASSWORD": str(password)} if password else {})
    command = [find_programs(version) / program, "-w", "-d", make_conninfo("", **settings)]
    done = subprocess.run(
        list(map(str, [*command, *arguments])), env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise PermanentError(f"{program} failed: {done.stderr.strip()}")
