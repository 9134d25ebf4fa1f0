"""T-SQL allows WITH only at the start of a statement, so it is moved there from a subquery."""

import re

_TOKEN = re.compile(
    r"""'[^']*'|"[^"]*"|\[(?:[^\]]|\]\])*\]|--[^\n]*|/\*.*?\*/|[();]|[\w@#$]+""", re.DOTALL
)


def with_leading_ctes(statement: str) -> str:
    """Turn `SELECT ... FROM (WITH a AS (...) SELECT ...)` into `WITH a AS (...) SELECT ...`."""
    tokens = [t for t in _TOKEN.finditer(statement) if not t[0].startswith(("--", "/*", ";"))]
    words = [token[0].upper() for token in tokens]
    first = words.index("FROM") + 2 if "FROM" in words else 0
    if not first or words[first - 1 : first + 1] != ["(", "WITH"]:
        return statement
    depth = 0
    for word, token in zip(words[first:], tokens[first:], strict=True):
        depth += (word == "(") - (word == ")")
        if word == "SELECT" and depth == 0:
            ctes = statement[tokens[first].start() : token.start()]
            return f"{ctes}\n{statement[: tokens[first - 1].end()]}{statement[token.start() :]}"
    return statement
