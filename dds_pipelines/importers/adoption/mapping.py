"""Matches the source's columns with the layout's, and with the periods of validity."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from dds_pipelines.core.errors import UsageError, suggest
from dds_pipelines.importers.adoption.request import Adoption
from dds_pipelines.importers.config.spec import FileSpec
from dds_pipelines.importers.history.table import UNRELIABLE, stored_name
from dds_pipelines.tabular.headers import name_key

# As dbt, dlt, this platform and the old importer call them. The first that exists counts.
_STARTS = ("dbt_valid_from", "_dlt_valid_from", "ValidFrom")
_ENDS = ("dbt_valid_to", "_dlt_valid_to", "ValidTo")
_DELETED = ("dbt_is_deleted",)
_BOOKKEEPING = re.compile(
    r"(?i:dbt_.*|_dlt_.*|UniqueCurrentKey|ModifiedDate|CreatedDate|Unreliable)|.*PID|.* \(as text\)"
)


class ColumnMap(NamedTuple):
    """The source's column for each purpose."""

    # By header. None for one that stays empty.
    values: dict[str, str | None]
    valid_from: str
    valid_to: str
    deleted: str | None
    unreliable: str | None
    left_out: list[str]

    @property
    def names(self) -> list[str]:
        own = (self.valid_from, self.valid_to, self.deleted, self.unreliable)
        return list(dict.fromkeys(filter(None, (*self.values.values(), *own))))


def map_columns(spec: FileSpec, adoption: Adoption, names: Sequence[str]) -> ColumnMap:
    """Match the columns by name, or raise UsageError with the option that is needed."""

    def given(name: str) -> str:
        if found := _find([name], names):
            return found
        raise UsageError(f'{adoption.name} has no column "{name}". {suggest(name, names)}')

    def own(written: str | None, known: Sequence[str]) -> str | None:
        return given(written) if written else _find(known, names)

    start, end = own(adoption.valid_from, _STARTS), own(adoption.valid_to, _ENDS)
    if not (start and end):
        raise UsageError(
            "Name the columns of the period with --valid-from-column and --valid-to-column. "
            f"{adoption.name} has {', '.join(names[:60])}."
        )
    deleted = own(adoption.deleted, _DELETED)
    taken = {start, end, deleted, *map(given, adoption.skipped)}
    free = [name for name in names if name not in taken]
    values = {
        header: _find([stored_name(header), header, *spec.column(header).also_named], free)
        for header in spec.listed
    }
    for header, name in adoption.columns.items():
        if header not in values and not spec.incomplete:
            raise UsageError(f'The layout has no column "{header}". {suggest(header, values)}')
        values[header] = name and given(name)
    others = [n for n in free if n not in values.values() and not _BOOKKEEPING.fullmatch(n)]
    needed = [h for h in values if h not in adoption.columns and not spec.column(h).optional]
    if missing := [header for header in needed if not values[header]]:
        raise UsageError(
            f"{adoption.name} lacks {', '.join(missing)}. Give each its column with "
            f"`--column '{missing[0]}=NAME'`, or leave it empty with `--column '{missing[0]}='`. "
            f"Columns that are not in use: {', '.join(others[:60]) or 'none'}."
        )
    if spec.incomplete:
        values |= {name: name for name in others if not _find([name], spec.retired)}
    left_out = [name for name in others if name not in values]
    return ColumnMap(values, start, end, deleted, _find([UNRELIABLE], free), left_out)


def _find(wanted: Sequence[str], names: Sequence[str]) -> str | None:
    """By the exact name, or else as a database might write it: `Date added` as `date_added`."""

    def loose(name: str) -> str:
        return re.sub(r"[\W_]", "", name_key(name))

    for name in wanted:
        alike = [other for other in names if loose(other) == loose(name)]
        if name in names or len(alike) == 1:
            return name if name in names else alike[0]
    return None
