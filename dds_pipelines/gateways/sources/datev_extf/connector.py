"""A folder of files in the DATEV format. Each names its own tenant and fiscal year."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from dds_pipelines.core.errors import BadData, Unreachable
from dds_pipelines.gateways.connector import Column, Connector, Context, Piece, Rows, Table, Tenant
from dds_pipelines.gateways.sources.context import connect_to_target
from dds_pipelines.gateways.sources.datev_extf.file import ExtfFile, damaged, open_extf
from dds_pipelines.gateways.sources.datev_extf.spec import POSTINGS, ExtfGateway
from dds_pipelines.gateways.sources.folders import (
    FILE_AND_LINE,
    tenants_of,
    unchanged,
    warn_of_unused_encodings,
    with_file_and_line,
)
from dds_pipelines.gateways.staging.drift import staged_columns
from dds_pipelines.gateways.staging.names import SOURCE_ID, quote, staged_table_name
from dds_pipelines.sources.folders import File, Folder


class ExtfConnector(Connector):
    """Reads a folder of files in the DATEV format."""

    def __init__(self, spec: ExtfGateway, context: Context) -> None:
        super().__init__(context)
        self._spec = spec
        self._copies: set[str] = set()

    def tables(self) -> list[Table]:
        tables = []
        for table in self._spec.chosen_tables():
            # Files of one version have the same columns, so one of each tells all.
            kinds: dict[tuple[str, ...], list[Column]] = {}
            faults = []
            for _, extf in self._files:
                if extf.table == table.name and extf.titles not in kinds:
                    try:
                        kinds[extf.titles] = extf.columns()
                    except BadData as fault:
                        faults.append(fault)
            if columns := {column.name: column for kind in kinds.values() for column in kind}:
                tables.append(replace(table, columns=[*columns.values(), *FILE_AND_LINE]))
            elif faults:
                tables.append(replace(table, error=faults[0]))
            elif self._spec.datasets or table.name == POSTINGS:
                error = Unreachable(f"No file in {self._spec.source.path} holds {table.name}.")
                tables.append(replace(table, error=error))
        return tables

    def tenants(self) -> list[Tenant]:
        tenants = tenants_of((extf.tenant, extf.year_begins.year) for _, extf in self._files)
        by_age = sorted((extf.year_begins, extf.tenant) for _, extf in self._files)
        starts = {key: f"{begins:%m-%d}" for begins, key in by_age}
        tenants = [
            replace(tenant, aliases=[tenant.key.partition("-")[2]], year_start=starts[tenant.key])
            for tenant in tenants
        ]
        warn_of_unused_encodings(self.context, tenants)
        return tenants

    def pieces(self, table: Table, tenants: Sequence[Tenant]) -> Iterator[Piece]:
        chosen, originals = {tenant.key for tenant in tenants}, dict[str, str]()
        # By length, so that "EXTF_1 (2).csv" is the copy and "EXTF_1.csv" the original.
        for file, extf in sorted(self._files, key=lambda pair: len(pair[0].name)):
            if extf.table != table.name or extf.tenant not in chosen:
                continue
            # Line 1 holds the millisecond of the export, so equal files are one batch twice.
            if (original := originals.setdefault(file.digest, file.name)) == file.name:
                yield Piece(
                    extf.tenant, extf.year_begins.year, file.fingerprint(), place=(file, extf)
                )
            elif file.name not in self._copies:
                self._copies.add(file.name)
                self.context.warn(f"{file.name} is a copy of {original}, and is left out.")

    def read(self, table: Table, piece: Piece) -> Iterator[Rows]:
        file, extf = piece.place
        with unchanged(file):
            columns = extf.columns()
            for batch in extf.batches(self.context.warn):
                # Rows have no key, so this is how one is traced.
                yield Rows(*with_file_and_line(columns, batch))

    @cached_property
    def _files(self) -> list[tuple[File, ExtfFile]]:
        source, found, others = self._spec.source, [], []
        known = {table.name for table in self._spec.preset()}
        folder = Folder(self.context.home.path(source.path), source.limits)
        for file in (f for f, _ in folder.matching(source.files)) if source.files else folder.files:
            if not (file.name.lower().endswith((".csv", ".txt")) or file.damage):
                continue
            extf = open_extf(file, source.encoding, source.encodings)
            if extf and extf.table in known:
                found.append((file, extf))
                continue
            others.append(file.name)
            if extf or file.name.lower().endswith(".csv"):
                self.context.warn(f"{file.name} is in no known DATEV format, and is left out.")
        if others:
            self._refuse_staged(others)
        return found

    def _refuse_staged(self, names: list[str]) -> None:
        """A file that has rows in staging was a batch, however little is left of it."""
        schema = self._spec.target.schema_name
        with connect_to_target(self.context.home, self._spec) as target:
            for table in self._spec.chosen_tables():
                if "_file" not in staged_columns(target, schema, table.name):
                    continue
                query = f"""SELECT _file FROM {quote(schema, staged_table_name(table.name))}
                    WHERE {quote(SOURCE_ID)} = %s AND _file = ANY(%s) LIMIT 1"""
                for (name,) in target.execute(query, [self._spec.source_id, names]):
                    raise damaged(name)
