"""Keeps passwords out of everything that people read."""

import json
import re
from urllib.parse import quote, quote_plus, unquote

MASK = "***"
# Masking a very short secret would shred ordinary words, and thereby give it away.
_SHORTEST_MASKED = 4
_IN_URL = re.compile(r"(://[^\s:/]*:)(\S+)(?=@)")
_KEY = "(?:password|passwd|pwd)"
_SETTING = re.compile(rf"({_KEY}=)([^\s&;]+)", re.IGNORECASE)
# Within a URL. An ODBC string may put a value in braces, and may be percent-encoded as a whole.
_OPTIONS = (
    re.compile(rf"{_KEY}=([^\s&;{{]+)", re.IGNORECASE),
    re.compile(rf"{_KEY}=(\{{(?:[^}}]|}}}})*}}|[^&;]+)", re.IGNORECASE),
    re.compile(rf"{_KEY}%3D(%7B(?:(?!%7D).|%7D%7D)*%7D|(?:(?!%3B)[^&])+)", re.IGNORECASE),
)
_known: set[str] = set()


def remember_secret(secret: str) -> None:
    """Register a secret for `redact`, also in its escaped forms."""
    if len(secret) >= _SHORTEST_MASKED:
        # Drivers and servers quote it in their own escaping.
        for plain in {secret, unquote(secret)}:
            in_urls = (quote(plain), quote(plain, safe=""), quote_plus(plain))
            _known.update((plain, *in_urls, json.dumps(plain)[1:-1], repr(plain)[1:-1]))


def remember_passwords_in(url: str) -> None:
    """Register a URL's passwords for `redact`, even if spaces, @ or / are left unescaped."""
    if match := re.search(r"://[^:/]*:(.+)@", url):
        # A driver then takes parts of the password for host or port, and quotes those.
        for part in (match[1], *re.split("[@/]", match[1])):
            remember_secret(part)
    for pattern in _OPTIONS:
        for password in pattern.findall(url):
            remember_secret(password)


def redact(text: str) -> str:
    """Mask known secrets, and passwords in URLs and connection strings."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    for pattern in (_IN_URL, _SETTING):
        text = pattern.sub(rf"\1{MASK}", text)
    return text
