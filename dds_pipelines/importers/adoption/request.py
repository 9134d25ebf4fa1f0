"""What a user says about the table to adopt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Adoption:
    """The SCD2 table to take over. Without a file or a source table, it lies in our place."""

    # Our table, as the layout names it.
    table: str
    file: Path | None = None
    source_table: str | None = None
    # Default: the platform's database.
    url: str | None = None
    # The source's columns. Well-known names are found without these.
    valid_from: str | None = None
    valid_to: str | None = None
    deleted: str | None = None
    # The source's column for a header of the layout. None leaves it empty.
    columns: Mapping[str, str | None] = field(default_factory=dict)
    skipped: Sequence[str] = ()
    # Further ends that mean "open".
    open_ends: Sequence[str] = ()
    # The unit by which an end lies before its successor's start, or "none".
    inclusive_end: str | None = None
    # File options, such as the time zone.
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_in_place(self) -> bool:
        return not (self.file or self.source_table)

    @property
    def name(self) -> str:
        return self.file.name if self.file else self.source_table or self.table
