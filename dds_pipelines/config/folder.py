"""A folder under config/ whose files all have one model. Each file stands or falls alone."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from dds_pipelines.config.documents import hash_contents
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import InvalidConfig, Problem, UsageError, suggest

T = TypeVar("T")
ENDINGS = (".yaml", ".yml", ".json")


class ConfigFolder(Generic[T]):
    """The files of one folder under config/, each loaded by name on first use."""

    def __init__(self, project_folder: ProjectFolder, folder: str, noun: str, model: Any) -> None:
        self.project_folder, self.folder, self.noun, self.model = (
            project_folder,
            project_folder.config / folder,
            noun,
            model,
        )
        self._loaded: dict[str, T | InvalidConfig] = {}

    @cached_property
    def _files(self) -> dict[str, list[Path]]:
        files: dict[str, list[Path]] = {}
        for path in sorted(self.folder.glob("[!.]*")):
            if path.suffix.lower() in ENDINGS:
                files.setdefault(path.stem, []).append(path)
        return files

    @property
    def names(self) -> list[str]:
        return list(self._files)

    def path(self, name: str) -> Path:
        if name not in self._files:
            raise UsageError(f'There is no {self.noun} "{name}". {suggest(name, self._files)}')
        return self._files[name][0]

    def label(self, name: str) -> str:
        return self.project_folder.label(self.path(name))

    def get(self, name: str) -> T:
        if name not in self._loaded:
            try:
                self._loaded[name] = self._load(name)
            except InvalidConfig as error:
                self._loaded[name] = error
        loaded = self._loaded[name]
        if isinstance(loaded, InvalidConfig):
            raise InvalidConfig(*loaded.problems)
        return loaded

    def referred_to(self, name: str, file: str, field: str) -> T:
        """Like `get`, but a wrong name is a problem of the file that holds it."""
        if name not in self._files:
            message = f'There is no {self.noun} "{name}"'
            raise InvalidConfig(Problem(file, field, message, suggest(name, self._files)))
        return self.get(name)

    def problems(self) -> list[Problem]:
        found: list[Problem] = []
        for name in self._files:
            try:
                self.get(name)
            except InvalidConfig as error:
                found += error.problems
        return found

    def _load(self, name: str) -> T:
        path = self.path(name)
        if twins := self._files[name][1:]:
            message = f"{twins[0].name} has the same name"
            raise InvalidConfig(Problem(self.label(name), "", message, "Remove one of them."))
        return self.parse(path)

    def parse(self, path: Path) -> T:
        spec: T = self.project_folder.load(path, self.model)
        return spec


def hash_files(*paths: Path) -> str:
    """Hash the files as they are now. It equals `ProjectFolder.loaded_hash` until one is edited."""
    return hash_contents(path.read_bytes() if path.exists() else b"" for path in paths)


def walk(top: Path) -> Iterator[str]:
    """List every file below a folder. Unlike `rglob`, this enters linked folders."""
    for parent, _, names in os.walk(top, followlinks=True):
        yield from (f"{parent}/{name}" for name in sorted(names))


def config_version(project_folder: ProjectFolder) -> int:
    """Return a version that changes with a config file, .env, or a run's note for Dagster."""
    # Each tick and each page asks, so it makes no Path per file.
    noted = map(str, project_folder.root.glob("var/definitions/[!.]*.json"))
    files = [
        path for path in walk(project_folder.config) if not path.rpartition("/")[2].startswith(".")
    ]
    stamps = set()
    for path in (*files, f"{project_folder.root}/.env", *noted):
        try:
            status = os.stat(path)  # noqa: PTH116
        except OSError:
            continue
        stamps.add((path, status.st_ino, status.st_mtime_ns, status.st_size))
    return hash(frozenset(stamps))
