"""Keeps the rows of tenants that the source no longer has, and checks the tenants in the config."""

import shlex
from collections.abc import Iterable

from dds_pipelines.core.errors import Cancelled, DdsError, PermanentError, suggest
from dds_pipelines.gateways.gateway import Gateway
from dds_pipelines.gateways.refresh.table_set import TableSet
from dds_pipelines.gateways.sources.base import Source
from dds_pipelines.gateways.sources.model import Tenant


class TenantGuard:
    """Judges the tenants once the tables are scanned. It asks the source only when in doubt."""

    def __init__(
        self, gateway: Gateway, source: Source, tables: TableSet, met: Iterable[Tenant]
    ) -> None:
        self._gateway, self._source, self._tables = gateway, source, tables
        self._met = {tenant.key: tenant for tenant in met}

    def keep_vanished(self, vanished: set[str]) -> set[str]:
        """Record and return the staged tenants that the source no longer has at all.

        `vanished` are those that earlier runs have found gone.
        """
        tables, present = self._tables, self._met
        staged = {
            key.tenant
            for sync in tables.syncs
            for key in sync.staged
            if key.tenant in vanished or not sync.holds_no_tenant(key)
        }
        missing = {t for t in staged - set(present) if t and tables.has_tenant(t)}
        missing -= {tenant for _, tenant in tables.blocked}
        if missing and not tables.covers_all:
            try:
                present = self._all()
            except Cancelled:
                raise
            except DdsError as error:
                self._block(missing, error)
                missing = set()
        kept = missing - set(present)
        for tenant in sorted(kept):
            tables.report.warn(
                f"Tenant {tenant} is no longer in the source. Its rows are kept; remove them with "
                f"`dds gateway purge {self._gateway.name} --tenant {shlex.quote(tenant)} --yes`."
            )
        for table in tables.state.own_tables() if kept - vanished else ():
            tables.doubt(table.table_name, lambda key: key.tenant in kept)
        tables.state.note_tenants(present.values(), kept)
        return kept

    def check_year_starts(self) -> None:
        """Refuse a misspelt key, under which a tenant's rows would land in the wrong years."""
        tables, present = self._tables, self._met
        starts, is_selected = (
            self._gateway.spec.tenants.fiscal_year_starts,
            tables.selection.has_tenant,
        )
        if not (unmet := sorted(starts.keys() - present.keys())):
            return
        meant = {key: [t.key for t in present.values() if t.is_meant_by(key)] for key in unmet}
        earlier = {tenant.key for tenant in tables.state.tenants()}
        doubtful = {k for k in unmet if meant[k] or (is_selected(k) and k not in earlier)}
        if doubtful and not (tables.covers_all and all(map(is_selected, doubtful))):
            # They may be the keys of tenants that this selection does not reach.
            try:
                present = self._all()
            except Cancelled:
                raise
            except DdsError:
                doubtful = {key for key in doubtful if meant[key]}
        field = f"{self._gateway.file}: tenants.fiscal_year_starts"
        for key in sorted(doubtful - present.keys()):
            if meant[key]:
                right = '" or "'.join(sorted(meant[key]))
                raise PermanentError(f'{field}: "{key}" is not a tenant\'s key. Write "{right}".')
            tables.report.warn(f'{field}: There is no tenant "{key}". {suggest(key, present)}')

    def _all(self) -> dict[str, Tenant]:
        return {tenant.key: tenant for tenant in self._source.tenants()} | self._met

    def _block(self, tenants: set[str], error: DdsError) -> None:
        tables, report = self._tables, self._tables.report
        if not report.errors:
            report.error("The tenants cannot be listed", error)
        for sync in tables.syncs:
            for tenant in tenants:
                tables.blocked.setdefault((sync.group, tenant), report.errors[0])
