"""Tables in CSV, xlsx and Parquet files, with tenant and year in the path or in columns."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import pyarrow as pa

from dds_pipelines.core.errors import BadData, DdsError, Unreachable
from dds_pipelines.core.prefetch import prefetch
from dds_pipelines.core.wording import counted
from dds_pipelines.gateways.connector import Connector, Context, Piece, Rows, Table, Tenant
from dds_pipelines.gateways.sources.context import connect_to_target
from dds_pipelines.gateways.sources.declared import declared_columns, needed_columns, whole_piece
from dds_pipelines.gateways.sources.files.spec import FilesGateway
from dds_pipelines.gateways.sources.folders import File, list_files, path_pattern, tenants_of
from dds_pipelines.gateways.staging.drift import staged_columns
from dds_pipelines.gateways.staging.names import FISCAL_YEAR, SOURCE_ID, TENANT
from dds_pipelines.sources.csv.table import CsvTable
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.files import open_table
from dds_pipelines.sources.table import Table as FileTable
from dds_pipelines.tabular.columns import Column, ColumnType
from dds_pipelines.tabular.headers import name_key

_ENDINGS = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".parquet", ".pq")
_WORTH_A_THREAD_BYTES = 2**20


class FilesConnector(Connector):
    """Reads CSV, xlsx and Parquet files from a folder."""

    def __init__(self, spec: FilesGateway, context: Context) -> None:
        super().__init__(context)
        self._spec = spec
        self._columns: dict[str, dict[str, Column]] = {}  # by table, as far as files have shown
        self._types: defaultdict[tuple[str, str], set[ColumnType]] = defaultdict(set)
        self._headers: dict[tuple[str, str], tuple[int, CsvTable]] = {}
        self._originals: dict[tuple[str, str], str] = {}  # by table and the name of a copy

    def tables(self) -> list[Table]:
        return list(map(self._described, self._spec.declared_tables()))

    def tenants(self) -> list[Tenant]:
        pieces = (piece for table in self._spec.declared_tables() for piece in self._matches(table))
        return tenants_of((piece.tenant, piece.year) for piece in pieces)

    def pieces(self, table: Table, tenants: Sequence[Tenant]) -> Iterator[Piece]:
        chosen = {tenant.key for tenant in tenants}
        originals: dict[tuple[object, ...], File] = {}
        taken: set[tuple[object, ...]] = set()
        # The engine's digest of the config cannot tell a default from a setting taken back.
        settings = f"{self._options(table).model_dump_json()} {self.context.chosen_timezone}"
        for piece in self._matches(table):
            if self._spec.table_spec(table).in_path("tenant") and piece.tenant not in chosen:
                continue
            file: File = piece.place
            if (place := (piece.tenant, piece.year, os.path.realpath(file.path))) in taken:
                continue  # reached through a link as well
            taken.add(place)
            if fingerprint := file.fingerprint():
                first = originals.setdefault((piece.tenant, piece.year, file.digest), file)
                if first is not file and not self._spec.table_spec(table).allow_equal_files:
                    self._originals[table.name, file.name] = first.name
            yield replace(piece, fingerprint=fingerprint and f"{fingerprint} {settings}")

    def read(self, table: Table, piece: Piece) -> Iterator[Rows]:
        file: File = piece.place
        with file.unchanged():
            source = self._open(table, file)
            if (original := self._originals.get((table.name, file.name))) and any(source.batches()):
                raise BadData(
                    f"{original} and {file.name} are equal, so their rows would be staged twice. "
                    "Remove one of them, or set `allow_equal_files: true` for the table."
                )
            source.require(needed_columns(table, piece, self._spec))
            declared = self._spec.table_spec(table).columns
            if absent := [name for name in declared if name not in source.names]:
                self.context.warn(f"{file.name} lacks {', '.join(absent)}, so they are NULL there.")
            columns = [self._columns[table.name][name] for name in source.names]
            zone, day, as_days = source.options.timezone, table.spec.date_column, []
            if day:
                zone = zone or getattr(source.arrow_type(day), "tz", None)
                is_instant = self._columns[table.name][day].type == "timestamptz"
                if is_instant and not (zone or self.context.chosen_timezone):
                    as_days = [Column(day, "date")]
            batches = source.typed_batches([*columns, *as_days], self.context.warn)
            for batch in prefetch(batches) if file.size > _WORTH_A_THREAD_BYTES else batches:
                data, days = batch.data, batch.data.columns[-1] if as_days else None
                yield Rows(columns, data.select(range(len(columns))), timezone=zone, days=days)

    @cached_property
    def _staged(self) -> dict[str, list[str]]:
        """A staged column keeps its spelling, whichever file is now the first."""
        target, own = self._spec.target, (SOURCE_ID, TENANT, FISCAL_YEAR)
        with connect_to_target(self.context.home, self._spec) as connection:
            return {
                table.name: [
                    n
                    for n in staged_columns(connection, target.schema_name, table.name)
                    if n not in own
                ]
                for table in self._spec.declared_tables()
            }

    @cached_property
    def _files(self) -> list[File]:
        return list_files(self.context.home.path(self._spec.source.path))

    def _matches(self, table: Table) -> Iterator[Piece]:
        spec = self._spec.table_spec(table)
        pattern = path_pattern(spec.files or f"{table.name}.*")
        whole = whole_piece(table, self._spec)
        for file in self._files:
            if not (match := pattern.fullmatch(file.name)):
                continue
            if spec.files or file.name[len(table.name) :].lower() in _ENDINGS:
                found = match.groupdict()
                year = int(found["year"]) if "year" in found else whole.year
                yield Piece(found.get("tenant", whole.tenant), year, place=file)

    def _described(self, table: Table) -> Table:
        files = [piece.place for piece in self._matches(table)]
        self._warn_of_unread_years(table, {file.name for file in files})
        if not files:
            # More likely a wrong pattern or a share that is not mounted than ledgers that are gone.
            pattern = self._spec.table_spec(table).files or f"{table.name}.*"
            error = Unreachable(f'No file in {self._spec.source.path} matches "{pattern}".')
            return replace(table, error=error)
        if len(files) > 1 and not self._spec.table_spec(table).files:
            names = " and ".join(file.name for file in files)
            return replace(table, error=BadData(f"There are {names}. Name one under `files`."))
        for file in files:
            with suppress(DdsError, OSError):  # reading it will fail its own slices
                self._open(table, file)
        found = self._columns.get(table.name, {})
        absent = [column for name, column in self._declared(table).items() if name not in found]
        return replace(table, columns=[*found.values(), *absent])

    def _warn_of_unread_years(self, table: Table, matched: set[str]) -> None:
        written = self._spec.table_spec(table).files or ""
        if "{year}" not in written:
            return
        loose = path_pattern(written.replace("{year}", "?*").replace("?**", "?*"))
        names = (file.name for file in self._files if file.name not in matched)
        if unread := list(filter(loose.fullmatch, names)):
            self.context.warn(
                f"{table.name}: the pattern leaves out {counted(len(unread), 'file')}, such as "
                f"{unread[0]}. "
                '{year} takes four digits. To read FY2022 or 2023-24, write "*{year}*" in `files`.'
            )

    def _open(self, table: Table, file: File) -> FileTable:
        declared = self._declared(table)
        keys = set(map(name_key, declared))
        usual = [
            *declared,
            *(name for name in self._staged[table.name] if name_key(name) not in keys),
        ]
        source = self._header(
            table, file, dict.fromkeys([*usual, *self._columns.get(table.name, {})])
        )
        # Such as an error page saved in its place: it would pass for a table without rows.
        if usual and not set(usual) & set(source.names):
            raise BadData(
                f'{file.name} has none of the columns of {table.name}, such as "{usual[0]}". '
                "Replace the file, or name its new columns under `columns`."
            )
        known = self._columns.setdefault(table.name, {})
        given = self._spec.table_spec(table).columns
        for name in source.names:
            stored, types = source.stored_type(name), self._types[table.name, name]
            usual_type = declared.get(name, Column(name)).type
            if source.arrow_type(name) != pa.null():  # as pandas saves a column without values
                types.add(usual_type if stored == "text" or name in given else stored)
            known[name] = Column(name, _common_type(types) or usual_type)
        return source

    def _header(self, table: Table, file: File, expected: Collection[str]) -> FileTable:
        """That of a CSV file is slow to find, so it is kept until more names are expected."""
        if (kept := self._headers.get((table.name, file.name))) and kept[0] == len(expected):
            return kept[1]
        source = open_table(file.path, self._options(table), expected, name=file.name)
        if isinstance(source, CsvTable):
            self._headers[table.name, file.name] = len(expected), source
        return source

    def _declared(self, table: Table) -> dict[str, Column]:
        return declared_columns(table, self._spec.table_spec(table).columns, self._spec)

    def _options(self, table: Table) -> FileOptions:
        settings = {
            name: getattr(level, name)
            for level in (self._spec.source, self._spec.table_spec(table))
            for name in level.model_fields_set & FileOptions.model_fields.keys()
        }
        return FileOptions.model_construct(**settings)


def _common_type(types: set[ColumnType]) -> ColumnType | None:
    """The one that holds the values of files with these types."""
    if len(types) == 1:
        return min(types)
    if types and types <= {"integer", "float", "decimal"}:
        return "decimal"
    if types and types <= {"date", "timestamp", "timestamptz"}:
        return "timestamptz" if "timestamptz" in types else "timestamp"
    return None
