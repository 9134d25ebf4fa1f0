"""Turns a document into a model, or into a list of problems with their remedies."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from dds_pipelines.config.variables import Location, Lookup, expand
from dds_pipelines.core.errors import InvalidConfig, Problem, suggest


@cache
def adapter(model: Any) -> TypeAdapter[Any]:
    return TypeAdapter(model)


def validate(model: Any, document: Any, label: str, lookup: Lookup) -> Any:
    """`model` is a Spec, or any type that pydantic knows, such as a tagged union of Specs."""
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
            guess = suggest(str(error["loc"][-1]), set(_field_names(adapter(model).json_schema())))
            return "This field is unknown", guess if guess.endswith("?") else "Remove it."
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


def _field_names(schema: Any) -> Iterator[str]:
    for definition in (schema, *schema.get("$defs", {}).values()):
        yield from definition.get("properties", {})
