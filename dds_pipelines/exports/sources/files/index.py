"""Remembers a fact about each of a source's files, so that runs need not open them all."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from xxhash import xxh3_64_hexdigest

from dds_pipelines import __version__
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import Unreachable
from dds_pipelines.exports.sources.files.stillness import FileState, state_of

# File systems count time in steps of up to two seconds. A second edit within one leaves no trace.
SETTLED_SECONDS = 3


class FileIndex:
    """Facts by file. One holds only while the file's size and both its times stay the same.

    No program can set the time of a file's last change back, as it can the time of modification.
    """

    def __init__(self, groups: list[tuple[Any, list[str]]]) -> None:
        self._stored = {key: fact for fact, keys in groups for key in keys}
        self._kept: dict[str, Any] = {}
        self.has_news = False

    def recall(self, path: Path, state: FileState) -> Any:
        """The fact, or None if the file is new or has changed."""
        if (fact := self._stored.get(key := _key(path, state))) is not None:
            self._kept[key] = fact
        return fact

    @contextmanager
    def learning(self, path: Path) -> Iterator[list[Any]]:
        """Fill the list while reading the file. It is kept if the reading ends well."""
        state, fact = state_of(path), list[Any]()
        is_settled = time.time() - state.changed_ns / 1e9 > SETTLED_SECONDS
        yield fact
        key = _key(path, state)
        if is_settled and key not in self._kept and state_of(path) == state:
            self._kept[key], self.has_news = fact, True

    def groups(self) -> list[tuple[Any, list[str]]]:
        """Each fact once, with its files. Those of files that are gone are dropped."""
        keys: defaultdict[str, list[str]] = defaultdict(list)
        for key, fact in self._kept.items():
            keys[json.dumps(fact)].append(key)
        return [(json.loads(fact), own) for fact, own in keys.items()]


@contextmanager
def open_index(
    project_folder: ProjectFolder, source: str, question: str, settings: str
) -> Iterator[FileIndex]:
    """The source's answers to one question. They are forgotten when its settings change.

    The index only saves time, so one that cannot be read or written is no error.
    """
    name = f"{source}.{xxh3_64_hexdigest(question.encode())}.json"
    version, groups = f"{__version__} {xxh3_64_hexdigest(settings.encode())}", []
    with suppress(OSError, ValueError):
        stored = json.loads((project_folder.root / "var/file_index" / name).read_bytes())
        groups = stored.get(version, [])
    index = FileIndex(groups)
    try:
        yield index
    finally:
        if index.has_news:
            with suppress(OSError, Unreachable):
                path = project_folder.private_folder("file_index") / name
                draft = path.with_suffix(f".{uuid4().hex}")
                draft.write_text(json.dumps({version: index.groups()}))
                draft.replace(path)


def _key(path: Path, state: FileState) -> str:
    return f"{state.modified_ns} {state.changed_ns} {state.size} {path}"
