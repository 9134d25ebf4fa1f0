"""Turns a document into a model, or into a list of problems with their remedies."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from dds_pipelines.config.variables import Location, Lookup, expand
from dds_pipelines.core.errors import InvalidConfig, Problem, closest, suggest


@cache
def adapter(model: Any) -> TypeAdapter[Any]:
    """Return pydantic's validator for a type, which is built only once."""
    return TypeAdapter(model)


def validate(model: Any, document: Any, label: str, lookup: Lookup) -> Any:
    """Turn a document into an instance of `model`, or raise InvalidConfig with all its problems.

    `model` is a Spec, or any type that pydantic knows, such as a tagged union of Specs.
    """
    expanded, missing = expand(document, lookup)
    remedy = "Set it in the environment or in the project's .env."
    problems = [
        Problem(label, _field(location), f"The variable {name} is not set", remedy)
        for location, name in missing
    ]
    try:
        value = adapter(model).validate_python(expanded)
    except ValidationError as failure:
        unset = {location for location, _ in missing}
        for error in failure.errors():
            location, written = _locate(error, document)
            if location not in unset:
                problems.append(Problem(label, _field(location), *_explain(error, written, model)))
        raise InvalidConfig(*problems) from None
    if problems:
        raise InvalidConfig(*problems)
    return value


def _field(location: Location) -> str:
    return "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in location).lstrip(".")


def _locate(error: ErrorDetails, document: Any) -> tuple[Location, Any]:
    """The error's place without pydantic's names for union members, and what is written there."""
    location: list[str | int] = []
    node = document
    for index, part in enumerate(error["loc"]):
        is_item = isinstance(node, list) and isinstance(part, int) and part < len(node)
        if is_item or (isinstance(node, dict) and part in node):
            location.append(part)
            node = node[part]
        elif error["type"] == "missing" and index == len(error["loc"]) - 1:
            location.append(part)
    if error["type"].startswith("union_tag"):
        tag = error.get("ctx", {}).get("discriminator", "").strip("'")
        if tag.isidentifier():
            return (*location, tag), node.get(tag) if isinstance(node, dict) else None
    return tuple(location), node


def _explain(error: ErrorDetails, written: Any, model: Any) -> tuple[str, str]:
    # Only what stands in the file is quoted, never a variable's value.
    shown = f'"{written[:80]}"' if isinstance(written, str) else "This value"
    context = error.get("ctx", {})
    match error["type"]:
        case "missing" | "union_tag_not_found":
            return "This field is required", "Add it."
        case "extra_forbidden":
            return "This field is unknown", _remedy_for_unknown(error["loc"], model)
        case "literal_error" | "enum" | "union_tag_invalid":
            expected = context.get("expected") or context["expected_tags"]
            return f"{shown} is unknown", suggest(str(written), re.findall("'(.*?)'", expected))
        case "value_error":
            text = str(context["error"])
            if isinstance(written, str):
                text = text.replace(f'"{error["input"]}"', shown)
            message, _, remedy = text.partition(". ")
            return message, remedy or "Correct it."
        case "model_type" | "dict_type" | "model_attributes_type":
            return "This is not a set of fields", "Write it as `name: value` lines."
        case "list_type" | "tuple_type" | "frozen_set_type" | "set_type":
            return "This is not a list", "Write it as [first, second]."
    message = "It has no value" if written is None else f"{shown} does not fit"
    return message, error["msg"].replace("Input should", "It should").rstrip(".") + "."


def _remedy_for_unknown(location: Sequence[str | int], model: Any) -> str:
    """Suggest a field of the same level, or say that the field belongs to another."""
    root, name = adapter(model).json_schema(), str(location[-1])
    siblings = {field for node in _schemas_at(root, root, location[:-1]) for field in node}
    if guess := closest(name, siblings - {name}):
        return f'Did you mean "{guess}"?'
    if any(name in node.get("properties", {}) for node in (root, *root.get("$defs", {}).values())):
        return "It belongs elsewhere, or to another `kind`: check its indentation."
    return "Remove it."


def _schemas_at(root: Any, node: Any, path: Sequence[str | int]) -> Iterator[dict[str, Any]]:
    """The fields of each model that may stand at the path, which also names members of unions."""
    if not isinstance(node, dict):
        return
    if "$ref" in node:
        node = root["$defs"][node["$ref"].rpartition("/")[2]]
    if members := node.get("oneOf") or node.get("anyOf"):
        tagged = node.get("discriminator", {}).get("mapping", {}).get(path[0]) if path else None
        for member in [{"$ref": tagged}] if tagged else members:
            yield from _schemas_at(root, member, path)
    elif not path:
        yield node.get("properties", {})
    else:
        inner = node.get("properties", {}).get(path[0]) or node.get("items")
        inner = inner or node.get("additionalProperties")
        inner = inner or next(iter(node.get("patternProperties", {}).values()), None)
        # What leads nowhere is pydantic's name for a member of a union.
        yield from _schemas_at(root, inner or node, path[1:])
