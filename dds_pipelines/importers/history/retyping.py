"""The rules for changing a stored column's name or type, and the words that announce a change."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from dds_pipelines.importers.config.spec import FileSpec
from dds_pipelines.importers.history.table import stored_columns, stored_name, text_column
from dds_pipelines.importers.importer import Importer
from dds_pipelines.storage.connections import Connection, fetch_value
from dds_pipelines.storage.widening import widest
from dds_pipelines.tabular.columns import SQL_TYPES
from dds_pipelines.tabular.headers import name_key


class Retyping(NamedTuple):
    """A change of one stored column's type. Its text announces or refuses the change."""

    table: str
    header: str
    # As PostgreSQL names them.
    old_type: str
    new_type: str

    @property
    def column(self) -> str:
        return stored_name(self.header)

    @property
    def is_safe(self) -> bool:
        types = (self.old_type, self.new_type)
        return "text" in types or widest(*types) == self.new_type

    def __str__(self) -> str:
        if not self.is_safe:
            return (
                f'{self.table}: the column "{self.column}" holds {self.old_type}, and storing it '
                f"as {self.new_type} could lose data. Keep its type in the layout, or choose text."
            )
        kept = f' Their text is kept in "{text_column(self.column)}".' * (self.old_type == "text")
        return (
            f'{self.table}: the import converts the column "{self.column}" from {self.old_type} '
            f"to {self.new_type} in all stored versions.{kept}"
        )


def renamings(spec: FileSpec, headers: Sequence[str], stored: Collection[str]) -> dict[str, str]:
    """The stored columns that the layout now calls otherwise, each with its new name."""
    wanted = set(map(stored_name, headers))
    unused = {name_key(name): name for name in stored if name not in wanted}
    found = {}
    for header in headers:
        former = map(name_key, map(stored_name, (header, *spec.column(header).also_named)))
        if stored_name(header) not in stored and (old := next(filter(unused.get, former), None)):
            found[unused.pop(old)] = stored_name(header)
    return found


def retypings(
    spec: FileSpec, headers: Sequence[str], stored: Mapping[str, str]
) -> Iterator[Retyping]:
    """The columns whose type in `stored`, the table's columns, is not the layout's."""
    renamed = renamings(spec, headers, stored)
    types = {renamed.get(name, name): kind for name, kind in stored.items()}
    for header in headers:
        new = SQL_TYPES[spec.column(header).type]
        if (old := types.get(stored_name(header), new)) != new:
            yield Retyping(spec.table, header, old, new)


def pending_retypings(connection: Connection, importer: Importer) -> Iterator[Retyping]:
    """What the next delivery will do to the stored columns. It changes and locks nothing."""
    query = "SELECT headers FROM dds.history_tables WHERE schema_name = %s AND table_name = %s"
    for spec in importer.files.values():
        stored = stored_columns(connection, importer.schema, spec.table)
        # A table without known headers has been emptied, or never filled.
        if fixed := fetch_value(connection, query, [importer.schema, spec.table]):
            yield from retypings(spec, spec.expected(fixed), stored)
