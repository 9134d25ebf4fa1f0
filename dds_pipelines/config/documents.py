"""Reads YAML and JSON with every value as text.

YAML's own guesses would turn the country NO into False, the account 0100 into 64 and the time
02:30 into 150.
"""

import hashlib
import json
from collections.abc import Iterable
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any

import yaml

from dds_pipelines.core.errors import InvalidConfig, Problem

LARGEST_FILE_BYTES = 16 * 2**20
MOST_VALUES = 1_000_000
MOST_LEVELS = 50
KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _TextLoader(yaml.CSafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [resolver for resolver in resolvers if resolver[0] in KEPT_TAGS]
        for first, resolvers in yaml.CSafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f'the key "{key.value}" occurs twice'
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f'the key "{key}" occurs twice')
        mapping[key] = value
    return mapping


def _refuse_explosion(document: Any) -> None:
    # Aliases let a few lines stand for billions of values, or for themselves.
    waiting, count = [(document, 0)], 0
    while waiting:
        node, depth = waiting.pop()
        count += 1
        if count > MOST_VALUES or depth > MOST_LEVELS:
            raise ValueError(f"it holds over {MOST_VALUES:,} values or over {MOST_LEVELS} levels")
        if isinstance(node, dict | list):
            children = node.values() if isinstance(node, dict) else node
            waiting.extend((child, depth + 1) for child in children)


def hash_contents(contents: Iterable[bytes]) -> str:
    """Return a short hash of several files' contents."""
    digest = hashlib.sha256()
    for content in contents:
        digest.update(hashlib.sha256(content).digest())
    return digest.hexdigest()[:16]


def read_bytes(path: Path, label: str) -> bytes:
    """Read a config file, or raise InvalidConfig. `label` names it in messages."""
    try:
        if path.stat().st_size > LARGEST_FILE_BYTES:
            raise InvalidConfig(Problem(label, "", "The file is over 16 MB", "Split it."))
        return path.read_bytes()
    except OSError as error:
        problem = Problem(label, "", f"Cannot read it: {error.strerror}", "Check path and rights.")
        raise InvalidConfig(problem) from None


def as_text(content: bytes, label: str) -> str:
    """Decode a config file as UTF-8, with or without a BOM."""
    try:
        return TextIOWrapper(BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise InvalidConfig(Problem(label, "", "This is not UTF-8", "Save it as UTF-8.")) from None


def read_text(path: Path, label: str) -> str:
    """Read a config file as text."""
    return as_text(read_bytes(path, label), label)


def read_document(path: Path, label: str) -> Any:
    """Read a YAML or JSON file into dicts, lists and texts."""
    return parse_document(read_text(path, label), path, label)


def parse_document(text: str, path: Path, label: str) -> Any:
    """Parse YAML or JSON, as the path's ending says, keeping numbers as text."""
    try:
        if path.suffix.lower() == ".json":
            document = json.loads(
                text, parse_int=str, parse_float=str, object_pairs_hook=_without_repeats
            )
        else:
            document = yaml.load(text, _TextLoader)
        _refuse_explosion(document)
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold a password.
        place = f"line {error.problem_mark.line + 1}" if error.problem_mark else ""
        remedy = "Indent with spaces, and quote values that hold : # { or }."
        message = f"Invalid YAML: {error.problem}"
        raise InvalidConfig(Problem(label, place, message, remedy)) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InvalidConfig(Problem(label, "", f"Invalid: {error}", "Correct the file.")) from None
    return {} if document is None else document
