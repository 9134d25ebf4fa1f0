"""Finds files in a folder, and proves whether they have changed."""

import os
import re
import time
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import xxhash

from dds_pipelines.core.errors import BadData, Unreachable
from dds_pipelines.gateways.connector import Tenant
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.files import format_of, opener_of

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*?", "?": "[^/]"}
_PLACEHOLDERS = {"{tenant}": "[^/]+?", "{year}": r"(?<![0-9])(?:19|20)[0-9]{2}"}
# Hidden files, lock files of office programs, and copies that are still under way.
_NO_DATA = re.compile(r"^(\.|~\$|__MACOSX$)|(~|\.(tmp|part|filepart|crdownload|bak))$", re.I)
STILL_SECONDS = 5


@dataclass(frozen=True)
class File:
    """A file as it was found in a source's folder."""

    path: Path
    name: str  # below the folder
    state: tuple[int, ...]  # when it was found

    @property
    def size(self) -> int:
        return self.state[1] if self.state else 0

    @cached_property
    def digest(self) -> str:
        """Of the content: a program that keeps size and time of change cannot hide an edit."""
        digest = xxhash.xxh3_128()
        with opener_of(self.path)() as stream:
            # Each piece means a wait for the GIL, which the import of pandera holds meanwhile.
            while chunk := stream.read(2**22):
                digest.update(chunk)
        return digest.hexdigest()

    def fingerprint(self) -> str | None:
        """None if it cannot be read, which then fails its own slices and no others."""
        try:
            return f"{self.name} {self.digest}"
        except (Unreachable, OSError):
            return None

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        try:
            self._await_rest()
            yield
        except OSError as error:
            raise Unreachable(f"Cannot read {self.path}: {error.strerror}.") from None
        if _state(self.path) != self.state:
            raise BadData(f"{self.name} changed while it was read. Wait until it is complete.")

    def _await_rest(self) -> None:
        """A new text file that ends within a line may be a copy that pauses, so it gets time."""
        age = time.time() - self.state[2] / 1e9 if self.state else STILL_SECONDS
        if abs(age) >= STILL_SECONDS or format_of(self.name, FileOptions()):
            return
        with self.path.open("rb") as stream:
            stream.seek(max(self.size - 2, 0))  # a line end has two bytes in UTF-16
            is_open = not set(stream.read(2)) & set(b"\r\n")
        if is_open:
            time.sleep(STILL_SECONDS - max(age, 0))


def list_files(folder: Path) -> list[File]:
    """The files below a folder. A subfolder that cannot be read is an error."""

    def refuse(error: OSError) -> None:
        # Passed over, its files would seem deleted, and their slices would be emptied.
        raise Unreachable(f"Cannot read the folder {error.filename}: {error.strerror}.")

    found = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        # A link to a folder on the way here would never end.
        way = {(folder / up).resolve() for up in Path(parent, "_").relative_to(folder).parents}
        folders[:] = sorted(
            name
            for name in folders
            if not _NO_DATA.search(name) and Path(parent, name).resolve() not in way
        )
        for path in (Path(parent, name) for name in names if not _NO_DATA.search(name)):
            if not (state := _state(path)) and path.is_symlink() and not path.suffix[1:].isalpha():
                # Such as a link to a share that is not mounted. It may stand for a folder.
                raise Unreachable(f"Cannot follow {path}. Mount what it leads to, or remove it.")
            name = os.fsencode(path.relative_to(folder).as_posix()).decode(errors="replace")
            found.append(File(path, unicodedata.normalize("NFC", name), state))
    return sorted(found, key=lambda file: file.name)


def _state(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def path_pattern(pattern: str) -> re.Pattern[str]:
    """With the groups `tenant` and `year`. One that is used twice must be the same twice."""
    expression = ""
    for part in re.split(r"(\*\*/?|[*?]|\{\w+\})", unicodedata.normalize("NFC", pattern)):
        if part not in _PLACEHOLDERS:
            expression += _WILDCARDS.get(part, re.escape(part))
        elif f"(?P<{part[1:-1]}>" in expression:
            expression += f"(?P={part[1:-1]})"
        else:
            expression += f"(?P<{part[1:-1]}>{_PLACEHOLDERS[part]})"
    return re.compile(expression, re.I)


def tenants_of(slices: Iterable[tuple[object, object]]) -> list[Tenant]:
    """The tenants of these pairs of tenant and year, each with its years."""
    years: dict[str, set[int]] = {}
    for tenant, year in slices:
        if isinstance(tenant, str):
            years.setdefault(tenant, set()).update([year] if isinstance(year, int) else [])
    return [Tenant(key, years=sorted(years[key])) for key in sorted(years)]
