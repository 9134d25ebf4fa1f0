"""A SQL database as the engine's source."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

from dds_pipelines.core.errors import BadData, Cancelled, DdsError
from dds_pipelines.gateways.config.selection import Selection, TenantYear
from dds_pipelines.gateways.refresh.key_ranges import KeyRanges, Patch
from dds_pipelines.gateways.refresh.spill_file import TableSpill
from dds_pipelines.gateways.sources.base import Source
from dds_pipelines.gateways.sources.context import Context
from dds_pipelines.gateways.sources.model import Found, Table, TableUnfit, Tenant
from dds_pipelines.gateways.sources.sql.database import Query
from dds_pipelines.gateways.sources.sql.discovery import Discovery
from dds_pipelines.gateways.sources.sql.evidence import Evidence
from dds_pipelines.gateways.sources.sql.part import Part
from dds_pipelines.gateways.sources.sql.places import Places
from dds_pipelines.gateways.sources.sql.spec import SqlGateway
from dds_pipelines.gateways.sources.sql.tenant_column import tenant_names

# A search for one slice in so many is mostly scanning, which a server's cores can share.
_FEW_OF_ALL = 8
# Each slice whose key ranges a query reads is a branch of its condition.
_PATCHES_AT_ONCE = 32

_Scan = Callable[[Selection], dict[TenantYear, Found]]


class SqlSource(Source):
    """Scans and reads the tables of a SQL database."""

    narrows_scans = True

    def __init__(self, spec: SqlGateway, context: Context) -> None:
        self._spec, self._context = spec, context
        self._places = Places(spec, context)
        self._discovery = Discovery(spec, context, self._places)
        # The slices of each part that was scanned whole. Reading them all needs no condition.
        self._whole: dict[Part, set[TenantYear]] = {}
        self._evidence = cache(Evidence)

    def close(self) -> None:
        self._places.close()

    def interrupt(self) -> None:
        for database in list(self._places.open.values()):
            database.interrupt()

    def tables(self) -> Sequence[Table]:
        return [located.table for located in self._discovery.tables.values()]

    def parts(self, table: Table) -> Sequence[Part]:
        """The places where the source keeps the table's rows."""
        return self._discovery.tables[table.name].parts

    def lists_all_tables(self) -> bool:
        return self._discovery.is_complete

    def has_snapshot(self, table: Table) -> bool:
        return all(part.has_snapshot for part in self.parts(table))

    def lacks_evidence(self, table: Table) -> bool:
        return not all(self._evidence(part).checksums for part in self.parts(table))

    def named_tenants(self) -> Sequence[Tenant]:
        located = self._discovery.tables.values()
        keys = {part.tenant for one in located for part in one.parts if part.tenant}
        keys |= {tenant for one in located for tenant, _ in one.errors}
        keys |= set() if self._places.are_tenants else set(self._names)
        return [Tenant(key, self._names.get(key, "")) for key in sorted(keys)]

    def tenants(self) -> Sequence[Tenant]:
        parts = [part for located in self._discovery.tables.values() for part in located.parts]
        keys = {tenant for part in parts for tenant in part.tenants() if tenant}
        keys |= {tenant.key for tenant in self.named_tenants()}
        return [Tenant(key, self._names.get(key, "")) for key in sorted(keys)]

    @cached_property
    def _names(self) -> dict[str, str]:
        if (names := self._spec.tenants.names) is None:
            return {}
        for place in self._places.shared(None):
            for relation in place.relations(names.table)[:1]:
                return tenant_names(place.database, relation, names, self._spec.tenants)
        raise TableUnfit(f'tenants.names: the source has no table "{names.table}".')

    def scan(
        self, table: Table, selection: Selection, spill: TableSpill
    ) -> dict[TenantYear, Found]:
        located = self._discovery.tables[table.name]
        found = {TenantYear(tenant, None): Found(error=error) for tenant, error in located.errors}
        for part in located.parts:
            scan = partial(self._evidence(part).scan, summed=table.summed, spill=spill)
            self._context.check_cancelled()
            if part.tenant is None:
                found |= self._without_clashes(part, self._scan_tenants(part, scan, selection))
            elif selection.has_tenant(part.tenant):
                found |= self._scan_tenant(scan, part.tenant, selection)
        return found

    def _without_clashes(
        self, part: Part, found: dict[TenantYear, Found]
    ) -> dict[TenantYear, Found]:
        """Fail the tenants whose key the database takes for another spelling of a tenant's."""
        if part.tenant_column is None or not part.tenant_column.follows_collation:
            return found
        keys = {key.tenant for key in found if key.tenant}
        self._met_keys.update(keys)
        undecided = keys.difference(self._spec.tenants.canonical_keys)
        errors: dict[str, Found] = {}
        for key, others in part.tenant_column.spellings(undecided, self._met_keys).items():
            spellings = sorted({key, *others})
            errors |= dict.fromkeys(spellings, Found(error=_clash(spellings)))
        kept = {key: entry for key, entry in found.items() if key.tenant not in errors}
        return kept | {TenantYear(tenant, None): error for tenant, error in errors.items()}

    @cached_property
    def _met_keys(self) -> set[str]:
        """The tenants of earlier runs, of the table of names and of the scans so far."""
        return {tenant.key for tenant in self._context.known_tenants()} | set(self._names)

    def _scan_tenants(
        self, part: Part, scan: _Scan, selection: Selection
    ) -> dict[TenantYear, Found]:
        try:
            found = scan(selection)
        except BadData:
            # One tenant's rows may be to blame, as when a view divides by zero.
            tenants = part.tenants()
            if None in tenants:
                raise
            found = {}
            for tenant in filter(selection.has_tenant, tenants):
                found |= self._scan_tenant(scan, tenant, selection.of_tenant(tenant))
            return found
        if selection.tenants is None and selection.year_bounds is None:
            self._whole[part] = set(found)
        return found

    def _scan_tenant(
        self, scan: _Scan, tenant: str | None, selection: Selection
    ) -> dict[TenantYear, Found]:
        try:
            return scan(selection)
        except Cancelled:
            raise
        except DdsError as error:
            return {TenantYear(tenant, None): Found(error=error)}

    def key_ranges(
        self,
        table: Table,
        found: Mapping[TenantYear, Found],
        earlier: Mapping[TenantYear, KeyRanges],
    ) -> dict[TenantYear, KeyRanges]:
        ranges: dict[TenantYear, KeyRanges] = {}
        for part, keys in self._by_part(table, found):
            own, is_whole = {key: found[key] for key in keys}, self._whole.get(part) == set(keys)
            try:
                ranges |= self._evidence(part).key_ranges(own, earlier, is_whole)
            except Cancelled:
                raise
            except DdsError:
                # The slices are then read whole, which shows those that the source refuses.
                self._context.check_cancelled()
        return ranges

    def extract(self, table: Table, keys: Collection[TenantYear], spill: TableSpill) -> None:
        for part, own in self._by_part(table, keys):
            self._read(part, own, partial(self._query, part), spill)

    def extract_ranges(
        self, table: Table, patches: Mapping[TenantYear, Patch], spill: TableSpill
    ) -> None:
        for part, own in self._by_part(table, [key for key in patches if patches[key].rows]):
            query = partial(self._evidence(part).patch_query, patches)
            for start in range(0, len(own), _PATCHES_AT_ONCE):
                self._read(part, own[start : start + _PATCHES_AT_ONCE], query, spill)

    def _by_part(
        self, table: Table, keys: Collection[TenantYear]
    ) -> Iterator[tuple[Part, list[TenantYear]]]:
        ordered = sorted(keys, key=lambda key: key.order)
        by_tenant: defaultdict[str | None, list[TenantYear]] = defaultdict(list)
        for key in ordered:
            by_tenant[key.tenant].append(key)
        for part in self.parts(table):
            if own := by_tenant[part.tenant] if part.tenant else ordered:
                yield part, own

    def _query(self, part: Part, keys: list[TenantYear]) -> Query:
        whole = self._whole.get(part, set())
        query = part.query(None if whole == set(keys) else keys)
        # Without checksums, the hash of the rows in their order is the evidence.
        is_few = len(keys) * _FEW_OF_ALL <= len(whole)
        return replace(query, in_any_order=is_few and bool(self._evidence(part).checksums))

    def _read(
        self,
        part: Part,
        keys: list[TenantYear],
        query: Callable[[list[TenantYear]], Query],
        spill: TableSpill,
    ) -> None:
        """If the source refuses some rows, halving finds the slices that hold them."""
        try:
            part.db.spill(query(keys), spill)
        except Cancelled:
            raise
        except DdsError as error:
            self._context.check_cancelled()
            for key in keys:
                spill.discard(key)
            if isinstance(error, BadData) and len(keys) > 1 and not self._fails_anyway(part, spill):
                self._read(part, keys[: len(keys) // 2], query, spill)
                self._read(part, keys[len(keys) // 2 :], query, spill)
            else:
                for key in keys:
                    spill.fail(key, error)

    def _fails_anyway(self, part: Part, spill: TableSpill) -> bool:
        try:
            part.db.spill(part.query([]), spill)
        except DdsError:
            return True
        return False


def _clash(spellings: Sequence[str]) -> TableUnfit:
    listed = " and ".join(f'"{spelling}"' for spelling in spellings)
    return TableUnfit(
        f"The source takes {listed} for one tenant, but staging would not. List the spelling to "
        "use under `tenants.canonical_keys`, or set `tenants.exact_keys: true` to keep them apart."
    )
