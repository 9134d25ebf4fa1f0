"""`${NAME}` in config values. `$${NAME}` stands for that very text."""

import re
from collections.abc import Callable
from typing import Any, TypeAlias

Location: TypeAlias = tuple[str | int, ...]
Lookup: TypeAlias = Callable[[str], str | None]

_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)\}")


def escape_variables(text: str) -> str:
    """Text that reads back unchanged once it is stored in a config file."""
    return _VARIABLE.sub(lambda match: "$" + match[0], text)


def expand(document: Any, lookup: Lookup) -> tuple[Any, list[tuple[Location, str]]]:
    """The document with its variables filled in, and those that have no value."""
    missing: list[tuple[Location, str]] = []

    def filled(node: Any, location: Location) -> Any:
        def replace(match: re.Match[str]) -> str:
            if match[1]:
                return match[0][1:]
            if (value := lookup(match[2])) is None:
                missing.append((location, match[2]))
            return value or ""

        if isinstance(node, dict):
            return {key: filled(value, (*location, key)) for key, value in node.items()}
        if isinstance(node, list):
            return [filled(value, (*location, index)) for index, value in enumerate(node)]
        return _VARIABLE.sub(replace, node) if isinstance(node, str) else node

    return filled(document, ()), missing
