"""Small helpers for messages."""


def counted(number: int, singular: str, plural: str | None = None) -> str:
    """The number with its noun, such as "1 row" or "1,200 rows"."""
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"
