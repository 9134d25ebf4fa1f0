"""An operator's leave to import a delivery that the guards would stop. It names the bytes."""

from dds_pipelines.importers.delivery.inbox import Delivery
from dds_pipelines.storage.connections import Connection, fetch_value


def accept(connection: Connection, importer: str, checksum: str) -> None:
    statement = "INSERT INTO dds.accepted_deliveries VALUES (%s, %s) ON CONFLICT DO NOTHING"
    connection.execute(statement, [importer, checksum])


def is_accepted(connection: Connection, importer: str, delivery: Delivery) -> bool:
    query = "SELECT 1 FROM dds.accepted_deliveries WHERE importer = %s AND checksum = %s"
    return bool(fetch_value(connection, query, [importer, delivery.checksum()]))


def withdraw_all(connection: Connection, importer: str) -> None:
    """Call it when the history moves on: what was accepted was judged against the old state."""
    connection.execute("DELETE FROM dds.accepted_deliveries WHERE importer = %s", [importer])
