"""Opens the source of a gateway, whatever its kind."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from dds_pipelines.gateways.config.kinds import opener_of
from dds_pipelines.gateways.gateway import Gateway
from dds_pipelines.gateways.sources.base import Source
from dds_pipelines.gateways.sources.context import Context


@contextmanager
def open_source(
    gateway: Gateway, warn: Callable[[str], None], check_cancelled: Callable[[], None]
) -> Iterator[Source]:
    """Open the gateway's source for the length of the block."""
    checking = threading.Lock()

    def check_in_turn() -> None:
        with checking:
            check_cancelled()

    context = Context(
        gateway.project_folder,
        gateway.spec,
        gateway.file,
        warn,
        check_in_turn,
        gateway.known_tenants,
    )
    source = opener_of(gateway.spec)(context)
    if not isinstance(source, Source):
        from dds_pipelines.gateways.privacy import with_column_rules
        from dds_pipelines.gateways.sources.connector_source import ConnectorSource

        source = ConnectorSource(with_column_rules(source), source.threads)
    with closing(source):
        yield source
