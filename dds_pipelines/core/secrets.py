"""Keeps passwords out of everything that people read."""

import re
from urllib.parse import unquote

MASK = "***"
# Masking a very short secret would shred ordinary words, and thereby give it away.
_SHORTEST_MASKED = 4
_PASSWORD_PATTERNS = (
    re.compile(r"(://[^\s:/@]*:)(\S+)(?=@)"),
    re.compile(r"(\b(?:password|pwd)=)([^\s&;]+)", re.IGNORECASE),
)
_known: set[str] = set()


def remember_secret(secret: str) -> None:
    _known.update(form for form in (secret, unquote(secret)) if len(form) >= _SHORTEST_MASKED)


def remember_passwords_in(url: str) -> None:
    for pattern in _PASSWORD_PATTERNS:
        for match in pattern.finditer(url):
            remember_secret(match[2])


def redact(text: str) -> str:
    for pattern in _PASSWORD_PATTERNS:
        text = pattern.sub(rf"\1{MASK}", text)
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text
