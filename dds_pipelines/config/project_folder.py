"""A project on disk: its folders, variables, settings and database."""

import grp
import os
from functools import cached_property
from io import StringIO
from pathlib import Path
from typing import Any, cast
from zoneinfo import ZoneInfo

from dotenv import dotenv_values

from dds_pipelines.config.documents import (
    as_text,
    hash_contents,
    parse_document,
    read_bytes,
    read_document,
    read_text,
)
from dds_pipelines.config.platform import PlatformSpec
from dds_pipelines.config.validation import validate
from dds_pipelines.core.errors import InvalidConfig, Problem, Unreachable, UsageError
from dds_pipelines.storage.cluster import Cluster, cluster_in
from dds_pipelines.storage.connections import Connection, connect, is_postgres, require_own_session
from dds_pipelines.storage.migrations import migrate

PLATFORM_FILE = "config/platform.yaml"
DEFAULT_URL = "http://127.0.0.1:3000"


class ProjectFolder:
    """A project on disk. It reads each file once, so a long-lived process makes new ones."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.config = self.root / "config"
        self._migrated = False
        self._loaded: dict[Path, bytes] = {}

    @classmethod
    def find(cls, chosen: str | None = None) -> "ProjectFolder":
        project_folder = cls(Path(chosen or os.environ.get("DDS_PROJECT") or "."))
        if not project_folder.config.is_dir():
            raise UsageError(
                f"{project_folder.root} is not a project: it has no config/ folder. "
                "Choose one with --project or DDS_PROJECT, or create one with `dds init DIR`."
            )
        return project_folder

    # Config files

    def path(self, written: str | Path) -> Path:
        """Resolve a path from the config. A relative one starts at the project folder."""
        return self.root / written

    def label(self, path: Path) -> str:
        """How messages name a file."""
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def variable(self, name: str) -> str | None:
        if name == "DDS_DATABASE_URL":
            return self.database_url
        return self._set_variable(name)

    def load(self, path: Path, model: Any) -> Any:
        """The file as an instance of `model`. Raises InvalidConfig with all its problems."""
        return validate(model, self.document(path), self.label(path), self.variable)

    def document(self, path: Path) -> Any:
        return parse_document(self.text(path), path, self.label(path))

    def text(self, path: Path) -> str:
        content = self._loaded[path] = read_bytes(path, self.label(path))
        return as_text(content, self.label(path))

    def loaded_hash(self, *paths: Path) -> str:
        """Identifies the config that a run uses: the files as read here, whatever they hold now.

        A file that was not there counts as empty. No variable's value goes into it.
        """
        return hash_contents(self._loaded.get(path, b"") for path in paths)

    def has_optional(self, path: Path) -> bool:
        """Whether an optional file exists. The same name with another ending is an error.

        Such a file would otherwise be passed over and the defaults would count.
        """
        if path.exists():
            return True
        for other in filter(Path.exists, map(path.with_suffix, (".yml", ".json"))):
            remedy = f"Rename it to {path.name}."
            raise InvalidConfig(Problem(self.label(other), "", "Nothing reads this", remedy))
        return False

    @cached_property
    def settings(self) -> PlatformSpec:
        return cast(PlatformSpec, _SettingsBySection(self))

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.settings.timezone)

    @property
    def base_url(self) -> str:
        latest = self.root / "var" / "url"
        fallback = latest.read_text() if latest.exists() else DEFAULT_URL
        return (self.settings.base_url or fallback).rstrip("/")

    def _set_variable(self, name: str) -> str | None:
        return os.environ[name] if name in os.environ else self.dotenv.get(name)

    @cached_property
    def dotenv(self) -> dict[str, str | None]:
        """The variables of the project's .env file."""
        path = self.root / ".env"
        text = read_text(path, ".env") if path.exists() else ""
        return dotenv_values(stream=StringIO(text), interpolate=False)

    # Folders, each created on first use

    @property
    def var(self) -> Path:
        return make_folder(self.root / "var")

    def private_folder(self, name: str) -> Path:
        return make_folder(self.var / name)

    @property
    def spool(self) -> Path:
        return self._shared(self.settings.folders.spool, self.settings.folders.spool_group, 0o2750)

    @property
    def inbox(self) -> Path:
        return self._shared(self.settings.folders.inbox, self.settings.folders.inbox_group, 0o2770)

    @property
    def logs(self) -> Path:
        return self._shared(self.settings.folders.logs, self.settings.folders.logs_group, 0o2750)

    def _shared(self, written: str, group: str | None, mode: int) -> Path:
        path = self.path(written)
        is_under_var = path.is_relative_to(self.var)
        # A folder elsewhere that someone else has set up stays as it is.
        is_ours = is_under_var or not path.exists()
        try:
            group_id = grp.getgrnam(group).gr_gid if group else None
            make_folder(path)
            if group_id is not None and is_ours:
                _open_to_group(path, group_id, mode)
            if group_id is not None and is_under_var and not self.var.stat().st_mode & 0o001:
                self.var.chmod(0o711)
            if group_id is None and is_under_var and _was_opened(path, mode):
                path.chmod(0o700)
        except (KeyError, OSError):
            message = f'Cannot open {written} to the group "{group}"'
            remedy = "Create the group, and make the platform's user a member."
            raise InvalidConfig(Problem(PLATFORM_FILE, "folders", message, remedy)) from None
        return path

    # The platform's database

    @property
    def cluster(self) -> Cluster | None:
        """The private server, unless DDS_DATABASE_URL names another."""
        if self._set_variable("DDS_DATABASE_URL"):
            return None
        return cluster_in(self.var / "postgres")

    @cached_property
    def database_url(self) -> str:
        """The URL of the platform's database. Asking for it starts the private server."""
        if cluster := self.cluster:
            return cluster.acquire()
        url = self._set_variable("DDS_DATABASE_URL") or ""
        if not is_postgres(url):
            raise UsageError("DDS_DATABASE_URL must start with postgresql://, or be unset.")
        return url

    def connect(self) -> Connection:
        """A new connection to the platform's database, with our tables in place."""
        connection = connect(self.database_url)
        if not self._migrated:
            try:
                require_own_session(connection, self.database_url)
                migrate(connection, self.database_url)
            except BaseException:
                connection.close()
                raise
            self._migrated = True
        return connection


def make_folder(path: Path) -> Path:
    """Create a folder that is closed to other users, unless its parent is set up for a group."""
    if path.is_dir():
        return path
    try:
        make_folder(path.parent)
        parent_mode = path.parent.stat().st_mode
        path.mkdir(mode=0o700, exist_ok=True)
        if parent_mode & 0o2000:
            path.chmod(parent_mode & 0o2770)
    except OSError as error:
        raise Unreachable(f"Cannot create the folder {path}: {error.strerror}.") from None
    return path


def _was_opened(folder: Path, mode: int) -> bool:
    """Whether the folder still has the rights that `_open_to_group` gave it."""
    status = folder.lstat()
    is_inherited = folder.parent.stat().st_mode & 0o2000
    return (status.st_uid, status.st_mode & 0o7777) == (os.geteuid(), mode) and not is_inherited


def _open_to_group(folder: Path, group_id: int, mode: int) -> None:
    status = folder.stat()
    if (status.st_gid, status.st_mode & 0o7777) == (group_id, mode):
        return
    for path in (*folder.rglob("*"), folder):
        if not path.is_symlink() and path.stat().st_uid == os.geteuid():
            os.chown(path, -1, group_id)
            path.chmod(mode if path.is_dir() else 0o640)


class _SettingsBySection:
    """Validates only the section asked for: a missing mail password must not stop an import."""

    def __init__(self, project_folder: ProjectFolder) -> None:
        self._project_folder = project_folder

    @cached_property
    def _document(self) -> Any:
        path = self._project_folder.path(PLATFORM_FILE)
        return read_document(path, PLATFORM_FILE) if self._project_folder.has_optional(path) else {}

    def __getattr__(self, section: str) -> Any:
        document = self._document
        if isinstance(document, dict):
            # An unknown key may be this very section misspelt, so it counts against all of them.
            others = PlatformSpec.model_fields.keys() - {section}
            document = {key: value for key, value in document.items() if key not in others}
        spec = validate(PlatformSpec, document, PLATFORM_FILE, self._project_folder.variable)
        setattr(self, section, getattr(spec, section))
        return getattr(spec, section)
