"""Users name a tenant by its key, its name or an alias."""

from collections.abc import Sequence

from dds_pipelines.core.errors import UsageError, suggest
from dds_pipelines.gateways.config.selection import ALL, NONE, Select
from dds_pipelines.gateways.sources.model import Tenant


def with_keys(select: Select, tenants: Sequence[Tenant]) -> Select:
    """The same choice, with the tenants' keys in place of their names."""
    fields = ("tenants", "exclude_tenants")
    return select.model_copy(update={f: tenant_keys(getattr(select, f), tenants) for f in fields})


def tenant_keys(names: Sequence[str], tenants: Sequence[Tenant]) -> tuple[str, ...]:
    """A key stands for itself. A name or alias stands for the one tenant that has it."""
    keys = {tenant.key for tenant in tenants}

    def key_of(name: str) -> str:
        if name in keys or name in (*ALL, NONE):
            return name
        meant = {t.key for t in tenants if name.casefold() in map(str.casefold, _names(t))}
        if len(meant) > 1:
            raise UsageError(
                f'"{name}" names the tenants {" and ".join(sorted(meant))}. Use a key.'
            )
        return meant.pop() if meant else name

    return tuple(map(key_of, names))


def _names(tenant: Tenant) -> list[str]:
    return [tenant.key, tenant.name, *tenant.aliases]


def unknown_tenant(name: str, tenants: Sequence[Tenant]) -> str:
    """The message for a name that matches no tenant."""
    known = {known for tenant in tenants for known in _names(tenant) if known}
    return f'There is no tenant "{name}". {suggest(name, known)}'
