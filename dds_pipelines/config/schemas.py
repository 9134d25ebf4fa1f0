"""JSON Schemas, by which editors complete and check the config files."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dds_pipelines.config.validation import adapter

FOLDER = Path("schemas")
_VARIABLE = {"type": "string", "pattern": r"\$\{\w+\}"}


def schema_name(pattern: str) -> str:
    """Name a pattern's schema: `importers/*/layout` gives `importers-layout`."""
    return "-".join(part for part in pattern.split("/") if part != "*")


def schema_files(models: Mapping[str, Any]) -> dict[Path, str]:
    """Return the JSON Schema of each kind of config file, by its path in a project."""
    return {
        FOLDER / f"{schema_name(pattern)}.json": json.dumps(
            _as_written(adapter(model).json_schema()), indent=1, ensure_ascii=False
        )
        for pattern, model in models.items()
    }


def write_schemas(root: Path, models: Mapping[str, Any]) -> list[Path]:
    """Write the JSON Schemas into a project, and return their paths."""
    (root / FOLDER).mkdir(exist_ok=True)
    files = {root / path: text for path, text in schema_files(models).items()}
    for path, text in files.items():
        path.write_text(text, "utf-8")
    return list(files)


def with_schema_comment(relative: Path, text: str, models: Mapping[str, Any]) -> str:
    """The line by which the YAML language server finds a file's schema."""
    for pattern in models:
        if relative.match(f"config/{pattern}.yaml"):
            schema = os.path.relpath(FOLDER / f"{schema_name(pattern)}.json", relative.parent)
            return f"# yaml-language-server: $schema={schema}\n{text}"
    return text


def _as_written(node: Any) -> Any:
    """Adapt a schema to the way in which values are written in YAML.

    Editors see YAML's own types: to them `665033` is a number and `${PORT}` is not.
    """
    if isinstance(node, list):
        return [_as_written(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: _as_written(value) for key, value in node.items() if key != "discriminator"}
    if node.get("format") in ("date-time", "date", "time", "duration"):
        del node["format"]
    if node.get("type") == "string" and "enum" not in node and "const" not in node:
        return node | {"type": ["string", "number", "boolean"]}
    if node.get("type") in ("integer", "number", "boolean"):
        notes = {key: node.pop(key) for key in ("title", "description", "default") if key in node}
        return notes | {"anyOf": [node, _VARIABLE]}
    return node
