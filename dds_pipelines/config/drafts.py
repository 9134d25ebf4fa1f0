"""Writes drafts of config files, line by line so that they can carry comments."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from dds_pipelines.config.folder import ENDINGS
from dds_pipelines.config.variables import escape_variables
from dds_pipelines.core.errors import UsageError

_PLAIN = re.compile(r"(?!null$)[^\W\d]([\w .-]*\w)?", re.IGNORECASE)


class WithVariables(str):
    """Text whose `${NAME}` is meant as a variable. In any other text it stays as it is."""


def as_yaml(value: Any, is_key: bool = False) -> str:
    """A value on one line of YAML, which our reader reads back as the same value."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(settings(value)) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_yaml, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    # Variables are expanded in values only.
    text = value if is_key or isinstance(value, WithVariables) else escape_variables(value)
    return text if _PLAIN.fullmatch(text) else json.dumps(text, ensure_ascii=not text.isprintable())


def settings(values: Mapping[str, Any], indent: str = "") -> list[str]:
    """A line of YAML for each setting."""
    return [f"{indent}{as_yaml(name, True)}: {as_yaml(value)}" for name, value in values.items()]


def new_file(folder: Path, name: str) -> Path:
    """The path for a draft of this name, which no file in the folder has yet."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise UsageError(f'"{name}" cannot name a file. Use letters, digits, - and _.')
    for ending in ENDINGS:
        if (folder / f"{name}{ending}").exists():
            raise UsageError(f"{folder.name}/{name}{ending} exists already. Choose another name.")
    return folder / f"{name}.yaml"


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Write a draft, and create its folder if need be."""
    text = "".join(f"{line}\n" for line in lines)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
