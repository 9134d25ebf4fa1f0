"""Audit exports in the GDPdU description standard. index.xml says how to read their files."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from urllib.parse import unquote

from dds_pipelines.core.errors import BadData, DdsError, TransientError, Unreachable, suggest
from dds_pipelines.core.prefetch import prefetch
from dds_pipelines.gateways.config.privacy import ColumnRules, tenant_columns
from dds_pipelines.gateways.connector import Column, Connector, Context, Piece, Rows, Table, Tenant
from dds_pipelines.gateways.sources.declared import needed_columns, whole_piece
from dds_pipelines.gateways.sources.folders import (
    FILE_AND_LINE,
    tenants_of,
    unchanged,
    warn_of_unused_encodings,
    with_file_and_line,
)
from dds_pipelines.gateways.sources.gdpdu.index import DescribedTable, RecordFormat, read_index
from dds_pipelines.gateways.sources.gdpdu.spec import GdpduGateway, GdpduTable
from dds_pipelines.gateways.sources.gdpdu.values import typed_batches
from dds_pipelines.gateways.sources.model import TableUnfit
from dds_pipelines.gateways.staging.names import FISCAL_YEAR, digest
from dds_pipelines.sources.folders import File, Folder


@dataclass(frozen=True)
class _Part:
    """One data file of one table in one export."""

    index: File
    tenant: str | None
    year: int | None
    described: DescribedTable

    @property
    def layout(self) -> RecordFormat:
        if isinstance(layout := self.described.layout, DdsError):
            raise layout
        return layout


class GdpduConnector(Connector):
    """Reads the tables that the index files below a folder describe."""

    def __init__(self, spec: GdpduGateway, context: Context) -> None:
        super().__init__(context)
        self._spec = spec
        self._folder = Folder(context.home.path(spec.source.path), spec.source.limits)
        self._files: dict[int, dict[str, File]] = {}
        # The exports whose index cannot be read. They fail their slices of every table.
        self._unreadable: list[Piece] = []

    def tables(self) -> list[Table]:
        tables = self._spec.declared_tables()
        taken = {name for table in tables for name in (table.name, _name_in_index(table))}
        for name in self._parts:
            if name not in taken and (table := self._spec.by_pattern(name)):
                tables.append(self._spec.split(self._fitted(table)))
        return list(map(self._described, tables))

    def tenants(self) -> list[Tenant]:
        parts = (part for parts in self._parts.values() for part in parts)
        exports: list[_Part | Piece] = [*parts, *self._unreadable]
        tenants = tenants_of((one.tenant, one.year) for one in exports)
        warn_of_unused_encodings(self.context, tenants)
        return tenants

    def pieces(self, table: Table, tenants: Sequence[Tenant]) -> Iterator[Piece]:
        whole, chosen = whole_piece(table, self._spec), {tenant.key for tenant in tenants}
        for part in self._parts[_name_in_index(table)]:
            if part.tenant is None or part.tenant in chosen:
                file = self._file_of(part)
                content = file.fingerprint() if file else None
                fingerprint = content and digest(content, part.layout)
                tenant, year = part.tenant or whole.tenant, part.year or whole.year
                yield Piece(tenant, year, fingerprint, place=part)
        for one in (one for one in self._unreadable if one.tenant in (None, *chosen)):
            yield replace(one, tenant=one.tenant or whole.tenant, year=one.year or whole.year)

    def read(self, table: Table, piece: Piece) -> Iterator[Rows]:
        if isinstance(part := piece.place, DdsError):
            raise part
        if not (file := self._file_of(part)):
            if self._spec.source.may_lack_files:
                return
            raise Unreachable(
                f"{part.index.name} names the file {part.described.url}, which is missing. If its "
                "producer writes no files for empty tables, set `source.may_lack_files: true`."
            )
        source, names = self._spec.source, [field.column.name for field in part.layout.fields]
        for name in needed_columns(table, piece, self._spec):
            if name not in names:
                raise BadData(f'{file.name} has no column "{name}". {suggest(name, names)}')
        encoding = source.encodings.get(part.tenant or "") or source.encoding
        layout = replace(part.layout, encoding=encoding or part.layout.encoding)
        rules, types = ColumnRules.of(self._spec, table.name), {c.name: c for c in table.columns}
        kept = [name for name in names if not rules.excludes(name)] or names
        columns = [column for name in kept if isinstance(column := types[name], Column)]
        with unchanged(file):
            for batch in prefetch(typed_batches(file, layout, columns, self.context.warn)):
                if self._has_file_and_line(table):
                    yield Rows(*with_file_and_line(columns, batch))
                else:
                    yield Rows(columns, batch.data)

    def _has_file_and_line(self, table: Table) -> bool:
        own = _spec_of(table)
        return (own if "file_and_line" in own.model_fields_set else self._spec.source).file_and_line

    @cached_property
    def _parts(self) -> dict[str, list[_Part]]:
        """By the table's name in the index files."""
        source, parts = self._spec.source, defaultdict(list)
        if not (indexes := list(self._folder.matching(source.files))):
            raise Unreachable(
                f'No file in {source.path} matches "{source.files}". For exports in ZIP files, set '
                '`files` to "*.zip/**/index.xml".'
            )
        for index, found in indexes:
            if not index.name.lower().endswith(".xml") and not index.damage:
                raise BadData(f"`files` matches {index.name}. Let the pattern end in index.xml.")
            year = int(found["year"]) if "year" in found else None
            try:
                tables = read_index(index)
            except TransientError as error:
                if not found:
                    raise
                self._unreadable.append(Piece(found.get("tenant"), year, place=error))
                continue
            # Media may repeat a table's entry, or continue the table in a further file.
            for table in {(t.name, t.url): t for t in tables}.values():
                parts[table.name].append(_Part(index, found.get("tenant"), year, table))
        if self._unreadable and not parts:
            raise self._unreadable[0].place
        return dict(parts)

    def _file_of(self, part: _Part) -> File | None:
        """Only a file of the listing, so that no URL leads out of the folder."""
        if id(listing := self._folder.beside(part.index)) not in self._files:
            names = {file.name.casefold(): file for file in listing}
            self._files[id(listing)] = names | {file.name: file for file in listing}
        url, files = part.described.url.replace("\\", "/"), self._files[id(listing)]
        for written in (url, unquote(url)):
            name = posixpath.normpath(posixpath.join(posixpath.dirname(part.index.name), written))
            name = unicodedata.normalize("NFC", name)
            if file := files.get(name) or files.get(name.casefold()):
                return file
        return None

    def _fitted(self, table: Table) -> Table:
        """A pattern's date and the gateway's tenant hold only for the tables that have them."""
        layouts = (part.described.layout for part in self._parts[table.name])
        names = {
            f.column.name for one in layouts if isinstance(one, RecordFormat) for f in one.fields
        }
        roles = ("date_column", "year_column", "period_column")
        changes: dict[str, object] = {r: None for r in roles if getattr(table.spec, r) not in names}
        if not (_spec_of(table).via or names.issuperset(tenant_columns(self._spec, table))):
            changes["shared"] = True
        return replace(table, spec=table.spec.model_copy(update=changes))

    def _described(self, table: Table) -> Table:
        name = _name_in_index(table)
        try:
            if name not in self._parts:
                raise Unreachable(
                    f'No index describes a table "{name}". {suggest(name, self._parts)}'
                )
            self._refuse_overlap(table, self._parts[name])
            layouts = [part.layout for part in self._parts[name]]
            columns = _columns(table, layouts)
        except DdsError as error:
            return replace(table, error=error)
        keys = {tuple(f.column.name for f in layout.fields if f.is_key) for layout in layouts}
        key = list(keys.pop()) if len(keys) == 1 else []
        # A key holds within its export.
        if key and self._spec.in_path(table.spec, "year"):
            key.append(FISCAL_YEAR)
        added = FILE_AND_LINE if self._has_file_and_line(table) else ()
        return replace(table, columns=[*columns, *added], key=key)

    def _refuse_overlap(self, table: Table, parts: list[_Part]) -> None:
        first: dict[tuple[object, object], File] = {}
        for part in () if _spec_of(table).combine_exports else parts:
            if (other := first.setdefault((part.tenant, part.year), part.index)) is not part.index:
                raise TableUnfit(
                    f"{other.name} and {part.index.name} both hold {table.name}, whose rows might "
                    "be staged twice. Tell the exports apart by {tenant} or {year} in "
                    "`source.files`, or set `combine_exports: true` for the table."
                )


def _spec_of(table: Table) -> GdpduTable:
    assert isinstance(table.spec, GdpduTable)
    return table.spec


def _name_in_index(table: Table) -> str:
    return _spec_of(table).table or table.name


def _columns(table: Table, layouts: list[RecordFormat]) -> list[Column]:
    """Those of all its files. Where two files declare different types, it is text."""
    found: dict[str, Column] = {}
    for column in (field.column for layout in layouts for field in layout.fields):
        if found.setdefault(column.name, column) != column:
            found[column.name] = Column(column.name)
    given = _spec_of(table).columns
    for name in given.keys() - found.keys():
        raise TableUnfit(f'{table.name} has no column "{name}". {suggest(name, found)}')
    # Amounts are often declared as text.
    types = dict.fromkeys(table.spec.exact, "decimal") | given
    return [Column(name, types.get(name, column.type)) for name, column in found.items()]  # type: ignore[arg-type]
