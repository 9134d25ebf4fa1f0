"""Tables in CSV, xlsx and Parquet files, with tenant and year in the path or in columns."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from dds_pipelines.core.errors import BadData, DdsError, Unreachable
from dds_pipelines.core.prefetch import prefetch
from dds_pipelines.core.wording import counted
from dds_pipelines.gateways.config.privacy import ColumnRules
from dds_pipelines.gateways.connector import Connector, Context, Piece, Rows, Table, Tenant
from dds_pipelines.gateways.refresh.spill_file import LARGE_BYTES
from dds_pipelines.gateways.sources.context import connect_to_target
from dds_pipelines.gateways.sources.declared import declared_columns, needed_columns, whole_piece
from dds_pipelines.gateways.sources.files.spec import FilesGateway
from dds_pipelines.gateways.sources.folders import (
    FILE_AND_LINE,
    tenants_of,
    unchanged,
    warn_of_unused_encodings,
    with_file_and_line,
)
from dds_pipelines.gateways.staging.drift import staged_columns
from dds_pipelines.gateways.staging.names import FISCAL_YEAR, SOURCE_ID, TENANT
from dds_pipelines.sources.archives.member import BadArchive
from dds_pipelines.sources.archives.opening import open_member
from dds_pipelines.sources.csv.table import CsvTable
from dds_pipelines.sources.file_options import FileOptions
from dds_pipelines.sources.files import open_table
from dds_pipelines.sources.folders import PACKED, File, Folder, path_pattern
from dds_pipelines.sources.table import Batch, TabularFile
from dds_pipelines.tabular.columns import Column, ColumnType
from dds_pipelines.tabular.headers import name_key

_ENDINGS = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".parquet", ".pq")
_WORTH_A_THREAD_BYTES = 2**20


class FilesConnector(Connector):
    """Reads CSV, xlsx and Parquet files from a folder."""

    def __init__(self, spec: FilesGateway, context: Context) -> None:
        super().__init__(context)
        self._spec = spec
        self._folder = Folder(context.home.path(spec.source.path), spec.source.limits)
        self._columns: dict[str, dict[str, Column]] = {}  # by table, as far as files have shown
        self._types: defaultdict[tuple[str, str], set[ColumnType]] = defaultdict(set)
        self._headers: dict[tuple[str, str], tuple[int, CsvTable]] = {}
        self._originals: dict[tuple[str, str], str] = {}  # by table and the name of a copy

    def tables(self) -> list[Table]:
        return list(map(self._described, self._spec.declared_tables()))

    def tenants(self) -> list[Tenant]:
        pieces: list[Piece] = []
        for table in self._spec.declared_tables():
            with suppress(BadArchive):  # the table fails
                pieces += self._matches(table)
        tenants = tenants_of((piece.tenant, piece.year) for piece in pieces)
        warn_of_unused_encodings(self.context, tenants)
        return tenants

    def pieces(self, table: Table, tenants: Sequence[Tenant]) -> Iterator[Piece]:
        chosen = {tenant.key for tenant in tenants}
        originals: dict[tuple[object, ...], File] = {}
        taken: set[tuple[object, ...]] = set()
        # The engine's digest of the config cannot tell a default from a setting taken back.
        settings = f"{self._options(table, None).model_dump_json()} {self.context.chosen_timezone}"
        for piece in self._matches(table):
            if self._spec.in_path(table.spec, "tenant") and piece.tenant not in chosen:
                continue
            file: File = piece.place
            member = file.unpack and file.name.rpartition(f"{file.path.name}/")[2]
            if (place := (piece.tenant, piece.year, os.path.realpath(file.path), member)) in taken:
                continue  # reached through a link as well
            taken.add(place)
            if fingerprint := file.fingerprint():
                first = originals.setdefault((piece.tenant, piece.year, file.digest), file)
                if first is not file and not self._spec.table_spec(table).allow_equal_files:
                    self._originals[table.name, file.name] = first.name
            yield replace(piece, fingerprint=fingerprint and f"{fingerprint} {settings}")

    def read(self, table: Table, piece: Piece) -> Iterator[Rows]:
        file: File = piece.place
        with unchanged(file):
            source = self._open(table, piece)
            if (original := self._originals.get((table.name, file.name))) and any(source.batches()):
                raise BadData(
                    f"{original} and {file.name} are equal, so their rows would be staged twice. "
                    "Remove one of them, or set `allow_equal_files: true` for the table."
                )
            source.require(needed_columns(table, piece, self._spec))
            declared = self._spec.table_spec(table).columns
            if absent := [name for name in declared if name not in source.names]:
                self.context.warn(f"{file.name} lacks {', '.join(absent)}, so they are NULL there.")
            # A value that nobody may see must not fail its file, nor be quoted in an error.
            rules = ColumnRules.of(self._spec, table.name)
            names = [name for name in source.names if not rules.excludes(name)] or source.names
            columns = [self._columns[table.name][name] for name in names]
            zone, day, as_days = source.options.timezone, table.spec.date_column, []
            if day:
                zone = zone or getattr(source.arrow_type(day), "tz", None)
                is_instant = self._columns[table.name][day].type == "timestamptz"
                if is_instant and not (zone or self.context.chosen_timezone):
                    as_days = [Column(day, "date")]
            batches = source.typed_batches([*columns, *as_days], self.context.warn)
            if file.size > _WORTH_A_THREAD_BYTES:
                batches = prefetch(batches, is_large=lambda batch: batch.nbytes > LARGE_BYTES)

            def rows_of(batch: Batch) -> Rows:
                data, days = batch.data, batch.data.columns[-1] if as_days else None
                shown, data = columns, data.select(range(len(columns)))
                if self._has_file_and_line(table):
                    shown, data = with_file_and_line(columns, replace(batch, data=data))
                return Rows(shown, data, timezone=zone, days=days)

            yield from map(rows_of, batches)

    def _has_file_and_line(self, table: Table) -> bool:
        own = self._spec.table_spec(table)
        return (own if "file_and_line" in own.model_fields_set else self._spec.source).file_and_line

    @cached_property
    def _staged(self) -> dict[str, list[str]]:
        """A staged column keeps its spelling, whichever file is now the first."""
        target, own = self._spec.target, (SOURCE_ID, TENANT, FISCAL_YEAR, "_file", "_line")
        with connect_to_target(self.context.home, self._spec) as connection:
            return {
                table.name: [
                    n
                    for n in staged_columns(connection, target.schema_name, table.name)
                    if n not in own
                ]
                for table in self._spec.declared_tables()
            }

    def _matches(self, table: Table) -> list[Piece]:
        whole = whole_piece(table, self._spec)
        if pattern := self._spec.table_spec(table).files:
            found = list(self._folder.matching(pattern))
        else:
            found = [(file, {}) for file in self._named_after(table)]
        return [
            Piece(
                parts.get("tenant", whole.tenant),
                int(parts["year"]) if "year" in parts else whole.year,
                place=file,
            )
            for file, parts in found
        ]

    def _named_after(self, table: Table) -> list[File]:
        """The files with the table's name and a known ending. A packed one is the second choice."""
        pattern = path_pattern(f"{table.name}.*")
        named = [file for file in self._folder.files if pattern.fullmatch(file.name)]

        def ending_in(endings: Collection[str]) -> list[File]:
            return [file for file in named if file.name[len(table.name) :].lower() in endings]

        packed = [*PACKED, *(ending + more for ending in _ENDINGS for more in PACKED)]
        return ending_in(_ENDINGS) or [m for f in ending_in(packed) for m in self._folder.inside(f)]

    def _described(self, table: Table) -> Table:
        try:
            pieces = self._matches(table)
        except BadArchive as damage:
            return replace(table, error=damage)
        files = [piece.place for piece in pieces]
        self._warn_of_unread_years(table, {file.path for file in files})
        if not files:
            # More likely a wrong pattern or a share that is not mounted than ledgers that are gone.
            pattern = self._spec.table_spec(table).files or f"{table.name}.*"
            error = Unreachable(f'No file in {self._spec.source.path} matches "{pattern}".')
            return replace(table, error=error)
        if len(files) > 1 and not self._spec.table_spec(table).files:
            names = " and ".join(file.name for file in files)
            return replace(table, error=BadData(f"There are {names}. Name one under `files`."))
        for piece in pieces:
            with suppress(DdsError, OSError):  # reading it will fail its own slices
                self._open(table, piece)
        found = self._columns.get(table.name, {})
        absent = [column for name, column in self._declared(table).items() if name not in found]
        added = FILE_AND_LINE if self._has_file_and_line(table) else ()
        return replace(table, columns=[*found.values(), *absent, *added])

    def _warn_of_unread_years(self, table: Table, matched: set[Path]) -> None:
        written = self._spec.table_spec(table).files or ""
        if "{year}" not in written:
            return
        loose = path_pattern(written.replace("{year}", "?*").replace("?**", "?*"))
        names = (file.name for file in self._folder.files if file.path not in matched)
        if unread := list(filter(loose.fullmatch, names)):
            self.context.warn(
                f"{table.name}: the pattern leaves out {counted(len(unread), 'file')}, such as "
                f"{unread[0]}. "
                '{year} takes four digits. To read FY2022 or 2023-24, write "*{year}*" in `files`.'
            )

    def _open(self, table: Table, piece: Piece) -> TabularFile:
        file, declared = piece.place, self._declared(table)
        keys = set(map(name_key, declared))
        usual = [
            *declared,
            *(name for name in self._staged[table.name] if name_key(name) not in keys),
        ]
        source = self._header(
            table, piece, dict.fromkeys([*usual, *self._columns.get(table.name, {})])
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

    def _header(self, table: Table, piece: Piece, expected: Collection[str]) -> TabularFile:
        """That of a CSV file is slow to find, so it is kept until more names are expected."""
        file: File = piece.place
        if (kept := self._headers.get((table.name, file.name))) and kept[0] == len(expected):
            return kept[1]
        options = self._options(table, piece.tenant)
        if file.unpack or file.damage:
            source = open_member(file, options, expected, self.context.home.private_folder("tmp"))
        else:
            source = open_table(file.path, options, expected, name=file.name)
        if isinstance(source, CsvTable):
            self._headers[table.name, file.name] = len(expected), source
        return source

    def _declared(self, table: Table) -> dict[str, Column]:
        return declared_columns(table, self._spec.table_spec(table).columns, self._spec)

    def _options(self, table: Table, tenant: object) -> FileOptions:
        settings = {
            name: getattr(level, name)
            for level in (self._spec.source, self._spec.table_spec(table))
            for name in level.model_fields_set & FileOptions.model_fields.keys()
        }
        if encoding := self._spec.source.encodings.get(str(tenant)):
            settings["encoding"] = encoding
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
