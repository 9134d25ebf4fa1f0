"""The reference pages, from the config models and the commands themselves."""

import inspect
import json
from collections.abc import Iterator
from typing import Any

import typer.main

from dds_pipelines.cli.main import app
from dds_pipelines.config.validation import adapter
from dds_pipelines.project import config_models

_NOTE = "<!-- Written by `make generated`. -->"
_TYPE_WORDS = {"string": "text", "boolean": "true or false", "object": "mapping"}


def config_reference() -> str:
    """The Markdown page that lists every config field."""
    lines = [_NOTE, "# Config reference", ""]
    lines += ["How files are read is in [configuration](../configuration.md).", ""]
    described: set[str] = set()
    for pattern, model in config_models().items():
        schema = adapter(model).json_schema()
        lines += [f"## config/{pattern}.yaml", ""]
        lines += _fields(schema) if "properties" in schema else [f"A {_type(schema)}.", ""]
        for name, definition in schema.get("$defs", {}).items():
            if name not in described:
                described.add(name)
                body = (
                    _fields(definition) if "properties" in definition else [_type(definition), ""]
                )
                lines += [f"### {name}", "", *body]
    return "\n".join(lines)


def _fields(schema: dict[str, Any]) -> list[str]:
    rows = ["| Field | Type | Default | Meaning |", "|---|---|---|---|"]
    for name, field in schema["properties"].items():
        default = field.get("default")
        shown = "" if default in (None, [], {}) else f"`{json.dumps(default, ensure_ascii=False)}`"
        if name in schema.get("required", ()):
            shown = "required"
        rows.append(_row(f"`{name}`", _type(field), shown, field.get("description", "")))
    return [*rows, ""]


def _type(node: Any) -> str:
    if not isinstance(node, dict):
        return "anything"
    if reference := node.get("$ref"):
        name = reference.rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if choices := node.get("enum") or ([node["const"]] if "const" in node else None):
        return ", ".join(f"`{choice}`" for choice in choices)
    if members := node.get("anyOf") or node.get("oneOf"):
        return " or ".join(dict.fromkeys(_type(m) for m in members if m.get("type") != "null"))
    if "items" in node:
        return f"list of {_type(node['items'])}"
    if isinstance(node.get("additionalProperties"), dict):
        return f"mapping of names to {_type(node['additionalProperties'])}"
    kind = node.get("format") or node.get("type", "anything")
    return "secret" if kind == "password" else _TYPE_WORDS.get(kind, kind)


def command_reference() -> str:
    """The Markdown page that lists every command."""
    root = typer.main.get_command(app)
    options = inspect.cleandoc(root.help or "").partition("\b")[2].strip()
    lines = [_NOTE, "# Command reference", "", "```text", options, "```", ""]
    lines += [
        "Exit codes: 0 success (warnings allowed), 1 something failed, 2 wrong usage or config."
    ]
    return "\n".join([*lines, "", *_commands("dds", root)])


def _commands(path: str, command: Any) -> Iterator[str]:
    if hasattr(command, "commands"):
        for name, child in command.commands.items():
            yield from _commands(f"{path} {name}", child)
        return
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    yield from (f"## {' '.join([path, *map(_name, arguments)])}", "")
    yield from (inspect.cleandoc(command.help or "").replace("\b\n", ""), "")
    if command.params:
        yield from ("| | Default | Meaning |", "|---|---|---|")
        for parameter in command.params:
            default = f"`{parameter.default}`" if parameter.default else ""
            yield _row(f"`{_name(parameter)}`", default, parameter.help or "")
        yield ""


def _name(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return str(parameter.metavar or parameter.name.upper())
    return " / ".join([*parameter.opts, *parameter.secondary_opts])


def _row(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"
