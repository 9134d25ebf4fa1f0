"""Finds PostgreSQL's server programs, or installs conda-forge's build."""

import asyncio
import logging
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from dds_pipelines.core.errors import PermanentError
from dds_pipelines.storage.file_locks import exclusive

log = logging.getLogger(__name__)

OLDEST_VERSION = 14
INSTALLED_VERSION = 17
_USUAL_PLACES = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "opt/homebrew/opt/postgresql@*/bin",
    "usr/local/opt/postgresql@*/bin",
)


def find_programs(version: int) -> Path:
    """The folder with `postgres`, `initdb` and `pg_dump` of that major version."""
    return next((f for f in _candidates() if _version_in(f) == version), None) or _install(version)


def newest_version() -> int:
    """The version for a new cluster. An existing one keeps its own."""
    versions = map(_version_in, _candidates())
    return max((v for v in versions if v >= OLDEST_VERSION), default=INSTALLED_VERSION)


def _candidates() -> Iterator[Path]:
    if chosen := os.environ.get("DDS_POSTGRES_BIN"):
        folders = [] if chosen == "download" else [Path(chosen)]
        if folders and not (folders[0] / "postgres").is_file():
            raise PermanentError(f"DDS_POSTGRES_BIN: there is no program `postgres` in {chosen}.")
    else:
        folders = [folder for place in _USUAL_PLACES for folder in Path("/").glob(place)]
        if on_path := shutil.which("postgres"):
            folders.append(Path(on_path).resolve().parent)
    return (folder for folder in folders if (folder / "postgres").is_file())


def _version_in(folder: Path) -> int:
    answer = subprocess.run([folder / "postgres", "-V"], capture_output=True, text=True).stdout
    match = re.search(r"\) (\d+)", answer)
    return int(match[1]) if match else 0


def _cache() -> Path:
    # Root's home is closed to the unprivileged user that runs the server.
    if os.geteuid() == 0:
        return Path("/var/cache/dds-pipelines")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dds-pipelines"


def _install(version: int) -> Path:
    prefix = _cache() / f"postgresql-{version}"
    complete = prefix / ".complete"
    if complete.exists():
        return prefix / "bin"
    umask = os.umask(0o022)
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with exclusive(prefix.parent / "install.lock"):
            if not complete.exists():
                log.info("Installing PostgreSQL %d from conda-forge into %s", version, prefix)
                asyncio.run(_download(version, prefix))
                complete.touch()
    except Exception as error:
        raise PermanentError(
            f"PostgreSQL {version} is not installed, and fetching it failed: {error}. "
            "Install it, name its folder in DDS_POSTGRES_BIN, or set DDS_DATABASE_URL."
        ) from error
    finally:
        os.umask(umask)
    return prefix / "bin"


async def _download(version: int, prefix: Path) -> None:
    import rattler

    packages = await rattler.solve(
        ["conda-forge"],
        [f"postgresql {version}.*"],
        gateway=rattler.Gateway(cache_dir=prefix.parent / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        packages, target_prefix=prefix, cache_dir=prefix.parent / "packages", show_progress=False
    )
