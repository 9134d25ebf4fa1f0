"""What PostgreSQL allows as the name of a table or column."""

import hashlib

LONGEST_NAME_BYTES = 63
SYSTEM_COLUMNS = ("tableoid", "xmin", "cmin", "xmax", "cmax", "ctid")


def fitted_name(name: str, *, is_taken: bool = False) -> str:
    """The name itself if PostgreSQL can hold it, or else its start and a hash of all of it."""
    raw = name.encode()
    if 0 < len(raw) <= LONGEST_NAME_BYTES and not is_taken:
        return name
    start = raw[: LONGEST_NAME_BYTES - 9].decode(errors="ignore")
    return f"{start}_{hashlib.sha256(raw).hexdigest()[:8]}"
