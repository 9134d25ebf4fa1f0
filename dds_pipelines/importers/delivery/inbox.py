"""The folder that deliveries arrive in, its lock, and the archive of finished ones."""

import hashlib
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path

from dds_pipelines.config.project_folder import ProjectFolder, make_folder
from dds_pipelines.core.errors import Unreachable, UsageError, suggest
from dds_pipelines.runs.ledger import storable
from dds_pipelines.storage.durable import sync

log = logging.getLogger(__name__)

LOCK_FILE = "LOCKED"
_STAMP = "%Y%m%dT%H%M%S.%fZ"
_LONGEST_LOCK_TEXT = 2**16


class Mode(StrEnum):
    """How a delivery is imported, as the start of its name decides."""

    WHOLE = "whole"
    TRANSACTIONAL = "transactional"
    CLEAN = "cleandb"


@dataclass(frozen=True)
class Delivery:
    """A file to import, as it was when it was listed."""

    # Its path within the inbox, or the file's name if it was given from elsewhere.
    name: str
    path: Path
    size: int
    # Tells this file from any other that had, or will have, its name.
    identity: str
    # When it, or any file of its subfolder, last changed.
    changed_at: datetime
    in_inbox: bool
    # Its date, from its name or from the command line. Without one, it gets the load time.
    valid_from: datetime | None = None
    has_given_date: bool = False

    def with_date(self, valid_from: datetime) -> "Delivery":
        """The delivery with a date that someone has given it."""
        return replace(self, valid_from=valid_from, has_given_date=True)

    @property
    def mode(self) -> Mode:
        # Only this exact prefix may empty the tables.
        if self.path.name.startswith(Mode.CLEAN):
            return Mode.CLEAN
        chunked = self.path.name.lower().startswith(Mode.TRANSACTIONAL)
        return Mode.TRANSACTIONAL if chunked else Mode.WHOLE

    def is_as_listed(self) -> bool:
        """Whether the file is still there, and has not changed."""
        with suppress(FileNotFoundError):
            return _identity(self.path, self.path.stat()) == self.identity
        return False

    def checksum(self) -> str:
        """The SHA-256 of its bytes. If it is unreadable or has changed, its former identity."""
        with suppress(OSError), self.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            if self.is_as_listed():
                return digest
        return self.identity


@dataclass(frozen=True)
class Lock:
    """The lines of LOCKED. The inbox's group can read them, so they quote no data."""

    delivery: str = ""
    run: str = ""
    # `guard` if an operator may accept the delivery as it is.
    cause: str = ""
    reason: str = ""
    # Of the delivery as it was then. Another file may have taken its name since.
    identity: str = ""
    checksum: str = ""

    @classmethod
    def at(cls, delivery: Delivery, run: str, cause: str, reason: str) -> "Lock":
        return cls(delivery.name, run, cause, reason, delivery.identity, delivery.checksum())


class Inbox:
    """An importer's inbox folder, with its lock file and its archive."""

    def __init__(self, project_folder: ProjectFolder, importer: str) -> None:
        self.project_folder, self.importer = project_folder, importer

    @property
    def folder(self) -> Path:
        return make_folder(self.project_folder.inbox / self.importer)

    @property
    def archive_folder(self) -> Path:
        return self.project_folder.var / "archive" / self.importer

    @property
    def rejected_folder(self) -> Path:
        return self.project_folder.var / "rejected" / self.importer

    # Deliveries

    def deliveries(self) -> list[Delivery]:
        """In the order of their paths."""
        folder = self.folder
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            # It could be neither emptied nor locked, so its first delivery would repeat for ever.
            raise Unreachable(f"Cannot read and write the inbox {folder}. Check its rights.")
        found = sorted(_files(folder), key=lambda entry: entry[0].parts)
        newest: dict[str, float] = {}
        for path, status in found:
            # Not the modification time: a copy may carry over that of its original.
            newest[path.parts[0]] = max(newest.get(path.parts[0], 0), status.st_ctime)
        return [
            _delivery(str(path), folder / path, status, newest[path.parts[0]], in_inbox=True)
            for path, status in found
            if str(path) != LOCK_FILE
        ]

    def named(self, name: str) -> Delivery:
        """A name is looked up, and never becomes a path."""
        waiting = {delivery.name: delivery for delivery in self.deliveries()}
        if name not in waiting:
            remedy = suggest(name, waiting) if waiting else "It is empty."
            raise UsageError(f'The inbox holds no delivery "{name}". {remedy}')
        return waiting[name]

    def given(self, written: str) -> Delivery:
        """A delivery from the command line: a path, or a name in the inbox."""
        path, waiting = Path(written), self.deliveries()
        for delivery in waiting:
            if _located(delivery.path) == _located(path):
                return delivery
        if path.is_file():
            status = path.stat()
            return _delivery(path.name, path.absolute(), status, status.st_ctime, in_inbox=False)
        if any(delivery.name == written for delivery in waiting):
            return self.named(written)
        raise UsageError(f"{written} is neither a file nor a delivery in {self.folder}.")

    def make_durable(self, delivery: Delivery) -> None:
        """Call it before the import: a power cut could else give the file another identity."""
        if delivery.in_inbox:
            _try_to_sync(_up_to(self.folder, delivery.path))

    def archive(self, delivery: Delivery, now: datetime) -> None:
        """A file that was replaced during its import stays, as a new delivery."""
        try:
            if delivery.in_inbox and delivery.is_as_listed():
                self._move(delivery, self.archive_folder, now)
        except (FileNotFoundError, Unreachable) as error:
            # Otherwise another process has just moved it.
            if delivery.path.exists():
                self.lock(Lock.at(delivery, "", "error", f"It was imported. {error}"))
                raise

    def set_aside(self, delivery: Delivery, now: datetime) -> Path:
        return self._move(delivery, self.rejected_folder, now)

    def trim_archive(self, before: datetime) -> None:
        for folder in self.archive_folder.glob("*Z"):
            with suppress(ValueError):
                if datetime.strptime(folder.name, _STAMP).replace(tzinfo=UTC) < before:
                    shutil.rmtree(folder)

    def _move(self, delivery: Delivery, destination: Path, now: datetime) -> Path:
        inbox = self.folder
        relative = delivery.path.relative_to(inbox)
        target = destination / now.astimezone(UTC).strftime(_STAMP) / relative
        make_folder(target.parent)
        written = _up_to(self.project_folder.var, target)

        def copy_durably(source: str, copy: str) -> None:
            shutil.copy2(source, copy)
            for path in written:
                sync(path)

        try:
            shutil.move(delivery.path, target, copy_durably)
        except OSError as error:
            # Other deliveries may lie under the same stamp.
            with suppress(OSError):
                target.unlink(missing_ok=True)
                _remove_emptied(destination, target)
            raise Unreachable(
                f"Cannot move {delivery.name} from the inbox to {destination}: {error.strerror}. "
                "Check the rights and the free space of both folders."
            ) from None
        _try_to_sync([*written, delivery.path.parent])
        _remove_emptied(inbox, delivery.path)
        return target

    # The lock

    def current_lock(self) -> Lock | None:
        path = self.folder / LOCK_FILE
        if not path.exists():
            return None
        fields = {}
        with suppress(OSError):
            if path.is_file() and not path.is_symlink():
                with path.open(encoding="utf-8", errors="replace") as file:
                    lines = file.read(_LONGEST_LOCK_TEXT).splitlines()
                fields = dict(line.partition(": ")[::2] for line in lines)
        return Lock(**{name: fields.get(name, "") for name in vars(Lock())})

    def lock(self, lock: Lock) -> None:
        text = "".join(f"{k}: {' '.join(v.splitlines())}\n" for k, v in vars(lock).items())
        # Created anew, so that a link under its name is never written through.
        try:
            with (self.folder / LOCK_FILE).open("x", encoding="utf-8") as file:
                file.write(text)
        except FileExistsError:
            pass
        except OSError as error:
            log.error("Cannot write %s in %s: %s.", LOCK_FILE, self.folder, error.strerror)

    def unlock(self) -> None:
        (self.folder / LOCK_FILE).unlink(missing_ok=True)


def _files(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Hidden names are left alone: transfer tools write to them, and rename when done."""

    def refuse(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise Unreachable(f"Cannot read {error.filename}: {error.strerror}. Check its rights.")

    for parent, folders, files in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(parent, name) for name in files if not name.startswith(".")):
            with suppress(FileNotFoundError):
                if path.is_file():
                    yield path.relative_to(folder), path.stat()


def _up_to(top: Path, path: Path) -> list[Path]:
    return [path, *(top / folder for folder in path.relative_to(top).parents)]


def _try_to_sync(paths: Iterable[Path]) -> None:
    for path in paths:
        try:
            sync(path)
        except FileNotFoundError:
            pass
        except OSError as error:
            log.warning("Cannot write %s to the disk: %s.", path, error.strerror)


def _remove_emptied(top: Path, gone: Path) -> None:
    with suppress(OSError):
        for folder in _up_to(top, gone)[1:-1]:
            folder.rmdir()


def _located(path: Path) -> Path:
    return path.absolute().parent.resolve() / path.name


def _identity(path: Path, status: os.stat_result) -> str:
    identity = f"{status.st_ino}:{status.st_size}:{status.st_ctime_ns}"
    # A new link to a file that was delivered before delivers it again.
    with suppress(FileNotFoundError):
        if path.is_symlink():
            return f"{identity}:{path.lstat().st_ctime_ns}"
    return identity


def _delivery(
    name: str, path: Path, status: os.stat_result, changed: float, in_inbox: bool
) -> Delivery:
    shown = storable(name if name.isprintable() else ascii(name)[1:-1])
    changed_at = datetime.fromtimestamp(changed, UTC)
    return Delivery(shown, path, status.st_size, _identity(path, status), changed_at, in_inbox)
