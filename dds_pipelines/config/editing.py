"""Changes a config file in one step, keeping its comments."""

import json
import shutil
from collections.abc import Mapping
from io import StringIO
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.resolver import VersionedResolver

from dds_pipelines.config.documents import KEPT_TAGS, read_text
from dds_pipelines.config.folder import hash_files
from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.core.errors import PermanentError
from dds_pipelines.storage.durable import put_in_place
from dds_pipelines.storage.file_locks import exclusive


class EditedMeanwhile(PermanentError):
    """Someone else saved the file after it was read."""


def edit_file(
    project_folder: ProjectFolder,
    path: Path,
    changes: Mapping[str, Any],
    *,
    expected_hash: str | None = None,
) -> None:
    """Set top-level fields, and remove those given as None. Creates the file if need be.

    Pass users' text through `escape_variables` first. `expected_hash` is `hash_files(path)` from
    when the file was read.
    """
    with exclusive(project_folder.var / "config.lock"):
        if expected_hash is not None and hash_files(path) != expected_hash:
            raise EditedMeanwhile(
                f"{project_folder.label(path)} was changed by someone else meanwhile."
            )
        text = read_text(path, project_folder.label(path)) if path.exists() else ""
        edit = _edited_json if path.suffix.lower() == ".json" else _edited_yaml
        _replace(path, edit(text, changes))


def _apply(document: Any, changes: Mapping[str, Any]) -> Any:
    for key, value in changes.items():
        if value is None:
            document.pop(key, None)
        elif isinstance(value, Mapping) and isinstance(document.get(key), Mapping):
            # Field by field, so that the comments inside survive.
            _apply(document[key], dict.fromkeys(document[key]) | dict(value))
        elif document.get(key) != value:
            document[key] = value
    return document


def _edited_json(text: str, changes: Mapping[str, Any]) -> str:
    return (
        json.dumps(
            _apply(json.loads(text or "{}", parse_float=str), changes), indent=2, ensure_ascii=False
        )
        + "\n"
    )


class _TextResolver(VersionedResolver):
    """Takes every value for text, as our reader does. Otherwise saving would turn +49 into 49."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        return self.DEFAULT_SCALAR_TAG if kind is ScalarNode and str(tag) not in KEPT_TAGS else tag


def _as_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_text(item) for item in value]
    if value is None or isinstance(value, str):
        return value
    return str(value).lower() if isinstance(value, bool) else str(value)


def _edited_yaml(text: str, changes: Mapping[str, Any]) -> str:
    yaml = YAML()
    yaml.Resolver = _TextResolver
    yaml.preserve_quotes, yaml.width = True, 4096
    output = StringIO()
    yaml.dump(_apply(yaml.load(text) or {}, _as_text(changes)), output)
    return output.getvalue()


def _replace(path: Path, text: str) -> None:
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    with draft.open("w", encoding="utf-8") as file:
        if path.exists():
            shutil.copymode(path, draft)
        file.write(text)
    put_in_place(draft, path)
