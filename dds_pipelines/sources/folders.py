"""Finds files in a folder, also inside ZIP and gzip files, by patterns."""

import os
import re
import unicodedata
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO, Any

import xxhash

from dds_pipelines.core.errors import DdsError, Unreachable
from dds_pipelines.sources.archives.member import BadArchive, Limits
from dds_pipelines.sources.archives.opening import open_archive
from dds_pipelines.sources.files import opener_of

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*?", "?": "[^/]"}
_PLACEHOLDERS = {"{tenant}": "[^/]+?", "{year}": r"(?<![0-9])(?:19|20)[0-9]{2}"}
# Hidden files, lock files of office programs, and copies that are still under way.
_NO_DATA = re.compile(r"^(\.|~\$|__MACOSX$)|(~|\.(tmp|part|filepart|crdownload|bak))$", re.I)
_INTO_ZIP = re.compile(r"(?<=\.zip)/", re.I)
PACKED = (".zip", ".gz", ".gzip")


@dataclass(frozen=True)
class File:
    """A file as it was found in a folder, or in an archive there."""

    path: Path
    # Below the folder. That of a packed file is `2024.zip/a.csv`, or `a.csv` for `a.csv.gz`.
    name: str
    # The inode, size and time of change that `path` had. Empty if it cannot be reached.
    state: tuple[int, ...]
    size: int = 0
    # Of a packed file: opens its unpacked bytes.
    unpack: Callable[[], IO[bytes]] | None = None
    # Of an archive that stands for its files, since they cannot be listed.
    damage: BadArchive | None = None
    modified_at = None

    def open(self) -> IO[bytes]:
        if self.damage:
            raise self.damage
        return (self.unpack or opener_of(self.path))()

    @cached_property
    def digest(self) -> str:
        """Of the content: a program that keeps size and time of change cannot hide an edit."""
        digest = xxhash.xxh3_128()
        with self.open() as stream:
            # Each piece means a wait for the GIL, which the import of pandera holds meanwhile.
            while chunk := stream.read(2**22):
                digest.update(chunk)
        return digest.hexdigest()

    def fingerprint(self) -> str | None:
        """None if it cannot be read, which then fails its own slices and no others."""
        try:
            return f"{self.name} {self.digest}"
        except (DdsError, OSError):
            return None


class Folder:
    """The files below a folder, or in one archive, as they were when first asked for."""

    def __init__(self, root: Path, limits: Limits) -> None:
        self._root, self._limits = root, limits
        self._members: dict[str, list[File]] = {}
        # Thousands of archives cannot all stay open.
        self._archive = lru_cache(4)(_OpenArchive)

    @cached_property
    def files(self) -> list[File]:
        """The archives among them are not opened."""
        if self._root.name.lower().endswith(PACKED) and self._root.is_file():
            return self._unpacked(File(self._root, self._root.name, state_of(self._root)), "")
        return list_files(self._root)

    def matching(self, pattern: str) -> Iterator[tuple[File, dict[str, str]]]:
        """The files that match, each with the values of the pattern's placeholders.

        An archive that matches stands for all its files. A pattern looks inside a ZIP only where
        it names one, as in `*.zip/a.csv`, so that a backup among the files doubles no rows.
        """
        outer, *inner = _INTO_ZIP.split(pattern, 1)
        whole, start = path_pattern(pattern), path_pattern(outer)
        for file in self.files:
            # A folder, too, may have a name that ends in .zip.
            match = whole.fullmatch(file.name)
            is_packed = file.name.lower().endswith(PACKED) and not file.unpack
            if not is_packed:
                yield from [(file, match.groupdict())] if match else ()
            elif opened := match or start.fullmatch(file.name):
                for member in self.inside(file):
                    if member.damage and opened.re.groups < whole.groups:
                        # Nothing tells which slices it held.
                        raise member.damage
                    if match or member.damage:
                        yield member, opened.groupdict()
                    elif inner and (found := whole.fullmatch(member.name)):
                        yield member, found.groupdict()

    def inside(self, archive: File) -> list[File]:
        """The files in an archive. A damaged one is its own only file, which fails to open."""
        if archive.name not in self._members:
            try:
                self._members[archive.name] = self._unpacked(archive, f"{archive.name}/")
            except BadArchive as error:
                self._members[archive.name] = [replace(archive, damage=error)]
        return self._members[archive.name]

    def beside(self, file: File) -> list[File]:
        """The files of the archive that holds the file, or else those of the folder."""
        name = _INTO_ZIP.split(file.name, 1)[0]
        return self._members.get(name, self.files) if file.unpack else self.files

    def _unpacked(self, file: File, prefix: str) -> list[File]:
        def opener(number: int) -> Callable[[], IO[bytes]]:
            return lambda: self._archive(file.path, file.name, self._limits).open(number)

        archive, found = self._archive(file.path, file.name, self._limits).archive, []
        for number, member in enumerate(archive.members):
            name = unicodedata.normalize("NFC", member.name.replace("\\", "/")).removeprefix("./")
            if not any(map(_NO_DATA.search, name.split("/"))):
                name = prefix + name if archive.is_zip else name
                found.append(File(file.path, name, file.state, member.size, opener(number)))
        return sorted(found, key=lambda member: member.name)


class _OpenArchive:
    """It is closed once neither the cache nor a stream holds it."""

    def __init__(self, path: Path, name: str, limits: Limits) -> None:
        stack = ExitStack()
        self.archive = stack.enter_context(open_archive(path, name, limits))
        weakref.finalize(self, stack.close)

    def open(self, number: int) -> IO[bytes]:
        stream: Any = self.archive.members[number].open()
        stream.held = self
        return stream  # type: ignore[no-any-return]


def list_files(folder: Path) -> list[File]:
    """The files below a folder. A subfolder that cannot be read is an error."""
    found = []
    for name in _walk(folder, bool):
        state, text = state_of(path := folder / name), os.fsencode(name).decode(errors="replace")
        found.append(
            File(path, unicodedata.normalize("NFC", text), state, state[1] if state else 0)
        )
    return sorted(found, key=lambda file: file.name)


def find_files(root: Path, pattern: str) -> list[Path]:
    """The files at a path that starts at `root`. Only * and ** are special, and case counts."""
    path = root / pattern
    fixed = next(p for p in (path, *path.parents) if p == root or "*" not in p.as_posix())
    if fixed == path or not fixed.is_dir():
        return [path] if path.is_file() else []
    steps = path.relative_to(fixed).parts

    def expression(count: int) -> str:
        parts = re.split(r"(\*\*/?|\*)", "/".join(steps[:count]))
        return "".join(_WILDCARDS[part] if "*" in part else re.escape(part) for part in parts)

    ways = [expression(count + 1) for count in range(len(steps))]
    names = _walk(fixed, re.compile("|".join(ways)).fullmatch)
    return [fixed / name for name in sorted(filter(re.compile(ways[-1]).fullmatch, names))]


def _walk(
    folder: Path, wanted: Callable[[str], object], prefix: str = "", way: tuple[Path, ...] = ()
) -> Iterator[str]:
    """The paths below the folder. It passes over files and subfolders that are not `wanted`."""
    # A link to a folder on the way here would never end.
    if (real := folder.resolve()) in way:
        return
    try:
        with os.scandir(folder) as listing:
            entries = [
                e for e in listing if not _NO_DATA.search(e.name) and wanted(prefix + e.name)
            ]
    except OSError as error:
        # Passed over, its files would seem deleted, and their rows would be missing.
        raise Unreachable(f"Cannot read the folder {folder}: {error.strerror}.") from None
    for entry in entries:
        is_broken = entry.is_symlink() and not state_of(Path(entry))
        if is_broken and not Path(entry).suffix[1:].isalpha():
            # Such as a link to a share that is not mounted. It may stand for a folder.
            raise Unreachable(f"Cannot follow {entry.path}. Mount what it leads to, or remove it.")
        if not is_broken and entry.is_dir():
            yield from _walk(Path(entry), wanted, f"{prefix}{entry.name}/", (*way, real))
        else:
            yield prefix + entry.name


def state_of(path: Path) -> tuple[int, ...]:
    """What `File.state` would be now."""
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
