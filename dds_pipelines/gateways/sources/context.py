"""What a source is given when it is opened."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dds_pipelines.config.project_folder import ProjectFolder
from dds_pipelines.gateways.config.spec import GatewaySpec
from dds_pipelines.gateways.sources.model import Tenant
from dds_pipelines.storage.connections import Connection, connect


@dataclass(frozen=True)
class Context:
    """The config and the callbacks that a source or connector is opened with."""

    home: ProjectFolder
    spec: GatewaySpec
    # How messages name the gateway's file.
    file: str
    # Logged, counted and mailed. It may quote data.
    warn: Callable[[str], None]
    # Raises once the run is cancelled. Call it while waiting; the engine calls it for each batch.
    check_cancelled: Callable[[], None]
    # Those that earlier runs have met.
    known_tenants: Callable[[], Sequence[Tenant]] = tuple

    @property
    def timezone(self) -> str:
        return self.spec.timezone or self.home.settings.timezone

    @property
    def chosen_timezone(self) -> str | None:
        """None where nobody chose one, so that a source's own zone can stand in."""
        return self.spec.timezone or (self.timezone if self.timezone != "UTC" else None)

    def year_start(self, tenant: str | None) -> str:
        return self.spec.tenants.fiscal_year_starts.get(tenant or "", self.spec.fiscal_year_start)


def connect_to_target(project_folder: ProjectFolder, spec: GatewaySpec) -> Connection:
    """Connect to the database that holds the gateway's staging tables."""
    return (
        connect(spec.target.url.get_secret_value()) if spec.target.url else project_folder.connect()
    )
